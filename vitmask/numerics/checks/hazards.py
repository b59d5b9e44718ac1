"""Checks for inputs on which the right formula can still ruin a run. They warn, and never fail."""

import torch
from torch import Tensor

from vitmask.attention.adapter import Adapter
from vitmask.attention.call import Call
from vitmask.numerics.checks.cases import Cases
from vitmask.numerics.checks.formula import Outcome
from vitmask.numerics.checks.invariants import same
from vitmask.numerics.checks.report import Grade
from vitmask.numerics.differentiate import differentiate, random_upstream, run_seeded
from vitmask.numerics.lost_gradient import LOST, better_backend, largest_gradient_error
from vitmask.numerics.oracle import Oracle
from vitmask.numerics.precision import reseed
from vitmask.numerics.subject import device_of


def fully_masked_rows(backend: Adapter, cases: Cases) -> Outcome:
    valid = cases.padding()
    for mask in _in_accepted_forms(backend, cases, valid & valid.mT):
        results = run_seeded(backend, cases.call(attn_mask=mask))
        if not results["output"].isfinite().all():
            return Grade.WARN, "A fully masked row gives NaN, which spreads to the key and value gradients."
        if not all(result.isfinite().all() for result in results.values()):
            return Grade.WARN, (
                "A fully masked row gives NaN gradients behind a finite output: it is repaired after the "
                "softmax. Repair it before, as vitmask.masked_softmax does."
            )
        if (results["output"] * ~valid.mT).any():
            return Grade.WARN, "A fully masked row attends to the keys it may not see, and is not zero."
    return Grade.PASS, ""


def nan_in_padding(backend: Adapter, cases: Cases) -> Outcome:
    hidden = ~cases.padding().mT
    for mask in _in_accepted_forms(backend, cases, cases.padding()):
        call = cases.call(attn_mask=mask)
        dirty = call._replace(
            key=call.key.masked_fill(hidden, torch.nan), value=call.value.masked_fill(hidden, torch.nan)
        )
        if not all(result.isfinite().all() for result in run_seeded(backend, dirty).values()):
            return Grade.WARN, "NaN in masked keys or values leaks into the results."
    return Grade.PASS, ""


def real_nan_shows(backend: Adapter, cases: Cases) -> Outcome:
    for name in ("query", "key", "value"):
        call = cases.call()
        getattr(call, name)[0, 0, 3] = torch.nan
        if not run_seeded(backend, call)["output"].isnan().any():
            return Grade.WARN, f"A NaN in a {name} that is attended to is hidden, so a broken run looks well."
    return Grade.PASS, ""


def mask_changed_after_forward(backend: Adapter, cases: Cases) -> Outcome:
    def then_overwrite(call: Call) -> Tensor:
        output = backend(call)
        assert call.attn_mask is not None
        call.attn_mask.fill_(1)
        return output

    for mask in _in_accepted_forms(backend, cases, cases.padding()):
        call = cases.call(attn_mask=mask)
        expected = run_seeded(backend, call)
        reseed(device_of(backend, call))
        try:
            results = differentiate(then_overwrite, call, random_upstream(call))
        except RuntimeError:
            return (
                Grade.WARN,
                "Backward raises if the mask is updated in place after forward. Clone the mask.",
            )
        if not all(same(results[part].nan_to_num(), expected[part].nan_to_num()) for part in results):
            return (
                Grade.WARN,
                "Gradients change if the mask is updated in place after forward. Clone the mask.",
            )
    return Grade.PASS, ""


def very_negative_bias(backend: Adapter, cases: Cases) -> Outcome:
    """The output is linear in the values, so <upstream, output> must equal <value gradient, value>."""
    bias = cases.noise(cases.length, cases.length)
    bias[: cases.length // 2] = max(-1e9, torch.finfo(cases.dtype).min / 2)
    call = cases.call(attn_mask=bias)
    call = call._replace(value=call.value.abs())
    upstream = random_upstream(call).abs()
    results = run_seeded(backend, call, upstream)
    ratio = (
        (results["value"].double() * call.value).sum() / (results["output"].double() * upstream).sum()
    ).item()
    if abs(ratio - 1) < 0.02:
        return Grade.PASS, ""
    return (
        Grade.WARN,
        f"With rows filled with -1e9, the value gradient is {ratio:.3g} times what forward implies.",
    )


def shared_offsets(backend: Adapter, cases: Cases) -> Outcome:
    """Keys with one large offset and values with another cost a fused kernel its query gradient."""
    call = cases.with_offsets()
    oracle = Oracle(call, random_upstream(call))
    part, error, _ = largest_gradient_error(run_seeded(backend, call), oracle.truth)
    if not error >= LOST:
        return Grade.PASS, f"error {error:.0e}"
    better = better_backend(oracle, device_of(backend, call))
    return Grade.WARN, (
        f"It loses precision: when the keys share an offset and the values another, its {part} gradient is "
        f"off by {error:.0%}." + (f" That of {better[0]} is off by {better[1]:.1%}." if better else "")
    )


def _in_accepted_forms(backend: Adapter, cases: Cases, allowed: Tensor) -> list[Tensor]:
    """The mask as booleans and as floats, whichever of them the function takes."""
    masks, errors = [], []
    for mask in (allowed, cases.as_bias(allowed)):
        try:
            run_seeded(backend, cases.call(attn_mask=mask))
            masks.append(mask)
        except Exception as error:
            errors.append(error)
    if not masks:
        raise errors[0]
    return masks
