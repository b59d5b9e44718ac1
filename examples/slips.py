"""Two slips that a curve does not show, and that vitmask tells apart.

vitmask train -m attention=sdpa,masked_safe,examples/slips.py:no_scale,examples/slips.py:in_bf16
"""

import torch.nn.functional as F
from torch import Tensor


def no_scale(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """It forgets to divide the scores by the square root of the head width."""
    return (query @ key.mT).softmax(-1) @ value


def in_bf16(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """It casts float32 to bf16, as wrappers of flash-attn do."""
    return F.scaled_dot_product_attention(query.bfloat16(), key.bfloat16(), value.bfloat16()).to(query.dtype)
