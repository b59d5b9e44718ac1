"""Evidence about a computation: comparisons with float64, and what went wrong with gradients.

`runner` runs a backend on one call, `oracle` says what is right, `judge` gives the verdict, and `mistakes`
names the cause. `checks` applies them to made-up inputs, `probes` to a model's own, and `diff` to two models.
"""

from vitmask.numerics.checks.report import CheckReport, Finding, Grade
from vitmask.numerics.gradients import GradientReport

__all__ = ["CheckReport", "Finding", "Grade", "GradientReport"]
