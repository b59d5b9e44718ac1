"""How `masked_safe` lays out its results in memory."""

from torch import Tensor


def empty_result(like: Tensor, width: int | None = None) -> Tensor:
    """(B, H, N, width). If `like` keeps a token's heads together, so does this: merging them is then free."""
    batch, heads, tokens, own_width = like.shape
    width = own_width if width is None else width
    if like.stride(1) < like.stride(2):
        return like.new_empty(batch, tokens, heads, width).transpose(1, 2)
    return like.new_empty(batch, heads, tokens, width)
