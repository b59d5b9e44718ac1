"""`masked_safe`'s forward and backward pass, as custom operators that torch.compile does not look into."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vitmask.attention._compat import in_dispatch_mode
from vitmask.attention.backends.masked_safe.dispatch import PORTABLE, fast_kernel, kernel_for
from vitmask.attention.backends.masked_safe.layout import empty_result
from vitmask.attention.backends.masked_safe.portable import PortableKernel


def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    seed: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float,
    mask_needs_grad: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, row statistics for the backward pass, and a private copy of the mask.

    The copy is made here, inside the operator, where a compiler cannot optimise it away.
    """
    row_stats, mask_copy = _empty_extras(query, mask)
    if mask is not None:
        mask = mask_copy.copy_(mask)
    if (name := kernel_for(query, key, value, mask, dropout_p, is_causal, mask_needs_grad)) != PORTABLE:
        return fast_kernel(name, query, key, value, mask, scale).forward(row_stats), row_stats, mask_copy
    with torch.autocast(query.device.type, enabled=False):
        output = PortableKernel(query, key, value, mask, seed, dropout_p, is_causal, scale).forward()
    return output, row_stats, mask_copy


def _backward(
    grad_output: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    seed: Tensor | None,
    output: Tensor,
    row_stats: Tensor,
    dropout_p: float,
    is_causal: bool,
    scale: float,
    mask_needs_grad: bool,
) -> list[Tensor]:
    if (name := kernel_for(query, key, value, mask, dropout_p, is_causal, mask_needs_grad)) != PORTABLE:
        grads = fast_kernel(name, query, key, value, mask, scale).backward(grad_output, output, row_stats)
        return [*grads, row_stats.new_empty(0)]
    with torch.autocast(query.device.type, enabled=False):
        kernel = PortableKernel(query, key, value, mask, seed, dropout_p, is_causal, scale)
        return kernel.backward(grad_output, mask_needs_grad)


def _empty_extras(query: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    row_stats = query.new_empty(*query.shape[:3], 2, dtype=torch.float32)
    return row_stats, query.new_empty(0) if mask is None else mask.new_empty(mask.shape)


def _forward_shapes(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *options: Any
) -> tuple[Tensor, Tensor, Tensor]:
    return empty_result(query, value.shape[3]), *_empty_extras(query, mask)


def _backward_shapes(
    grad_output: Tensor, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *rest: Any
) -> list[Tensor]:
    mask_shape = mask.shape if mask is not None and rest[-1] else (0,)
    grad_mask = query.new_empty(mask_shape, dtype=torch.promote_types(query.dtype, torch.float32))
    return [*map(empty_result, (query, key, value)), grad_mask]


def _operator(name: str, run: Callable[..., Any], shapes: Callable[..., Any]) -> Callable[..., Any]:
    operator = torch.library.custom_op(f"vitmask::{name}", run, mutates_args=())
    operator.register_fake(shapes)

    def call(*args: Any) -> Any:
        # Eager calls skip the dispatcher: its first use imports the whole compiler. A tracer or selective
        # checkpointing must see one operator, since it would miss what a kernel writes in place.
        is_watched = torch.compiler.is_compiling() or in_dispatch_mode()
        return operator(*args) if is_watched else run(*args)

    return call


forward = _operator("masked_safe_forward", _forward, _forward_shapes)
backward = _operator("masked_safe_backward", _backward, _backward_shapes)
