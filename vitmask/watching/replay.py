"""`Replay`: a recorded training pass, run again for a probe or to trace a NaN."""

import hashlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from vitmask.errors import RunError
from vitmask.numerics._compat import map_tensors, tensors_in
from vitmask.numerics.capture import keeping_modes
from vitmask.numerics.nan_trace import Origin, in_own_loop, locate_non_finite
from vitmask.numerics.precision import autocast_to, unnoticed
from vitmask.numerics.probes import Measurement, probe
from vitmask.watching.recorder import Pass, logits_in, unwrapped

_OUTPUTS_KEPT = 64
_BAD_BATCH = "The batch itself holds a NaN or an infinity: check the data and its preprocessing."


@dataclass(frozen=True)
class Replay:
    """Nothing here changes the model, its gradients or the random state."""

    model: nn.Module
    inputs: tuple[tuple[Any, ...], dict[str, Any]]
    dtype: torch.dtype
    gradient: Tensor | None  # of the loss, by the model's output

    @classmethod
    def of(cls, recorded: Pass, gradient: Tensor | None) -> "Replay":
        model = unwrapped(recorded.module)
        if _needs_other_ranks(model):
            raise RunError(
                "Its forward pass needs other ranks, as under FSDP, so one rank cannot run it again. "
                "Watch a run of it under DDP or on one device."
            )
        device = next(model.parameters()).device
        # Lengths and the like may have to stay on the CPU. Images do not, and DDP moves them itself.
        inputs = map_tensors(
            lambda tensor: tensor.detach().to(device if tensor.is_floating_point() else None),
            (recorded.args, recorded.kwargs),
        )
        return cls(model, inputs, recorded.dtype, gradient)

    def first(self, images: int) -> "Replay":
        """Of the first images only, if the inputs and the output agree on how many there are."""
        sizes = [len(tensor) for tensor in tensors_in(self.inputs) if tensor.ndim]
        if not sizes or (self.gradient is not None and self.gradient.shape[:1] != (sizes[0],)):
            return self
        inputs = map_tensors(lambda t: t[:images] if t.shape[:1] == (sizes[0],) else t, self.inputs)
        return replace(
            self, inputs=inputs, gradient=None if self.gradient is None else self.gradient[:images]
        )

    def probe(self) -> dict[str, Measurement]:
        with torch.compiler.set_stance("force_eager"):
            return probe(self.model, self._forward, self.dtype, loss=self._loss)

    def start(self, buffers: dict[Tensor, Tensor]) -> dict[str, Any]:
        """A fingerprint of the weights and the inputs that ignores their names, and some of the output.

        `buffers` are those from before the first pass, which has moved the statistics of any batch norm.
        """
        features: list[Tensor] = []
        with ExitStack() as stack, self._in_eval(), torch.no_grad(), autocast_to(self._device, self.dtype):
            for buffer, before in buffers.items():
                stack.callback(setattr, buffer, "data", buffer.data)
                buffer.data = before.to(buffer)
            for layer in (module for module in self.model.modules() if isinstance(module, nn.Linear)):
                stack.enter_context(
                    layer.register_forward_pre_hook(lambda _, given: features.extend(given[:1]))
                )
            logits = logits_in(self._forward())
        # A head that starts at zero gives the same output whatever lies below it.
        is_blank = logits is None or bool((logits == logits.flatten()[0]).all())
        shown = (features[-1] if features else None) if is_blank else logits
        tensors = [*self.model.parameters(), *tensors_in(self.inputs)]
        energy = sum(tensor.detach().cpu().double().square().sum().item() for tensor in tensors)
        return {
            "fingerprint": hashlib.sha256(f"{energy:.11e}".encode()).hexdigest()[:16],
            "output": None if shown is None else shown.flatten()[:_OUTPUTS_KEPT].tolist(),
            "classes": logits.shape[1] if logits is not None and logits.ndim == 2 else None,
        }

    def locate_non_finite(self) -> Origin | None:
        def loss() -> Tensor:
            with autocast_to(self._device, self.dtype):
                output = self._forward()
            value = self._loss(output)
            return sum(tensor.sum() for tensor in tensors_in(output)) if value is None else value  # type: ignore[return-value]

        gradients = {parameter: parameter.grad for parameter in self.model.parameters()}
        try:
            with self._in_eval(), torch.enable_grad():
                origin = locate_non_finite(self.model, loss)
        finally:
            for parameter, gradient in gradients.items():
                parameter.grad = gradient
        if origin and any(tensor.isnan().any() for tensor in tensors_in(self.inputs)):
            return origin._replace(explanation=f"It first showed in {origin.module}. {_BAD_BATCH}")
        return origin and origin._replace(explanation=in_own_loop(origin.explanation))

    @property
    def _device(self) -> torch.device:
        return next(self.model.parameters()).device

    @contextmanager
    def _in_eval(self) -> Iterator[None]:
        with unnoticed(self._device), keeping_modes(self.model), torch.compiler.set_stance("force_eager"):
            self.model.eval()
            yield

    def _forward(self) -> Any:
        args, kwargs = map_tensors(torch.clone, self.inputs)
        return self.model.forward(*args, **kwargs)  # past its hooks, which made these inputs

    def _loss(self, output: Any) -> Tensor | None:
        """Any value whose gradient by the output is the real one."""
        logits = logits_in(output)
        if logits is None or self.gradient is None or logits.shape != self.gradient.shape:
            return None
        gradient = self.gradient.to(logits.device, torch.float32)
        return (logits * (gradient / gradient.abs().max().clamp(min=1e-30))).sum() / max(len(logits), 1)


def _needs_other_ranks(model: nn.Module) -> bool:
    own = set(map(type, (*model.modules(), *model.parameters())))
    kinds = {kind.__name__ for each in own for kind in each.__mro__}
    return bool(kinds & {"DTensor", "FSDPModule", "FullyShardedDataParallel", "DistributedDataParallel"})
