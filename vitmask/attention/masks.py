"""Attention masks: which entries, queries and keys one blocks."""

import torch
from torch import Tensor

from vitmask.errors import AttentionError


def require_mask_dtype(mask: Tensor) -> None:
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise AttentionError(
            f"A mask is boolean (True where attention is allowed) or floating point (added to the scores), "
            f"but this one is {mask.dtype}. If 1 means allowed, pass mask.bool()."
        )


def allowed_by(mask: Tensor) -> Tensor:
    """The boolean form of a mask. -inf and the dtype's lowest value block; NaN does not, so that it shows."""
    if mask.dtype == torch.bool:
        return mask
    return ~(mask <= torch.finfo(mask.dtype).min)


def without_broadcast_copies(mask: Tensor) -> Tensor:
    """Undo `expand`, so that copying the mask costs no more memory than the caller spent on it."""
    for dim in range(mask.ndim):
        if mask.stride(dim) == 0 and mask.shape[dim] > 1:
            mask = mask.narrow(dim, 0, 1)
    return mask


def live_positions(allowed: Tensor, queries: int, keys: int, is_causal: bool) -> tuple[Tensor, Tensor]:
    """Which queries see some key, (..., L), and which keys some query sees, (..., S).

    `allowed` broadcasts to (..., L, S). Nothing larger than it is built.
    """
    as_bytes = allowed.view(torch.uint8)  # reductions over bytes are vectorised; those over bools are not
    live_queries, live_keys = as_bytes.amax(dim=-1).bool(), as_bytes.amax(dim=-2).bool()
    if is_causal:
        first_key = as_bytes.argmax(dim=-1)
        last_query = queries - 1 - as_bytes.flip(-2).argmax(dim=-2)
        live_queries = live_queries & (first_key <= torch.arange(queries, device=allowed.device))
        live_keys = live_keys & (last_query >= torch.arange(keys, device=allowed.device))
    batch = allowed.shape[:-2]
    return live_queries.expand(*batch, queries), live_keys.expand(*batch, keys)
