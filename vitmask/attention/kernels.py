"""Runs `masked_safe`'s two passes, and presents them to torch.compile as opaque operators."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vitmask.attention.portable import PortableKernel


def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    seed: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, row statistics for the backward pass, and a private copy of the mask.

    The copy is made here, inside the operator, where a compiler cannot optimise it away.
    """
    _, row_stats, mask_copy = _forward_shapes(query, key, value, mask)
    if mask is not None:
        mask = mask_copy.copy_(mask)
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
    with torch.autocast(query.device.type, enabled=False):
        kernel = PortableKernel(query, key, value, mask, seed, dropout_p, is_causal, scale)
        return kernel.backward(grad_output, mask_needs_grad)


def _forward_shapes(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *options: Any
) -> tuple[Tensor, Tensor, Tensor]:
    return (
        query.new_empty(*query.shape[:3], value.shape[3]),
        query.new_empty(2, *query.shape[:3], dtype=torch.float32),
        query.new_empty(0) if mask is None else mask.new_empty(mask.shape),
    )


def _backward_shapes(
    grad_output: Tensor, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *rest: Any
) -> list[Tensor]:
    mask_shape = mask.shape if mask is not None and rest[-1] else (0,)
    grad_mask = query.new_empty(mask_shape, dtype=torch.promote_types(query.dtype, torch.float32))
    return [*(tensor.new_empty(tensor.shape) for tensor in (query, key, value)), grad_mask]


def _operator(name: str, run: Callable[..., Any], shapes: Callable[..., Any]) -> Callable[..., Any]:
    operator = torch.library.custom_op(f"vitmask::{name}", run, mutates_args=())
    operator.register_fake(shapes)
    # Eager calls skip the dispatcher: its first use imports the whole compiler.
    return lambda *args: operator(*args) if torch.compiler.is_compiling() else run(*args)


forward = _operator("masked_safe_forward", _forward, _forward_shapes)
backward = _operator("masked_safe_backward", _backward, _backward_shapes)
