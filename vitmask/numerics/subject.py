"""`Subject`: a backend as it is measured, under the conditions that it trains in."""

import copy
from contextlib import nullcontext

import torch
from torch import Tensor

from vitmask.attention.adapter import Adapter
from vitmask.attention.call import Call
from vitmask.attention.context import Context
from vitmask.numerics import precision
from vitmask.numerics.precision import HALF, autocast_to


class Subject(Adapter):
    """A backend that runs on its own device, wherever the call lies.

    Attributes:
        device: Where the backend runs. If that has no float64, calls and results lie on the CPU.
        autocast: A call in half precision runs under autocast.
        compiler: The `torch.compile` backend that it runs through, if any.
    """

    device: torch.device
    autocast: bool
    compiler: str | None = None

    @classmethod
    def of(cls, backend: Adapter, device: torch.device, *, autocast: bool) -> "Subject":
        subject = cls.__new__(cls)
        vars(subject).update(vars(backend), device=device, autocast=autocast)
        return subject

    def compiled_by(self, compiler: str | None) -> "Subject":
        twin = copy.copy(self)
        twin.compiler = compiler
        return twin

    def __call__(self, call: Call, context: Context | None = None) -> Tensor:
        dtype, moved = call.value.dtype, on(self.device, call)
        run = _run if self.compiler is None else torch.compile(_run, backend=self.compiler, dynamic=False)
        with autocast_to(self.device, dtype) if self.autocast and dtype in HALF else nullcontext():
            output = run(self, moved, context)
        for original, given in zip(call[:4], moved, strict=False):
            if isinstance(original, Tensor) and isinstance(given, Tensor) and given is not original:
                original.data.copy_(given)  # so that a change in place still shows
        return output.to(call.query.device) if isinstance(output, Tensor) else output

    def isolated_copy(self, dtype: torch.dtype | None = None) -> Adapter:
        if dtype != torch.float64 or precision.has_float64(self.device):
            return super().isolated_copy(dtype)
        twin = Subject.of(super().isolated_copy(), torch.device("cpu"), autocast=False)
        if twin.module is not None:
            twin.module.cpu()
        if twin.context is not None and twin.context.given_input is not None:
            twin.context = twin.context.with_input(twin.context.input.cpu())
        return Adapter.isolated_copy(twin, dtype)


def judging_device(device: torch.device) -> torch.device:
    """Where float64 is computed for a backend on `device`."""
    return device if precision.has_float64(device) else torch.device("cpu")


def on(device: torch.device, call: Call) -> Call:
    return Call(*(item.to(device) if isinstance(item, Tensor) else item for item in call))  # type: ignore[arg-type]


def device_of(backend: Adapter, call: Call) -> torch.device:
    """The device whose random numbers the backend draws."""
    backend = backend.for_call(call)
    return backend.device if isinstance(backend, Subject) else call.query.device


def _run(subject: Subject, call: Call, context: Context | None) -> Tensor:
    return Adapter.__call__(subject, call, context)
