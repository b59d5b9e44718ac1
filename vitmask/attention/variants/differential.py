"""Differential attention: the difference of two softmax maps, which cancels the noise that they share.

Source: Ye et al., Differential Transformer, https://arxiv.org/abs/2410.05258

As there, it has half as many heads as the model: each takes its two maps from two neighbouring heads, and has
the values of both. With `halve_heads=False`, or an odd number of heads, every head stays, and its query and
key are split in two instead. Either way, the model's own projections keep their shapes.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vitmask.attention import Backend, Site, masked_safe


class Differential(nn.Module):
    variant = True

    def __init__(self, site: Site, halve_heads: bool = True, inner: Backend = masked_safe) -> None:
        super().__init__()
        self.inner, self.pairs_heads = inner, halve_heads and site.heads % 2 == 0
        if not self.pairs_heads and site.head_dim % 2:
            raise ValueError(f"it splits each head in two, and a width of {site.head_dim} is odd")
        width = site.head_dim if self.pairs_heads else site.head_dim // 2  # of each map's query and key
        self.lambda_init = 0.8 - 0.6 * math.exp(-0.3 * site.index)
        self.lambda_q = nn.Parameter(0.1 * torch.randn(2, width))
        self.lambda_k = nn.Parameter(0.1 * torch.randn(2, width))
        self.norm_weight = nn.Parameter(torch.ones(2 * width))

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
    ) -> Tensor:
        if self.pairs_heads:
            both = torch.cat([value[:, 0::2], value[:, 1::2]], dim=-1).repeat_interleave(2, dim=1)
            outputs = self.inner(query, key, both, attn_mask, dropout_p).unflatten(1, (-1, 2)).unbind(2)
        else:
            halves = zip(query.chunk(2, -1), key.chunk(2, -1), strict=True)
            outputs = tuple(self.inner(q, k, value, attn_mask, dropout_p) for q, k in halves)
        first, second = (output.to(self.norm_weight.dtype) for output in outputs)
        output = F.rms_norm(first - self.lambda_() * second, first.shape[-1:], self.norm_weight, eps=1e-5)
        output = (output * (1 - self.lambda_init)).to(value.dtype)
        return torch.stack(output.chunk(2, -1), dim=2).flatten(1, 2) if self.pairs_heads else output

    def lambda_(self) -> Tensor:
        first, second = (self.lambda_q * self.lambda_k).sum(-1).exp()
        return first - second + self.lambda_init

    def attention_weights(self, query: Tensor, key: Tensor, inner_weights: list[Tensor]) -> Tensor:
        """The weights for maps and entropy, which the norm hides from the output."""
        if not self.pairs_heads:
            return inner_weights[0] - self.lambda_() * inner_weights[1]
        (maps,) = inner_weights
        return (maps[:, 0::2] - self.lambda_() * maps[:, 1::2]).repeat_interleave(2, dim=1)
