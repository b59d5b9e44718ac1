"""Hand 4-D inputs to the C kernel."""

import ctypes

import torch
from torch import Tensor

from vitmask.attention.backends.masked_safe.cpu import build
from vitmask.attention.backends.masked_safe.layout import empty_result
from vitmask.attention.backends.masked_safe.scaling import split_scale
from vitmask.attention.masks import allowed_by

_DTYPES = {torch.bool: 1, torch.bfloat16: 2, torch.float32: 3}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("dtype", ctypes.c_int64),
        ("sizes", ctypes.c_int64 * 4),
        ("strides", ctypes.c_int64 * 4),
    )


class _Call(ctypes.Structure):
    _fields_ = (("tensors", _Tensor * 8), ("query_scale", ctypes.c_float), ("score_scale", ctypes.c_float))


class CpuKernel:
    def __init__(
        self, instructions: str, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float
    ) -> None:
        self.library, self.scales = build.library(instructions), split_scale(scale)
        self.originals = query, key, value
        if mask is not None:
            if mask.is_floating_point():
                mask = mask.float().masked_fill(~allowed_by(mask), -torch.inf)
            mask = mask.expand(*query.shape[:3], key.shape[2])
        self.inputs = [*map(_readable, self.originals), mask]

    def forward(self, stats: Tensor) -> Tensor:
        """`stats` stays unused: the backward pass computes each softmax again."""
        query, _, value = self.originals
        (output,) = self._run([], [empty_result(query, value.shape[3])])
        return output

    def backward(self, upstream: Tensor, output: Tensor, stats: Tensor) -> list[Tensor]:
        return self._run([_readable(upstream)], list(map(empty_result, self.originals)))

    def _run(self, upstream: list[Tensor], results: list[Tensor]) -> list[Tensor]:
        query = self.originals[0]
        written = [
            torch.empty_like(t, dtype=torch.float32) if t.dtype == torch.float16 else t for t in results
        ]
        call = _Call(tuple(map(_describe, [*self.inputs, *upstream, *written])), *self.scales)
        self.library.scratch_floats.restype = ctypes.c_int64
        threads = min(torch.get_num_threads(), query.shape[0] * query.shape[1])
        memory = query.new_empty(
            threads, self.library.scratch_floats(ctypes.byref(call)), dtype=torch.float32
        )
        self.library.run(ctypes.byref(call), bool(upstream), ctypes.c_void_p(memory.data_ptr()), threads)
        return [result.copy_(values) for result, values in zip(results, written, strict=True)]


def _readable(tensor: Tensor) -> Tensor:
    """The kernel reads unbroken rows of bf16 or float32."""
    tensor = tensor.float() if tensor.dtype == torch.float16 else tensor
    return tensor if tensor.stride(3) == 1 else tensor.contiguous()


def _describe(tensor: Tensor | None) -> _Tensor:
    if tensor is None:
        return _Tensor()
    strides = tuple(stride * tensor.itemsize for stride in tensor.stride())
    return _Tensor(tensor.data_ptr(), _DTYPES[tensor.dtype], tuple(tensor.shape), strides)
