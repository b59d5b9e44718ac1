"""A softmax over the allowed entries only."""

import torch
from torch import Tensor

from vitmask.attention.call import PAD_INSTEAD, plain_mask
from vitmask.attention.masks import allowed_by, require_mask_dtype
from vitmask.errors import AttentionError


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
