"""`diff_models`: where a copy of a model departs from the original. `compare` has the steps."""
