"""Soft-capped attention: a tanh keeps the scores within [-cap, cap], however large query and key grow.

Source: Gemma Team, Gemma 2, https://arxiv.org/abs/2408.00118

A backend that it wraps gets what the cap takes off each score, as a bias as large as the score matrix. So put
it last, as in `rope+softcap`, which also caps the scores that `rope` makes.
"""

from __future__ import annotations  # torch 2.9's compiler cannot evaluate an inner function's

import torch.nn.functional as F
from torch import Tensor, nn

from vitmask.attention import (
    Backend,
    Site,
    attention_scores,
    blockwise,
    mask_as_bias,
    masked_safe,
    masked_softmax,
)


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
        def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
            weights = masked_softmax(self.capped(attention_scores(query, key, scale)), mask)
            return F.dropout(weights, dropout_p).to(value.dtype) @ value

        if self.inner is masked_safe:  # more exact than the way below, which subtracts large scores
            return blockwise(attend, query, key, value, attn_mask)
        scores = attention_scores(query, key, scale)
        bias = self.capped(scores) - scores + mask_as_bias(attn_mask)
        return self.inner(query, key, value, bias, dropout_p, scale=scale)

    def capped(self, scores: Tensor) -> Tensor:
        return self.cap * (scores / self.cap).tanh()
