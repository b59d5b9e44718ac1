from vitmask.runs.maps import write_maps as write_maps  # FORWARD
