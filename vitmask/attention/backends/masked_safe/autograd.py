"""`masked_safe`'s first derivative, and the refusal of every other.

There is one rule, `_save` and `_backward`. torch needs it in three forms: on the operator for graphs, in a
class for torch.func, and in a plainer class for eager calls, which can also run a kernel directly.
"""

from typing import Any, NoReturn

import torch
from torch import Tensor

from vitmask.attention._compat import in_func_transform, in_functionalize
from vitmask.attention.backends.masked_safe import operators
from vitmask.attention.backends.masked_safe.dispatch import choose
from vitmask.attention.backends.masked_safe.kernel import Kernel, KernelCall, make_call
from vitmask.attention.backends.masked_safe.onnx import attend_in_onnx
from vitmask.attention.backends.masked_safe.operators import is_plain
from vitmask.errors import AttentionError


def attend(call: KernelCall) -> Tensor:
    """The output, by way of the operators, with its place in the autograd graph."""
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
    return attend_eagerly(*call[:4], call, None)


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
    run = _Gradients.apply if torch.is_grad_enabled() else operators.backward_operator
    *grads, grad_mask = run(upstream, *ctx.saved_tensors, *ctx.options, mask_needs_grad)
    return *grads, grad_mask if mask_needs_grad else None, None, None, None, None, None


def _refuse(ctx: Any, *_: Any) -> NoReturn:
    raise AttentionError(
        "masked_safe has no second derivative and no forward-mode derivative. For those, use the "
        "`reference` backend, or write the attention with `masked_softmax`."
    )


torch.library.register_autograd(operators.forward_operator, _backward, setup_context=_save)


class _MaskedSafe(torch.autograd.Function):
    """The rule for eager calls. It runs the kernel that it is given, or else the operators.

    Its node in the graph has the name of the kernel that ran, as `kernel`.
    """

    jvp = staticmethod(_refuse)

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Any,
        call: KernelCall,
        kernel: Kernel | None,
    ) -> Tensor:
        if kernel is None:
            output, row_stats, mask = operators.forward_operator(*call)
            ctx.kernel = choose(call.without_idle_gradient(), run_self_test=False)[0].name
        else:
            if mask is not None:
                mask = mask.clone(memory_format=torch.contiguous_format)
                call = make_call((query, key, value, mask, *call[4:]))
            (output, row_stats), ctx.kernel = kernel.forward(call), kernel.name
        mask = None if call.mask is None else mask
        ctx.save_for_backward(output, row_stats, query, key, value, mask, call.seeds)
        ctx.options, ctx.direct = call[5:8], kernel
        ctx.set_materialize_grads(False)
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        if upstream is None or ctx.direct is None or torch.is_grad_enabled() or not is_plain(upstream):
            return _backward(ctx, upstream)[:6]
        output, row_stats, *tensors = ctx.saved_tensors
        call = make_call((*tensors, *ctx.options, ctx.needs_input_grad[3]))
        return *ctx.direct.backward(call, upstream, output, row_stats), None, None


attend_eagerly = _MaskedSafe.apply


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
