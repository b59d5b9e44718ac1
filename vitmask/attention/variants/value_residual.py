"""Value residual: every layer attends over a mix of its own values and the first layer's.

Source: Zhou et al., Value Residual Learning, https://arxiv.org/abs/2410.17897

`share` is the first layer's part; the paper's identity form has a half. All sites must see the same tokens.
"""

import torch
from torch import Tensor, nn

from vitmask.attention import Backend, Context, Site, masked_safe
from vitmask.errors import AttentionError


class ValueResidual(nn.Module):
    variant = True

    def __init__(self, site: Site, share: float = 0.5, inner: Backend = masked_safe) -> None:
        super().__init__()
        if not 0 <= share <= 1:
            raise ValueError(f"share must be from 0 to 1, not {share}")
        self.inner, self.share = inner, share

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
        first = context.shared.setdefault("value_residual", value)
        if first.shape != value.shape or context.is_windowed:
            raise AttentionError(
                f"value_residual needs the same tokens in every layer, and {context.site.name} has windows "
                "or other tokens than the first. Use a plain ViT, or leave it out with attention.sites."
            )
        mixed = torch.lerp(value, first.to(value.dtype), self.share)
        return self.inner(query, key, mixed, attn_mask, dropout_p, scale=scale)
