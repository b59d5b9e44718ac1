"""Finding the tensors in a model's inputs and outputs, and measuring how far apart two tensors are."""

import copy
import math
from collections.abc import Callable, Mapping, MutableMapping
from itertools import permutations
from typing import Any

import torch
from torch import Tensor

_MAX_PERMUTED_AXES = 5


def map_tensors(change: Callable[[Tensor], Tensor], value: Any, done: dict[int, Tensor] | None = None) -> Any:
    """A copy of nested tuples, lists and dicts with each tensor changed. One that occurs twice stays one."""
    done = {} if done is None else done
    if isinstance(value, Tensor):
        if id(value) not in done:
            done[id(value)] = change(value)
        return done[id(value)]
    if isinstance(value, dict) or (isinstance(value, MutableMapping) and _holds_a_tensor(value)):
        changed = copy.copy(value)
        for key, item in value.items():
            if (new := map_tensors(change, item, done)) is not item:
                changed[key] = new
        return changed
    if type(value) in (list, tuple):
        return type(value)(map_tensors(change, item, done) for item in value)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*(map_tensors(change, item, done) for item in value))
    return value


def _holds_a_tensor(mapping: Mapping[Any, Any]) -> bool:
    return any(isinstance(item, Tensor) for item in mapping.values())


def tensors_in(value: Any) -> list[Tensor]:
    """Every tensor in nested tuples, lists and dicts, in order."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, Mapping):
        value = list(value.values())
    return [found for item in value for found in tensors_in(item)] if isinstance(value, list | tuple) else []


def first_float(value: Any) -> Tensor | None:
    """The tensor that stands for a module's input or output: the tokens, not a mask or the weights."""
    floats = (found for found in tensors_in(value) if found.is_floating_point() and not found.is_nested)
    return next(floats, None)


def paired_outputs(stock: Any, mine: Any) -> list[tuple[Tensor, Tensor]]:
    """The tensors that both models return: by key where both have keys, and else in order."""
    stock, mine = _attributes(stock), _attributes(mine)
    if isinstance(stock, Mapping) and isinstance(mine, Mapping) and stock.keys() & mine.keys():
        return [pair for key in stock if key in mine for pair in paired_outputs(stock[key], mine[key])]
    theirs, ours = tensors_in(stock), tensors_in(mine)
    if len(theirs) != len(ours):  # one returns more, such as a loss or the attention weights
        shared = {tensor.shape for tensor in theirs} & {tensor.shape for tensor in ours}
        theirs, ours = ([t for t in side if t.shape in shared or not shared] for side in (theirs, ours))
    return list(zip(theirs, ours, strict=False))


def _attributes(output: Any) -> Any:
    """The attributes of a dataclass or the like."""
    return output if isinstance(output, Tensor | Mapping | tuple) else getattr(output, "__dict__", output)


def rms(tensor: Tensor) -> float:
    """The root of the mean square, with what is not finite as zero."""
    return _widened(tensor).nan_to_num(0, 0, 0).square().mean().sqrt().item() if tensor.numel() else 0.0


def error(ours: Tensor, theirs: Tensor, floor: float = 0.0) -> float:
    """The relative error. It is infinite if the shapes differ, or the places of NaNs and infinities."""
    if ours.shape != theirs.shape:
        return math.inf
    ours, theirs = _widened(ours), _widened(theirs)
    gap = ours - theirs
    if not gap.sum().isfinite() and not all(
        torch.equal(kind(ours), kind(theirs)) for kind in (torch.isnan, torch.isposinf, torch.isneginf)
    ):
        return math.inf
    return (size := rms(gap)) and size / (max(rms(theirs), floor) or size)


def same_values(ours: Tensor, theirs: Tensor, tolerance: float) -> bool:
    """Whether they agree once the axes of one are reordered and merged, as heads or a batch axis are."""
    if ours.numel() != theirs.numel():
        return False
    finer, coarser = sorted((ours.squeeze(), theirs.squeeze()), key=Tensor.dim, reverse=True)
    orders = permutations(range(finer.ndim)) if finer.ndim <= _MAX_PERMUTED_AXES else [range(finer.ndim)]
    return any(
        error(finer.permute(tuple(order)).flatten(), coarser.flatten()) <= tolerance for order in orders
    )


def factor_between(ours: Tensor, theirs: Tensor) -> float | None:
    """The number by which `theirs` must be multiplied to give `ours`, if there is one."""
    gap = error(ours, theirs)
    if not 0 < gap < math.inf or not theirs.any():
        return None
    ours, theirs = _widened(ours), _widened(theirs)
    factor = ((ours * theirs).sum() / theirs.square().sum()).item()
    return factor if rms(ours - factor * theirs) < 0.01 * gap * rms(theirs) else None


def _widened(tensor: Tensor) -> Tensor:
    return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32))
