"""The NaN trace: run a batch again, and find the module in which a NaN or an infinity first arises."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from vitmask.attention._compat import tensors_in
from vitmask.attention.adapter import Adapter
from vitmask.attention.call import Call
from vitmask.attention.handwritten.deferred import Deferred
from vitmask.attention.observing import observing
from vitmask.numerics.oracle import visible

Place = Literal["weights", "attention_input", "forward", "loss", "output_gradient", "backward", "gradient"]
Cause = Literal[
    "bad_batch",
    "diverged",
    "float16_overflow",
    "masked_rows",
    "scores_beyond_float32",
    "scores_beyond_dtype",
    "backend",
    "extra_loss",
    "not_repeated",
    "untraced",
]
Facts = dict[str, Any]  # the figures and names behind a cause


class Origin(NamedTuple):
    """Where a NaN or an infinity first arose, and why. It survives a trip through JSON."""

    cause: Cause
    facts: Facts
    module: str | None = None  # None if it was not found
    place: Place | None = None
    rank: int | None = None  # which of several ranks held the batch


def non_finite_weights(model: nn.Module) -> Origin | None:
    """The first parameter that is not finite, if any."""
    for name, parameter in model.named_parameters():
        if not parameter.isfinite().all():
            return Origin("diverged", {}, name, "weights")
    return None


def locate_non_finite(model: nn.Module, compute_loss: Callable[[], Tensor]) -> Origin | None:
    """The origin in one forward and backward pass, or None if both are finite. It overwrites gradients."""
    if origin := non_finite_weights(model):
        return origin
    tracer = _Tracer()
    with ExitStack() as stack:
        stack.enter_context(observing(model, tracer.attention, defers=True))
        for name, module in model.named_modules():
            stack.enter_context(module.register_forward_hook(tracer.hook_for(name or "the model")))
        loss = compute_loss()
        tracer.note(loss, "the loss", "loss")
        if tracer.first is None and loss.requires_grad:
            model.zero_grad()
            loss.backward()
            for name, parameter in reversed(list(model.named_parameters())):
                tracer.note(parameter.grad, name, "gradient")
    return tracer.first


class _Tracer:
    """Looks at every value of a pass, and keeps the origin of the first that is not finite."""

    def __init__(self) -> None:
        self.first: Origin | None = None

    def note(self, values: Any, module: str, place: Place, cause: Cause = "diverged") -> None:
        if self._is_first(values):
            self.first = Origin(cause, {}, module, place)

    def hook_for(self, name: str) -> Callable[..., None]:
        def hook(module: nn.Module, inputs: Any, output: Any) -> None:
            # A look at the scores or weights of hand-written attention would keep it from being recognised.
            if isinstance(output, Deferred):
                return
            is_float16 = isinstance(output, Tensor) and output.dtype == torch.float16
            cause: Cause = "float16_overflow" if is_float16 else "diverged"
            self.note(output, name, "forward", cause)
            if isinstance(output, Tensor) and output.requires_grad:
                output.register_hook(lambda grad: self.note(grad, name, "output_gradient", cause))

        return hook

    def attention(self, site: str, backend: Adapter, call: Call) -> Tensor:
        def note(values: Tensor, place: Place) -> None:
            if self._is_first(values):
                self.first = Origin(*_attention_cause(backend, call), site, place)

        self.note(call[:3], site, "attention_input")
        query, key, value = inputs = [tensor.view_as(tensor) for tensor in call[:3]]
        for tensor in inputs:
            if tensor.requires_grad:
                tensor.register_hook(lambda grad: note(grad, "backward"))
        output = backend(call._replace(query=query, key=key, value=value))
        note(output, "forward")
        return output

    def _is_first(self, values: Any) -> bool:
        tensors = (tensor for tensor in tensors_in(values) if not isinstance(tensor, Deferred))
        return self.first is None and not all(tensor.isfinite().all() for tensor in tensors)


@torch.no_grad()
def _attention_cause(backend: Adapter, call: Call) -> tuple[Cause, Facts]:
    masked = (~visible(call).any(-1)).nonzero()
    if len(masked):
        first = masked[0].tolist()
        return "masked_rows", {"rows": len(masked), "query": first[-1], "image": first[0] if first[1:] else 0}
    if backend.is_whole_module:  # its scores are hidden behind its own projections
        return "diverged", {}
    repeated = call.with_repeated_heads()
    product = (repeated.query.double() @ repeated.key.double().mT).abs().max().item()
    if product > torch.finfo(torch.float32).max:
        return "scores_beyond_float32", {"product": product}
    if product > torch.finfo(call.query.dtype).max:
        return "scores_beyond_dtype", {"product": product, "dtype": str(call.query.dtype)}
    return "backend", {"backend": backend.name, "score": product * call.softmax_scale()}
