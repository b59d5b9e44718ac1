"""Sigmoid attention: each key is weighed on its own, with no normalisation over the row.

vitmask check attention=examples/sigmoid_attention.py:sigmoid_attention attention.variant=true
vitmask train attention=examples/sigmoid_attention.py:sigmoid_attention attention.variant=true
"""

import torch
from torch import Tensor


def sigmoid_attention(query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None) -> Tensor:
    scores = query @ key.mT * query.shape[-1] ** -0.5  # (B, H, L, S)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        scores = scores.masked_fill(~attn_mask, -torch.inf)
    elif attn_mask is not None:
        scores = scores + attn_mask
    # A bias of -log(n) makes the weights sum to about 1. Counting visible keys keeps padding out of n.
    visible_keys = (scores > torch.finfo(scores.dtype).min).sum(-1, keepdim=True).clamp(min=1)
    return (scores - visible_keys.to(scores.dtype).log()).sigmoid() @ value
