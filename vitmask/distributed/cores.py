from vitmask.distributed.resources import cores_of_rank as cores_of_rank  # FORWARD
from vitmask.distributed.resources import usable_cores as usable_cores  # FORWARD
