"""A fast kernel is compiled on the user's machine, so its first use compares it with the portable one."""

from typing import NamedTuple

import torch
from torch import Tensor

from vitmask.attention.backends.masked_safe import portable
from vitmask.attention.backends.masked_safe.interface import Kernel, KernelCall
from vitmask.errors import WrongKernelError

TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}
_RESULTS = ("output", "query gradient", "key gradient", "value gradient", "mask gradient")
_TOKENS, _LIVE_KEYS = 150, 70


class Variant(NamedTuple):
    """What decides which code a kernel runs."""

    device: torch.device
    dtype: torch.dtype
    width: int
    value_width: int
    mask_dtype: torch.dtype | None
    mask_axes: tuple[bool, ...]  # False where it broadcasts
    mask_needs_grad: bool
    is_causal: bool
    dropout: bool

    @classmethod
    def of(cls, call: KernelCall) -> "Variant":
        query, mask = call.query, call.mask
        return cls(
            query.device,
            query.dtype,
            query.shape[3],
            call.value.shape[3],
            None if mask is None else mask.dtype,
            () if mask is None else tuple([size > 1 for size in mask.shape]),
            call.mask_needs_grad,
            call.is_causal,
            call.seeds is not None,
        )


def failure(name: str, kernel: Kernel, variant: Variant) -> str | None:
    """Why the kernel cannot run here, if so. One that runs and gives a wrong result is an error."""
    call, upstream = _example(variant)
    try:
        results = _results(kernel, call, upstream)
    except torch.OutOfMemoryError:
        raise  # which says nothing about the kernel
    except Exception as error:
        return f"it failed to start ({error!r:.500})"
    # In float64, so that a TF32 setting cannot blur the yardstick.
    wide = call._replace(query=call.query.double(), key=call.key.double(), value=call.value.double())
    for part, ours, truth in zip(
        _RESULTS, results, _results(portable, wide, upstream.double()), strict=False
    ):
        gap = ((ours - truth).norm() / truth.norm()).item()
        if not gap <= TOLERANCES[variant.dtype]:
            raise WrongKernelError(
                f"masked_safe's {name} kernel is wrong on this machine: in its trial, the {part} differs "
                f"from float64 by {gap:.1e}. Set VITMASK_KERNEL=portable to run without it, and please "
                f"report this, with {variant}."
            )
    return None


def _results(kernel: Kernel, call: KernelCall, upstream: Tensor) -> list[Tensor]:
    output, row_stats = kernel.forward(call)
    return [
        output,
        *(grad for grad in kernel.backward(call, upstream, output, row_stats) if grad is not None),
    ]


def _example(variant: Variant) -> tuple[KernelCall, Tensor]:
    """A call with dead keys that hold NaN, and its upstream gradient. torch's generators stay as they are."""
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(variant.device)

    heads = (2 if variant.mask_needs_grad else 1, 2)
    query, key, value, upstream = (
        normal(*heads, _TOKENS, width).to(variant.dtype)
        for width in (variant.width, variant.width, variant.value_width, variant.value_width)
    )
    mask = seeds = None
    if variant.mask_dtype is not None:
        sizes = zip((*heads, _TOKENS, _TOKENS), variant.mask_axes, strict=True)
        bias = normal(*(size if varies else 1 for size, varies in sizes))
        allowed = normal(*bias.shape) > -1
        allowed[..., :2, :2] = True
        if bias.shape[3] > 1:
            allowed[..., _LIVE_KEYS:] = False
            key[:, :, _LIVE_KEYS:] = value[:, :, _LIVE_KEYS:] = torch.nan
        is_boolean = variant.mask_dtype == torch.bool
        mask = allowed if is_boolean else bias.masked_fill(~allowed, -torch.inf).to(variant.mask_dtype)
    if variant.dropout:
        seeds = (normal(*heads, 2).abs() * 2**28).int()
    options = 0.25 * variant.dropout, variant.is_causal, variant.width**-0.5, variant.mask_needs_grad
    return KernelCall(query, key, value, mask, seeds, *options), upstream
