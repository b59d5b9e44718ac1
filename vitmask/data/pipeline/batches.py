from vitmask.data.batches import FILLER as FILLER  # FORWARD
from vitmask.data.batches import Batches as Batches  # FORWARD
