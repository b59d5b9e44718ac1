"""`masked_safe`'s first derivative, and the refusal of every other."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from vitmask.attention.backends.masked_safe import operators
from vitmask.attention.backends.masked_safe.dispatch import choose
from vitmask.attention.backends.masked_safe.interface import KernelCall
from vitmask.errors import AttentionError


def attend(call: KernelCall) -> Tensor:
    """The output, with its place in the autograd graph."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return operators.forward(*call)[0]
    output = _MaskedSafe.apply(*call)[0]
    if output.grad_fn is not None:  # for whoever asks the graph which kernel ran
        output.grad_fn.kernel = choose(call.without_idle_gradient(), run_trial=False).name
    return output


def _refuse(*_: Any) -> NoReturn:
    raise AttentionError(
        "masked_safe has no second derivative and no forward-mode derivative. For those, use the "
        "`reference` backend, or write the attention with `masked_softmax`."
    )


class _MaskedSafe(torch.autograd.Function):
    """The operator has the same rule for compiled and exported graphs, but torch.func needs it in a class."""

    generate_vmap_rule = True
    jvp = staticmethod(_refuse)

    @staticmethod
    def forward(*fields: Any) -> tuple[Tensor, Tensor, Tensor]:
        return operators.forward(*fields)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
        query, key, value, mask, seeds, *ctx.options, _ = inputs
        result, row_stats, mask_copy = output
        ctx.save_for_backward(
            result, row_stats, query, key, value, None if mask is None else mask_copy, seeds
        )
        ctx.mark_non_differentiable(row_stats, mask_copy)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        if upstream is None:
            return (None,) * len(KernelCall._fields)
        mask_needs_grad = ctx.needs_input_grad[3]  # under vmap, `requires_grad` does not tell
        run = _Gradients.apply if torch.is_grad_enabled() else operators.backward
        *grads, grad_mask = run(upstream, *ctx.saved_tensors, *ctx.options, mask_needs_grad)
        return *grads, grad_mask if mask_needs_grad else None, None, None, None, None, None


class _Gradients(torch.autograd.Function):
    """The backward pass as a node of the graph, so that every way of differentiating it again is refused."""

    generate_vmap_rule = True
    backward = jvp = staticmethod(_refuse)

    @staticmethod
    def forward(*arguments: Any) -> tuple[Tensor, ...]:
        return operators.backward(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass


torch.library.register_autograd(
    operators.forward, _MaskedSafe.backward, setup_context=_MaskedSafe.setup_context
)
