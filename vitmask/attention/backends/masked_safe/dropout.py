"""Which weights dropout keeps. Every kernel computes this same hash in both passes, so no mask is stored.

Each head draws two seeds. In unsigned 32-bit arithmetic, query i keeps its weight for key j if

    mix(mix(seeds[0] + i) ^ mix(seeds[1] + j)) >> 8 >= threshold(dropout_p)

`mix` is the finaliser of Austin Appleby's MurmurHash3.
"""

import torch
from torch import Tensor


def draw_seeds(query: Tensor) -> Tensor:
    """(B, H, 2), from torch's generator for the query's device."""
    return torch.randint(2**31 - 1, (*query.shape[:2], 2), dtype=torch.int32, device=query.device)


def threshold(dropout_p: float) -> int:
    return round(dropout_p * 2**24)


def rescale(dropout_p: float) -> float:
    """The factor of the weights that are kept."""
    return 1 / (1 - dropout_p) if dropout_p < 1 else 0.0


def kept(seeds: Tensor, rows: slice, keys: int, dropout_p: float) -> Tensor:
    """(..., rows, keys), boolean, for seeds of shape (..., 2)."""
    i = torch.arange(rows.start, rows.stop, dtype=torch.int32, device=seeds.device)
    j = torch.arange(keys, dtype=torch.int32, device=seeds.device)
    bits = _mix(_mix(seeds[..., :1] + i)[..., :, None] ^ _mix(seeds[..., 1:] + j)[..., None, :])
    return _shifted(bits, 8) >= threshold(dropout_p)


def _mix(x: Tensor) -> Tensor:
    """In place. torch has little unsigned arithmetic, but int32 products wrap to the same bits."""
    x ^= _shifted(x, 16)
    x *= 0x85EBCA6B - 2**32
    x ^= _shifted(x, 13)
    x *= 0xC2B2AE35 - 2**32
    x ^= _shifted(x, 16)
    return x


def _shifted(x: Tensor, bits: int) -> Tensor:
    return (x >> bits).bitwise_and_(2 ** (32 - bits) - 1)
