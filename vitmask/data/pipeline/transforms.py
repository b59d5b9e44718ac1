from vitmask.data.transforms import Patching as Patching  # FORWARD
from vitmask.data.transforms import Transform as Transform  # FORWARD
