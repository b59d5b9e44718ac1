"""The portable kernel: `masked_safe` in plain PyTorch operations, for any device. This module is a `Kernel`.

It computes in float32 or wider, on cache-sized tiles. A tile holds whole rows of scores, so its softmax is
the ordinary one and the backward pass just repeats it. Dead queries and keys are zeroed on the way in and on
the way out, so what they hold cannot matter.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from vitmask.attention._compat import softmax_backward
from vitmask.attention.backends.masked_safe.kernel import (
    Gradients,
    KernelCall,
    dropout_mask,
    dropout_rescale,
    empty_result,
)
from vitmask.attention.masks import allowed_by, live_positions

name = "portable"

_CPU_SCORES_PER_THREAD = 2**17  # 512 KB of float32, so that a tile stays in L2 between operations
_ACCELERATOR_SCORES = 2**25  # large, since each tile costs several kernel launches
_MIN_ROWS = 128  # with fewer, re-reading the keys outweighs the products


@dataclass(frozen=True)
class HeadGroup:
    """Heads that are computed together, cut off after their last live query and key."""

    batch: slice
    heads: slice
    queries: int
    keys: int
    rows_per_tile: int
    dead_queries: Tensor | None  # (B, H, queries, 1), broadcastable; None if there are none
    dead_keys: Tensor | None  # (B, H, keys, 1)

    def of_queries(self, tensor: Tensor) -> Tensor:
        return tensor[self.batch, self.heads, : self.queries]

    def of_keys(self, tensor: Tensor) -> Tensor:
        return tensor[self.batch, self.heads, : self.keys]

    def of_mask(self, mask: Tensor, rows: slice, keys: int) -> Tensor:
        return _broadcast_slice(mask, self.batch, self.heads, rows, slice(keys))


def refusal(call: KernelCall) -> str | None:
    return None


def forward(call: KernelCall) -> tuple[Tensor, Tensor]:
    output = empty_result(call.query, call.value.shape[3]).zero_()
    with torch.autocast(output.device.type, enabled=False):
        for group in _head_groups(call):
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
        for group in _head_groups(call):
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
                    dead = None if group.dead_queries is None else group.dead_queries[:, :, rows]
                    to_mask += _zero(grad_scores, dead).sum_to_size(to_mask.shape)

            _zero(to_query, group.dead_queries)
            group.of_keys(grad_key).copy_(_zero(to_key, group.dead_keys))
            group.of_keys(grad_value).copy_(_zero(to_value, group.dead_keys))
    return grad_query, grad_key, grad_value, grad_mask


def _head_groups(call: KernelCall) -> Iterator[HeadGroup]:
    """Every group of heads that has something to attend to."""
    query, key, _, mask = call[:4]
    (batch, heads, queries), keys = query.shape[:3], key.shape[2]
    if 0 in (batch, heads, queries, keys):
        return
    threads = torch.get_num_threads() if query.is_cpu else 1
    budget = _CPU_SCORES_PER_THREAD * threads if query.is_cpu else _ACCELERATOR_SCORES
    # bmm gives whole matrices to threads, so a group holds a multiple of their number.
    size = max(threads, budget // (queries * keys) // threads * threads)
    batch_step, head_step = max(1, size // heads), min(size, heads)
    rows = max(_MIN_ROWS, budget // (batch_step * head_step * keys))
    if call.is_causal:
        keys = min(keys, queries)
    live = None if mask is None else live_positions(allowed_by(mask), queries, key.shape[2], call.is_causal)

    for b, h in itertools.product(range(0, batch, batch_step), range(0, heads, head_step)):
        where = slice(b, b + batch_step), slice(h, h + head_step)
        if live is None:
            yield HeadGroup(*where, queries, keys, rows, None, None)
            continue
        query_end, dead_queries = _extent(_broadcast_slice(live[0], *where))
        key_end, dead_keys = _extent(_broadcast_slice(live[1], *where)[..., :keys])
        if query_end:
            yield HeadGroup(*where, query_end, key_end, rows, dead_queries, dead_keys)


def _extent(live: Tensor) -> tuple[int, Tensor | None]:
    """Where the live positions end, and which positions before that are dead."""
    if not live.is_cpu:  # looking at the mask would make the host wait for the device
        return live.shape[-1], ~live.unsqueeze(-1)
    positions = live.any(dim=(0, 1)).nonzero()
    end = int(positions[-1]) + 1 if len(positions) else 0
    return end, None if live[..., :end].all() else ~live[..., :end, None]


def _inputs(call: KernelCall, group: HeadGroup) -> tuple[Tensor, Tensor, Tensor]:
    """The group's query, key and value. The query is scaled, so the product is finite if the scores are."""
    query = _gather(group.of_queries(call.query), group.dead_queries) * call.scale
    key, value = (_gather(group.of_keys(tensor), group.dead_keys) for tensor in (call.key, call.value))
    return query, key, value


def _tiles(
    call: KernelCall, group: HeadGroup, query: Tensor, key: Tensor
) -> Iterator[tuple[slice, slice, Tensor, Tensor | None]]:
    """For each tile: its rows, the keys that they can see, their softmax, and dropout's factors for it."""
    for start in range(0, group.queries, group.rows_per_tile):
        rows = slice(start, min(start + group.rows_per_tile, group.queries))
        keys = min(group.keys, rows.stop) if call.is_causal else group.keys
        scores = query[:, :, rows] @ key[:, :, :keys].mT
        if (bias := _tile_bias(call, group, rows, keys, like=scores)) is not None:
            scores += bias
        factors = None
        if call.seeds is not None:
            kept = dropout_mask(call.seeds[group.batch, group.heads], rows, keys, call.dropout_p)
            factors = kept.to(scores.dtype) * dropout_rescale(call.dropout_p)
        yield rows, slice(keys), torch.softmax(scores, dim=-1, out=scores), factors


def _tile_bias(call: KernelCall, group: HeadGroup, rows: slice, keys: int, like: Tensor) -> Tensor | None:
    """What to add to a tile's scores: -inf where blocked, and 0 all along a dead query's row."""
    bias, mask = None, call.mask
    if mask is not None:
        tile = group.of_mask(mask, rows, keys)
        if tile.is_floating_point():
            bias = tile.to(torch.promote_types(tile.dtype, like.dtype))
            bias = bias.masked_fill(~allowed_by(tile), -torch.inf)
        elif not (tile.is_cpu and tile.view(torch.uint8).amin()):
            bias = torch.where(tile, like.new_zeros(()), -torch.inf)
    if call.is_causal:
        future = like.new_full((rows.stop - rows.start, keys), -torch.inf).triu_(rows.start + 1)
        bias = future if bias is None else bias.masked_fill(future < 0, -torch.inf)
    if bias is None:
        return None
    if group.dead_queries is not None:
        bias = bias.masked_fill(group.dead_queries[:, :, rows], 0.0)
    if mask is not None and mask.is_floating_point():
        # Softmax ignores a shift, but a row of -1e9 would round the scores away when added to them.
        bias = bias - bias.amax(dim=-1, keepdim=True)
    return bias.to(like.dtype)


def _gather(tensor: Tensor, dead: Tensor | None) -> Tensor:
    """The tensor in float32 or wider, with zeros in place of dead rows."""
    tensor = tensor.to(torch.promote_types(tensor.dtype, torch.float32)).contiguous()
    return tensor if dead is None else torch.where(dead, 0.0, tensor)


def _zero(tensor: Tensor, dead: Tensor | None) -> Tensor:
    return tensor if dead is None else tensor.masked_fill_(dead, 0.0)


def _broadcast_slice(tensor: Tensor, *slices: slice) -> Tensor:
    sizes = tensor.shape[: len(slices)]
    return tensor[tuple(slice(None) if size == 1 else part for size, part in zip(sizes, slices, strict=True))]
