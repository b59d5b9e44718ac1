"""Choose which of `masked_safe`'s kernels runs a call: Triton on a GPU, C on a CPU, or the portable one."""

import functools
import importlib.util
import logging
import os
from typing import Protocol

import torch
from torch import Tensor

from vitmask.attention.backends.masked_safe.cpu import build
from vitmask.attention.backends.masked_safe.cpu.launch import CpuKernel
from vitmask.attention.backends.masked_safe.portable import PortableKernel

PORTABLE = "portable"
_TRITON_MAX_WIDTH = 128
_TRITON_MAX_OFFSET = 2**31  # the kernels address one head's rows with 32 bits
_AGREEMENT = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}
_log = logging.getLogger("vitmask")


class FastKernel(Protocol):
    def forward(self, stats: Tensor) -> Tensor: ...
    def backward(self, upstream: Tensor, output: Tensor, stats: Tensor) -> list[Tensor]: ...


def fast_kernel(
    name: str, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float
) -> FastKernel:
    if name == "triton":
        from vitmask.attention.backends.masked_safe.triton.launch import (
            TritonKernel,  # Triton is not on every platform
        )

        return TritonKernel(query, key, value, mask, scale)
    return CpuKernel(name.removeprefix("cpu_"), query, key, value, mask, scale)


def kernel_for(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    mask_needs_grad: bool,
) -> str:
    """The same answer for a forward pass and its backward pass."""
    tensors = [query, key, value] if mask is None else [query, key, value, mask]
    if dropout_p or is_causal or mask_needs_grad or not all(map(_has_data, tensors)):
        return PORTABLE
    mask_rows = None if mask is None else min(mask.shape[2], 2)
    for name in _candidates(query.device, query.dtype):
        fits = _fits_triton(tensors) if name == "triton" else _fits_c(tensors) and _builds(name)
        if fits and _passes_trial(name, query.device, query.dtype, query.shape[3], value.shape[3], mask_rows):
            return name
    return PORTABLE


def _has_data(tensor: Tensor) -> bool:
    """Subclasses, such as fake and distributed tensors, may have no memory to point a kernel at."""
    return tensor.numel() > 0 and type(tensor) in (Tensor, torch.nn.Parameter)


@functools.cache
def _candidates(device: torch.device, dtype: torch.dtype) -> list[str]:
    if dtype not in _AGREEMENT or os.environ.get("VITMASK_KERNEL") == PORTABLE:
        return []
    if os.environ.get("TRITON_INTERPRET") == "1":
        triton_runs = dtype != torch.bfloat16  # the interpreter is silently wrong in bf16
    elif device.type == "cpu":
        return [f"cpu_{instructions}" for instructions in build.product_instructions(dtype)]
    else:
        triton_runs = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8
    return ["triton"] if triton_runs and importlib.util.find_spec("triton") else []


def _fits_triton(tensors: list[Tensor]) -> bool:
    return (
        all(t.shape[2] * t.stride(2) + t.shape[3] * t.stride(3) < _TRITON_MAX_OFFSET for t in tensors)
        and all(tensor.shape[3] <= _TRITON_MAX_WIDTH for tensor in tensors[:3])
        and all(mask.dtype == torch.bool for mask in tensors[3:])
    )


def _fits_c(tensors: list[Tensor]) -> bool:
    return all(tensor.is_cpu and tensor.dtype != torch.float64 for tensor in tensors)


@functools.cache
def _builds(name: str) -> bool:
    try:
        build.library(name.removeprefix("cpu_"))
    except (build.BuildError, OSError) as error:
        _log.warning(
            f"masked_safe runs a slower kernel, with the same guarantees. {name} did not build: {error}. "
            f"VITMASK_KERNEL={PORTABLE} skips the attempt."
        )
        return False
    return True


@functools.cache
def _passes_trial(
    name: str, device: torch.device, dtype: torch.dtype, width: int, value_width: int, mask_rows: int | None
) -> bool:
    """The first use of each variant of a kernel compares it with the portable one."""
    try:
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            error = _trial_error(name, device, dtype, width, value_width, mask_rows)
        problem = None if error <= _AGREEMENT[dtype] else f"differs from the portable one by {error:.1e}"
    except Exception as error:
        problem = f"cannot run ({error!r:.500})"
    if problem:
        _log.error(
            f"WARNING: masked_safe's {name} kernel {problem} ({device}, {dtype}, width {width}). "
            "A SLOWER kernel runs in its place. Please report this."
        )
    return problem is None


def _trial_error(
    name: str, device: torch.device, dtype: torch.dtype, width: int, value_width: int, mask_rows: int | None
) -> float:
    generator, tokens, scale = torch.Generator().manual_seed(0), 150, width**-0.5
    query, key, value, upstream = (
        torch.randn(1, 2, tokens, size, generator=generator, device="cpu").to(device, dtype)
        for size in (width, width, value_width, value_width)
    )
    mask = None
    if mask_rows is not None:
        mask = (torch.arange(tokens, device=device) < 70).view(1, 1, 1, -1)
        mask = mask if mask_rows == 1 else (mask & mask.mT).tril()
        key[:, :, 70:] = value[:, :, 70:] = torch.nan

    kernel = fast_kernel(name, query, key, value, mask, scale)
    stats = query.new_empty(1, 2, tokens, 2, dtype=torch.float32)
    output = kernel.forward(stats)
    # In float64, so that a TF32 setting cannot blur the yardstick.
    portable = PortableKernel(query.double(), key.double(), value.double(), mask, None, 0.0, False, scale)
    pairs = zip(
        [output, *kernel.backward(upstream, output, stats)],
        [portable.forward(), *portable.backward(upstream.double(), False)[:3]],
        strict=True,
    )
    return torch.stack([(ours - truth).norm() / truth.norm() for ours, truth in pairs]).max().item()
