"""`blockwise`: attention that is written with a score matrix, in memory that grows only with the length."""

from __future__ import annotations  # torch 2.9's compiler cannot evaluate an inner function's

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from vitmask.attention._compat import in_func_transform
from vitmask.attention.call import PAD_INSTEAD, plain_mask
from vitmask.attention.masks import without_broadcast_copies
from vitmask.attention.softmax import mask_as_bias
from vitmask.errors import AttentionError

_SCORES = 2**22  # so few are not worth computing twice
_MIN_ROWS = 64  # each block costs a GPU some tens of launches


def blockwise(
    attend: Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
) -> Tensor:
    """`attend(query, key, value, attn_mask)`, for a block of queries at a time, and again in backward.

    A call with at most 64 queries, or four million scores, is one block, and is computed once.

    Args:
        attend: Any attention in which no query depends on another. A block's mask is a float one.
        query: (..., L, E).
        key: (..., S, E).
        value: (..., S, Ev).
        attn_mask: Boolean, floating point or None, as a backend gets it.
    """
    if query.is_nested or key.is_nested:
        raise AttentionError(f"blockwise takes no nested tensors. {PAD_INSTEAD}")
    rows = max(_MIN_ROWS, _SCORES // max(1, math.prod(query.shape[:-2]) * key.shape[-2]))
    if query.shape[-2] <= rows:
        return attend(query, key, value, attn_mask)
    key_dtype, value_dtype = key.dtype, value.dtype

    def attend_block(query: Tensor, wide_key: Tensor, wide_value: Tensor, bias: Tensor | None) -> Tensor:
        return attend(query, wide_key.to(key_dtype), wide_value.to(value_dtype), bias)

    # The blocks' gradients are added up in these dtypes.
    wide_key, wide_value = (each.to(torch.promote_types(each.dtype, torch.float32)) for each in (key, value))
    recomputes = torch.is_grad_enabled() and not in_func_transform()  # torch.func has no checkpointing
    queries, outputs = query.split(rows, -2), []
    for block, bias in zip(queries, _biases(attn_mask, rows, len(queries)), strict=True):
        inputs = block, wide_key, wide_value, bias
        outputs.append(
            checkpoint(attend_block, *inputs, use_reentrant=False) if recomputes else attend_block(*inputs)
        )
    return torch.cat(outputs, -2)


def _biases(mask: Tensor | None, rows: int, count: int) -> list[Tensor | None]:
    """Each block's part of a copy of the mask, which the caller may change before the backward pass."""
    if mask is None:
        return [None] * count
    mask = plain_mask(mask, mask.device)
    bias = torch.atleast_2d(mask_as_bias(mask if mask.requires_grad else without_broadcast_copies(mask)))
    return [bias] * count if bias.shape[-2] == 1 else list(bias.split(rows, -2))
