from vitmask.distributed.cluster import find_launcher as find_launcher  # FORWARD
