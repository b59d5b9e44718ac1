"""Which arithmetic runs, and where: autocast, true float32, and the device that has float64."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from vitmask.attention.backends.masked_safe.dispatch import quiet_kernel_choice

HALF = (torch.bfloat16, torch.float16)


def autocast_to(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """Autocast to a half-precision `dtype`, or no autocast for any other."""
    return torch.autocast(device.type, dtype if dtype in HALF else None, enabled=dtype in HALF)


def autocast_dtype(device: torch.device) -> torch.dtype:
    """What autocast computes in at this moment; float32 if it is off."""
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else torch.float32


def has_float64(device: torch.device) -> bool:
    return device.type != "mps"


def reseed(device: torch.device, seed: int = 0) -> None:
    """Seed the CPU and this one device. `torch.manual_seed` would reach every GPU."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).set_rng_state(
            torch.Generator(device).manual_seed(seed).get_state(), device
        )


@contextmanager
def unnoticed(device: torch.device) -> Iterator[None]:
    """A block outside the caller's autocast, which leaves no mark on the caller's random state."""
    with (
        torch.inference_mode(False),
        torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type),
        torch.autocast(device.type, enabled=False),
        quiet_kernel_choice(),  # float64 takes masked_safe's portable kernel, which says nothing of training
    ):
        yield


@contextmanager
def isolated(device: torch.device) -> Iterator[None]:
    """As `unnoticed`, and with real float32 arithmetic."""
    with unnoticed(device), without_tf32():
        yield


def without_tf32() -> ExitStack:
    """torch has two switches, and raises if they are mixed. This uses the one that the caller did."""
    undo = ExitStack()
    try:
        if (precision := torch.get_float32_matmul_precision()) != "highest":
            undo.callback(torch.set_float32_matmul_precision, precision)
            torch.set_float32_matmul_precision("highest")
    except RuntimeError:
        backends: Any = torch.backends
        for matmul in (backends.cuda.matmul, backends.mkldnn.matmul):
            undo.callback(setattr, matmul, "fp32_precision", matmul.fp32_precision)
            matmul.fp32_precision = "ieee"
    return undo
