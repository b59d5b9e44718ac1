"""Neighbourhood attention: a patch sees only the `size` x `size` patches nearest to it.

Source: Hassani et al., Neighborhood Attention Transformer, https://arxiv.org/abs/2204.07143

At the border the window moves inwards, and does not shrink. Prefix tokens see, and are seen by, every token.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vitmask.attention import Backend, Context, Site, mask_as_bias, masked_safe


class Window(nn.Module):
    variant = True

    def __init__(self, site: Site, size: int = 3, inner: Backend = masked_safe) -> None:
        super().__init__()
        self.inner = inner
        if size < 1 or size % 2 != 1:
            raise ValueError(f"size is the side of a window with a centre, so it must be odd, not {size}")
        self.size = size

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
        positions, prefix, reach = context.positions, context.prefix_tokens, self.size // 2
        centres = positions.minimum(positions.amax(1, keepdim=True) - reach).clamp(min=reach)
        down, across = (
            (place[:, None, :] >= centre[:, :, None] - reach)
            & (place[:, None, :] <= centre[:, :, None] + reach)
            for place, centre in zip(positions.unbind(-1), centres.unbind(-1), strict=True)
        )
        extra_keys = key.shape[-2] - query.shape[-2]  # as `sinks` adds
        mask = F.pad(down & across, (prefix, extra_keys, prefix, 0), value=True)[:, None]
        if attn_mask is not None:
            mask = torch.where(mask, mask_as_bias(attn_mask), -torch.inf)
        return self.inner(query, key, value, mask, dropout_p, scale=scale)
