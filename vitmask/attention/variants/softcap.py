"""Soft-capped attention: a tanh keeps the scores within [-cap, cap], however large query and key grow.

Source: Gemma Team, Gemma 2, https://arxiv.org/abs/2408.00118
"""

import torch.nn.functional as F
from torch import Tensor, nn

from vitmask.attention import Site, attention_scores, masked_softmax


class Softcap(nn.Module):
    variant = True

    def __init__(self, site: Site, cap: float = 50.0) -> None:
        super().__init__()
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
        scores = self.cap * (attention_scores(query, key, scale) / self.cap).tanh()
        return F.dropout(masked_softmax(scores, attn_mask), dropout_p).to(value.dtype) @ value
