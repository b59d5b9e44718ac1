"""How the portable kernel cuts a call into cache-sized tiles, and what the mask means for each."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from vitmask.attention.masks import allowed_by, live_positions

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

    def row_tiles(self) -> list[slice]:
        return [
            slice(start, min(start + self.rows_per_tile, self.queries))
            for start in range(0, self.queries, self.rows_per_tile)
        ]

    def of_queries(self, tensor: Tensor) -> Tensor:
        return tensor[self.batch, self.heads, : self.queries]

    def of_keys(self, tensor: Tensor) -> Tensor:
        return tensor[self.batch, self.heads, : self.keys]

    def of_mask(self, mask: Tensor, rows: slice, keys: int) -> Tensor:
        return _broadcast_slice(mask, self.batch, self.heads, rows, slice(keys))


def head_groups(query: Tensor, key: Tensor, mask: Tensor | None, is_causal: bool) -> Iterator[HeadGroup]:
    """Every group of heads that has something to attend to."""
    (batch, heads, queries), keys = query.shape[:3], key.shape[2]
    if 0 in (batch, heads, queries, keys):
        return
    threads = torch.get_num_threads() if query.is_cpu else 1
    budget = _CPU_SCORES_PER_THREAD * threads if query.is_cpu else _ACCELERATOR_SCORES
    # bmm gives whole matrices to threads, so a group holds a multiple of their number.
    size = max(threads, budget // (queries * keys) // threads * threads)
    batch_step, head_step = max(1, size // heads), min(size, heads)
    rows = max(_MIN_ROWS, budget // (batch_step * head_step * keys))
    if is_causal:
        keys = min(keys, queries)
    live = None if mask is None else live_positions(allowed_by(mask), queries, key.shape[2], is_causal)

    for b, h in itertools.product(range(0, batch, batch_step), range(0, heads, head_step)):
        where = slice(b, b + batch_step), slice(h, h + head_step)
        if live is None:
            yield HeadGroup(*where, queries, keys, rows, None, None)
            continue
        query_end, dead_queries = _extent(_broadcast_slice(live[0], *where))
        key_end, dead_keys = _extent(_broadcast_slice(live[1], *where)[..., :keys])
        if query_end:
            yield HeadGroup(*where, query_end, key_end, rows, dead_queries, dead_keys)


def tile_bias(
    group: HeadGroup, rows: slice, keys: int, mask: Tensor | None, is_causal: bool, like: Tensor
) -> Tensor | None:
    """What to add to a tile's scores: -inf where blocked, and 0 all along a dead query's row."""
    bias = None
    if mask is not None:
        tile = group.of_mask(mask, rows, keys)
        if tile.is_floating_point():
            bias = tile.to(torch.promote_types(tile.dtype, like.dtype))
            bias = bias.masked_fill(~allowed_by(tile), -torch.inf)
        elif not (tile.is_cpu and tile.view(torch.uint8).amin()):
            bias = torch.where(tile, like.new_zeros(()), -torch.inf)
    if is_causal:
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


def _extent(live: Tensor) -> tuple[int, Tensor | None]:
    """Where the live positions end, and which positions before that are dead."""
    if not live.is_cpu:  # looking at the mask would make the host wait for the device
        return live.shape[-1], ~live.unsqueeze(-1)
    positions = live.any(dim=(0, 1)).nonzero()
    end = int(positions[-1]) + 1 if len(positions) else 0
    return end, None if live[..., :end].all() else ~live[..., :end, None]


def _broadcast_slice(tensor: Tensor, *slices: slice) -> Tensor:
    sizes = tensor.shape[: len(slices)]
    return tensor[tuple(slice(None) if size == 1 else part for size, part in zip(sizes, slices, strict=True))]
