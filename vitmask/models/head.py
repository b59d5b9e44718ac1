from vitmask.models.loading import Head as Head  # FORWARD
from vitmask.models.loading import choose_head as choose_head  # FORWARD
