from vitmask.targets import import_and_freeze as import_for_good  # FORWARD
