"""Sigmoid attention: each key is weighed on its own, with no normalisation over the row.

Source: Ramapuram et al., Theory, Analysis, and Best Practices for Sigmoid Self-Attention,
https://arxiv.org/abs/2409.04431
"""

from __future__ import annotations  # torch 2.9's compiler cannot evaluate an inner function's

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vitmask.attention import attention_scores, blockwise, mask_as_bias


class Sigmoid(nn.Module):
    variant = True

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
            scores = attention_scores(query, key, scale) + mask_as_bias(mask)  # (B, H, queries, S)
            # A bias of -log(n) makes the weights sum to about 1. Counting live keys keeps padding out of n.
            live_keys = (scores != -torch.inf).sum(-1, keepdim=True).clamp(min=1)
            weights = (scores - live_keys.to(scores.dtype).log()).sigmoid()
            return F.dropout(weights, dropout_p).to(value.dtype) @ value

        return blockwise(attend, query, key, value, attn_mask)
