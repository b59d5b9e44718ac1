"""Compile the C kernel for the machine at hand, and hand calls to it.

Compiling takes a second or two, so no file is kept for another process or machine.
"""

import ctypes
import functools
import os
import platform
import shlex
import struct
import subprocess
import tempfile
from pathlib import Path

import torch
from torch import Tensor

from vitmask.attention._compat import cpu_has_avx512_bf16, enable_amx
from vitmask.attention.backends.masked_safe.kernel import (
    Gradients,
    Kernel,
    KernelCall,
    dropout_rescale,
    dropout_threshold,
    empty_result,
    split_scale,
)

_SOURCE = Path(__file__).with_name("attention.c")
# No -ffast-math: the kernel relies on infinities and NaN.
_FLAGS = ["-O3", "-fopenmp", "-ffp-contract=fast", "-fno-strict-aliasing", "-shared", "-fPIC"]
_THIS_CPU = ["-march=native", *(["-mprefer-vector-width=512"] if platform.machine() == "x86_64" else [])]

# These mirror Dtype, Tensor and Call in tensors.h.
_DTYPES = {torch.bool: 1, torch.bfloat16: 2, torch.float32: 3, torch.int32: 4}
_POINTER, _LAYOUT, _OPTIONS = map(struct.Struct, ["P", "q4q4q", "4f2i"])
_ABSENT, _TENSORS_IN_CALL = bytes(_POINTER.size + _LAYOUT.size), 10


class BuildError(RuntimeError):
    """The C compiler is missing, or cannot compile the kernel."""


def cpu_kernels(dtype: torch.dtype) -> list[Kernel]:
    """A kernel for each way in which this CPU can multiply matrices of that dtype, fastest first."""
    is_bf16 = dtype == torch.bfloat16
    can_use = {"amx": is_bf16 and enable_amx(), "avx512_bf16": is_bf16 and cpu_has_avx512_bf16(), "fma": True}
    return [CpuKernel(instructions) for instructions, is_usable in can_use.items() if is_usable]


@functools.cache
def library(instructions: str, *flags: str) -> ctypes.CDLL:
    """The kernel, compiled and loaded. Without `flags` for the compiler, it is made for this CPU."""
    with tempfile.TemporaryDirectory(prefix="vitmask-") as folder:
        target = Path(folder) / f"{instructions}.so"
        compile_to(target, instructions, *(flags or _THIS_CPU))
        loaded = ctypes.CDLL(str(target))
    loaded.memory_floats.restype = ctypes.c_int64
    return loaded


def compile_to(target: Path, instructions: str, *flags: str) -> None:
    compiler = shlex.split(os.environ.get("CC") or "cc")
    define = f"-DPRODUCTS_{instructions.upper()}"
    command = [*compiler, *_FLAGS, *flags, define, str(_SOURCE), "-o", str(target)]
    try:
        subprocess.run(command, check=True, capture_output=True, text=True, errors="replace")
    except (OSError, subprocess.CalledProcessError) as error:
        lines = (getattr(error, "stderr", None) or str(error)).splitlines()
        cause = next((line for line in lines if "error" in line), lines[0])
        raise BuildError(
            f"{cause}. It needs GCC 11 or newer, or Clang with OpenMP, as `cc` or in CC"
        ) from None


class CpuKernel:
    """The C kernel, with its products in `amx`, `avx512_bf16` or `fma` instructions.

    Its `row_stats` are zeros: the backward pass computes each softmax again.
    """

    def __init__(self, instructions: str, *flags: str) -> None:
        self.name, self.build = f"cpu_{instructions}", (instructions, *flags)

    @functools.cached_property
    def _build_failure(self) -> str | None:
        try:
            library(*self.build)
        except (BuildError, OSError) as error:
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
            dropout_rescale(call.dropout_p),
            dropout_threshold(call.dropout_p),
            call.is_causal,
        )
        packed = b"".join([*map(_packed, tensors), _ABSENT * (_TENSORS_IN_CALL - len(tensors)), options])

        compiled = library(*self.build)
        threads = min(torch.get_num_threads(), call.query.shape[0] * call.query.shape[1])
        memory = call.query.new_empty(compiled.memory_floats(packed, threads), dtype=torch.float32)
        compiled.run(packed, bool(upstream), ctypes.c_void_p(memory.data_ptr()), threads)
        return [to if to is values else to.copy_(values) for to, values in zip(results, written, strict=True)]


def _in_known_dtype(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype in _DTYPES else tensor.float()


def _readable(tensor: Tensor) -> Tensor:
    """The tensor as the kernel reads it: in unbroken rows of bf16 or float32."""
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
