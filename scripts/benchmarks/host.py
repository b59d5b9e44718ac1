"""What a call of the Triton kernel costs the host, against torch's SDPA. It needs no GPU.

At one token, nearly all of a call's time is spent around its kernels. Without a GPU, vitmask and Triton run
as on one up to the driver's launcher, which is a stand-in that does nothing. The peer is then the CPU's SDPA,
which has no launch to pay for either.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

from benchmarks.attention import arguments, forward_and_backward, kernel_of
from benchmarks.measuring import ON_GPU, Timing, describe_machine, in_turns
from vitmask.attention import masked_safe
from vitmask.attention.backends.masked_safe import dispatch
from vitmask.attention.backends.masked_safe.triton import launch


class AbsentGpu:
    """Triton's driver for a GPU that is not there, such as NVIDIA's `90` or AMD's `gfx942`."""

    def __init__(self, architecture: str) -> None:
        self.architecture = architecture

    def get_current_target(self) -> GPUTarget:
        if self.architecture.startswith("gfx"):
            return GPUTarget("hip", self.architecture, 64)
        return GPUTarget("cuda", int(self.architecture), 32)

    def get_current_device(self) -> str:
        return self.architecture  # Triton keeps its kernels by device

    def get_current_stream(self, device: str) -> int:
        return 0


class IdleKernel(CompiledKernel):
    """A kernel that Triton starts as it does any other, and that was never compiled."""

    module = function = packed_metadata = name = src = ""

    def __init__(self, *_: Any) -> None:
        pass

    def __del__(self) -> None:
        pass

    def run(self, *_: Any) -> None:
        pass


@contextmanager
def idle_gpu(kernel: type[IdleKernel] = IdleKernel) -> Iterator[None]:
    """A block in which `masked_safe` takes the Triton path on any device, and computes nothing."""
    with (
        mock.patch.object(triton.runtime.driver, "_active", AbsentGpu("90")),
        mock.patch.object(triton.JITFunction, "_do_compile", lambda *given: kernel(*given)),
        mock.patch.multiple(dispatch, _fast_kernels=lambda *_: ([launch], None), self_test=lambda *_: None),
        mock.patch.dict(dispatch.known_calls, clear=True),
        mock.patch.dict(launch._sized_kernels, clear=True),
    ):
        yield


def times_on_the_host(option: str, rounds: int, tokens: int = 1) -> tuple[Timing, Timing]:
    """`masked_safe`'s time and SDPA's, forward and backward, for one image in bf16."""
    call = arguments(1, tokens, torch.bfloat16, option)
    backends = {"ours": masked_safe, "sdpa": F.scaled_dot_product_attention}
    works = {name: forward_and_backward(backend, call) for name, backend in backends.items()}
    with nullcontext() if ON_GPU else idle_gpu():
        if (kernel := kernel_of(call)) != "triton":
            raise RuntimeError(f"The {kernel} kernel runs here, and not Triton's.")
        ours, sdpa = in_turns(works, rounds, time.perf_counter if ON_GPU else time.process_time).values()
    return ours, sdpa


def host(rounds: int = 41) -> dict[str, float]:
    print(f"{describe_machine()}\nForward and backward at one token in bf16; medians of {rounds} rounds\n")
    ratios = {}
    for option in ("plain", "padded"):
        ours, sdpa = times_on_the_host(option, rounds)
        ratios[option] = ours.speed_over(sdpa)
        print(
            f"{option:7} masked_safe {ours.median * 1e6:.0f} µs, SDPA {sdpa.median * 1e6:.0f} µs: "
            f"{1 / ratios[option]:.2f} times as long"
        )
    return ratios
