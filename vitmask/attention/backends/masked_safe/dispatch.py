"""Choose which of `masked_safe`'s kernels runs a call: Triton on a GPU, C on a CPU, or the portable one."""

import functools
import importlib
import importlib.util
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import torch

from vitmask.attention.backends.masked_safe import portable, trial
from vitmask.attention.backends.masked_safe.cpu import build
from vitmask.attention.backends.masked_safe.cpu.launch import CpuKernel
from vitmask.attention.backends.masked_safe.interface import Kernel, KernelCall

PORTABLE = "portable"
_is_quiet = ContextVar("is_quiet", default=False)
_trial_failures: dict[tuple[str, trial.Variant], str | None] = {}


class Choice(NamedTuple):
    name: str
    reason: str | None  # why no faster kernel runs; None for the fastest, and for one that was asked for

    @property
    def kernel(self) -> Kernel:
        return _kernel(self.name)


def choose(call: KernelCall, run_trial: bool = True) -> Choice:
    """The fastest kernel that takes the call. Without `run_trial`, an untried kernel is taken on trust."""
    names, reason = _candidates(call.query.device, call.query.dtype)
    if names and not (call.query.numel() and call.value.numel()):
        return Choice(PORTABLE, "a tensor is empty")
    variant = trial.Variant.of(call)
    for name in names:
        refusal = _kernel(name).refusal(call)
        if run_trial and not refusal and (name, variant) not in _trial_failures:
            _trial_failures[name, variant] = trial.failure(name, _kernel(name), variant)
        if not (refusal := refusal or _trial_failures.get((name, variant))):
            return Choice(name, reason)
        reason = f"{name} cannot take the call: {refusal}"
    return Choice(PORTABLE, reason)


def announce(choice: Choice) -> None:
    """Say why a slower kernel runs, once for each reason."""
    if choice.reason and not _is_quiet.get():
        _say_once(choice)


@contextmanager
def quiet_kernel_choice() -> Iterator[None]:
    """For calls that only measure, as in float64: a word on their speed would mislead about the model's."""
    token = _is_quiet.set(True)
    try:
        yield
    finally:
        _is_quiet.reset(token)


@functools.cache
def _say_once(choice: Choice) -> None:
    logging.getLogger("vitmask").warning(
        f"masked_safe runs its slower {choice.name} kernel, with the same guarantees, "
        f"because {choice.reason}."
    )


@functools.cache
def _candidates(device: torch.device, dtype: torch.dtype) -> tuple[list[str], str | None]:
    """The fast kernels, fastest first, or else why there are none."""
    if os.environ.get("VITMASK_KERNEL") == PORTABLE:
        return [], None
    if dtype not in trial.TOLERANCES:
        return [], f"the fast kernels do not compute in {dtype}"
    if os.environ.get("TRITON_INTERPRET") == "1":
        if dtype == torch.bfloat16:
            return [], "Triton's interpreter is wrong in bf16"
    elif device.type == "cpu":
        return [f"cpu_{instructions}" for instructions in build.product_instructions(dtype)], None
    elif device.type != "cuda":
        return [], f"there is no fast kernel for {device.type} devices"
    elif torch.cuda.get_device_capability(device)[0] < 8:
        return [], "the Triton kernel needs a GPU of sm_80 or newer"
    return (["triton"], None) if importlib.util.find_spec("triton") else ([], "Triton is not installed")


@functools.cache
def _kernel(name: str) -> Kernel:
    if name == "triton":  # imported late, since Triton is not on every platform
        return importlib.import_module("vitmask.attention.backends.masked_safe.triton.launch")
    return portable if name == PORTABLE else CpuKernel(name.removeprefix("cpu_"))
