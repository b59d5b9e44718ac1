from vitmask.recording.watch import watch as watch  # FORWARD
