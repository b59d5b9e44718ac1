from vitmask.data.factory import SAMPLE_FILE as SAMPLE_FILE  # FORWARD
from vitmask.data.factory import open_sample as open_sample  # FORWARD
