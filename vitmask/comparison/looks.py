from vitmask.comparison.outcomes import add_look as add_look  # FORWARD
from vitmask.comparison.outcomes import read_looks as read_looks  # FORWARD
