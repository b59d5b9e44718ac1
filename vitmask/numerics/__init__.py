"""Evidence about a computation: comparisons with float64, and what went wrong with gradients."""

import sys

from vitmask.numerics.checks import report
from vitmask.numerics.checks.report import CheckReport, Finding, Grade
from vitmask.numerics.checks.suite import check_attention
from vitmask.numerics.gradients import GradientReport, gradient_report

__all__ = ["CheckReport", "Finding", "Grade", "GradientReport", "check_attention", "gradient_report"]

sys.modules["vitmask.numerics.findings"] = report  # where a report pickled by vitmask 0.1 looks for its class
