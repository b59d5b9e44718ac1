"""Soft-capped attention: a tanh keeps the scores within [-cap, cap], however large q and k grow.

vitmask check attention=examples/softcap_attention.py:softcap_attention attention.variant=true
vitmask train attention=examples/softcap_attention.py:softcap_attention attention.variant=true attention.cap=5
"""

import torch
from torch import Tensor

from vitmask import masked_softmax


def softcap_attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, cap: float = 30.0
) -> Tensor:
    scores = query @ key.mT * query.shape[-1] ** -0.5  # (B, H, L, S)
    return masked_softmax(cap * torch.tanh(scores / cap), attn_mask) @ value
