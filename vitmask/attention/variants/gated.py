"""Gated attention: each token's own input scales every channel of what attention gives it.

Source: Qiu et al., Gated Attention for Large Language Models, https://arxiv.org/abs/2505.06708

This is the form that does best there: an elementwise sigmoid gate on the output of SDPA.
"""

from torch import Tensor, nn

from vitmask.attention import Backend, Context, Site, masked_safe
from vitmask.errors import AttentionError


class Gated(nn.Module):
    variant = True

    def __init__(self, site: Site, inner: Backend = masked_safe) -> None:
        super().__init__()
        self.inner = inner
        self.gate = nn.Linear(site.dim, site.heads * site.head_dim, bias=False)
        nn.init.trunc_normal_(self.gate.weight, std=0.02)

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
        if context.input.shape[1] != query.shape[2]:
            raise AttentionError(
                f"gated needs an input token for each query, and {context.site.name} pools its input. "
                "Leave that site out with attention.sites."
            )
        gate = self.gate(context.input).unflatten(-1, (query.shape[1], -1)).transpose(1, 2)
        output = self.inner(query, key, value, attn_mask, dropout_p, scale=scale)
        if (copies := output.shape[-1] // gate.shape[-1]) > 1:  # inside `differential`, values are wider
            gate = gate.repeat(1, 1, 1, copies)
        return output * gate.sigmoid()
