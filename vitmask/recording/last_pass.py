"""`LastPassHook`: a forward hook that remembers a model's last training pass, for `watch` to replay."""

import itertools
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from vitmask.attention._compat import map_tensors, tensors_in
from vitmask.errors import RunError
from vitmask.numerics.precision import autocast_dtype
from vitmask.recording.replay import Replay, logits_in

_HOOKS: weakref.WeakValueDictionary[int, "LastPassHook"] = weakref.WeakValueDictionary()
_KEYS = itertools.count()
_IMAGES_KEPT = 64
_SHARDED = {"DTensor", "FSDPModule", "FullyShardedDataParallel", "DistributedDataParallel"}


class Pass(NamedTuple):
    """What a module was called with."""

    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    dtype: torch.dtype  # of autocast, or float32


class LastPassHook:
    """It changes no value, and the compiler can trace it without a graph break.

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
        _HOOKS[self.key] = self

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
        if self.is_paused or not torch.is_grad_enabled():
            return None
        before = None if torch.compiler.is_compiling() else self.latest
        self.latest = Pass(module, args, kwargs, autocast_dtype(self.device))
        if torch.compiler.is_compiling():
            self.was_compiled = True
            return _Tap.apply(output, self.key) if isinstance(output, Tensor) else None
        if (logits := logits_in(output)) is not None and logits.requires_grad:
            # Where a child is watched too, its pass has counted these images.
            is_counted = before is not None and before.module in module.children()
            logits.register_hook(partial(self.note_gradient, is_counted=is_counted))
        return None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model, such as its moving average, is not watched."""
        return LastPassHook, (self.device,), {"is_paused": True}

    def note_gradient(self, gradient: Tensor, *, is_counted: bool = False) -> None:
        self.gradient = gradient.detach()
        self.images += len(gradient) if gradient.ndim and not is_counted else 0

    def gradient_by_image(self) -> list[float] | None:
        """A number for each of the first images, which changes with its label and with the kind of loss."""
        if self.gradient is None or not self.gradient.ndim:
            return None
        rows = self.gradient[:_IMAGES_KEPT, None].flatten(1).float().cpu()
        return (rows @ torch.arange(rows.shape[1]).cos()).tolist()

    @contextmanager
    def replaying(self) -> Iterator[None]:
        """A block whose passes are neither remembered nor compiled."""
        self.is_paused = True
        try:
            with torch.compiler.set_stance("force_eager"):
                yield
        finally:
            self.is_paused = False

    def replay(self, images: int | None = None) -> Replay:
        """The latest pass, on its first `images` only if the inputs and the output agree on their count."""
        assert self.latest is not None
        model, gradient = unwrapped(self.latest.module), self.gradient
        kinds = set(map(type, (*model.modules(), *model.parameters())))
        if any(base.__name__ in _SHARDED for kind in kinds for base in kind.__mro__):
            raise RunError(
                "Its forward pass needs other ranks, as under FSDP, so one rank cannot run it again. "
                "Watch a run of it under DDP or on one device."
            )
        device = next(model.parameters()).device
        # Lengths and the like may have to stay on the CPU. Images do not, and DDP moves them itself.
        inputs = map_tensors(
            lambda tensor: tensor.detach().to(device if tensor.is_floating_point() else None),
            (self.latest.args, self.latest.kwargs),
        )
        size = next((tensor.shape[:1] for tensor in tensors_in(inputs) if tensor.ndim), None)
        if size and (gradient is None or gradient.shape[:1] == size):
            inputs, gradient = map_tensors(
                lambda tensor: tensor[:images] if tensor.shape[:1] == size else tensor, (inputs, gradient)
            )

        def forward(given: tuple[Any, Any]) -> Any:
            return model.forward(*given[0], **given[1])  # past its hooks, which made these inputs

        return Replay(model, inputs, forward, partial(_loss_with_gradient, gradient), self.latest.dtype)


def unwrapped(model: nn.Module) -> nn.Module:
    """The module inside DDP's and the compiler's wrappers."""
    while isinstance(model, DataParallel | DistributedDataParallel) or is_compiled(model):
        model = next(model.children())
    return model


def is_compiled(model: nn.Module) -> bool:
    return type(model).__name__ == "OptimizedModule"


def _loss_with_gradient(gradient: Tensor | None, output: Any) -> Tensor | None:
    """A stand-in for the user's loss: a value whose gradient by the output is the real one, rescaled."""
    logits = logits_in(output)
    if logits is None or gradient is None or logits.shape != gradient.shape:
        return None
    gradient = gradient.to(logits.device, torch.float32)
    return (logits * (gradient / gradient.abs().max().clamp(min=1e-30))).sum() / max(len(logits), 1)


class _Tap(torch.autograd.Function):
    """The gradient hook of compiled code, which cannot hold a tensor's hook but can call an operator."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, key: int) -> Tensor:
        ctx.key = key
        return output.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _note_gradient(gradient, ctx.key), None


@torch.library.custom_op("vitmask::note_gradient", mutates_args=())
def _note_gradient(gradient: Tensor, key: int) -> Tensor:
    if (hook := _HOOKS.get(key)) is not None:
        hook.note_gradient(gradient.clone())
    return gradient.clone()


_note_gradient.register_fake(lambda gradient, key: torch.empty_like(gradient))
