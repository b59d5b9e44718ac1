"""The check that a backend computes what it should: the judge's verdicts on some cases, as one outcome."""

from collections.abc import Iterable
from dataclasses import replace

import torch

from vitmask.errors import WrongKernelError
from vitmask.numerics.checks.cases import Case
from vitmask.numerics.checks.harness import REFUSALS, Harness, Outcome, Skipped, crash, refusal
from vitmask.numerics.checks.report import Grade
from vitmask.numerics.judge import Judgement, Parts, Verdict, judge
from vitmask.numerics.mistakes import Cause, explain_output, factor_between
from vitmask.numerics.precision import HALF
from vitmask.numerics.runner import WrongShapeError, describe_part

_ROUNDS = (
    "It loses precision: it computes in fewer bits than its inputs have, as TF32 or a cast to half does."
)
_ROUNDS_IN_HALF = "It loses precision: compute the scores and softmax in float32."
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
            found = judge(runner, call, parts=parts, may_round=harness.rounds or is_half)
        except WrongKernelError:
            raise
        except Exception as error:
            if isinstance(error, REFUSALS) or (optional and not isinstance(error, WrongShapeError)):
                refused.append((label, error))
                continue
            failure = crash(error)
            return failure._replace(detail=f"With {label}: {failure.detail} {if_crashed}".strip())

        is_known = (
            found.verdict == Verdict.COARSER_ROUNDING and harness.rounds and not is_half
        )  # from `output`
        if found.verdict == Verdict.WITHIN_BUDGET or is_known:
            if call.key.shape[-2] > 1:  # one key has no query gradient to be relative to
                errors.append(found.culprit.error)
        elif (outcome := _graded(harness, found, label, only_warn, if_not_finite)).grade == Grade.FAIL:
            return outcome
        else:
            warning = warning or outcome

    if warning or not errors:
        return warning or refusal(refused[0][1])
    labels = ", ".join(label for label, error in refused if not isinstance(error, Skipped))
    return Outcome(Grade.PASS, f"error {max(errors):.0e}" + (f"; refuses {labels}" if labels else ""))


def _graded(harness: Harness, found: Judgement, label: str, only_warn: bool, if_not_finite: str) -> Outcome:
    """A result beyond the budget as a warning or a failure, with its likely cause."""
    (part, error, used), dtype = found.culprit, found.oracle.call.value.dtype
    against_itself = harness.yardstick == "itself"
    symptom = f"is off by {error:.1e}, {used:,.1f} times the rounding budget"
    if found.verdict == Verdict.NOT_FINITE:
        grade, symptom = Grade.WARN if only_warn or against_itself else Grade.FAIL, "is not finite"
        cause = Cause(_OVERFLOWS) if only_warn else _cause(harness, found) or Cause(if_not_finite)
    elif found.verdict == Verdict.COARSER_ROUNDING or only_warn:
        grade = Grade.WARN
        cause = Cause(
            _ROUNDS_IN_HALF if dtype in HALF else "It loses precision." if against_itself else _ROUNDS
        )
    elif against_itself:
        grade, cause = Grade.FAIL, Cause(f"It computes something else in {dtype}.")
    else:
        grade, cause = Grade.FAIL, _cause(harness, found) or Cause()
    detail = f"{cause} With {label}, the {describe_part(part)} {symptom}.".strip()
    return Outcome(grade, detail, cause if cause.wording else (label, part, found.verdict))


def _cause(harness: Harness, found: Judgement) -> Cause | None:
    part = found.culprit.part
    actual, truth = found.results[part].double(), found.oracle.truth[part]
    if part == "output" and not harness.variant:
        return explain_output(found.oracle.call.to(torch.float64), actual, truth)
    if not actual.isfinite().all():
        return None
    if part == "output":
        return Cause("It differs from its reference.")
    if not actual.any():
        return Cause(f"No gradient reaches the {part}: a path is detached.")
    if (factor := factor_between(actual, truth, share=0.05)) is not None:
        wrong = f"The backward pass is wrong: the {describe_part(part)} is"
        return Cause(wrong + " {:.6g} times what it should be.", factor)
    return Cause("The output is right, so the backward pass is wrong or part of the path is detached.")
