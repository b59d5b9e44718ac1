"""The host's side of the Triton kernels: their arguments, grids and launches. This module is a `Kernel`."""

import functools
import math
from collections.abc import Hashable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from vitmask.attention.backends.masked_safe.kernel import (
    Gradients,
    KernelCall,
    dropout_rescale,
    dropout_threshold,
    empty_result,
    split_scale,
)
from vitmask.attention.backends.masked_safe.triton.backward import (
    bias_gradient_kernel,
    key_gradient_kernel,
    query_gradient_kernel,
)
from vitmask.attention.backends.masked_safe.triton.forward import forward_kernel
from vitmask.attention.backends.masked_safe.triton.masks import survey_kernel
from vitmask.attention.backends.masked_safe.triton.tiling import Tiles, overrides, tiles_for

name = "triton"

_MAX_WIDTH = 128
_MAX_OFFSET = 2**31 - 1  # one head's rows are addressed with 32 bits
_MASK_DTYPES = (torch.bool, torch.float32, torch.bfloat16, torch.float16)
_SURVEY_TILES = Tiles(64, 32, 4, 2)
_BIAS_PROGRAMS = 1024  # enough to fill any GPU several times

_constant = functools.lru_cache(maxsize=None, typed=True)(tl.constexpr)
Grid = tuple[int, int, int]


class Matrices(NamedTuple):
    """A matrix for each batch and head. Its rows are unbroken, and a broadcast axis has a stride of 0."""

    data: Any
    batch_stride: int
    head_stride: int
    row_stride: int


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


class Launcher:
    """Starts kernels for calls of one layout, and remembers the compiled ones.

    To find them, Triton would inspect every argument at every launch, which is slow.
    """

    def __init__(self) -> None:
        self.compiled: dict[tuple[Any, Tiles], Any] = {}

    def __call__(self, kernel: Any, grid: Grid, tiles: Tiles, *arguments: Any) -> None:
        own, step, warps, stages, registers = tiles
        if (compiled := self.compiled.get((kernel.fn, tiles))) is not None:
            compiled[grid](*arguments, own, step)
        else:
            options = {"num_warps": warps, "num_stages": stages, "maxnreg": registers}
            self.compiled[kernel.fn, tiles] = kernel[grid](*arguments, own, step, **options)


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
    output = empty_result(call.query, call.value.shape[3])
    stats = output.new_empty((*output.shape[:3], 2), dtype=torch.float32)
    tiles = _tiles("forward", call)
    launch = _launcher(call)
    with _on_device_of(output):
        attention = _attention(launch, call, tiles.step, tiles.step)
        launch(forward_kernel, _blocks(output, tiles), tiles, attention, _matrices(output), stats)
    return output, stats


def backward(call: KernelCall, upstream: Tensor, output: Tensor, row_stats: Tensor) -> Gradients:
    grad_query, grad_key, grad_value = map(empty_result, call[:3])
    deltas = row_stats.new_empty(row_stats.shape[:3])
    of_queries, of_keys = _tiles("query_gradient", call), _tiles("key_gradient", call)
    launch = _launcher(call, upstream, output, row_stats)
    with _on_device_of(output):
        attention = _attention(launch, call, of_queries.step, of_keys.step)
        shared = attention, _readable(upstream), row_stats.contiguous(), deltas
        own = _readable(output), _matrices(grad_query)
        launch(query_gradient_kernel, _blocks(grad_query, of_queries), of_queries, *shared, *own)
        own = _matrices(grad_key), _matrices(grad_value)
        launch(key_gradient_kernel, _blocks(grad_key, of_keys), of_keys, *shared, *own)
        grad_mask = _bias_gradient(launch, call, *shared) if call.mask_needs_grad else None
    return grad_query, grad_key, grad_value, grad_mask


def _launcher(call: KernelCall, *others: Tensor) -> Launcher:
    """The launcher for all that Triton specialises on: the options, and each tensor's sizes and alignment."""
    tensors = call.query, call.key, call.value, call.mask, call.seeds, *others
    layouts = [None if t is None else (t.dtype, t.shape, t.stride(), t.data_ptr() % 16) for t in tensors]
    options = call.query.get_device(), call.dropout_p, call.is_causal, *overrides.items()
    return _launcher_for(options, *layouts)


@functools.lru_cache(maxsize=1024)
def _launcher_for(*key: Hashable) -> Launcher:
    return Launcher()


def _bias_gradient(launch: Launcher, call: KernelCall, *arguments: Any) -> Tensor:
    assert call.mask is not None
    tiles, (batch, heads, queries, _) = _tiles("bias_gradient", call), call.query.shape
    counts = batch, heads, math.ceil(queries / tiles.own), math.ceil(call.key.shape[2] / tiles.step)
    owned = tuple(1 if size == 1 else count for size, count in zip(call.mask.shape, counts, strict=True))
    shared = tuple(count // own for count, own in zip(counts, owned, strict=True))
    parts = min(math.prod(shared), math.ceil(_BIAS_PROGRAMS / math.prod(owned)))
    sums = call.mask.new_empty((parts, *call.mask.shape), dtype=torch.float32)
    launch(bias_gradient_kernel, (math.prod(owned), parts, 1), tiles, *arguments, sums, owned, shared)
    return sums.sum(0) if parts > 1 else sums[0]


def _attention(launch: Launcher, call: KernelCall, key_step: int, query_step: int) -> Attention:
    """The kernels' view of the call, with its mask surveyed for steps of these sizes."""
    (_, heads, queries, width), (_, _, keys, value_width) = call.query.shape, call.value.shape
    drop = mask = None
    if call.seeds is not None:
        rate = call.dropout_p
        drop = Dropout(call.seeds.contiguous(), dropout_threshold(rate), dropout_rescale(rate))
    if call.mask is not None:
        mask = _mask(call.mask, max(queries, keys), _segment(keys, key_step), _segment(queries, query_step))
    query, key, value = map(_readable, call[:3])
    attention = Attention(
        query, key, value, mask, drop, heads, queries, keys, *_scales(call.scale, call.query.dtype),
        _constant(width), _constant(value_width), _constant(call.is_causal),
    )  # fmt: skip
    if call.mask is not None:
        mask_batch, mask_heads = call.mask.shape[:2]
        grid = mask_batch * mask_heads * math.ceil(max(queries, keys) / _SURVEY_TILES.own), 2, 1
        launch(survey_kernel, grid, _SURVEY_TILES, attention._replace(heads=mask_heads))
    return attention


def _mask(mask: Tensor, length: int, key_segment: int, query_segment: int) -> Mask:
    batch, heads, rows, columns = mask.shape
    is_bias = mask.is_floating_point()
    entries = mask if is_bias else mask.view(torch.uint8)
    if rows > 1 and columns > 1 and (columns % 16 or not is_bias):
        # To be loaded ahead, as vectors, rows must be aligned, and entries wider than a byte.
        dtype = mask.dtype if is_bias else torch.int16
        entries = mask.new_zeros((batch, heads, rows, columns + -columns % 16), dtype=dtype)
        entries[..., :columns] = mask
    survey = mask.new_empty((batch, heads, 4, length + -length % 16), dtype=torch.int32)
    return Mask(
        _matrices(entries.contiguous()), entries.shape[3], _matrices(survey), key_segment, query_segment,
        _constant(rows > 1), _constant(columns > 1), _constant(is_bias),
        _constant(torch.finfo(mask.dtype).min if is_bias else 0),
    )  # fmt: skip


def _segment(length: int, step: int) -> int:
    """log2 of the smallest size that holds whole steps, and cuts the length into at most 32 segments."""
    return (max(math.ceil(length / 32), step, _SURVEY_TILES.step) - 1).bit_length()


@functools.lru_cache(maxsize=64)
def _scales(scale: float, dtype: torch.dtype) -> tuple[float, float]:
    if abs(scale) < 2**-100:
        return float(scale), 1.0
    # float16 has no products that overflow, and a scaled query would lose its small values.
    exact, rest = (1.0, abs(scale)) if dtype == torch.float16 else split_scale(abs(scale))
    return math.copysign(exact, scale), float(rest)


def _readable(tensor: Tensor) -> Matrices:
    """The tensor as the kernels read it: in unbroken rows, with strides as well aligned as their width."""
    (_, _, rows, width), (by_batch, by_head, by_row, by_column) = tensor.shape, tensor.stride()
    if by_column != 1 or (by_batch | by_head | by_row) % math.gcd(width, 8) or rows * by_row > _MAX_OFFSET:
        return _matrices(tensor.clone(memory_format=torch.contiguous_format))
    return Matrices(tensor, by_batch, by_head, by_row)


def _matrices(tensor: Tensor) -> Matrices:
    (batch, heads, _, _), (by_batch, by_head, by_row, _) = tensor.shape, tensor.stride()
    return Matrices(tensor, by_batch if batch > 1 else 0, by_head if heads > 1 else 0, by_row)


def _tiles(kernel: str, call: KernelCall) -> Tiles:
    return tiles_for(kernel, call.query.dtype, max(call.query.shape[3], call.value.shape[3]))


def _blocks(result: Tensor, tiles: Tiles) -> Grid:
    batch, heads, length, _ = result.shape
    return batch * heads * math.ceil(length / tiles.own), 1, 1


def _on_device_of(tensor: Tensor) -> AbstractContextManager[Any]:
    return torch.cuda.device(tensor.get_device()) if tensor.is_cuda else nullcontext()
