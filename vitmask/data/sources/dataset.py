from vitmask.data.dataset import Dataset as Dataset  # FORWARD
from vitmask.data.dataset import Split as Split  # FORWARD
from vitmask.data.decoding import UnreadableImageError as UnreadableImageError  # FORWARD
