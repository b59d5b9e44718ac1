"""The checks, each of one property of a backend.

`agrees` asks the judge whether the formula is right. An invariant holds for any attention, and breaking it
fails. A hazard is an input on which the right formula can still ruin a run, and it only warns.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from vitmask.attention.call import Call
from vitmask.errors import WrongKernelError
from vitmask.numerics.attention_weights import attention_weights
from vitmask.numerics.autocast import rounded_by_autocast
from vitmask.numerics.checks.cases import Case, Cases
from vitmask.numerics.checks.harness import (
    REFUSALS,
    Harness,
    Outcome,
    Skipped,
    crash,
    move_parameters,
    options_of,
    refusal,
)
from vitmask.numerics.checks.report import Grade
from vitmask.numerics.faults import (
    Fault,
    side_results,
    wrong_dropout,
    wrong_gradient,
    wrong_side_output,
    wrong_softmax_axis,
)
from vitmask.numerics.judge import Judgement, Parts, Verdict, judge
from vitmask.numerics.mistakes import Cause, explain
from vitmask.numerics.precision import HALF
from vitmask.numerics.runner import Results, Runner, WrongShapeError, random_upstream

_PASSED = Outcome(Grade.PASS)
_ROUNDS = "It loses precision: it computes in fewer bits than its inputs have, as in TF32 or after a cast."
_ROUNDS_IN_HALF = "It loses precision: compute the scores and softmax in float32."
_AUTOCAST = "Autocast rounds the float32 {}: compute that under torch.autocast(..., enabled=False)."
_OVERFLOWS = "It overflows: compute the scores and softmax in float32."


def agrees(
    harness: Harness,
    cases: Iterable[Case],
    parts: Parts = "all",
    *,
    optional: bool = False,
    only_warn: bool = False,
    if_not_finite: str = "",
    if_crashed: str = "",
) -> Outcome:
    """The first failure among the cases, or else the first warning, or else the largest error.

    Args:
        optional: A crash counts as a refusal.
        only_warn: The cases are so hard that a wrong result is no fault.
        if_not_finite, if_crashed: The likely cause of a NaN that no known mistake explains, and of a crash.
    """
    errors: list[float] = []
    refused: list[tuple[str, Exception]] = []
    warning = None
    for label, call, strided in cases:
        is_half = call.value.dtype in HALF
        try:
            runner = replace(harness.runner(call), strided=strided)
            found = judge(runner, call, parts=parts, may_round=harness.rounds or is_half, lazy=True)
        except WrongKernelError:
            raise
        except Exception as error:
            # Nothing says what a variant should do at a shape that its site may never have.
            is_foreign = harness.variant and bool(options_of(call) & {"other shapes", "enable_gqa"})
            if (
                isinstance(error, REFUSALS)
                or is_foreign
                or (optional and not isinstance(error, WrongShapeError))
            ):
                refused.append((label, error))
                continue
            failure = crash(error)
            return failure._replace(detail=f"With {label}: {failure.detail} {if_crashed}".strip())

        # The `output` check has warned already of a backend that rounds in float32.
        is_known = found.verdict == Verdict.COARSER_ROUNDING and harness.rounds and not is_half
        if found.verdict == Verdict.WITHIN_BUDGET or is_known:
            if call.key.shape[-2] > 1:  # one key has no query gradient to be relative to
                errors.append(found.culprit.error)
        elif (outcome := _graded(runner, found, label, only_warn, if_not_finite)).grade == Grade.FAIL:
            return outcome
        else:
            warning = warning or outcome

    if warning or not errors:
        return warning or refusal(refused[0][1])
    labels = ", ".join(label for label, error in refused if not isinstance(error, Skipped))
    return Outcome(Grade.PASS, f"error {max(errors):.0e}" + (f"; refuses {labels}" if labels else ""))


def _graded(runner: Runner, found: Judgement, label: str, only_warn: bool, if_not_finite: str) -> Outcome:
    """A result beyond the budget as a warning or a failure, with its likely cause."""
    (part, error, used), dtype = found.culprit, found.oracle.call.value.dtype
    against_itself = runner.yardstick == "itself"
    symptom = f"is off by {error:.1e}, {used:,.1f} times the rounding budget"
    if found.verdict == Verdict.NOT_FINITE:
        grade, symptom = Grade.WARN if only_warn or against_itself else Grade.FAIL, "is not finite"
        cause = Cause(_OVERFLOWS) if only_warn else explain(runner, found) or Cause(if_not_finite)
    elif found.verdict == Verdict.COARSER_ROUNDING or only_warn:
        rounds = "It loses precision." if against_itself else _ROUNDS
        grade, cause = Grade.WARN, Cause(_ROUNDS_IN_HALF if dtype in HALF else rounds)
    elif against_itself:
        grade, cause = Grade.FAIL, Cause(f"It computes something else in {dtype}.")
    else:
        grade, cause = Grade.FAIL, explain(runner, found) or Cause()
    if operations := rounded_by_autocast(runner, found):
        cause = Cause(_AUTOCAST.format(operations.replace("{", "{{").replace("}", "}}")))
    detail = f"{cause} With {label}, the {runner.describe(part)} {symptom}.".strip()
    return Outcome(grade, detail, cause if cause.wording else (label, part, found.verdict))


def softmax_axis(harness: Harness, cases: Cases) -> Outcome:
    """The softmax runs over the keys: the one slip in a formula that shows without a reference."""
    call = cases.call()
    return _outcome_of(wrong_softmax_axis(attention_weights(harness.runner(call), call)))


def dropout(harness: Harness, cases: Cases) -> Outcome:
    heads, width = cases.heads or 4, cases.width or 64
    return _outcome_of(wrong_dropout(harness, cases.noise(0), heads, width, rounds=harness.rounds))


def output_dtype(harness: Harness, cases: Cases) -> Outcome:
    if (returned := harness(cases.call()).dtype) != cases.dtype:
        return _warning(f"It returns {returned}. Cast the output back to the input's dtype.")
    return _PASSED


def repeatable(harness: Harness, cases: Cases) -> Outcome:
    call = cases.call(tokens=64)
    first, second = (harness.runner(call).differentiate(call, seed=seed)["output"] for seed in range(2))
    if _same(first.nan_to_num(), second.nan_to_num()):
        return _PASSED
    return _failure("Two calls give different outputs: dropout or noise is applied although dropout_p is 0.")


def inputs_untouched(harness: Harness, cases: Cases) -> Outcome:
    for call in _accepted(harness, cases.call(), *_padded_calls(cases)):
        copies = call.cloned()
        with torch.no_grad():
            harness(copies)
        for name, before, after in zip(Call._fields, call, copies, strict=True):
            if isinstance(before, Tensor) and not torch.equal(before, after):  # type: ignore[arg-type]
                return _failure(f"It changes its input `{name}` in place. Write x = x * y, not x *= y.")
    return _PASSED


def backward_matches_forward(harness: Harness, cases: Cases) -> Outcome:
    """Each gradient predicts the slope that finite differences measure."""
    if cases.dtype in HALF:
        return Outcome(Grade.UNSUPPORTED, "Finite differences need float32 or float64.")
    options: list[dict[str, Any]] = [{}, {"attn_mask": cases.padding(16)}, {"dropout_p": 0.25}]
    options.append({"attn_mask": cases.noise(*[cases.tokens or 16] * 2).requires_grad_()})
    idle: list[str] = []
    for call in _accepted(harness, *(cases.call(2, 2, 16, 16, **option) for option in options)):
        move_parameters(own := harness.runner(call).copy())
        results, is_plain = own.differentiate(call), not call.needed_options()
        if is_plain and not _is_finite(results):
            return _failure("The output or a gradient is not finite on ordinary input.")
        if not _same(results["output"], own.differentiate(call)["output"]):
            continue  # randomness that a seed does not reach cannot be differenced
        if not any(results[part].any() for part in results if part != "output"):
            return _failure("No input gets a gradient: the output is detached.")
        if fault := wrong_gradient(own, call, random_upstream(call)) or wrong_side_output(own, call):
            return _outcome_of(fault)
        if is_plain:
            gradients = [results, *(found for _, found in side_results(own, call).values())]
            idle = [part for part in own.parameters() if not any(found[part].any() for found in gradients)]
    return _warning(f"The {idle[0]} has no effect, so it cannot learn.") if idle else _PASSED


def masked_keys_have_no_influence(harness: Harness, cases: Cases) -> Outcome:
    """Not on other tokens, that is: a padded token's own output may depend on it, as in a whole module."""
    hidden = ~cases.padding().mT  # (2, 1, S, 1)
    for call in list(_accepted(harness, *_padded_calls(cases))):
        key, value = (torch.where(hidden, 5 * cases.noise(*given.shape), given) for given in call[1:3])
        upstream, changed = random_upstream(call) * ~hidden, call._replace(key=key, value=value)
        before, after = (harness.differentiate(each, upstream) for each in (call, changed))
        blocked = "tokens" if harness.is_whole_module else "keys and values"
        if not _same(after["output"] * ~hidden, before["output"] * ~hidden):
            return _failure(f"Changing the {blocked} that the mask blocks changes the output.")
        if not all(_same(before[part] * ~hidden, before[part]) for part in {"key", "value"} & before.keys()):
            return _failure(f"The {blocked} that the mask blocks receive gradient.")
    return _PASSED


def images_do_not_mix(harness: Harness, cases: Cases) -> Outcome:
    for call in _accepted(harness, cases.call(), *_padded_calls(cases)):
        before = (runner := harness.runner(call)).differentiate(call)
        for changed, watched in ((0, 1), (1, 0)):
            other, upstream = call.cloned(), random_upstream(call)
            for tensor in (*other[:3], upstream):
                tensor[changed] = 2 * cases.noise(*tensor.shape[1:])
            if other.attn_mask is not None:
                other.attn_mask[changed] = other.attn_mask[changed].flip(-1)
            after = harness.differentiate(other, upstream)
            for part in ("output", *runner.operands):
                if not _same(after[part][watched].nan_to_num(), before[part][watched].nan_to_num()):
                    return _failure(
                        f"Changing one image of a batch changes another's {runner.describe(part)}."
                    )
    return _PASSED


def fully_masked_rows(harness: Harness, cases: Cases) -> Outcome:
    valid = cases.padding()
    for call in _accepted(harness, *_padded_calls(cases, valid & valid.mT), refusals=Exception):
        results = harness.differentiate(call)
        if not results["output"].isfinite().all():
            return _warning("A fully masked row gives NaN, which spreads to the key and value gradients.")
        if not _is_finite(results):
            return _warning(
                "A fully masked row gives NaN gradients behind a finite output: it is repaired after the "
                "softmax. Repair it before, as vitmask.masked_softmax does."
            )
        # A row that attends to nothing may still hold a bias or its own value, but not what others have.
        changed = call._replace(value=torch.where(valid.mT, -2 * call.value, call.value))
        empty = results["output"] * ~valid.mT
        if empty.any() and not (
            harness.variant and _same(harness.differentiate(changed)["output"] * ~valid.mT, empty)
        ):
            return _warning("A fully masked row attends to the keys it may not see, and is not zero.")
    return _PASSED


def nan_in_padding(harness: Harness, cases: Cases) -> Outcome:
    for call in _accepted(harness, *_padded_calls(cases), refusals=Exception):
        key, value = (given.masked_fill(~cases.padding().mT, torch.nan) for given in call[1:3])
        results = harness.differentiate(call._replace(key=key, value=value))
        if harness.is_whole_module:  # the padding is in its queries too, and so in its weights' gradients
            results = {"output": results["output"].masked_fill(~cases.padding().mT, 0)}
        if not _is_finite(results):
            return _warning("NaN in masked keys or values leaks into the results.")
    return _PASSED


def real_nan_shows(harness: Harness, cases: Cases) -> Outcome:
    for name in harness.runner(cases.call()).operands:
        call = cases.call()
        getattr(call, name)[0, 0, 3] = torch.nan
        if not harness.differentiate(call)["output"].isnan().any():
            return _warning(f"A NaN in a {name} that is attended to is hidden, so a broken run looks well.")
    return _PASSED


def mask_changed_after_forward(harness: Harness, cases: Cases) -> Outcome:
    def overwrite(call: Call) -> None:
        assert call.attn_mask is not None
        call.attn_mask.fill_(1)

    when = "if the mask is updated in place after forward. Clone the mask."
    for call in _accepted(harness, *_padded_calls(cases), refusals=Exception):
        expected = harness.differentiate(call)
        try:
            results = harness.runner(call).differentiate(call, after_forward=overwrite)
        except RuntimeError:
            return _warning(f"Backward raises {when}")
        if not all(_same(results[part].nan_to_num(), expected[part].nan_to_num()) for part in results):
            return _warning(f"Gradients change {when}")
    return _PASSED


def very_negative_bias(harness: Harness, cases: Cases) -> Outcome:
    """The output is linear in the values, so <upstream, output> equals <value gradient, value>."""
    bias = cases.noise(cases.length, cases.length)
    bias[: cases.length // 2] = max(-1e9, torch.finfo(cases.dtype).min / 2)
    call = cases.call(attn_mask=bias)
    call, upstream = call._replace(value=call.value.abs()), random_upstream(call).abs()
    results = harness.differentiate(call, upstream)
    ratio = (results["value"].double() * call.value).sum() / (results["output"].double() * upstream).sum()
    if abs(ratio - 1) < 0.02:
        return _PASSED
    return _warning(f"With rows of -1e9, the value gradient is {ratio:.3g} times what forward implies.")


def shared_offsets(harness: Harness, cases: Cases) -> Outcome:
    """No gradient is lost when the keys share one large offset and the values another."""
    call = cases.with_offsets()
    found = judge(harness.runner(call), call)
    if not (gradient := found.gradient_error()).is_lost:
        return Outcome(Grade.PASS, f"error {gradient.error:.0e}")
    better = found.better_backend(harness.device)
    return _warning(
        f"It loses precision: when the keys share an offset and the values another, its {gradient.part} "
        f"gradient is off by {gradient.error:.0%}."
        + (f" That of {better[0]} is off by {better[1]:.1%}." if better else "")
    )


def _failure(detail: str) -> Outcome:
    return Outcome(Grade.FAIL, detail)


def _warning(detail: str) -> Outcome:
    return Outcome(Grade.WARN, detail)


def _outcome_of(fault: Fault | None) -> Outcome:
    return _PASSED if fault is None else Outcome(Grade.FAIL, fault.sentence, fault.kind)


def _same(first: Tensor, second: Tensor) -> bool:
    """Whether two results of one backend are equal up to rounding. It is never true of a NaN."""
    tolerance = 2e-2 if first.dtype in HALF else 1e-5
    return bool((first.double() - second.double()).norm() <= tolerance * second.double().norm())


def _is_finite(results: Results) -> bool:
    return all(result.isfinite().all() for result in results.values())


def _padded_calls(cases: Cases, allowed: Tensor | None = None) -> list[Call]:
    """A call with padding as a boolean mask, and one with it as a float mask."""
    allowed = cases.padding() if allowed is None else allowed
    return [cases.call(attn_mask=mask) for mask in (allowed, cases.as_bias(allowed))]


def _accepted(harness: Harness, *calls: Call, refusals: Any = REFUSALS) -> Iterator[Call]:
    """The calls whose options the backend takes. Its first refusal is raised if it takes none."""
    refused = []
    for call in calls:
        try:
            harness.differentiate(call)
        except refusals as error:
            if not call.needed_options():
                raise
            refused.append(error)
        else:
            yield call
    if len(refused) == len(calls):
        raise refused[0]
