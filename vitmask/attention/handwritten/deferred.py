"""`Deferred`: the result of a torch function, which is computed only if something looks at its values."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vitmask.attention._compat import constant_when_compiled, map_tensors, tensors_in, version_of
from vitmask.errors import AttentionError

# What can be asked of a tensor without its values.
METADATA = (
    *("shape", "size", "ndim", "dim", "numel", "__len__", "requires_grad"),
    *("dtype", "is_floating_point", "device", "is_cuda", "is_cpu", "is_nested", "is_sparse"),
)

_TOO_LATE = (
    "The attention weights of a swapped module are computed when they are first used, and a bias or a mask "
    "has changed since the forward pass. Use them, or detach them, before the optimiser's step."
)
_NO_GRADIENT = (
    "The scores or weights of a swapped module go straight into an autograd.Function, or out of a reentrant "
    "checkpoint, where their gradient would be lost. Take `.clone()` of them first."
)


@constant_when_compiled
def function_name(func: Any) -> str:
    """The name of a torch function, a method, or the property that a getter reads."""
    name = getattr(func, "__name__", "")
    return func.__self__.__name__ if name == "__get__" else name


class _Recipe(NamedTuple):
    """A call, and the modes that it was made in."""

    func: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    grad: bool
    autocast: torch.dtype | None
    versions: list[tuple[Tensor, int]]  # of its real inputs


class Deferred(Tensor):
    """A tensor that has a shape and a dtype, and no memory until its values are needed."""

    recipe: _Recipe | None
    computed: Tensor
    refusal: str | None = None  # why its values may not be used

    @staticmethod
    def of(
        func: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
    ) -> "Deferred":
        """A stand-in for `func(*args, **kwargs)`, which has that shape, dtype and device."""
        grad, kind, inputs = torch.is_grad_enabled(), device.type, tensors_in(args)
        deferred = _Filler.apply(tuple(shape), dtype, device, *inputs).as_subclass(Deferred)
        autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        versions = [(each, version_of(each)) for each in inputs if not isinstance(each, Deferred)]
        deferred.recipe = _Recipe(func, args, kwargs, grad, autocast, versions)
        return deferred

    def change_in_place(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Deferred":
        """Defer a call that overwrites this tensor, its first argument. Returns the tensor as it was."""
        before = Deferred.of(func, args, kwargs, self.shape, self.dtype, self.device)
        recipe: Any = before.recipe
        vars(before).update(vars(self))
        self.recipe = recipe._replace(args=(before, *args[1:]))
        return before

    def compute(self) -> Tensor:
        if self.refusal is not None:
            raise AttentionError(self.refusal)
        if self.recipe is not None:
            func, args, kwargs, grad, autocast, versions = self.recipe
            if any(version_of(tensor) != version for tensor, version in versions):
                raise AttentionError(_TOO_LATE)
            if self.requires_grad and not grad:  # it has left a reentrant checkpoint
                raise AttentionError(_NO_GRADIENT)
            args, kwargs = map_tensors(computed, (args, kwargs))
            with torch.set_grad_enabled(grad), torch.autocast(self.device.type, autocast, bool(autocast)):
                self.computed, self.recipe = func(*args, **kwargs), None
        return self.computed

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self if self.refusal is not None else copy.deepcopy(self.compute(), memo)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function_name(func) in METADATA:
            return Tensor.__torch_function__(func, (Tensor,), args, kwargs)
        args, kwargs = map_tensors(computed, (args, kwargs or {}))
        return func(*args, **kwargs)


def computed(tensor: Any) -> Any:
    """The tensor itself, or the real one that it stands for."""
    return tensor.compute() if isinstance(tensor, Deferred) else tensor


class _Filler(torch.autograd.Function):
    """What a `Deferred` really holds: one NaN, expanded.

    Another autograd.Function takes its arguments without asking them. Its gradient then arrives here.
    """

    @staticmethod
    def forward(
        ctx: Any, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, *inputs: Any
    ) -> Tensor:
        return torch.full((), torch.nan, dtype=dtype, device=device).expand(shape)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, ...]:
        if gradient.any():  # a module's backward hook sends zeros
            raise AttentionError(_NO_GRADIENT)
        return (None,) * len(ctx.needs_input_grad)
