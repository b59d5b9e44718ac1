"""The interface of `masked_safe`'s kernels, and what they share: result layout, scaling and dropout."""

import functools
import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

# The gradients of query, key, value and mask. The last is None unless `mask_needs_grad`.
Gradients = tuple[Tensor, Tensor, Tensor, Tensor | None]
Value = TypeVar("Value")


class KernelCall(NamedTuple):
    """The arguments of a kernel: checked, in four dimensions, and with any strides.

    A query that sees no key is *dead*, and so is a key that no query sees. The others are *live*.
    """

    query: Tensor  # (B, H, L, E)
    key: Tensor  # (B, H, S, E)
    value: Tensor  # (B, H, S, Ev)
    mask: Tensor | None  # (B or 1, H or 1, L or 1, S or 1), boolean or of any float dtype
    seeds: Tensor | None  # (B, H, 2), int32, from `dropout_seeds`; None without dropout
    dropout_p: float
    is_causal: bool  # query i sees keys 0 to i, as far as the mask allows
    scale: float
    mask_needs_grad: bool

    def without_idle_gradient(self) -> "KernelCall":
        """The call with no gradient asked of a one-column mask. Softmax ignores it, so that is exactly 0."""
        is_idle = self.mask_needs_grad and self.mask is not None and self.mask.shape[3] == 1
        return self._replace(mask_needs_grad=False) if is_idle else self


def maker(named_tuple: type[Value]) -> Callable[[tuple[Any, ...]], Value]:
    """`named_tuple._make`, in a third of the time. On a GPU, a small ViT waits for every line of Python."""
    return functools.partial(tuple.__new__, named_tuple)  # type: ignore[type-var]


make_call = maker(KernelCall)


class Kernel(Protocol):
    """One implementation of both passes. It lays out each result by `empty_result`, and writes all of it.

    It may also have `for_calls_like(call)`: a kernel that is quicker to start, for calls of the same device,
    dtypes, shapes and options.
    """

    name: str

    def refusal(self, call: KernelCall) -> str | None:
        """Why it cannot take the call, as in "it takes head widths up to 128". It reads no tensor's data."""

    def forward(self, call: KernelCall) -> tuple[Tensor, Tensor]:
        """The output, and `row_stats`: (B, H, L, 2) in float32, for this kernel's own backward pass."""

    def backward(self, call: KernelCall, upstream: Tensor, output: Tensor, row_stats: Tensor) -> Gradients:
        """The gradients. The mask's is contiguous and float32 or wider, and never one of a single column."""


class Memo(dict[Hashable, Value]):
    """What was found out about calls of each size. It starts afresh when it is full."""

    def __setitem__(self, key: Hashable, value: Value) -> None:
        if len(self) >= 1024:
            self.clear()
        super().__setitem__(key, value)


def empty_result(like: Tensor, width: int | None = None) -> Tensor:
    """An empty (B, H, N, width) that keeps a token's heads together if `like` does, to merge for free."""
    return like.new_empty_strided(*result_layout(like, width))


def result_layout(like: Tensor, width: int | None = None) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shape and the strides of `empty_result`."""
    batch, heads, tokens, own_width = like.shape
    width = own_width if width is None else width
    by_head, by_token = (width, heads * width) if like.stride(1) < like.stride(2) else (tokens * width, width)
    return (batch, heads, tokens, width), (heads * tokens * width, by_head, by_token, 1)


def split_scale(scale: float) -> tuple[float, float]:
    """The softmax scale as two factors: one for the query, and the rest for the scores.

    The first is a power of two: it does not round the query, and keeps the product no larger than the score.
    """
    exact = min(1.0, 2.0 ** (math.frexp(scale)[1] - 1))
    return exact, scale / exact


def dropout_seeds(query: Tensor) -> Tensor:
    """Two seeds for each head, (B, H, 2), from torch's generator for the query's device."""
    return torch.randint(2**31 - 1, (*query.shape[:2], 2), dtype=torch.int32, device=query.device)


def dropout_threshold(dropout_p: float) -> int:
    return round(dropout_p * 2**24)


def dropout_rescale(dropout_p: float) -> float:
    """The factor of the weights that dropout keeps."""
    return 1 / (1 - dropout_p) if dropout_p < 1 else 0.0


def dropout_mask(seeds: Tensor, rows: slice, keys: int, dropout_p: float) -> Tensor:
    """Which weights dropout keeps: (..., rows, keys), boolean, for seeds of shape (..., 2).

    Every kernel computes this hash in both passes, so no mask is stored. In unsigned 32-bit arithmetic, with
    the finaliser of Austin Appleby's MurmurHash3 as `mix`, query i keeps its weight for key j if

        mix(mix(seeds[0] + i) ^ mix(seeds[1] + j)) >> 8 >= dropout_threshold(dropout_p)
    """
    i = torch.arange(rows.start, rows.stop, dtype=torch.int32, device=seeds.device)
    j = torch.arange(keys, dtype=torch.int32, device=seeds.device)
    bits = _mix(_mix(seeds[..., :1] + i)[..., :, None] ^ _mix(seeds[..., 1:] + j)[..., None, :])
    return _shifted(bits, 8) >= dropout_threshold(dropout_p)


def _mix(x: Tensor) -> Tensor:
    """MurmurHash3's finaliser, in place. Products in int32 wrap to the same bits as unsigned ones."""
    x ^= _shifted(x, 16)
    x *= 0x85EBCA6B - 2**32
    x ^= _shifted(x, 13)
    x *= 0xC2B2AE35 - 2**32
    x ^= _shifted(x, 16)
    return x


def _shifted(x: Tensor, bits: int) -> Tensor:
    return (x >> bits).bitwise_and_(2 ** (32 - bits) - 1)
