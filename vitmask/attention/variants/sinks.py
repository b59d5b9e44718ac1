"""Attention sinks: a learned logit for each head joins the softmax, so that a head can attend to nothing.

Source: OpenAI, gpt-oss model card, https://arxiv.org/abs/2508.10925
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vitmask.attention import Site, attention_scores, mask_as_bias


class Sinks(nn.Module):
    variant = True

    def __init__(self, site: Site) -> None:
        super().__init__()
        self.sinks = nn.Parameter(torch.zeros(site.heads))

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        scale: float | None = None,
    ) -> Tensor:
        scores = attention_scores(query, key, scale) + mask_as_bias(attn_mask)  # (B, H, L, S)
        sinks = self.sinks[:, None, None].expand(*scores.shape[:-1], 1)
        weights = torch.cat([scores, sinks], dim=-1).softmax(-1)[..., :-1]
        return F.dropout(weights, dropout_p).to(value.dtype) @ value
