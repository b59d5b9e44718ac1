"""Context managers that decide which arithmetic runs: autocast, or true float32."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

HALF = (torch.bfloat16, torch.float16)


def autocast_to(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """Autocast to a half-precision `dtype`, or no autocast for float32."""
    mixed = dtype != torch.float32
    return torch.autocast(device.type, dtype if mixed else None, enabled=mixed)


@contextmanager
def isolated(device: torch.device) -> Iterator[None]:
    """A block with real float32 arithmetic, and no mark left on the caller's random state."""
    devices = [device] if device.type == "cuda" else []
    with (
        torch.inference_mode(False),
        torch.random.fork_rng(devices),
        torch.autocast(device.type, enabled=False),
        _without_tf32(),
    ):
        yield


def _without_tf32() -> ExitStack:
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
