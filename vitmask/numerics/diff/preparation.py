"""Before a comparison: whether it can be made, how each model is called, and in which dtype."""

import inspect
from collections.abc import Mapping
from itertools import chain
from typing import Any

import torch
from torch import nn

from vitmask.numerics.diff.borrowing import borrowed, converted
from vitmask.numerics.diff.report import DiffError, described
from vitmask.numerics.diff.tensors import map_tensors, tensors_in
from vitmask.numerics.diff.trace import Inputs, Trace, unwrapped
from vitmask.numerics.precision import has_float64

_ENOUGH_VALUES = 2 * 3 * 224 * 224


def fewer_images(images: Any) -> Any | None:
    """The start of a large batch of images. All its activations in float64 would fill the memory."""
    first = tensors_in(images)[0]
    keep = max(2, _ENOUGH_VALUES * len(first) // first.numel()) if first.ndim == 4 else None
    if keep is None or len(first) <= keep:
        return None
    return map_tensors(
        lambda tensor: tensor[:keep] if tensor.shape[:1] == first.shape[:1] else tensor, images
    )


def arguments_for(model: nn.Module, images: Any) -> Inputs:
    """A tuple or a dict is unpacked, unless the model can only take it whole."""
    if isinstance(images, Mapping | tuple | list):
        inputs = Inputs((), dict(images)) if isinstance(images, Mapping) else Inputs(tuple(images), {})
        try:
            inspect.signature(unwrapped(model).forward).bind(*inputs.args, **inputs.kwargs)
        except TypeError:
            only = list(inputs.kwargs.values())
            is_renamed = len(only) == 1  # pixel_values in one model, and x in the other
            return Inputs((only[0] if is_renamed else images,), {})
        return inputs
    return Inputs((images,), {})


def widest_dtype(
    stock: nn.Module, mine: nn.Module, images: Any, device: torch.device, halves: list[torch.dtype]
) -> torch.dtype:
    """The first in which both run. If `mine` runs in none, the last in which `stock` does."""
    usable, error = [], None

    def error_in(model: nn.Module, dtype: torch.dtype) -> Exception | None:
        with borrowed(model, device, dtype):
            inputs = map_tensors(lambda tensor: converted(tensor, device, dtype), images)
            return Trace(model, arguments_for(model, inputs), training=False).error

    for dtype in [torch.float64] * has_float64(device) + [torch.float32, *halves]:
        if not (error := error_in(stock, dtype)):
            if not error_in(mine, dtype):
                return dtype
            usable.append(dtype)
    if error and not usable:
        raise DiffError(
            f"`stock` does not run on this input. It raises {described(error)}\n"
            "Pass a tensor, a tuple of its arguments, or a dict of its keyword arguments."
        ) from error
    return usable[-1]


def require_comparable(stock: Any, mine: Any, images: Any) -> None:
    for name, model in (("stock", stock), ("mine", mine)):
        if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
            raise DiffError(
                f"`{name}` is a {type(model).__name__}, and must be an nn.Module that is not TorchScript. To "
                "check an attention function by itself, use check_attention."
            )
        for key, tensor in chain(model.named_parameters(), model.named_buffers()):
            if nn.parameter.is_lazy(tensor) or tensor.is_meta:
                raise DiffError(
                    f"{key} of `{name}` has no values yet. Run a lazy model once, or load its weights."
                )
    if not tensors_in(images):
        raise DiffError(
            f"The input is a {type(images).__name__} with no tensor in it. Pass a batch of images."
        )
    if not tensors_in(images)[0].numel():
        raise DiffError("The input is empty. Pass a batch of two images or more.")
