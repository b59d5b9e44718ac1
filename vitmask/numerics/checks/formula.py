"""Checks that a function is softmax attention, and how exactly."""

from collections.abc import Iterable

import torch
from torch import Tensor

from vitmask.attention.adapter import Adapter
from vitmask.errors import UnsupportedArgumentError
from vitmask.numerics.checks.cases import Case, Cases
from vitmask.numerics.checks.causes import explain
from vitmask.numerics.checks.report import Grade
from vitmask.numerics.differentiate import WrongShapeError, differentiate, random_upstream
from vitmask.numerics.oracle import Oracle, worst

Outcome = tuple[Grade, str]

# How code says "I do not do that" on purpose. vitmask's own refusals are ValueErrors.
REFUSALS = (NotImplementedError, AssertionError, ValueError)
_NOT_ROUNDING = 10  # this many budgets on ordinary input is a fault even in half precision


def describe(error: Exception) -> str:
    if isinstance(error, UnsupportedArgumentError):
        return "It does not take that argument."
    first_line = (str(error).strip().splitlines() or [""])[0]
    return first_line if isinstance(error, WrongShapeError) else f"{type(error).__name__}: {first_line}"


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
    for case in cases:
        upstream = random_upstream(case.call)
        try:
            results = differentiate(backend, case.call, upstream, _strided if case.strided else torch.clone)
        except Exception as error:
            if isinstance(error, REFUSALS) or (optional and not isinstance(error, WrongShapeError)):
                refused.append((case.label, describe(error)))
                continue
            return Grade.FAIL, f"With {case.label}: {describe(error)} {if_crashed}".strip()

        oracle = Oracle(case.call, upstream)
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
            cause = explain(oracle, results, wrong) or "" if wrong.budget_used > min(tolerated, 100) else ""
        detail = f"{cause} With {case.label}, the {wrong.subject} {symptom}.".strip()
        if wrong.budget_used > tolerated:
            return Grade.FAIL, detail
        warning = warning or detail

    if warning:
        return Grade.WARN, warning
    if largest is None:
        return Grade.UNSUPPORTED, refused[0][1]
    untried = f"; refuses {', '.join(label for label, _ in refused)}" if refused else ""
    return Grade.PASS, f"error {largest:.0e}{untried}"


def half_precision(backend: Adapter, cases: Cases) -> Outcome:
    plain, padded = cases.half_precision()
    grade, detail = agrees(backend, [plain], optional=True, tolerated=_NOT_ROUNDING)
    if grade in (Grade.FAIL, Grade.UNSUPPORTED):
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
    call = cases.call(4, 4, tokens=32, width=64)
    identity = torch.eye(32, dtype=cases.dtype, device=cases.device).repeat(4, 4, 1, 2)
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
    if torch.equal(kept, again != 0) or any(torch.equal(*kept.transpose(0, axis)[:2]) for axis in range(3)):
        return Grade.FAIL, "Dropout repeats its pattern across calls, images, heads or queries."
    return Grade.PASS, ""


def _strided(tensor: Tensor) -> Tensor:
    """The same values as a view into a (B, N, 2, H, E) buffer."""
    return torch.stack([tensor.transpose(1, 2)] * 2, dim=2)[:, :, 0].transpose(1, 2)
