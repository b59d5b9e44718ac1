"""`masked_safe` in plain PyTorch operations, for any device. It computes in float32 or wider.

A tile holds whole rows of scores, so its softmax is the ordinary one and the backward pass just repeats
it. Dead queries and keys are zeroed on the way in and on the way out, so what they hold cannot matter.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from vitmask.attention._compat import softmax_backward
from vitmask.attention.backends.masked_safe import dropout
from vitmask.attention.backends.masked_safe.interface import Gradients, KernelCall
from vitmask.attention.backends.masked_safe.layout import empty_result
from vitmask.attention.backends.masked_safe.tiles import HeadGroup, head_groups, tile_bias


def refusal(call: KernelCall) -> str | None:
    return None


def forward(call: KernelCall) -> tuple[Tensor, Tensor]:
    output = empty_result(call.query, call.value.shape[3]).zero_()
    with torch.autocast(output.device.type, enabled=False):
        for group in head_groups(call.query, call.key, call.mask, call.is_causal):
            query, key, value = _inputs(call, group)
            target = group.of_queries(output)
            for rows, keys, weights, factors in _tiles(call, group, query, key):
                target[:, :, rows] = (weights if factors is None else weights * factors) @ value[:, :, keys]
            _zero(target, group.dead_queries)
    return output, output.new_zeros(*output.shape[:3], 2, dtype=torch.float32)


def backward(call: KernelCall, upstream: Tensor, output: Tensor, row_stats: Tensor) -> Gradients:
    grad_query, grad_key, grad_value = (empty_result(tensor).zero_() for tensor in call[:3])
    grad_mask = None
    if call.mask is not None and call.mask_needs_grad:
        grad_mask = output.new_zeros(call.mask.shape, dtype=torch.promote_types(output.dtype, torch.float32))
    with torch.autocast(output.device.type, enabled=False):
        for group in head_groups(call.query, call.key, call.mask, call.is_causal):
            query, key, value = _inputs(call, group)
            grad_output = _gather(group.of_queries(upstream), group.dead_queries)
            to_query, to_key, to_value = group.of_queries(grad_query), *map(torch.zeros_like, (key, value))

            for rows, keys, weights, factors in _tiles(call, group, query, key):
                kept, grad_weights = weights, grad_output[:, :, rows] @ value[:, :, keys].mT
                if factors is not None:
                    kept, grad_weights = weights * factors, grad_weights * factors
                grad_scores = softmax_backward(grad_weights, weights)
                to_query[:, :, rows] = grad_scores @ key[:, :, keys] * call.scale
                to_key[:, :, keys] += grad_scores.mT @ query[:, :, rows]
                to_value[:, :, keys] += kept.mT @ grad_output[:, :, rows]
                if grad_mask is not None:
                    to_mask = group.of_mask(grad_mask, rows, keys.stop)
                    to_mask += _zero(grad_scores, _rows_of(group.dead_queries, rows)).sum_to_size(
                        to_mask.shape
                    )

            _zero(to_query, group.dead_queries)
            group.of_keys(grad_key).copy_(_zero(to_key, group.dead_keys))
            group.of_keys(grad_value).copy_(_zero(to_value, group.dead_keys))
    return grad_query, grad_key, grad_value, grad_mask


def _inputs(call: KernelCall, group: HeadGroup) -> tuple[Tensor, Tensor, Tensor]:
    """The query comes scaled, which keeps the product finite whenever the scores are."""
    query = _gather(group.of_queries(call.query), group.dead_queries) * call.scale
    key, value = (_gather(group.of_keys(tensor), group.dead_keys) for tensor in (call.key, call.value))
    return query, key, value


def _tiles(
    call: KernelCall, group: HeadGroup, query: Tensor, key: Tensor
) -> Iterator[tuple[slice, slice, Tensor, Tensor | None]]:
    """For each tile: its rows, the keys that they can see, their softmax, and dropout's factors for it."""
    for rows in group.row_tiles():
        keys = min(group.keys, rows.stop) if call.is_causal else group.keys
        scores = query[:, :, rows] @ key[:, :, :keys].mT
        if (bias := tile_bias(group, rows, keys, call.mask, call.is_causal, like=scores)) is not None:
            scores += bias
        factors = None
        if call.seeds is not None:
            kept = dropout.kept(call.seeds[group.batch, group.heads], rows, keys, call.dropout_p)
            factors = kept.to(scores.dtype) * dropout.rescale(call.dropout_p)
        yield rows, slice(keys), torch.softmax(scores, dim=-1, out=scores), factors


def _gather(tensor: Tensor, dead: Tensor | None) -> Tensor:
    """In float32 or wider, with zeros in place of dead rows."""
    tensor = tensor.to(torch.promote_types(tensor.dtype, torch.float32)).contiguous()
    return tensor if dead is None else torch.where(dead, 0.0, tensor)


def _rows_of(dead: Tensor | None, rows: slice) -> Tensor | None:
    return None if dead is None else dead[:, :, rows]


def _zero(tensor: Tensor, dead: Tensor | None) -> Tensor:
    return tensor if dead is None else tensor.masked_fill_(dead, 0.0)
