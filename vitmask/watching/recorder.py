"""`Recorder`: remembers a model's latest training pass, so that it can be run again."""

import itertools
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from vitmask.numerics.precision import autocast_dtype

_RECORDERS: weakref.WeakValueDictionary[int, "Recorder"] = weakref.WeakValueDictionary()
_KEYS = itertools.count()


class Pass(NamedTuple):
    """What a module was called with."""

    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    dtype: torch.dtype  # of autocast, or float32


class Recorder:
    """A forward hook that changes no value, and that the compiler can trace without a break.

    Attributes:
        latest: The latest pass that built a graph.
        gradient: The latest gradient of the loss by the model's output.
        images: How many images have gone through a backward pass.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self.key = device, next(_KEYS)
        self.latest: Pass | None = None
        self.gradient: Tensor | None = None
        self.images, self.was_compiled, self.is_paused = 0, False, False
        _RECORDERS[self.key] = self

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
        if self.is_paused or not torch.is_grad_enabled():
            return None
        self.latest = Pass(module, args, kwargs, autocast_dtype(self.device))
        if torch.compiler.is_compiling():
            self.was_compiled = True
            return _Tap.apply(output, self.key) if isinstance(output, Tensor) else None
        if (logits := logits_in(output)) is not None and logits.requires_grad:
            logits.register_hook(self.note)
        return None

    def note(self, gradient: Tensor) -> None:
        self.gradient = gradient.detach()
        self.images += len(gradient) if gradient.ndim else 0

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model, such as its moving average, is not watched."""
        return Recorder, (self.device,), {"is_paused": True}


def logits_in(output: Any) -> Tensor | None:
    """The tensor that a model's loss is most likely made of."""
    if isinstance(output, dict):  # Hugging Face's outputs are dicts too
        output = output.get("logits", list(output.values()))
    if isinstance(output, tuple | list):
        output = next((item for item in output if isinstance(item, Tensor) and item.ndim), None)
    return output if isinstance(output, Tensor) and output.is_floating_point() else None


def unwrapped(model: nn.Module) -> nn.Module:
    """The module inside DDP's and the compiler's wrappers."""
    while isinstance(model, DataParallel | DistributedDataParallel) or is_compiled(model):
        model = next(model.children())
    return model


def is_compiled(model: nn.Module) -> bool:
    return type(model).__name__ == "OptimizedModule"


class _Tap(torch.autograd.Function):
    """Compiled code cannot hold a tensor's hook, but it can call an operator."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, key: int) -> Tensor:
        ctx.key = key
        return output.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _note_gradient(gradient, ctx.key), None


@torch.library.custom_op("vitmask::note_gradient", mutates_args=())
def _note_gradient(gradient: Tensor, key: int) -> Tensor:
    if (recorder := _RECORDERS.get(key)) is not None:
        recorder.note(gradient.clone())
    return gradient.clone()


_note_gradient.register_fake(lambda gradient, key: torch.empty_like(gradient))
