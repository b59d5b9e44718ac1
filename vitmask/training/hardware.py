"""Which devices and precision a job gets, and this process's place among its ranks."""

import os
from dataclasses import dataclass

import torch

from vitmask.errors import ConfigError
from vitmask.settings import Settings, TrainerSettings

_DTYPES = {"32": torch.float32, "bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


@dataclass(frozen=True)
class Seat:
    rank: int = 0
    local_rank: int = 0
    rendezvous: str = ""  # an address for torch.distributed; empty for a lone process


@dataclass(frozen=True)
class Launcher:
    """torchrun, srun or submitit, which has started every rank already."""

    name: str
    seat: Seat
    world: int
    per_node: int


@dataclass(frozen=True)
class Hardware:
    gpus: tuple[int, ...]  # on each node; empty on CPUs
    per_node: int
    nodes: int
    precision: str

    @property
    def world(self) -> int:
        return self.per_node * self.nodes

    @property
    def dtype(self) -> torch.dtype:
        return _DTYPES[self.precision]

    def summary(self) -> str:
        kind = "GPU" if self.gpus else "CPU rank"
        devices = f"{self.world} {kind}s" if self.world > 1 else "1 GPU" if self.gpus else "the CPU"
        nodes = f" across {self.nodes} nodes" if self.nodes > 1 else ""
        return f"{'float32' if self.precision == '32' else self.precision} on {devices}{nodes}"

    def device(self, seat: Seat) -> torch.device:
        return torch.device("cuda", self.gpus[seat.local_rank]) if self.gpus else torch.device("cpu")


def find_launcher() -> Launcher | None:
    env = os.environ
    if {"RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR"} <= env.keys():
        seat, world = Seat(int(env["RANK"]), int(env["LOCAL_RANK"]), "env://"), int(env["WORLD_SIZE"])
        return Launcher("torchrun", seat, world, int(env.get("LOCAL_WORLD_SIZE", world)))
    # A batch script has SLURM_NTASKS too, but only srun sets the step's count.
    if (world := int(env.get("SLURM_STEP_NUM_TASKS", 1))) > 1:
        from lightning.pytorch.plugins.environments import SLURMEnvironment

        slurm = SLURMEnvironment()
        seat = Seat(slurm.global_rank(), slurm.local_rank(), f"tcp://{slurm.main_address}:{slurm.main_port}")
        return Launcher("srun", seat, world, world // int(env["SLURM_STEP_NUM_NODES"]))
    if int(env.get("SUBMITIT_LOCAL_NTASKS", 1)) > 1:
        raise ConfigError("With submitit_local, leave tasks_per_node at 1 and set trainer.devices.")
    return None


def find_hardware(trainer: TrainerSettings, launcher: Launcher | None) -> Hardware:
    available = 0 if trainer.accelerator == "cpu" else torch.cuda.device_count()
    if not available and (trainer.accelerator in ("gpu", "cuda") or isinstance(trainer.devices, list)):
        raise ConfigError(
            "A GPU was asked for, but torch finds none. Check nvidia-smi and CUDA_VISIBLE_DEVICES, "
            "or train on the CPU with trainer.accelerator=cpu and a number for trainer.devices."
        )
    if isinstance(trainer.devices, list):
        ids = trainer.devices
    elif isinstance(trainer.devices, int) and trainer.devices > 0:
        ids = list(range(trainer.devices))
    else:
        ids = list(
            range(launcher.per_node if launcher else 1 if trainer.devices is None else max(available, 1))
        )
    if available and (max(ids) >= available or len(set(ids)) < len(ids)):
        raise ConfigError(
            f"The job needs the GPUs {ids}, and torch finds {available}. Lower trainer.devices, or check "
            "CUDA_VISIBLE_DEVICES: every rank must see all the GPUs of its node."
        )
    nodes = trainer.num_nodes or (launcher.world // launcher.per_node if launcher else 1)
    if launcher is None and nodes > 1:
        raise ConfigError(
            f"trainer.num_nodes={nodes} needs torchrun or srun to start the ranks on each node."
        )
    if launcher and (len(ids) != launcher.per_node or len(ids) * nodes != launcher.world):
        raise ConfigError(
            f"{launcher.name} started {launcher.world} ranks, {launcher.per_node} on this node, but the "
            f"config asks for trainer.devices={len(ids)} on trainer.num_nodes={nodes}. "
            "Make them agree, or leave both out."
        )
    gpus = tuple(ids) if available else ()
    if trainer.tf32 and not gpus:
        raise ConfigError("trainer.tf32=true is for GPUs, and this job runs on the CPU. Leave it out.")
    return Hardware(gpus, len(ids), nodes, _precision(trainer.precision, gpus))


def require_even_split(settings: Settings, hardware: Hardware) -> None:
    size, accumulate = settings.data.batch_size, settings.trainer.accumulate_grad_batches
    if size % (parts := hardware.world * accumulate):
        sizes = " or ".join(str(n * parts) for n in (size // parts, size // parts + 1) if n)
        raise ConfigError(
            f"data.batch_size={size} does not divide among {hardware.world} device(s) with "
            f"trainer.accumulate_grad_batches={accumulate}. Use a multiple of {parts}, such as {sizes}."
        )


def _precision(asked: str, gpus: tuple[int, ...]) -> str:
    if not gpus or asked not in ("auto", "bf16-mixed"):
        return "32" if asked == "auto" else asked
    if all(torch.cuda.get_device_capability(gpu)[0] >= 8 for gpu in gpus):
        return "bf16-mixed"
    if asked == "auto":
        return "32"
    raise ConfigError("This GPU has no bf16 arithmetic. Use trainer.precision=16-mixed or 32.")
