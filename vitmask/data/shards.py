from vitmask.data.packing import pack as pack  # FORWARD
