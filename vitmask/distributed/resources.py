"""The cores and memory that a machine or container allows, and each rank's or parallel job's share."""

import math
import os
import sys
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from vitmask.distributed.cluster import srun_tasks_per_node
from vitmask.settings import TrainerSettings

_CGROUP, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_CPUS = Path("/sys/devices/system/cpu")
_SIDE_BY_SIDE = "VITMASK_JOBS_SIDE_BY_SIDE"  # tells a job's processes how many jobs share the machine
_BYTES_PER_CPU_JOB = 2 * 10**9  # what sweep.parallel=auto leaves for each: a small ViT, and the libraries


def usable_cores() -> int:
    """How many cores this process may run on."""
    return len(_core_ids())


def cores_of_rank(ranks_per_node: int) -> int:
    """One rank's cores. srun gives each task its own; ranks that one task or shell starts share theirs."""
    cores, tasks = usable_cores(), srun_tasks_per_node()
    if tasks > 1:  # where SLURM does not bind tasks, each can see the cores of all
        even_share = int(os.environ.get("SLURM_CPUS_ON_NODE", cores)) // tasks
        cores = min(cores, int(os.environ.get("SLURM_CPUS_PER_TASK", even_share)))
    return max(1, int(min(cores // max(1, ranks_per_node // tasks), core_quota() / ranks_per_node)))


def limit_threads(ranks_per_node: int = 1) -> None:
    """Keep torch to a rank's cores, unless OMP_NUM_THREADS says otherwise. It sees no container's quota."""
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(min(torch.get_num_threads(), cores_of_rank(ranks_per_node)))


def core_quota() -> float:
    """This job's share of a container's CPU time, in cores. It shows all the host's cores regardless."""
    quotas = _cgroup_values("cpu.max") + _cgroup_values("cpu.cfs_quota_us", "cpu.cfs_period_us")
    return _share(min((quota / period for quota, period in quotas if quota > 0), default=math.inf))


def memory_limit() -> float:
    """This job's share of the machine's memory, or of a container's, in bytes."""
    limits = _cgroup_values("memory.max") + _cgroup_values("memory.limit_in_bytes")
    return _share(min([psutil.virtual_memory().total, *(limit for (limit,) in limits)]))


def _share(amount: float) -> float:
    return amount / int(os.environ.get(_SIDE_BY_SIDE, 1))


def _cgroup_values(*files: str) -> list[list[int]]:
    """The numbers in these files, for each cgroup of v1 or v2 that holds this process and sets them."""
    lines = _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else []
    controller, found = files[0].partition(".")[0], []
    for _, controllers, path in (line.split(":", 2) for line in ("::/", f":{controller}:/", *lines)):
        if controllers and controller not in controllers.split(","):
            continue
        for group in (own := Path(path.lstrip("/")), *own.parents):  # a container sees only some of them
            with suppress(OSError, ValueError):  # no such file, or "max"
                texts = [(_CGROUP / controllers / group / file).read_text() for file in files]
                found.append([int(word) for text in texts for word in text.split()])
    return found


@dataclass(frozen=True)
class Slot:
    """The cores and GPUs of one of the jobs that run side by side."""

    cores: tuple[int, ...]
    gpus: tuple[str, ...]  # as CUDA_VISIBLE_DEVICES names them; empty on CPUs
    threads: int  # fewer than its cores where they are SMT siblings, or a container limits its CPU time
    ranks: int = 1  # that share those threads
    slots: int = 1  # that share the machine

    def __str__(self) -> str:
        count, kind = (len(self.gpus), "GPU") if self.gpus else (self.threads, "core")
        return f"{count} {kind}{'s' * (count > 1)}"

    def enter(self) -> None:
        """Confine this process, and all that it starts, to the slot. CUDA must not have started in it."""
        if sys.platform == "linux":
            os.sched_setaffinity(0, self.cores)
        threads = min(max(1, self.threads // self.ranks), torch.get_num_threads())
        torch.set_num_threads(threads)
        os.environ.update({"OMP_NUM_THREADS": str(threads), _SIDE_BY_SIDE: str(self.slots)})
        if self.gpus:
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(self.gpus)


def find_slots(trainers: list[TrainerSettings], wanted: int | None) -> list[Slot]:
    """Equal slots that each fit any of the jobs. There are `wanted` of them, or all that have room."""
    cores = _core_ids()
    gpus = [] if all(trainer.accelerator == "cpu" for trainer in trainers) else _visible_gpus()
    devices = max(_devices_of(trainer, len(gpus)) for trainer in trainers)
    count = min(len(gpus or cores) // devices, len(cores), len(trainers))
    allowed_cores = int(min(len(cores), core_quota()))
    if wanted is None and not gpus:
        memory = int(min(psutil.virtual_memory().available, memory_limit()))
        wanted = min(memory // _BYTES_PER_CPU_JOB, allowed_cores // devices)
    count = max(1, count if wanted is None else min(count, wanted))
    units = _physical_cores(cores)
    if len(units) < count * devices:  # only then do two jobs share a core
        units = [[core] for siblings in units for core in siblings]
    share = len(units) // count
    threads = max(1, min(share, allowed_cores // count))
    return [
        Slot(
            tuple(core for siblings in units[place * share :][:share] for core in siblings),
            tuple(gpus[place * devices :][:devices]),
            threads,
            ranks=devices,
            slots=count,
        )
        for place in range(count)
    ]


def _physical_cores(cores: list[int]) -> list[list[int]]:
    """The cores as groups of SMT siblings, one NUMA node after the other."""
    groups: dict[tuple[int, str], list[int]] = defaultdict(list)
    for core in cores:
        node = min((int(link.name[4:]) for link in _CPUS.glob(f"cpu{core}/node[0-9]*")), default=0)
        siblings = _CPUS / f"cpu{core}" / "topology" / "thread_siblings_list"
        groups[node, siblings.read_text() if siblings.exists() else str(core)].append(core)
    return [groups[key] for key in sorted(groups, key=lambda key: key[0])]


def _core_ids() -> list[int]:
    return sorted(os.sched_getaffinity(0) if sys.platform == "linux" else range(os.cpu_count() or 1))


def _visible_gpus() -> list[str]:
    count, named = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return (named.split(",") if named else list(map(str, range(count))))[:count]


def _devices_of(trainer: TrainerSettings, gpus: int) -> int:
    """How many devices a job takes. One that names its GPUs, or asks for all of them, takes the machine."""
    if trainer.devices is None:
        return 1
    return trainer.devices if isinstance(trainer.devices, int) and trainer.devices > 0 else max(gpus, 1)
