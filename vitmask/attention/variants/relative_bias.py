"""Relative position bias: each head learns a bias for every offset between two patches.

Source: Bao et al., BEiT, https://arxiv.org/abs/2106.08254

Three more entries serve from a prefix token, to one, and between two. The table spans the model's usual grid,
or `grid`. A longer offset, as in an image of another shape, takes the entry at its edge.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vitmask.attention import Backend, Context, Site, mask_as_bias, masked_safe


class RelativeBias(nn.Module):
    variant = True

    def __init__(self, site: Site, grid: tuple[int, int] | None = None, inner: Backend = masked_safe) -> None:
        super().__init__()
        self.inner = inner
        self.rows, self.columns = grid or site.grid
        self.table = nn.Parameter(torch.zeros((2 * self.rows - 1) * (2 * self.columns - 1) + 3, site.heads))

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        scale: float | None = None,
        *,
        context: Context,
    ) -> Tensor:
        positions, prefix, entries = context.positions, context.prefix_tokens, len(self.table)
        down, across = (positions[:, :, None] - positions[:, None, :]).unbind(-1)  # (B, patches, patches)
        row = (down + self.rows - 1).clamp(0, 2 * self.rows - 2)
        column = (across + self.columns - 1).clamp(0, 2 * self.columns - 2)
        index = F.pad(row * (2 * self.columns - 1) + column, (prefix, 0, prefix, 0))
        index[:, :prefix], index[:, :, :prefix], index[:, :prefix, :prefix] = range(entries - 3, entries)
        # Unlike indexing, an embedding adds up its gradient in a fixed order.
        bias = F.embedding(index, self.table).permute(0, 3, 1, 2)
        if extra_keys := key.shape[-2] - query.shape[-2]:  # as `sinks` adds
            bias = F.pad(bias, (0, extra_keys))
        return self.inner(query, key, value, bias + mask_as_bias(attn_mask), dropout_p, scale=scale)
