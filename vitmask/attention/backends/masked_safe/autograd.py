"""`masked_safe`'s first derivative, and the refusal of every other.

There is one rule, `_save` and `_backward`. torch needs it in three forms: on the operator for graphs, in a
class for torch.func, and in a plainer class for eager calls, which that one would slow down.
"""

from typing import Any, NoReturn

import torch
from torch import Tensor

from vitmask.attention._compat import in_func_transform, in_functionalize
from vitmask.attention.backends.masked_safe import operators
from vitmask.attention.backends.masked_safe.dispatch import choose
from vitmask.attention.backends.masked_safe.kernel import KernelCall
from vitmask.attention.backends.masked_safe.onnx import attend_in_onnx
from vitmask.errors import AttentionError


def attend(call: KernelCall) -> Tensor:
    """The output, with its place in the autograd graph."""
    if in_func_transform():
        if in_functionalize():  # torch has no such rule for an autograd.Function
            raise AttentionError(
                "masked_safe does not run under torch.func.functionalize. Use torch.export.export, which "
                "functionalizes too, or the `reference` backend."
            )
        return Transformable.apply(*call)[0]
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return (
            attend_in_onnx(call) if torch.onnx.is_in_onnx_export() else operators.forward_operator(*call)[0]
        )
    return _MaskedSafe.apply(*call)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    query, key, value, mask, seeds, *ctx.options, _ = inputs
    result, row_stats, mask_copy = output
    ctx.save_for_backward(result, row_stats, query, key, value, None if mask is None else mask_copy, seeds)
    ctx.mark_non_differentiable(row_stats, mask_copy)
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, upstream: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    if upstream is None:
        return (None,) * len(KernelCall._fields)
    mask_needs_grad = ctx.needs_input_grad[3]  # under vmap, `requires_grad` does not tell
    run = _Gradients.apply if torch.is_grad_enabled() else operators.backward
    *grads, grad_mask = run(upstream, *ctx.saved_tensors, *ctx.options, mask_needs_grad)
    return *grads, grad_mask if mask_needs_grad else None, None, None, None, None, None


def _refuse(ctx: Any, *_: Any) -> NoReturn:
    raise AttentionError(
        "masked_safe has no second derivative and no forward-mode derivative. For those, use the "
        "`reference` backend, or write the attention with `masked_softmax`."
    )


torch.library.register_autograd(operators.forward_operator, _backward, setup_context=_save)


class _MaskedSafe(torch.autograd.Function):
    """The rule for eager calls. Its node in the graph has the name of the kernel that ran, as `kernel`."""

    backward, jvp = staticmethod(_backward), staticmethod(_refuse)

    @staticmethod
    def forward(ctx: Any, *fields: Any) -> Tensor:
        _save(ctx, fields, results := operators.forward(*fields))
        kernel, _ = choose(KernelCall(*fields).without_idle_gradient(), run_self_test=False)
        ctx.kernel = kernel.name
        return results[0]


class Transformable(torch.autograd.Function):
    """The rule for torch.func's transforms."""

    generate_vmap_rule = True
    setup_context, backward, jvp = staticmethod(_save), staticmethod(_backward), staticmethod(_refuse)

    @staticmethod
    def forward(*fields: Any) -> tuple[Tensor, Tensor, Tensor]:
        return operators.forward_operator(*fields)


class _Gradients(torch.autograd.Function):
    """The backward pass as a node of the graph, so that every way of differentiating it again is refused."""

    generate_vmap_rule = True
    backward = jvp = staticmethod(_refuse)

    @staticmethod
    def forward(*arguments: Any) -> tuple[Tensor, ...]:
        return operators.backward_operator(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass
