from vitmask.numerics.checks.suite import check_in_model as check_in_model  # FORWARD
