"""How many CPU cores this process may use, and how many of them are its own."""

import os
import sys

from vitmask.distributed.launchers import tasks_per_node


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def cores_of_rank(ranks_per_node: int) -> int:
    """One rank's cores. srun gives each task its own; ranks that one task or shell starts share theirs."""
    cores, tasks = usable_cores(), tasks_per_node()
    if tasks > 1:  # where SLURM does not bind tasks, each can see the cores of all
        even_share = int(os.environ.get("SLURM_CPUS_ON_NODE", cores)) // tasks
        cores = min(cores, int(os.environ.get("SLURM_CPUS_PER_TASK", even_share)))
    return max(1, cores // max(1, ranks_per_node // tasks))
