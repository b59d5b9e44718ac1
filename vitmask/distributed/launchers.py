from vitmask.distributed.cluster import refuse_sweep_under_launcher as refuse_sweep_under_launcher  # FORWARD
