"""Rotary position embedding (RoPE): queries and keys turn by their place, so that scores depend on offsets.

Source: Heo et al., Rotary Position Embedding for Vision Transformer, https://arxiv.org/abs/2403.13298

Neighbouring channels turn as a pair. In the axial form, half of the pairs follow the patch's column and half
its row. With `mixed`, each pair of each head learns its own direction and frequency. Prefix tokens stay put.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vitmask.attention import Backend, Context, Site, masked_safe


class Rope(nn.Module):
    variant = True

    def __init__(
        self, site: Site, mixed: bool = False, theta: float | None = None, inner: Backend = masked_safe
    ) -> None:
        super().__init__()
        if site.head_dim % 4:
            raise ValueError(f"it turns pairs along two axes, so a width of {site.head_dim} must divide by 4")
        if theta is not None and theta <= 0:
            raise ValueError(f"theta must be positive, not {theta}")
        self.inner, self.theta = inner, theta or (10.0 if mixed else 100.0)
        self.frequencies: Tensor | None = None
        if mixed:  # the axial ones, in a random direction for each head
            axial, angle = _axial(site.head_dim, self.theta), 2 * math.pi * torch.rand(site.heads, 1, 1)
            turned = torch.stack([axial[1], -axial[0]])
            self.frequencies = nn.Parameter(axial * angle.cos() + turned * angle.sin())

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
        wide = torch.promote_types(query.dtype, torch.float32)
        frequencies = self.frequencies  # (heads, 2, pairs), by row and by column
        if frequencies is None:
            frequencies = _axial(query.shape[-1], self.theta, wide, query.device)[None]
        # A sum and not a matrix product, whose angles autocast would round.
        angles = (context.positions[:, None, :, :, None] * frequencies[:, None].to(wide)).sum(-2)
        query, key = (_rotated(tensor, angles, context.prefix_tokens) for tensor in (query, key))
        return self.inner(query, key, value, attn_mask, dropout_p, scale=scale)


def _axial(
    width: int, theta: float, dtype: torch.dtype = torch.float32, device: torch.device | None = None
) -> Tensor:
    """(2, width / 2): the angle by which each pair turns from row to row, and from column to column."""
    rates = theta ** -(torch.arange(0, width, 4, dtype=dtype, device=device) / width)
    return torch.stack([F.pad(rates, (len(rates), 0)), F.pad(rates, (0, len(rates)))])


def _rotated(tensor: Tensor, angles: Tensor, prefix: int) -> Tensor:
    angles = F.pad(angles, (0, 0, prefix, tensor.shape[-2] - prefix - angles.shape[-2]))
    (x, y), cos, sin = tensor.unflatten(-1, (-1, 2)).unbind(-1), angles.cos(), angles.sin()
    return torch.stack([x * cos - y * sin, x * sin + y * cos], dim=-1).flatten(-2).to(tensor.dtype)
