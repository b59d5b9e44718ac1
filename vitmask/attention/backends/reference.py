"""The `reference` backend: attention as people write it by hand, hazards included."""

import torch
import torch.nn.functional as F
from torch import Tensor

from vitmask.attention.call import Call, without_autocast


def reference(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    upcast: bool = False,
) -> Tensor:
    """softmax(QK^T * scale + mask) V in the input dtype, with NaN on a fully masked row.

    It takes the arguments of torch's `scaled_dot_product_attention`.

    Args:
        upcast: Compute half-precision inputs in float32, and round the result once.
    """
    call = Call(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa).as_sdpa_sees_it()
    dtype = call.query.dtype
    if upcast:
        call = call.to(torch.promote_types(dtype, torch.float32))
    with without_autocast(query.device):
        return _formula(call.with_repeated_heads()).to(dtype)


def _formula(call: Call) -> Tensor:
    scores = call.query @ call.key.transpose(-2, -1) * call.softmax_scale()  # (B, H, L, S)
    if call.is_causal:
        future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
        scores = scores.masked_fill(future, -torch.inf)
    if call.attn_mask is not None and call.attn_mask.dtype == torch.bool:
        scores = scores.masked_fill(~call.attn_mask, -torch.inf)
    elif call.attn_mask is not None:
        scores = scores + call.attn_mask.to(scores.dtype)
    weights = F.dropout(scores.softmax(dim=-1), call.dropout_p)
    return weights @ call.value  # (B, H, L, Ev)
