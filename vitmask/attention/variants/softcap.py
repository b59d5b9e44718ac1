"""Soft-capped attention: a tanh keeps the scores within [-cap, cap], however large query and key grow.

Source: Gemma Team, Gemma 2, https://arxiv.org/abs/2408.00118

A backend that it wraps gets what the cap takes off each score, as a bias. So to cap the scores of `rope` or
`qk_norm`, put that first: `rope+softcap`.
"""

import torch.nn.functional as F
from torch import Tensor, nn

from vitmask.attention import Backend, Site, attention_scores, mask_as_bias, masked_safe, masked_softmax


class Softcap(nn.Module):
    variant = True

    def __init__(self, site: Site, cap: float = 50.0, inner: Backend = masked_safe) -> None:
        super().__init__()
        self.inner = inner
        if cap <= 0:
            raise ValueError(f"cap must be positive, not {cap}")
        self.cap = cap

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        scale: float | None = None,
    ) -> Tensor:
        scores = attention_scores(query, key, scale)
        capped = self.cap * (scores / self.cap).tanh()
        if self.inner is masked_safe:  # more exact than the way below, which subtracts large scores
            return F.dropout(masked_softmax(capped, attn_mask), dropout_p).to(value.dtype) @ value
        return self.inner(
            query, key, value, capped - scores + mask_as_bias(attn_mask), dropout_p, scale=scale
        )
