from vitmask.distributed.resources import core_quota as core_quota  # FORWARD
from vitmask.distributed.resources import memory_limit as memory_limit  # FORWARD
from vitmask.distributed.resources import shared_memory_limit as shared_memory_limit  # FORWARD
