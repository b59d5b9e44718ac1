"""Differential attention: the difference of two softmax maps, which cancels the noise that they share.

Source: Ye et al., Differential Transformer, https://arxiv.org/abs/2410.05258

Each head's query and key are split in two halves, so the model's own projections keep their shapes.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vitmask.attention import Site, attention_scores, masked_safe, masked_softmax


class Differential(nn.Module):
    variant = True

    def __init__(self, site: Site) -> None:
        super().__init__()
        if site.head_dim % 2:
            raise ValueError(f"it splits each head in two, and a width of {site.head_dim} is odd")
        self.lambda_init = 0.8 - 0.6 * math.exp(-0.3 * site.index)
        self.lambda_q = nn.Parameter(0.1 * torch.randn(2, site.head_dim // 2))
        self.lambda_k = nn.Parameter(0.1 * torch.randn(2, site.head_dim // 2))
        self.norm_weight = nn.Parameter(torch.ones(site.head_dim))

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
    ) -> Tensor:
        first, second = (
            masked_safe(q, k, value, attn_mask, dropout_p).to(self.norm_weight.dtype)
            for q, k in zip(query.chunk(2, -1), key.chunk(2, -1), strict=True)
        )
        output = F.rms_norm(first - self.lambda_() * second, first.shape[-1:], self.norm_weight, eps=1e-5)
        return (output * (1 - self.lambda_init)).to(value.dtype)

    def lambda_(self) -> Tensor:
        first, second = (self.lambda_q * self.lambda_k).sum(-1).exp()
        return first - second + self.lambda_init

    def attention_weights(self, query: Tensor, key: Tensor, attn_mask: Tensor | None = None) -> Tensor:
        """For maps and entropy: the norm hides them from the output."""
        first, second = (
            masked_softmax(attention_scores(q, k), attn_mask)
            for q, k in zip(query.chunk(2, -1), key.chunk(2, -1), strict=True)
        )
        return first - self.lambda_() * second
