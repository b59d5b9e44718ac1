from vitmask.numerics.precision import keeping_modes as keeping_modes  # FORWARD
from vitmask.numerics.runner import capture_calls as capture_calls  # FORWARD
