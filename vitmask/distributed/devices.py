"""Choose a job's devices and precision, from its settings, its launcher and the machine."""

from dataclasses import dataclass

import torch

from vitmask.distributed._compat import cpu_has_bf16
from vitmask.distributed.cluster import Launcher, RankAddress
from vitmask.errors import ConfigError
from vitmask.settings import TrainerSettings

_DTYPES = {"32": torch.float32, "bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


@dataclass(frozen=True)
class Hardware:
    """The devices and the precision of a job."""

    gpus: tuple[int, ...]  # on each node; empty on CPUs
    per_node: int
    nodes: int
    precision: str
    mps: bool = False  # Apple's GPU

    @property
    def world(self) -> int:
        return self.per_node * self.nodes

    @property
    def dtype(self) -> torch.dtype:
        return _DTYPES[self.precision]

    def summary(self) -> str:
        """Such as `bf16-mixed on 16 GPUs across 2 nodes`."""
        kind = "GPU" if self.gpus else "CPU rank"
        devices = f"{self.world} {kind}s" if self.world > 1 else "1 GPU" if self.gpus else "the CPU"
        devices = "Apple's GPU" if self.mps else devices
        nodes = f" across {self.nodes} nodes" if self.nodes > 1 else ""
        return f"{'float32' if self.precision == '32' else self.precision} on {devices}{nodes}"

    def device(self, address: RankAddress) -> torch.device:
        if self.gpus:
            return torch.device("cuda", self.gpus[address.local_rank])
        return torch.device("mps" if self.mps else "cpu")


def find_hardware(trainer: TrainerSettings, launcher: Launcher | None) -> Hardware:
    """Resolve `auto` in the trainer's settings, and refuse what this machine or launcher cannot give."""
    if trainer.accelerator == "mps" or (trainer.accelerator == "gpu" and torch.backends.mps.is_available()):
        return _apple_gpu(trainer, launcher)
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
    elif launcher:
        ids = list(range(launcher.per_node))
    else:
        ids = [0] if trainer.devices is None else list(range(max(available, 1)))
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
    return Hardware(gpus, len(ids), nodes, _precision(trainer.precision, gpus, on_cpu=not gpus))


def require_even_split(batch_size: int, world: int, accumulate: int) -> None:
    """Raise unless a step's batch divides evenly among the ranks and the accumulated passes."""
    if batch_size % (parts := world * accumulate):
        sizes = " or ".join(str(n * parts) for n in (batch_size // parts, batch_size // parts + 1) if n)
        raise ConfigError(
            f"data.batch_size={batch_size} does not divide among {world} device(s) with "
            f"trainer.accumulate_grad_batches={accumulate}. Use a multiple of {parts}, such as {sizes}."
        )


def _apple_gpu(trainer: TrainerSettings, launcher: Launcher | None) -> Hardware:
    if not torch.backends.mps.is_available():
        raise ConfigError("trainer.accelerator=mps needs a Mac with Apple's GPU, and torch finds none.")
    is_alone = trainer.devices in (None, "auto", -1, 1, [0]) and trainer.num_nodes in (None, 1)
    if not is_alone or (launcher and launcher.world > 1):
        raise ConfigError("Apple's GPU serves one process. For several ranks, set trainer.accelerator=cpu.")
    if trainer.tf32:
        raise ConfigError("trainer.tf32=true is for NVIDIA's GPUs. Leave it out.")
    return Hardware((), 1, 1, _precision(trainer.precision, (), on_cpu=False), mps=True)


def _precision(asked: str, gpus: tuple[int, ...], *, on_cpu: bool) -> str:
    has_bf16 = bool(gpus) and all(torch.cuda.get_device_capability(gpu)[0] >= 8 for gpu in gpus)
    if asked == "bf16-mixed" and gpus and not has_bf16:
        raise ConfigError("This GPU has no bf16 arithmetic. Use trainer.precision=16-mixed or 32.")
    if asked == "bf16-if-native" and on_cpu:  # `auto` leaves CPUs out, where bf16 can slow fused SDPA
        has_bf16 = cpu_has_bf16()
    if asked in ("auto", "bf16-if-native"):
        return "bf16-mixed" if has_bf16 else "32"
    return asked
