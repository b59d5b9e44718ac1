"""The conditions of a measurement: autocast, true float32, float64, and leaving the caller's state alone."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from vitmask.attention.backends.masked_safe.dispatch import quiet_kernel_choice

HALF = (torch.bfloat16, torch.float16)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def autocast_to(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """Autocast to a half-precision `dtype`, or no autocast for any other."""
    return torch.autocast(device.type, dtype if dtype in HALF else None, enabled=dtype in HALF)


def autocast_dtype(device: torch.device) -> torch.dtype:
    """The dtype that autocast computes in at this moment; float32 if it is off."""
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else torch.float32


def has_float64(device: torch.device) -> bool:
    return device.type != "mps"


def float64_device(device: torch.device) -> torch.device:
    """The device that computes float64 for a backend on `device`: that one, or else the CPU."""
    return device if has_float64(device) else torch.device("cpu")


def seeded(seed: int = 0) -> torch.Generator:
    """A generator on the CPU, which draws the same numbers for every device."""
    return torch.Generator().manual_seed(seed)


def noise_like(tensor: Tensor, generator: torch.Generator) -> Tensor:
    """Unit-normal noise of the tensor's shape, dtype and device."""
    return torch.randn(tensor.shape, generator=generator, device="cpu").to(tensor)


def reseed(device: torch.device, seed: int = 0) -> None:
    """Seed the CPU and this one device. `torch.manual_seed` would reach every GPU."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        state = torch.Generator(device).manual_seed(seed).get_state()
        torch.get_device_module(device).set_rng_state(state, device)


@contextmanager
def without_side_effects(device: torch.device) -> Iterator[None]:
    """A block outside the caller's autocast and inference mode, which leaves torch's random state alone."""
    with (
        torch.inference_mode(False),
        torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type),
        torch.autocast(device.type, enabled=False),
        quiet_kernel_choice(),  # float64 takes masked_safe's portable kernel, which says nothing of training
    ):
        yield


@contextmanager
def keeping_modes(model: nn.Module) -> Iterator[None]:
    """A block after which each module is in training or eval mode as before."""
    with ExitStack() as undo:
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
        yield


@contextmanager
def without_tf32() -> Iterator[None]:
    """A block with true float32 products and convolutions.

    torch raises if its old and its new switches are mixed, so this uses the kind that the caller did.
    """
    backends: Any = torch.backends
    with ExitStack() as undo:
        try:
            precision, in_convolutions = torch.get_float32_matmul_precision(), backends.cudnn.allow_tf32
        except RuntimeError:
            for operation in (backends.cuda.matmul, backends.mkldnn.matmul, backends.cudnn.conv):
                undo.callback(setattr, operation, "fp32_precision", operation.fp32_precision)
                operation.fp32_precision = "ieee"
        else:
            if precision != "highest":
                undo.callback(torch.set_float32_matmul_precision, precision)
                torch.set_float32_matmul_precision("highest")
            if in_convolutions:  # as it is by default
                undo.callback(setattr, backends.cudnn, "allow_tf32", True)
                backends.cudnn.allow_tf32 = False
        yield
