"""Find the module in which a NaN or an infinity first arises, by running a batch again."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from vitmask.attention.adapter import Adapter
from vitmask.attention.call import Call
from vitmask.numerics._compat import tensors_in
from vitmask.numerics.capture import intercepting
from vitmask.numerics.oracle import visible

_DIVERGED = "Training has probably diverged: lower optim.lr, lengthen the warm-up, or set optim.clip_norm."
_OVERFLOWED = "float16 overflows above 65,504: try trainer.precision=bf16-mixed."
_WITHOUT_CONFIG = {
    "optim.lr": "the learning rate",
    "set optim.clip_norm": "clip the gradient",
    "trainer.precision=bf16-mixed": "bfloat16",
    "attention=masked_safe": "swap_attention(model, masked_safe)",
    "`vitmask check` with the same attention settings": "check_attention on it",
}


class Origin(NamedTuple):
    module: str
    explanation: str  # a sentence or two on where and why


def in_own_loop(explanation: str) -> str:
    """The same advice for someone who has no config keys to set."""
    for key, words in _WITHOUT_CONFIG.items():
        explanation = explanation.replace(key, words)
    return explanation


def non_finite_weights(model: nn.Module) -> Origin | None:
    for name, parameter in model.named_parameters():
        if not parameter.isfinite().all():
            return Origin(name, f"The weights {name} are not finite. {_DIVERGED}")
    return None


def locate_non_finite(model: nn.Module, compute_loss: Callable[[], Tensor]) -> Origin | None:
    """None if this batch is finite, forward and backward."""
    if origin := non_finite_weights(model):
        return origin
    tracer = _Tracer()
    with ExitStack() as stack:
        stack.enter_context(intercepting(model, tracer.attention))
        for name, module in model.named_modules():
            stack.callback(module.register_forward_hook(tracer.hook_for(name or "the model")).remove)
        loss = compute_loss()
        tracer.note(loss, "the loss", "{}, from finite logits", lambda: _DIVERGED)
        if tracer.first is None and loss.requires_grad:
            model.zero_grad()
            loss.backward()
            for name, parameter in reversed(list(model.named_parameters())):
                tracer.note(parameter.grad, name, "the gradient of {}", lambda: _DIVERGED)
    return tracer.first


class _Tracer:
    def __init__(self) -> None:
        self.first: Origin | None = None

    def note(self, values: Any, module: str, place: str, cause: Callable[[], str]) -> None:
        if self.first is None and not all(tensor.isfinite().all() for tensor in tensors_in(values)):
            self.first = Origin(module, f"It first arose in {place.format(module)}. {cause()}")

    def hook_for(self, name: str) -> Callable[..., None]:
        def hook(module: nn.Module, inputs: Any, output: Any) -> None:
            cause = _OVERFLOWED if isinstance(output, Tensor) and output.dtype == torch.float16 else _DIVERGED
            self.note(output, name, "the forward pass of {}", lambda: cause)
            if isinstance(output, Tensor) and output.requires_grad:
                place = "the backward pass, on the way into {}"
                output.register_hook(lambda grad: self.note(grad, name, place, lambda: cause))

        return hook

    def attention(self, site: str, backend: Adapter, call: Call) -> Tensor:
        cause = partial(_attention_cause, backend, call)
        self.note(call[:3], site, "{}, before the attention call", lambda: _DIVERGED)
        query, key, value = inputs = [tensor.view_as(tensor) for tensor in call[:3]]
        for tensor in inputs:
            if tensor.requires_grad:
                tensor.register_hook(lambda grad: self.note(grad, site, "the backward pass of {}", cause))
        output = backend(call._replace(query=query, key=key, value=value))
        self.note(output, site, "the forward pass of {}", cause)
        return output


@torch.no_grad()
def _attention_cause(backend: Adapter, call: Call) -> str:
    dead = (~visible(call).any(-1)).nonzero()
    if len(dead):
        *batch, row = dead[0].tolist()
        example = f"query {row} of image {batch[0]}" if batch else f"query {row}"
        return (
            f"Its mask has {len(dead):,} fully masked rows ({example} is one), and a softmax over no keys is "
            "0/0. Use attention=masked_safe, which gives zeros there, or vitmask.masked_softmax in your code."
        )
    repeated = call.with_repeated_heads()
    product = (repeated.query.double() @ repeated.key.double().mT).abs().max().item()
    if product > torch.finfo(torch.float32).max:
        return f"Query times key reaches {product:.3g}, beyond float32. {_DIVERGED}"
    if product > torch.finfo(call.query.dtype).max:
        return (
            f"Query times key reaches {product:.3g}, beyond {call.query.dtype}. Use attention=masked_safe, "
            "which computes scores in float32, or trainer.precision=bf16-mixed."
        )
    return (
        f"{backend.name}() made it from finite inputs and scores up to {product * call.softmax_scale():.3g}. "
        "Run `vitmask check` with the same attention settings to find the cause."
    )
