from vitmask.numerics.runner import first_call as first_call  # FORWARD
