from vitmask.data.transforms import Preprocessing as Preprocessing  # FORWARD
from vitmask.data.transforms import choose_preprocessing as choose_preprocessing  # FORWARD
