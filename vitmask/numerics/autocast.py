"""Finding the float32 operations that autocast rounds, such as the product that makes RoPE's angles."""

import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from vitmask.numerics._compat import tensors_by_path
from vitmask.numerics.judge import Judgement
from vitmask.numerics.precision import HALF
from vitmask.numerics.runner import Runner
from vitmask.targets import place_in


def rounded_by_autocast(runner: Runner, found: Judgement) -> str | None:
    """Those operations and their places, if they make most of an error that is beyond the budget."""
    part, error, used = found.culprit
    if not runner.autocast or found.oracle.call.value.dtype not in HALF or not 1 < used < torch.inf:
        return None
    with suppress(Exception):  # what follows may take only half precision
        with _KeepingFloat32(runner.device) as kept:
            results = runner.differentiate(found.oracle.call, found.oracle.upstream)
        if kept.operations and found.oracle.deviation(part, results[part]).error < error / 2:
            return " and ".join(kept.operations)
    return None


class _KeepingFloat32(TorchFunctionMode):
    """Under autocast, an operation on float32 alone stays in float32. Only the attention kernel rounds."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self.operations: dict[str, None] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if (
            not isinstance(result, Tensor)
            or result.dtype not in HALF
            or func is F.scaled_dot_product_attention
        ):
            return result
        if any(tensor.dtype in HALF for tensor in tensors_by_path([args, kwargs], "").values()):
            return result
        with torch.autocast(self.device.type, enabled=False):
            wide = func(*args, **kwargs or {})
        if wide.dtype not in HALF:  # else it was a cast
            self.operations[func.__name__.strip("_") + place_in(traceback.extract_stack())] = None
        return wide
