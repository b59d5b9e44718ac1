from vitmask.data.batches import Order as Order  # FORWARD
from vitmask.data.batches import derive_seed as derive_seed  # FORWARD
