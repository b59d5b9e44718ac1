"""Share a machine out among jobs that run side by side."""

import os
import sys
from dataclasses import dataclass

import psutil
import torch

from vitmask.distributed import container
from vitmask.settings import TrainerSettings

_BYTES_PER_CPU_JOB = 2 * 10**9  # what `auto` leaves for each: a small ViT, and the libraries


@dataclass(frozen=True)
class Slot:
    """The cores and GPUs of one job."""

    cores: tuple[int, ...]
    gpus: tuple[str, ...]  # as CUDA_VISIBLE_DEVICES names them; empty on CPUs
    threads: int  # fewer than its cores where a container limits its CPU time

    def __str__(self) -> str:
        count, kind = (len(self.gpus), "GPU") if self.gpus else (self.threads, "core")
        return f"{count} {kind}{'s' * (count > 1)}"

    def enter(self) -> None:
        """Confine this process and all that it starts. CUDA must not have started in it."""
        if sys.platform == "linux":
            os.sched_setaffinity(0, self.cores)
        threads = min(self.threads, torch.get_num_threads())
        torch.set_num_threads(threads)
        os.environ["OMP_NUM_THREADS"] = str(threads)
        if self.gpus:
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(self.gpus)


def find_slots(trainers: list[TrainerSettings], wanted: int | None) -> list[Slot]:
    """Equal slots that each fit any of the jobs. There are `wanted` of them, or all that have room."""
    cores = sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else list(range(os.cpu_count() or 1))
    gpus = [] if all(trainer.accelerator == "cpu" for trainer in trainers) else _visible_gpus()
    devices = max(_devices_of(trainer, len(gpus)) for trainer in trainers)
    count = min(len(gpus or cores) // devices, len(cores), len(trainers))
    allowed_cores = int(min(len(cores), container.core_quota()))
    if wanted is None and not gpus:
        memory = int(min(psutil.virtual_memory().available, container.memory_limit()))
        wanted = min(memory // _BYTES_PER_CPU_JOB, allowed_cores // devices)
    count = max(1, count if wanted is None else min(count, wanted))
    share, threads = len(cores) // count, max(1, allowed_cores // count)
    return [
        Slot(tuple(cores[place * share :][:share]), tuple(gpus[place * devices :][:devices]), threads)
        for place in range(count)
    ]


def _visible_gpus() -> list[str]:
    count, named = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return (named.split(",") if named else list(map(str, range(count))))[:count]


def _devices_of(trainer: TrainerSettings, gpus: int) -> int:
    """A job that names its GPUs, or asks for all of them, takes the machine."""
    if trainer.devices is None:
        return 1
    return trainer.devices if isinstance(trainer.devices, int) and trainer.devices > 0 else max(gpus, 1)
