"""Evidence about a computation: comparisons with float64, and what went wrong with gradients."""

from vitmask.numerics.check import check_attention
from vitmask.numerics.findings import CheckReport, Finding, Grade
from vitmask.numerics.gradients import GradientReport, gradient_report

__all__ = ["CheckReport", "Finding", "Grade", "GradientReport", "check_attention", "gradient_report"]
