from vitmask.data.decoding import decode as decode  # FORWARD
