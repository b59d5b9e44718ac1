"""`diff_models`: where a copy of a model departs from the original."""

from vitmask.numerics.diff.compare import diff_models
from vitmask.numerics.diff.report import Difference, DiffReport

__all__ = ["DiffReport", "Difference", "diff_models"]
