from vitmask.distributed.resources import Slot as Slot  # FORWARD
from vitmask.distributed.resources import find_slots as find_slots  # FORWARD
