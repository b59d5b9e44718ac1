"""Linear attention: weights of phi(query) . phi(key), so that keys and values can be summed first.

Source: Katharopoulos et al., Transformers are RNNs, https://arxiv.org/abs/2006.16236

phi is elu + 1. The cost is linear in the length, unless the mask differs between queries. It has no dropout,
because the weights are never formed.
"""

import torch
from torch import Tensor, nn

from vitmask.attention import masked_softmax
from vitmask.attention.call import without_autocast


class Linear(nn.Module):
    variant = True

    def forward(self, query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None) -> Tensor:
        wide = torch.promote_types(value.dtype, torch.float32)
        with without_autocast(value.device):
            q, k = _phi(query.to(wide)), _phi(key.to(wide))
            # A column of ones gives each row's total.
            v = torch.cat([value.to(wide), torch.ones_like(value[..., :1])], dim=-1)
            if attn_mask is None:
                sums = q @ (k.mT @ v)
            else:
                # A bias multiplies a weight by its exponential, as it does under a softmax.
                factors = masked_softmax(k.new_zeros(1, k.shape[-2]), attn_mask)
                sums = q @ (k.mT * factors @ v) if factors.shape[-2] == 1 else (q @ k.mT * factors) @ v
        totals = sums[..., -1:]
        return (sums[..., :-1] / totals.masked_fill(totals == 0, 1)).to(value.dtype)


def _phi(x: Tensor) -> Tensor:
    """elu(x) + 1, written so that a small value is not rounded away."""
    return torch.where(x > 0, x + 1, x.clamp(max=0).exp())
