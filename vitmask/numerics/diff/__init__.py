"""`diff_models`: where a copy of a model departs from the original. `compare` has the steps."""

from vitmask.numerics.diff.compare import diff_models as diff_models  # FORWARD
