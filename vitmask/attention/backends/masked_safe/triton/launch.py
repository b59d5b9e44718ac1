"""The host's side of the Triton kernels: their arguments, grids and launches. This module is a `Kernel`."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from triton.language.target_info import is_hip

from vitmask.attention.backends.masked_safe.kernel import (
    Gradients,
    KernelCall,
    Memo,
    dropout_rescale,
    dropout_threshold,
    empty_result,
    maker,
    result_layout,
    split_scale,
)
from vitmask.attention.backends.masked_safe.triton._compat import starter
from vitmask.attention.backends.masked_safe.triton.backward import (
    bias_gradient_kernel,
    key_gradient_kernel,
    query_gradient_kernel,
)
from vitmask.attention.backends.masked_safe.triton.forward import forward_kernel
from vitmask.attention.backends.masked_safe.triton.masks import survey_kernel
from vitmask.attention.backends.masked_safe.triton.tiling import KERNELS, Tiles, overrides, tiles_for

name = "triton"

_MAX_WIDTH = 128
_MAX_OFFSET = 2**31 - 1  # one head's rows are addressed with 32 bits
_MASK_DTYPES = (torch.bool, torch.float32, torch.bfloat16, torch.float16)
_SURVEY_TILES = Tiles(64, 32, 4, 2)
_BIAS_PROGRAMS = 1024  # enough to fill any GPU several times

_constant = functools.lru_cache(maxsize=None, typed=True)(tl.constexpr)
_sized_kernels = Memo["SizedKernel"]()
# Query, key and value, and in the backward pass also the upstream gradient and the output.
Tensors = tuple[Tensor, ...]


class Matrices(NamedTuple):
    """A matrix for each batch and head. Its rows are unbroken, and a broadcast axis has a stride of 0."""

    data: Any
    batch_stride: int
    head_stride: int
    row_stride: int
    column_stride: int  # always 1


class Mask(NamedTuple):
    """The mask, and what `survey_kernel` finds in it."""

    entries: Matrices  # 0 and 1 if it is boolean
    columns: int
    survey: Matrices
    key_segment: int  # log2 of the keys that one bit of a query's reach stands for
    query_segment: int
    HAS_ROWS: Any  # False if it is the same for all queries
    HAS_COLUMNS: Any
    IS_BIAS: Any
    LOWEST: Any  # the value that blocks


class Dropout(NamedTuple):
    seeds: Any  # (B, H, 2), contiguous
    threshold: int
    rescale: float


class Attention(NamedTuple):
    """A call as the kernels see it. Fields in capitals, and those that are None, are known at compile time.

    A *logit* is a score divided by `logit_scale`, which is applied inside the exponential.
    """

    query: Matrices
    key: Matrices
    value: Matrices
    mask: Any
    dropout: Any
    heads: int
    queries: int
    keys: int
    exact_scale: float  # a signed power of two, for one side of the product
    logit_scale: float  # the rest of the scale, which is positive
    WIDTH: Any
    VALUE_WIDTH: Any
    IS_CAUSAL: Any


_matrices, _attention = maker(Matrices), maker(Attention)


def refusal(call: KernelCall) -> str | None:
    (_, heads, queries, width), (_, _, keys, value_width) = call.query.shape, call.value.shape
    if max(width, value_width) > _MAX_WIDTH:
        return f"it takes head widths up to {_MAX_WIDTH}"
    mask_size = 0
    if call.mask is not None:
        if call.mask.dtype not in _MASK_DTYPES:
            return f"it takes no mask in {call.mask.dtype}"
        mask_size = call.mask.shape[2] * (call.mask.shape[3] + 16)
    if max(max(queries, keys) * heads * _MAX_WIDTH, mask_size) > _MAX_OFFSET:
        return "it addresses an image's tokens and a head's mask with 32 bits"
    return None


def forward(call: KernelCall) -> tuple[Tensor, Tensor]:
    return for_calls_like(call).forward(call)


def backward(call: KernelCall, upstream: Tensor, output: Tensor, row_stats: Tensor) -> Gradients:
    return for_calls_like(call).backward(call, upstream, output, row_stats)


def for_calls_like(call: KernelCall) -> "SizedKernel":
    query, mask = call.query, call.mask is None or (call.mask.dtype, call.mask.shape)
    sizes = query.device, query.dtype, query.shape, call.value.shape, mask, call[5:]
    if sizes not in _sized_kernels:
        _sized_kernels[sizes] = SizedKernel(query.get_device())
    return _sized_kernels[sizes]


class SizedKernel:
    """This kernel for calls that differ only in their strides. It keeps a `Launcher` for each layout."""

    name, refusal = name, staticmethod(refusal)

    def __init__(self, device: int) -> None:
        self.device, self.launchers = device, Memo[Launcher]()

    def forward(self, call: KernelCall) -> tuple[Tensor, Tensor]:
        return self._run(Launcher.forward, call, call[:3], None)

    def backward(self, call: KernelCall, upstream: Tensor, output: Tensor, row_stats: Tensor) -> Gradients:
        return self._run(Launcher.backward, call, (*call[:3], upstream, output), _unbroken(row_stats))

    def _run(self, one_pass: Any, call: KernelCall, tensors: Tensors, stats: Tensor | None) -> Any:
        layout: list[Any] = [*overrides.items()]
        for tensor in tensors:
            layout += tensor.stride(), tensor.data_ptr() % 16
        if (launcher := self.launchers.get(key := tuple(layout))) is None:
            if not all(map(_is_readable, tensors)):
                copies = tuple(t if _is_readable(t) else empty_result(t).copy_(t) for t in tensors)
                return self._run(one_pass, call, copies, stats)
            launcher = self.launchers[key] = Launcher(call, tensors)
        if self.device < 0 or self.device == torch.cuda.current_device():
            return one_pass(launcher, call, tensors, stats)
        with torch.cuda.device(self.device):
            return one_pass(launcher, call, tensors, stats)


class Launcher:
    """The passes for calls of one layout. It keeps all that does not depend on where their tensors lie.

    A small ViT waits for the host, and Triton would inspect every argument of every launch to find its code.
    """

    def __init__(self, call: KernelCall, tensors: Tensors) -> None:
        (batch, heads, queries, width), (_, _, keys, value_width) = call.query.shape, call.value.shape
        self.strides = [tensor.stride() for tensor in tensors]
        self.sizes: tuple[Any, ...] = (
            heads, queries, keys, *_scales(call.scale, call.query.dtype),
            *map(tl.constexpr, (width, value_width, call.is_causal)),
        )  # fmt: skip
        self.output = result_layout(call.query, value_width)
        self.deltas = (batch, heads, queries), (heads * queries, queries, 1)
        self.stats = (batch, heads, queries, 2), (2 * heads * queries, 2 * queries, 2, 1)
        self.gradients = [result_layout(tensor) for tensor in call[:3]]
        tiles = {kernel: tiles_for(kernel, call.query.dtype, max(width, value_width)) for kernel in KERNELS}

        def over(length: int, kernel: Any, tiles: Tiles) -> Launch:
            return Launch(kernel, (batch * heads * math.ceil(length / tiles.own), 1, 1), tiles)

        self.attend = over(queries, forward_kernel, tiles["forward"])
        self.to_queries = over(queries, query_gradient_kernel, tiles["query_gradient"])
        self.to_keys = over(keys, key_gradient_kernel, tiles["key_gradient"])
        if call.mask is None:
            return
        blocks = math.prod(call.mask.shape[:2]) * math.ceil(max(queries, keys) / _SURVEY_TILES.own)
        self.survey = Launch(survey_kernel, (blocks, 2, 1), _SURVEY_TILES)
        own, step = tiles["bias_gradient"][:2]
        counts = batch, heads, math.ceil(queries / own), math.ceil(keys / step)
        owned = tuple(1 if size == 1 else count for size, count in zip(call.mask.shape, counts, strict=True))
        shared = tuple(count // own for count, own in zip(counts, owned, strict=True))
        parts = min(math.prod(shared), math.ceil(_BIAS_PROGRAMS / math.prod(owned)))
        self.to_bias = Launch(bias_gradient_kernel, (math.prod(owned), parts, 1), tiles["bias_gradient"])
        self.bias_tiles = owned, shared

    def forward(self, call: KernelCall, tensors: Tensors, _: None) -> tuple[Tensor, Tensor]:
        shape, strides = self.output
        output = call.query.new_empty_strided(shape, strides)
        stats = output.new_empty_strided(*self.stats, dtype=torch.float32)
        attention = self._attention(call, tensors, self.attend, self.attend)
        self.attend.start(attention, _matrices((output, *strides)), stats)
        return output, stats

    def backward(self, call: KernelCall, tensors: Tensors, stats: Tensor) -> Gradients:
        (upstream, output), (of_query, of_key, of_value) = tensors[3:], self.gradients
        grad_query = upstream.new_empty_strided(*of_query)
        grad_key, grad_value = upstream.new_empty_strided(*of_key), upstream.new_empty_strided(*of_value)
        attention = self._attention(call, tensors, self.to_queries, self.to_keys)
        shared = (
            attention,
            _matrices((upstream, *self.strides[3])),
            stats,
            stats.new_empty_strided(*self.deltas),
        )
        self.to_queries.start(
            *shared, _matrices((output, *self.strides[4])), _matrices((grad_query, *of_query[1]))
        )
        self.to_keys.start(*shared, _matrices((grad_key, *of_key[1])), _matrices((grad_value, *of_value[1])))
        if call.mask is None or not call.mask_needs_grad:
            return grad_query, grad_key, grad_value, None
        sums = stats.new_empty(parts := self.to_bias.grid[1], *call.mask.shape)
        self.to_bias.start(*shared, sums, *self.bias_tiles)
        return grad_query, grad_key, grad_value, sums.sum(0) if parts > 1 else sums[0]

    def _attention(
        self, call: KernelCall, tensors: Tensors, over_keys: "Launch", over_queries: "Launch"
    ) -> Attention:
        """The kernels' view of the call, with its mask surveyed for the steps of these two."""
        (query, key, value), (mask, seeds, rate) = tensors[:3], call[3:6]
        strides, drop = self.strides, None
        inputs = (
            _matrices((query, *strides[0])),
            _matrices((key, *strides[1])),
            _matrices((value, *strides[2])),
        )
        if seeds is not None:
            drop = Dropout(_unbroken(seeds), dropout_threshold(rate), dropout_rescale(rate))
        if mask is None:
            return _attention((*inputs, None, drop, *self.sizes))
        queries, keys = self.sizes[1:3]
        segments = _segment(keys, over_keys.tiles.step), _segment(queries, over_queries.tiles.step)
        surveyed = _mask(mask, max(queries, keys), *segments)
        self.survey.start(_attention((*inputs, surveyed, drop, mask.shape[1], *self.sizes[1:])))
        return _attention((*inputs, surveyed, drop, *self.sizes))


class Launch:
    """One kernel on one grid. Triton finds its code at the first `start`, and is not asked again."""

    def __init__(self, kernel: Any, grid: tuple[int, int, int], tiles: Tiles) -> None:
        self.kernel, self.grid, self.tiles = kernel, grid, tiles
        self.start: Callable[..., None] = self._find_and_start

    def _find_and_start(self, *arguments: Any) -> None:
        own, step, warps, stages, registers = self.tiles
        options = {"num_warps": warps, "num_stages": stages} | ({} if is_hip() else {"maxnreg": registers})
        if (compiled := self.kernel[self.grid](*arguments, own, step, **options)) is not None:
            self.start = starter(compiled, self.grid, own, step)  # the interpreter compiles nothing


def _mask(mask: Tensor, length: int, key_segment: int, query_segment: int) -> Mask:
    batch, heads, rows, columns = mask.shape
    is_bias = mask.is_floating_point()
    if rows > 1 and columns > 1 and (columns % 16 or not is_bias):
        # To be loaded ahead, as vectors, rows must be aligned, and entries wider than a byte.
        dtype = mask.dtype if is_bias else torch.int16
        entries = mask.new_zeros((batch, heads, rows, columns + -columns % 16), dtype=dtype)
        entries[..., :columns] = mask
    else:
        entries = _unbroken(mask if is_bias else mask.view(torch.uint8))
    survey = mask.new_empty((batch, heads, 4, length + -length % 16), dtype=torch.int32)
    return Mask(
        _broadcasting(entries), entries.shape[3], _broadcasting(survey), key_segment, query_segment,
        _constant(rows > 1), _constant(columns > 1), _constant(is_bias),
        _constant(torch.finfo(mask.dtype).min if is_bias else 0),
    )  # fmt: skip


@functools.lru_cache(maxsize=1024)
def _segment(length: int, step: int) -> int:
    """log2 of the smallest size that holds whole steps, and cuts the length into at most 32 segments."""
    return (max(math.ceil(length / 32), step, _SURVEY_TILES.step) - 1).bit_length()


def _scales(scale: float, dtype: torch.dtype) -> tuple[float, float]:
    if abs(scale) < 2**-100:
        return float(scale), 1.0
    # float16 has no products that overflow, and a scaled query would lose its small values.
    exact, rest = (1.0, abs(scale)) if dtype == torch.float16 else split_scale(abs(scale))
    return math.copysign(exact, scale), float(rest)


def _is_readable(tensor: Tensor) -> bool:
    """Whether its rows are unbroken, its start is aligned, and its strides are as aligned as its width."""
    (_, _, rows, width), (by_batch, by_head, by_row, by_column) = tensor.shape, tensor.stride()
    is_aligned = not tensor.data_ptr() % 16 and not (by_batch | by_head | by_row) % math.gcd(width, 8)
    return by_column == 1 and is_aligned and rows * by_row <= _MAX_OFFSET


def _unbroken(tensor: Tensor) -> Tensor:
    """The tensor, or a copy, in one aligned piece of memory."""
    is_so = tensor.is_contiguous() and not tensor.data_ptr() % 16
    return tensor if is_so else tensor.clone(memory_format=torch.contiguous_format)


def _broadcasting(unbroken: Tensor) -> Matrices:
    batch, heads, rows, columns = unbroken.shape
    size = rows * columns
    return _matrices((unbroken, heads * size if batch > 1 else 0, size if heads > 1 else 0, columns, 1))
