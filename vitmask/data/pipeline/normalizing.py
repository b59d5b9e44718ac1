from vitmask.data.batches import Images as Images  # FORWARD
from vitmask.data.batches import Labels as Labels  # FORWARD
from vitmask.data.batches import MixedLabels as MixedLabels  # FORWARD
from vitmask.data.batches import Patches as Patches  # FORWARD
