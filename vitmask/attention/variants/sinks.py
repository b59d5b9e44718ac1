"""Attention sinks: a learned logit for each head joins the softmax, so that a head can attend to nothing.

Source: OpenAI, gpt-oss model card, https://arxiv.org/abs/2508.10925

The sink is one more key and value, both zero, so that its score is its bias.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vitmask.attention import Backend, Site, mask_as_bias, masked_safe


class Sinks(nn.Module):
    variant = True

    def __init__(self, site: Site, inner: Backend = masked_safe) -> None:
        super().__init__()
        self.inner = inner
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
        bias = self.sinks.new_zeros(len(self.sinks), 1, key.shape[-2]) + mask_as_bias(attn_mask)
        bias = torch.cat([bias, self.sinks[:, None, None].expand(*bias.shape[:-1], 1)], dim=-1)
        key, value = (F.pad(tensor, (0, 0, 0, 1)) for tensor in (key, value))
        return self.inner(query, key, value, bias, dropout_p, scale=scale)
