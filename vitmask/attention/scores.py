"""Two building blocks for writing a variant: exact scores, and any mask as a bias."""

import torch
from torch import Tensor

from vitmask.attention.call import PAD_INSTEAD, default_scale, plain_mask, without_autocast
from vitmask.attention.masks import allowed_by, require_mask_dtype
from vitmask.errors import AttentionError


def attention_scores(query: Tensor, key: Tensor, scale: float | None = None) -> Tensor:
    """query @ key.mT * scale, in float32 or wider. Autocast would undo a plain `.float()`.

    Args:
        query: (..., L, E).
        key: (..., S, E).
        scale: By default 1/sqrt(E).
    """
    if query.is_nested or key.is_nested:
        raise AttentionError(f"attention_scores takes no nested tensors. {PAD_INSTEAD}")
    wide = torch.promote_types(query.dtype, torch.float32)
    with without_autocast(query.device):
        return query.to(wide) @ key.to(wide).mT * (default_scale(query) if scale is None else scale)


def mask_as_bias(attn_mask: Tensor | None) -> Tensor | float:
    """What to add to the scores: -inf where the mask blocks, and elsewhere its float, or 0.

    Args:
        attn_mask: Boolean, floating point or None, as a backend gets it.
    """
    if attn_mask is None:
        return 0.0
    attn_mask = plain_mask(attn_mask, attn_mask.device)
    require_mask_dtype(attn_mask)
    return torch.where(allowed_by(attn_mask), attn_mask if attn_mask.is_floating_point() else 0.0, -torch.inf)
