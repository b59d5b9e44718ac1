"""Building blocks for a variant: exact scores, any mask as a bias, and a softmax that masks cannot break."""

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


def masked_softmax(scores: Tensor, mask: Tensor | None, dim: int = -1) -> Tensor:
    """Softmax along `dim` over the entries that `mask` allows.

    Blocked entries get exactly zero weight and gradient, whatever they hold, and so does a fully blocked
    row. The mask may be changed in place before the backward pass. Derivatives of any order work.

    Args:
        scores: The logits.
        mask: Broadcasts against `scores`. True allows an entry, and a float is added to it.
        dim: The axis along which the result sums to 1.
    """
    if mask is None:
        return scores.softmax(dim)
    if scores.is_nested or mask.is_nested:
        raise AttentionError(f"masked_softmax takes no nested tensors. {PAD_INSTEAD}")
    mask = plain_mask(mask, scores.device)
    require_mask_dtype(mask)
    logits = scores.to(torch.promote_types(scores.dtype, torch.float32))
    if mask.is_floating_point():
        logits = logits + mask
    blocked = ~allowed_by(mask)  # a new tensor, so autograd never holds the caller's mask
    logits, blocked = torch.broadcast_tensors(logits, blocked)
    # Empty rows are repaired before the softmax: repairing after it would leave NaN in the gradient.
    empty = blocked.all(dim, keepdim=True)
    logits = logits.masked_fill(blocked, -torch.inf).masked_fill(empty, 0.0)
    return logits.softmax(dim).masked_fill(blocked, 0.0).to(scores.dtype)
