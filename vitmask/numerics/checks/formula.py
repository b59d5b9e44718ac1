"""Checks that a function computes what it should, softmax attention or its reference, and how exactly."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from vitmask.attention.adapter import Adapter
from vitmask.errors import UnsupportedArgumentError
from vitmask.numerics.attention_weights import attention_weights, wrong_softmax_axis
from vitmask.numerics.checks.cases import Case, Cases
from vitmask.numerics.checks.causes import explain
from vitmask.numerics.checks.harness import Skipped
from vitmask.numerics.checks.report import Grade
from vitmask.numerics.differentiate import WrongShapeError, differentiate, random_upstream
from vitmask.numerics.oracle import worst
from vitmask.numerics.variant_oracle import oracle_for

Outcome = tuple[Grade, str]

# How code says "I do not do that" on purpose. vitmask's own refusals are ValueErrors.
REFUSALS = (NotImplementedError, AssertionError, ValueError)
_NOT_ROUNDING = 10  # this many budgets on ordinary input is a fault even in half precision


def describe(error: Exception) -> str:
    if isinstance(error, UnsupportedArgumentError):
        return "It does not take that argument."
    first_line = (str(error).strip().splitlines() or [""])[0]
    return (
        first_line
        if isinstance(error, WrongShapeError | Skipped)
        else f"{type(error).__name__}: {first_line}"
    )


def refusal(error: Exception) -> Outcome:
    return Grade.SKIPPED if isinstance(error, Skipped) else Grade.UNSUPPORTED, describe(error)


def agrees(
    backend: Adapter,
    cases: Iterable[Case],
    *,
    parts: str = "all",
    optional: bool = False,
    if_not_finite: str = "",
    if_crashed: str = "",
    tolerated: float = 1,
) -> Outcome:
    """Compare "output", "gradients" or "all" with float64 on each case.

    A crash is a failure, unless the cases are `optional`. Up to `tolerated` budgets is only a warning.
    """
    largest, refused, warning = None, [], None
    # Whatever sets a function apart from itself in float64 is precision.
    against_itself = backend.variant and backend.reference is None
    tolerated = torch.inf if against_itself else tolerated
    for case in cases:
        upstream = random_upstream(case.call)
        try:
            torch.manual_seed(0)
            results = differentiate(backend, case.call, upstream, _strided if case.strided else torch.clone)
            oracle = oracle_for(backend, case.call, upstream)
        except Exception as error:
            if isinstance(error, REFUSALS) or (optional and not isinstance(error, WrongShapeError)):
                refused.append((case.label, error))
                continue
            return Grade.FAIL, f"With {case.label}: {describe(error)} {if_crashed}".strip()

        output, *gradients = oracle.judge(results, case.call.query.dtype)
        judged = {"output": [output], "gradients": gradients, "all": [output, *gradients]}[parts]
        wrong = output if output in judged and output.budget_used > 1 else worst(judged)
        if wrong.budget_used <= 1:
            if case.call.key.shape[-2] > 1:  # one key has no query gradient to be relative to
                largest = max(largest or 0, wrong.error)
            continue
        if wrong.error == torch.inf:
            symptom, cause = "is not finite", explain(oracle, results, wrong) or if_not_finite
        else:
            symptom = f"is off by {wrong.error:.1e}, {wrong.budget_used:,.1f} times the rounding budget"
            is_fault = wrong.budget_used > min(tolerated, 100) and not against_itself
            cause = (is_fault and explain(oracle, results, wrong)) or ""
        detail = f"{cause} With {case.label}, the {wrong.subject} {symptom}.".strip()
        if wrong.budget_used > tolerated:
            return Grade.FAIL, detail
        warning = warning or detail

    if warning:
        return Grade.WARN, warning
    if largest is None:
        return refusal(refused[0][1])
    labels = [label for label, error in refused if not isinstance(error, Skipped)]
    return Grade.PASS, f"error {largest:.0e}" + (f"; refuses {', '.join(labels)}" if labels else "")


def half_precision(backend: Adapter, cases: Cases) -> Outcome:
    plain, padded = cases.half_precision()
    grade, detail = agrees(backend, [plain], optional=True, tolerated=_NOT_ROUNDING)
    if grade not in (Grade.PASS, Grade.WARN):
        return grade, detail
    fill = "A fill value such as -1e9 overflows float16: use -inf." if cases.dtype == torch.float16 else ""
    masked = agrees(backend, [padded], if_not_finite=fill, if_crashed=fill, tolerated=_NOT_ROUNDING)
    if masked[0] == Grade.FAIL:
        return masked
    stressed = agrees(backend, cases.half_precision_stress(), optional=True, tolerated=torch.inf)
    for other_grade, other_detail in (stressed, masked, (grade, detail)):
        if other_grade in (Grade.WARN, Grade.FAIL):
            problem = "overflows" if "not finite" in other_detail else "loses precision"
            return Grade.WARN, f"It {problem}: compute the scores and softmax in float32. {other_detail}"
    returned = backend(plain.call).dtype
    if returned != cases.dtype:
        return Grade.WARN, f"It returns {returned}. Cast the output back to the input's dtype."
    return grade, detail


def dropout(backend: Adapter, cases: Cases, rate: float = 0.25) -> Outcome:
    """With two identity matrices side by side as values, the output shows the weights twice."""
    heads = cases.heads or 4
    call = replace(cases, tokens=None).call(max(2, 16 // heads), heads, tokens=32, width=64)
    identity = torch.eye(32, dtype=cases.dtype, device=cases.device).repeat(len(call.query), heads, 1, 2)
    weights = backend(call._replace(value=identity.clone())).double()
    dropped, again = (
        backend(call._replace(value=identity.clone(), dropout_p=rate)).double() for _ in range(2)
    )
    kept = dropped != 0
    share = 1 - kept.double().mean().item()
    if abs(share - rate) > 0.02:  # six standard deviations
        return Grade.FAIL, f"With dropout_p={rate}, {share:.0%} of the weights are dropped."
    if not torch.equal(*kept.chunk(2, dim=-1)):
        return Grade.FAIL, "Dropout is applied to the output or the values, not to the weights."
    factors = dropped[kept] / weights[kept] * (1 - rate)
    if (factors - 1).abs().max() > max(1e-4, 4 * torch.finfo(cases.dtype).eps):
        return (
            Grade.FAIL,
            "Dropout is not rescaled as it should be: divide the kept weights by 1 - dropout_p.",
        )
    if torch.equal(kept, again != 0) or any(
        torch.equal(*kept.transpose(0, axis)[:2]) for axis in range(3) if kept.shape[axis] > 1
    ):
        return Grade.FAIL, "Dropout repeats its pattern across calls, images, heads or queries."
    return Grade.PASS, ""


def softmax_axis(backend: Adapter, cases: Cases) -> Outcome:
    """The one slip in a formula that shows without a reference."""
    call = cases.call()
    problem = wrong_softmax_axis(attention_weights(backend.for_call(call), call))
    return (Grade.FAIL, problem) if problem else (Grade.PASS, "")


def _strided(tensor: Tensor) -> Tensor:
    """The same values as a view into a (B, N, 2, H, E) buffer."""
    return torch.stack([tensor.transpose(1, 2)] * 2, dim=2)[:, :, 0].transpose(1, 2)
