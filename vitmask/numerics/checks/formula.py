"""Checks that a function computes what it should, softmax attention or its reference, and how exactly."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from vitmask.attention.adapter import Adapter
from vitmask.errors import UnsupportedArgumentError, WrongKernelError
from vitmask.numerics.attention_weights import attention_weights, wrong_softmax_axis
from vitmask.numerics.checks.cases import Case, Cases
from vitmask.numerics.checks.causes import explain
from vitmask.numerics.checks.harness import Harness, Skipped
from vitmask.numerics.checks.report import Grade
from vitmask.numerics.differentiate import WrongShapeError, random_upstream, run_seeded
from vitmask.numerics.oracle import worst
from vitmask.numerics.precision import HALF, reseed
from vitmask.numerics.rounding import is_rounding
from vitmask.numerics.variant_oracle import oracle_for

Outcome = tuple[Grade, str]
Check = Callable[[Harness, Cases], Outcome]

# How code says "I do not do that" on purpose. vitmask's own refusals are ValueErrors.
REFUSALS = (NotImplementedError, AssertionError, ValueError)
_GROSS = 0.5
_ROUNDS = (
    "It loses precision: it computes in fewer bits than its inputs have, as TF32 or a cast to half does."
)
_ROUNDS_IN_HALF = "It loses precision: compute the scores and softmax in float32."
_OVERFLOWS = "It overflows: compute the scores and softmax in float32."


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


def outcome_of(check: Check, harness: Harness, cases: Cases, on_crash: Grade = Grade.FAIL) -> Outcome:
    reseed(harness.device)
    try:
        return check(harness, cases)
    except WrongKernelError:
        raise
    except Exception as error:
        return refusal(error) if isinstance(error, REFUSALS) else (on_crash, describe(error))


def agrees(
    backend: Harness,
    cases: Iterable[Case],
    *,
    parts: str = "all",
    optional: bool = False,
    if_not_finite: str = "",
    if_crashed: str = "",
    only_warn: bool = False,
) -> Outcome:
    """Compare "output", "gradients" or "all" with float64 on each case.

    An error that coarser rounding explains is a warning. A crash fails, unless the cases are `optional`.
    """
    largest, refused, warning = None, [], None
    against_itself = backend.variant and backend.reference is None
    for case in cases:
        upstream, dtype = random_upstream(case.call), case.call.value.dtype
        run = partial(run_seeded, backend, lay_out=_strided if case.strided else torch.clone)
        try:
            results, oracle = run(case.call, upstream), oracle_for(backend, case.call, upstream)
        except WrongKernelError:
            raise
        except Exception as error:
            if isinstance(error, REFUSALS) or (optional and not isinstance(error, WrongShapeError)):
                refused.append((case.label, error))
                continue
            return Grade.FAIL, f"With {case.label}: {describe(error)} {if_crashed}".strip()

        output, *gradients = oracle.judge(results, dtype)
        judged = {"output": [output], "gradients": gradients, "all": [output, *gradients]}[parts]
        wrong = output if output in judged and output.budget_used > 1 else worst(judged)
        if wrong.budget_used <= 1:
            if case.call.key.shape[-2] > 1:  # one key has no query gradient to be relative to
                largest = max(largest or 0, wrong.error)
            continue
        where = f"With {case.label}, the {wrong.subject}"
        if wrong.error == torch.inf:
            cause = _OVERFLOWS if only_warn else explain(oracle, results, wrong) or if_not_finite
            detail = f"{cause} {where} is not finite.".strip()
            if not (only_warn or against_itself):
                return Grade.FAIL, detail
        else:
            symptom = (
                f"{where} is off by {wrong.error:.1e}, {wrong.budget_used:,.1f} times the rounding budget."
            )
            # Against itself only a gross error is a fault: a kink, as in top-k, makes rounding look like one.
            is_suspect = not only_warn and (not against_itself or output.error > _GROSS)
            may_round = backend.rounds or dtype in HALF
            if is_suspect and not is_rounding(backend, run, oracle, results, judged, may_round=may_round):
                cause = (
                    f"It computes something else in {dtype}."
                    if against_itself
                    else explain(oracle, results, wrong) or ""
                )
                return Grade.FAIL, f"{cause} {symptom}".strip()
            if backend.rounds and dtype not in HALF:  # `output` has said so
                largest = max(largest or 0, wrong.error)
                continue
            cause = _ROUNDS_IN_HALF if dtype in HALF else "It loses precision." if against_itself else _ROUNDS
            detail = f"{cause} {symptom}"
        warning = warning or detail

    if warning:
        return Grade.WARN, warning
    if largest is None:
        return refusal(refused[0][1])
    labels = [label for label, error in refused if not isinstance(error, Skipped)]
    return Grade.PASS, f"error {largest:.0e}" + (f"; refuses {', '.join(labels)}" if labels else "")


def output_dtype(backend: Adapter, cases: Cases) -> Outcome:
    if (returned := backend(cases.call()).dtype) != cases.dtype:
        return Grade.WARN, f"It returns {returned}. Cast the output back to the input's dtype."
    return Grade.PASS, ""


def dropout(backend: Adapter, cases: Cases, rate: float = 0.25, *, rounds: bool = False) -> Outcome:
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
    if (factors - 1).abs().max() > max(1e-4, 4 * torch.finfo(torch.bfloat16 if rounds else cases.dtype).eps):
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
