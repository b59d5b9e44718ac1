"""The `flex` backend: torch's FlexAttention, with a `score_mod` and a `mask_mod`."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vitmask.attention.call import plain_mask
from vitmask.attention.softmax import attention_scores, mask_as_bias, masked_softmax

Modifier = Callable[..., Tensor]


def flex(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
    *,
    score_mod: Modifier | None = None,
    mask_mod: Modifier | None = None,
) -> Tensor:
    """FlexAttention on a GPU. Elsewhere, and in float64, the same two functions on the whole score matrix.

    Args:
        score_mod: (score, batch, head, q_idx, kv_idx) -> the new score.
        mask_mod: (batch, head, q_idx, kv_idx) -> whether that query may see that key.
    """
    attn_mask = plain_mask(attn_mask, query.device)
    if kernel_name(query) == "flex":
        return _fused(query, key, value, attn_mask, scale, score_mod, mask_mod)
    if not query.is_cuda and not torch.compiler.is_compiling():
        _say_dense()
    scores = attention_scores(query, key, scale)  # (B, H, L, S)
    indices = [torch.arange(size, device=query.device) for size in scores.shape]
    if score_mod is not None:
        scores = _for_every_score(score_mod, takes_score=True)(scores, *indices)
    bias = mask_as_bias(attn_mask) + scores.new_zeros(())
    if mask_mod is not None:
        bias = torch.where(_for_every_score(mask_mod, takes_score=False)(*indices), bias, -torch.inf)
    bias = torch.where(scores == -torch.inf, -torch.inf, bias)  # a score_mod may block a whole row too
    return masked_softmax(scores, bias).to(value.dtype) @ value


def kernel_name(query: Tensor) -> str:
    """What computes the call: `flex`, torch's compiled kernel, or `dense`, the whole score matrix."""
    return "flex" if query.is_cuda and query.dtype != torch.float64 else "dense"


vars(flex).update(variant=True, kernel_name=kernel_name)


def _for_every_score(modifier: Modifier, *, takes_score: bool) -> Modifier:
    """A modifier of scalars, as FlexAttention takes it, mapped over the four axes of the scores."""
    for axis in (3, 2, 1, 0):
        of_indices = tuple(0 if other == axis else None for other in range(4))
        modifier = torch.vmap(modifier, (0, *of_indices) if takes_score else of_indices)
    return modifier


def _fused(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    scale: float | None,
    score_mod: Modifier | None,
    mask_mod: Modifier | None,
) -> Tensor:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    (batch, heads, queries, _), keys = query.shape, key.shape[2]
    modify = score_mod
    if attn_mask is not None:
        bias = torch.as_tensor(mask_as_bias(attn_mask)).expand(batch, heads, queries, keys)

        def modify(score: Tensor, *indices: Tensor) -> Tensor:
            return (score if score_mod is None else score_mod(score, *indices)) + bias[indices]

    blocks = create_block_mask(mask_mod, batch, heads, queries, keys, query.device) if mask_mod else None
    kernel = flex_attention if torch.compiler.is_compiling() else _compiled(flex_attention)
    # Under autocast, a norm may have left the query and the key in float32.
    return kernel(query.to(value.dtype), key.to(value.dtype), value, modify, blocks, scale)


@functools.cache
def _compiled(function: Any) -> Any:
    return torch.compile(function)


@functools.cache
def _say_dense() -> None:
    logging.getLogger("vitmask").warning(
        "FlexAttention has no backward pass on a CPU, so flex applies score_mod and mask_mod densely."
    )
