"""Choose between `masked_safe`'s Triton kernel and its portable one."""

import functools
import importlib.util
import logging
import os

import torch
from torch import Tensor

from vitmask.attention.portable import PortableKernel

_MAX_WIDTH = 128
_MAX_OFFSET = 2**31  # the kernels address one head's rows with 32 bits
_AGREEMENT = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}


def uses_triton(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout_p: float, is_causal: bool
) -> bool:
    """The same answer for a forward pass and its backward pass."""
    if not _can_run(query.device, query.dtype) or dropout_p or is_causal:
        return False
    tensors = [query, key, value] if mask is None else [query, key, value, mask]
    if any(
        not t.numel() or t.shape[2] * t.stride(2) + t.shape[3] * t.stride(3) >= _MAX_OFFSET for t in tensors
    ):
        return False
    if max(query.shape[3], value.shape[3]) > _MAX_WIDTH or (mask is not None and mask.dtype != torch.bool):
        return False
    mask_rows = None if mask is None else min(mask.shape[2], 2)
    return _passes_trial(query.device, query.dtype, query.shape[3], value.shape[3], mask_rows)


@functools.cache
def _can_run(device: torch.device, dtype: torch.dtype) -> bool:
    if dtype not in _AGREEMENT or os.environ.get("VITMASK_KERNEL") == "portable":
        return False
    if os.environ.get("TRITON_INTERPRET") == "1":
        supported = dtype != torch.bfloat16  # the interpreter is silently wrong in bf16
    else:
        supported = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8
    return supported and importlib.util.find_spec("triton") is not None


@functools.cache
def _passes_trial(
    device: torch.device, dtype: torch.dtype, width: int, value_width: int, mask_rows: int | None
) -> bool:
    """The first use of each variant of the kernel compares it with the portable one."""
    try:
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            error = _trial_error(device, dtype, width, value_width, mask_rows)
        problem = None if error <= _AGREEMENT[dtype] else f"differs from the portable one by {error:.1e}"
    except Exception as error:
        problem = f"cannot run ({error!r:.500})"
    if problem:
        logging.getLogger("vitmask").error(
            f"WARNING: masked_safe's Triton kernel {problem} ({device}, {dtype}, width {width}). "
            "The slower PORTABLE kernel runs in its place. Please report this."
        )
    return problem is None


def _trial_error(
    device: torch.device, dtype: torch.dtype, width: int, value_width: int, mask_rows: int | None
) -> float:
    from vitmask.attention.triton_launch import TritonKernel

    generator, tokens = torch.Generator().manual_seed(0), 150
    query, key, value, upstream = (
        torch.randn(1, 2, tokens, size, generator=generator, device="cpu").to(device, dtype)
        for size in (width, width, value_width, value_width)
    )
    mask = None
    if mask_rows is not None:
        mask = (torch.arange(tokens, device=device) < 70).view(1, 1, 1, -1)
        mask = mask if mask_rows == 1 else (mask & mask.mT).tril()
        key[:, :, 70:] = value[:, :, 70:] = torch.nan

    kernel, stats = (
        TritonKernel(query, key, value, mask, width**-0.5),
        query.new_empty(1, 2, tokens, 2, dtype=torch.float32),
    )
    output = kernel.forward(stats)
    # In float64, so that a TF32 setting cannot blur the yardstick.
    portable = PortableKernel(
        query.double(), key.double(), value.double(), mask, None, 0.0, False, width**-0.5
    )
    pairs = zip(
        [output, *kernel.backward(upstream, output, stats)],
        [portable.forward(), *portable.backward(upstream.double(), False)[:3]],
        strict=True,
    )
    return torch.stack([(ours - truth).norm() / truth.norm() for ours, truth in pairs]).max().item()
