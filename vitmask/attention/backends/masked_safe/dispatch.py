"""The choice of `masked_safe`'s kernel for a call: Triton on a GPU, C on a CPU, or else the portable one.

The fast kernels are compiled on the user's machine, so each is compared with the portable one on first use.
"""

import functools
import importlib.util
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vitmask.attention.backends.masked_safe import portable
from vitmask.attention.backends.masked_safe.cpu.launch import cpu_kernels
from vitmask.attention.backends.masked_safe.kernel import Kernel, KernelCall, Memo
from vitmask.errors import WrongKernelError

_TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}
_RESULTS = ("output", "query gradient", "key gradient", "value gradient", "mask gradient")
_TEST_TOKENS, _TEST_LIVE_KEYS = 150, 70


class Specialization(NamedTuple):
    """The properties of a call that decide which code a kernel runs. Each gets its own self-test."""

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
    def of(cls, call: KernelCall) -> "Specialization":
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


known_calls = Memo[tuple[Kernel, tuple[Any, ...]]]()  # by a checked call's signature: its kernel and options
_self_tests: dict[tuple[Kernel, Specialization], str | None] = {}
_is_quiet = ContextVar("is_quiet", default=False)


def choose(call: KernelCall, run_self_test: bool = True) -> tuple[Kernel, str | None]:
    """The fastest kernel that takes the call, and why no faster one does, unless the user asked for this one.

    Without `run_self_test`, a kernel that has not been tested yet is taken on trust.
    """
    kernels, reason = _fast_kernels(call.query.device, call.query.dtype)
    if kernels and not (call.query.numel() and call.value.numel()):
        return portable, "a tensor is empty"
    for kernel in kernels:
        refusal, test = kernel.refusal(call), (kernel, Specialization.of(call))
        if run_self_test and not refusal and test not in _self_tests:
            _self_tests[test] = self_test(*test)
        if not (refusal := refusal or _self_tests.get(test)):
            return kernel, reason
        reason = f"{kernel.name} cannot take the call: {refusal}"
    return portable, reason


@functools.cache
def _fast_kernels(device: torch.device, dtype: torch.dtype) -> tuple[list[Kernel], str | None]:
    """The fast kernels for a device and a dtype, fastest first, or else why there are none."""
    if os.environ.get("VITMASK_KERNEL") == portable.name:
        return [], None
    if dtype not in _TOLERANCES:
        return [], f"the fast kernels do not compute in {dtype}"
    if os.environ.get("TRITON_INTERPRET") == "1":
        if dtype == torch.bfloat16:
            return [], "Triton's interpreter is wrong in bf16"
    elif device.type == "cpu":
        return cpu_kernels(dtype), None
    elif device.type != "cuda":
        return [], f"there is no fast kernel for {device.type} devices"
    elif torch.cuda.get_device_capability(device)[0] < 8:
        return [], "the Triton kernel needs a GPU of sm_80 or newer"
    if not importlib.util.find_spec("triton"):
        return [], "Triton is not installed"
    from vitmask.attention.backends.masked_safe.triton import launch

    return [launch], None


def warn_of_slower_kernel(name: str, reason: str) -> None:
    """Log why a slower kernel runs, once for each reason."""
    if not _is_quiet.get():
        _warn_once(name, reason)


@functools.cache
def _warn_once(name: str, reason: str) -> None:
    logging.getLogger("vitmask").warning(
        f"masked_safe runs its slower {name} kernel, with the same guarantees, because {reason}."
    )


@contextmanager
def quiet_kernel_choice() -> Iterator[None]:
    """A block with no warning of a slower kernel, for calls that only measure, as in float64."""
    token = _is_quiet.set(True)
    try:
        yield
    finally:
        _is_quiet.reset(token)


def self_test(kernel: Kernel, case: Specialization) -> str | None:
    """Compare a kernel with the portable one on a small call. Returns why it cannot start, if it cannot.

    Raises:
        WrongKernelError: It ran, and gave a wrong result.
    """
    call, upstream = _example(case)
    try:
        _both_passes(kernel, call, upstream)
        results = _both_passes(kernel, call, upstream)  # as later calls run: the first takes a slower way
    except torch.OutOfMemoryError:
        raise  # which says nothing about the kernel
    except Exception as error:
        return f"it failed to start ({error!r:.500})"
    # In float64, so that a TF32 setting cannot blur the yardstick.
    wide = call._replace(query=call.query.double(), key=call.key.double(), value=call.value.double())
    truths = _both_passes(portable, wide, upstream.double())
    for part, ours, truth in zip(_RESULTS, results, truths, strict=False):
        gap = ((ours - truth).norm() / truth.norm()).item()
        if not gap <= _TOLERANCES[case.dtype]:
            raise WrongKernelError(
                f"masked_safe's {kernel.name} kernel is wrong on this machine: in its self-test, the {part} "
                f"differs from float64 by {gap:.1e}. Set VITMASK_KERNEL=portable to run without it, and "
                f"please report this, with {case}."
            )
    return None


def _both_passes(kernel: Kernel, call: KernelCall, upstream: Tensor) -> list[Tensor]:
    output, row_stats = kernel.forward(call)
    grads = kernel.backward(call, upstream, output, row_stats)
    return [output, *(grad for grad in grads if grad is not None)]


def _example(case: Specialization) -> tuple[KernelCall, Tensor]:
    """A call with dead keys that hold NaN, and its upstream gradient. torch's generators stay as they are."""
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(case.device)

    heads = (2 if case.mask_needs_grad else 1, 2)
    query, key, value, upstream = (
        normal(*heads, _TEST_TOKENS, width).to(case.dtype)
        for width in (case.width, case.width, case.value_width, case.value_width)
    )
    mask = seeds = None
    if case.mask_dtype is not None:
        sizes = zip((*heads, _TEST_TOKENS, _TEST_TOKENS), case.mask_axes, strict=True)
        bias = normal(*(size if varies else 1 for size, varies in sizes))
        allowed = normal(*bias.shape) > -1
        allowed[..., :2, :2] = True
        if bias.shape[3] > 1:
            allowed[..., _TEST_LIVE_KEYS:] = False
            key[:, :, _TEST_LIVE_KEYS:] = value[:, :, _TEST_LIVE_KEYS:] = torch.nan
        is_boolean = case.mask_dtype == torch.bool
        mask = allowed if is_boolean else bias.masked_fill(~allowed, -torch.inf).to(case.mask_dtype)
    if case.dropout:
        seeds = (normal(*heads, 2).abs() * 2**28).int()
    options = 0.25 * case.dropout, case.is_causal, case.width**-0.5, case.mask_needs_grad
    return KernelCall(query, key, value, mask, seeds, *options), upstream
