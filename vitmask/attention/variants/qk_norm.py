"""QK normalisation: a LayerNorm on each head's queries and keys, which keeps the scores from growing.

Source: Dehghani et al., Scaling Vision Transformers to 22 Billion Parameters, https://arxiv.org/abs/2302.05442

As there, the norms have a gain and no bias.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vitmask.attention import Backend, Site, masked_safe
from vitmask.errors import AttentionError


class QKNorm(nn.Module):
    variant = True

    def __init__(self, site: Site, inner: Backend = masked_safe) -> None:
        super().__init__()
        self.inner = inner
        self.query_gain = nn.Parameter(torch.ones(site.head_dim))
        self.key_gain = nn.Parameter(torch.ones(site.head_dim))

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        scale: float | None = None,
    ) -> Tensor:
        if query.shape[-1] != len(self.query_gain):
            raise AttentionError(
                f"qk_norm has gains for heads of {len(self.query_gain)}, and the backend around it passes on "
                f"queries of {query.shape[-1]}. Put qk_norm first, as in qk_norm+differential."
            )
        query, key = (
            F.layer_norm(tensor.to(gain.dtype), gain.shape, gain, eps=1e-6).to(value.dtype)
            for tensor, gain in ((query, self.query_gain), (key, self.key_gain))
        )
        return self.inner(query, key, value, attn_mask, dropout_p, scale=scale)
