"""Repeat the checks in another arithmetic: float64, half precision, or half precision under autocast."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from vitmask.numerics.checks.cases import Cases
from vitmask.numerics.checks.formula import Check, Outcome, agrees, outcome_of, output_dtype
from vitmask.numerics.checks.harness import Harness
from vitmask.numerics.checks.report import Grade
from vitmask.numerics.precision import HALF


def repeated(
    harness: Harness, cases: Cases, *, checks: Mapping[str, Check], hazards: Collection[str], autocast: bool
) -> Outcome:
    """The first failure, or else each kind of warning once."""
    cases, harness.autocast = replace(cases, brief=True), autocast
    try:
        ordinary = agrees(harness, cases.half_precision(), optional=True)
        if ordinary[0] not in (Grade.PASS, Grade.WARN):
            return ordinary
        warnings: dict[str, str] = {}
        for grade, detail in (*_outcomes(harness, cases, checks, hazards), ordinary):
            if grade == Grade.FAIL:
                return grade, detail
            if grade == Grade.WARN:
                warnings.setdefault(detail.partition(". With ")[0], detail)
        return (Grade.WARN, " ".join(warnings.values())) if warnings else ordinary
    finally:
        harness.autocast = False


def _outcomes(
    harness: Harness, cases: Cases, checks: Mapping[str, Check], hazards: Collection[str]
) -> Iterator[Outcome]:
    if cases.dtype in HALF:
        yield agrees(harness, cases.half_precision_stress(), optional=True, only_warn=True)
    if harness.autocast:
        grade, detail = agrees(harness, cases.mixed_dtypes())
        yield Grade.WARN if grade == Grade.FAIL else grade, detail
    else:
        yield output_dtype(harness, cases)
    for name, check in checks.items():
        on_crash = Grade.WARN if name in hazards else Grade.FAIL
        yield outcome_of(check, harness, cases.anew(cases.dtype), on_crash)
