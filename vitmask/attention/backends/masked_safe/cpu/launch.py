"""Hand a call to the C kernel."""

import ctypes
import functools
import struct

import torch
from torch import Tensor

from vitmask.attention.backends.masked_safe import dropout
from vitmask.attention.backends.masked_safe.cpu import build
from vitmask.attention.backends.masked_safe.interface import Gradients, KernelCall
from vitmask.attention.backends.masked_safe.layout import empty_result
from vitmask.attention.backends.masked_safe.scaling import split_scale

# These mirror Dtype and Tensor in tensors.h, and Call in call.h.
_DTYPES = {torch.bool: 1, torch.bfloat16: 2, torch.float32: 3, torch.int32: 4}
_POINTER, _LAYOUT, _OPTIONS = map(struct.Struct, ["P", "q4q4q", "4f2i"])
_ABSENT, _TENSORS_IN_CALL = bytes(_POINTER.size + _LAYOUT.size), 10


class CpuKernel:
    """Its `row_stats` are zeros: the backward pass computes each softmax again."""

    def __init__(self, instructions: str) -> None:
        self.instructions = instructions

    @functools.cached_property
    def _build_failure(self) -> str | None:
        try:
            build.library(self.instructions)
        except (build.BuildError, OSError) as error:
            return f"it did not build ({error}). VITMASK_KERNEL=portable skips the attempt"
        return None

    def refusal(self, call: KernelCall) -> str | None:
        if call.mask is not None and call.mask.dtype == torch.float64:
            return "it takes no float64 mask"
        return self._build_failure

    def forward(self, call: KernelCall) -> tuple[Tensor, Tensor]:
        (output,) = self._run(call, [], [empty_result(call.query, call.value.shape[3])])
        return output, output.new_zeros(*output.shape[:3], 2, dtype=torch.float32)

    def backward(self, call: KernelCall, upstream: Tensor, output: Tensor, row_stats: Tensor) -> Gradients:
        grads, mask = list(map(empty_result, call[:3])), call.mask
        if mask is None or not call.mask_needs_grad:
            grad_query, grad_key, grad_value = self._run(call, [upstream], grads)
            return grad_query, grad_key, grad_value, None
        # Heads that share a gradient take turns at it, row by row. With one row they would only queue.
        shape = (*call.query.shape[:2], *mask.shape[2:]) if mask.shape[2] == 1 else mask.shape
        grads.append(mask.new_zeros(shape, dtype=torch.float32))
        grad_query, grad_key, grad_value, grad_mask = self._run(call, [upstream], grads)
        return grad_query, grad_key, grad_value, grad_mask.sum_to_size(mask.shape)

    def _run(self, call: KernelCall, upstream: list[Tensor], results: list[Tensor]) -> list[Tensor]:
        mask, lowest = call.mask, 0.0
        if mask is not None and mask.is_floating_point():
            mask, lowest = _in_known_dtype(mask), torch.finfo(mask.dtype).min
        seeds = None if call.seeds is None else call.seeds.contiguous()[:, :, None]
        written = [t if t.dtype in _DTYPES else torch.empty_like(t, dtype=torch.float32) for t in results]
        tensors = [*map(_readable, call[:3]), mask, seeds, *map(_readable, upstream), *written]
        options = _OPTIONS.pack(
            *split_scale(call.scale),
            lowest,
            dropout.rescale(call.dropout_p),
            dropout.threshold(call.dropout_p),
            call.is_causal,
        )
        packed = b"".join([*map(_packed, tensors), _ABSENT * (_TENSORS_IN_CALL - len(tensors)), options])

        library = build.library(self.instructions)
        threads = min(torch.get_num_threads(), call.query.shape[0] * call.query.shape[1])
        memory = call.query.new_empty(library.memory_floats(packed, threads), dtype=torch.float32)
        library.run(packed, bool(upstream), ctypes.c_void_p(memory.data_ptr()), threads)
        return [to if to is values else to.copy_(values) for to, values in zip(results, written, strict=True)]


def _in_known_dtype(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype in _DTYPES else tensor.float()


def _readable(tensor: Tensor) -> Tensor:
    """The kernel reads unbroken rows of bf16 or float32."""
    tensor = _in_known_dtype(tensor)
    return tensor if tensor.stride(3) == 1 else tensor.contiguous()


def _packed(tensor: Tensor | None) -> bytes:
    if tensor is None:
        return _ABSENT
    return _POINTER.pack(tensor.data_ptr()) + _packed_layout(tensor.dtype, tensor.shape, tensor.stride())


@functools.lru_cache(1024)
def _packed_layout(dtype: torch.dtype, shape: torch.Size, strides: tuple[int, ...]) -> bytes:
    steps = (stride * dtype.itemsize if size > 1 else 0 for size, stride in zip(shape, strides, strict=True))
    return _LAYOUT.pack(_DTYPES[dtype], *shape, *steps)
