"""Checks that hold for any attention, softmax or not. They compare a function with itself."""

from collections.abc import Iterator

import torch
from torch import Tensor

from vitmask.attention.adapter import Adapter
from vitmask.attention.call import Call
from vitmask.numerics.checks.cases import Cases
from vitmask.numerics.checks.formula import REFUSALS, Outcome
from vitmask.numerics.checks.harness import move_parameters
from vitmask.numerics.checks.report import Grade
from vitmask.numerics.differentiate import PARAMETER, differentiate, random_upstream, run_seeded, subject_of
from vitmask.numerics.finite_differences import wrong_gradient
from vitmask.numerics.precision import HALF


def same(first: Tensor, second: Tensor) -> bool:
    """Equal up to rounding. Never true of a NaN."""
    tolerance = 2e-2 if first.dtype in HALF else 1e-5
    return bool((first.double() - second.double()).norm() <= tolerance * second.double().norm())


def repeatable(backend: Adapter, cases: Cases) -> Outcome:
    call = cases.call(tokens=64)
    first, second = (differentiate(backend, call, random_upstream(call))["output"] for _ in range(2))
    if same(first.nan_to_num(), second.nan_to_num()):
        return Grade.PASS, ""
    return (
        Grade.FAIL,
        "Two calls give different outputs: dropout or noise is applied although dropout_p is 0.",
    )


def inputs_untouched(backend: Adapter, cases: Cases) -> Outcome:
    for call in _accepted(backend, cases.call(), *_masked_calls(cases)):
        copies = call.cloned()
        with torch.no_grad():
            backend(copies)
        for name, before, after in zip(Call._fields[:4], call, copies, strict=False):
            if isinstance(before, Tensor) and not torch.equal(before, after):  # type: ignore[arg-type]
                return Grade.FAIL, f"It changes its input `{name}` in place. Write x = x * y, not x *= y."
    return Grade.PASS, ""


def backward_matches_forward(backend: Adapter, cases: Cases) -> Outcome:
    """Each gradient must predict the slope that finite differences measure."""
    if cases.dtype in HALF:
        return Grade.UNSUPPORTED, "Finite differences need float32 or float64."
    options: list[dict[str, object]] = [{}, {"attn_mask": cases.padding(16)}, {"dropout_p": 0.25}]
    options.append({"attn_mask": cases.noise(*[cases.tokens or 16] * 2).requires_grad_()})
    calls = [cases.call(2, 2, 16, 16)._replace(**option) for option in options]  # type: ignore[arg-type]
    idle: list[str] = []
    for call in _accepted(backend, *calls):
        move_parameters(own := backend.for_call(call).isolated_copy())
        results = run_seeded(own, call)
        if not call.needed_options() and not all(result.isfinite().all() for result in results.values()):
            return Grade.FAIL, "The output or a gradient is not finite on ordinary input."
        if not same(results["output"], run_seeded(own, call)["output"]):
            continue  # randomness that a seed does not reach cannot be differenced
        if not any(results[part].any() for part in results if part != "output"):
            return Grade.FAIL, "No input gets a gradient: the output is detached."
        if problem := wrong_gradient(own, call, random_upstream(call)):
            return Grade.FAIL, problem
        if not call.needed_options():
            idle = [
                part for part, result in results.items() if part.startswith(PARAMETER) and not result.any()
            ]
    return (Grade.WARN, f"The {idle[0]} has no effect, so it cannot learn.") if idle else (Grade.PASS, "")


def masked_keys_have_no_influence(backend: Adapter, cases: Cases) -> Outcome:
    calls = list(_accepted(backend, *_masked_calls(cases)))
    if not calls:
        run_seeded(backend, _masked_calls(cases)[0])  # which raises its refusal
    hidden = ~cases.padding().mT  # (2, 1, S, 1)
    for call in calls:
        other = call._replace(
            key=torch.where(hidden, 5 * cases.noise(*call.key.shape), call.key),
            value=torch.where(hidden, 5 * cases.noise(*call.value.shape), call.value),
        )
        before, after = run_seeded(backend, call), run_seeded(backend, other)
        if not same(after["output"], before["output"]):
            return Grade.FAIL, "Changing the keys and values that the mask blocks changes the output."
        if not all(same(before[part] * ~hidden, before[part]) for part in ("key", "value")):
            return Grade.FAIL, "Keys or values that the mask blocks receive gradient."
    return Grade.PASS, ""


def images_do_not_mix(backend: Adapter, cases: Cases) -> Outcome:
    for call in _accepted(backend, cases.call(), *_masked_calls(cases)):
        before = run_seeded(backend, call)
        for changed, watched in ((0, 1), (1, 0)):
            query, key, value, upstream = (tensor.clone() for tensor in (*call[:3], random_upstream(call)))
            for tensor in (query, key, value, upstream):
                tensor[changed] = 2 * cases.noise(*tensor.shape[1:])
            mask = call.attn_mask
            if mask is not None:
                mask = mask.clone()
                mask[changed] = mask[changed].flip(-1)
            after = run_seeded(backend, Call(query, key, value, mask), upstream)
            for part in ("output", "query", "key", "value"):
                if not same(after[part][watched].nan_to_num(), before[part][watched].nan_to_num()):
                    return Grade.FAIL, f"Changing one image of a batch changes another's {subject_of(part)}."
    return Grade.PASS, ""


def _masked_calls(cases: Cases) -> list[Call]:
    return [cases.call(attn_mask=mask) for mask in (cases.padding(), cases.as_bias(cases.padding()))]


def _accepted(backend: Adapter, *calls: Call) -> Iterator[Call]:
    for call in calls:
        try:
            run_seeded(backend, call)
        except REFUSALS:
            if call.needed_options():
                continue
            raise
        yield call
