"""The cores and memory that a machine or container allows, and each rank's or parallel job's share."""

import math
import os
import shutil
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from vitmask.distributed.cluster import srun_tasks_per_node
from vitmask.settings import TrainerSettings

_CGROUP, _SHARED_MEMORY = Path("/sys/fs/cgroup"), Path("/dev/shm")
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
    return max(1, cores // max(1, ranks_per_node // tasks))


def core_quota() -> float:
    """A container's limit on CPU time, in cores. It shows all the host's cores regardless."""
    with suppress(OSError, ValueError):  # no cgroup v2, or "max"
        quota, period = map(int, (_CGROUP / "cpu.max").read_text().split())
        return quota / period
    return math.inf


def memory_limit() -> float:
    """A container's limit on memory, in bytes."""
    with suppress(OSError, ValueError):
        return int((_CGROUP / "memory.max").read_text())
    return math.inf


def shared_memory_limit() -> float:
    """The size of /dev/shm, where loader workers hand their batches over. Docker's default is 64 MB."""
    return shutil.disk_usage(_SHARED_MEMORY).total if _SHARED_MEMORY.is_dir() else math.inf


@dataclass(frozen=True)
class Slot:
    """The cores and GPUs of one of the jobs that run side by side."""

    cores: tuple[int, ...]
    gpus: tuple[str, ...]  # as CUDA_VISIBLE_DEVICES names them; empty on CPUs
    threads: int  # fewer than its cores where a container limits its CPU time

    def __str__(self) -> str:
        count, kind = (len(self.gpus), "GPU") if self.gpus else (self.threads, "core")
        return f"{count} {kind}{'s' * (count > 1)}"

    def enter(self) -> None:
        """Confine this process, and all that it starts, to the slot. CUDA must not have started in it."""
        if sys.platform == "linux":
            os.sched_setaffinity(0, self.cores)
        threads = min(self.threads, torch.get_num_threads())
        torch.set_num_threads(threads)
        os.environ["OMP_NUM_THREADS"] = str(threads)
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
    share, threads = len(cores) // count, max(1, allowed_cores // count)
    return [
        Slot(tuple(cores[place * share :][:share]), tuple(gpus[place * devices :][:devices]), threads)
        for place in range(count)
    ]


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
