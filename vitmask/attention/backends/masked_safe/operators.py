"""`masked_safe`'s forward and backward pass, as operators that torch's tracers and compiler do not look into.

Both take the fields of a `KernelCall`. An operator cannot return None, so an absent tensor is an empty one.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from vitmask.attention._compat import in_dispatch_mode, in_func_transform
from vitmask.attention.backends.masked_safe.dispatch import choose, warn_of_slower_kernel
from vitmask.attention.backends.masked_safe.flops import register_flop_formulas
from vitmask.attention.backends.masked_safe.kernel import KernelCall, empty_result
from vitmask.errors import AttentionError

_CALL = (
    "Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? seeds, "
    "float dropout_p, bool is_causal, float scale, bool mask_needs_grad"
)
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
Dims = tuple[int | None, ...]  # where vmap's axis is in each tensor


def is_plain(*tensors: Tensor | None) -> bool:
    """Whether a pass may skip these operators, whose dispatch would cost a small call much of its time.

    Whoever watches must see one operator, and would miss what a kernel writes. Fake, meta and batched tensors
    have no memory to point a kernel at.
    """
    if torch.compiler.is_compiling() or in_dispatch_mode() or in_func_transform():
        return False
    try:
        for t in tensors:
            if t is not None and (type(t) not in _PLAIN_TYPES or not t.data_ptr() or t.is_neg()):
                return False
    except RuntimeError:
        return False
    return True


def _forward(*fields: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The output, row statistics for the backward pass, and a private copy of the mask."""
    # The mask is copied here, inside the operator, where a compiler cannot optimise that away.
    call = KernelCall(*fields)
    mask_copy = _empty_mask_copy(call)
    if call.mask is not None:
        call = call._replace(mask=mask_copy.copy_(call.mask))
    kernel, reason = choose(call := call.without_idle_gradient())
    if reason:
        warn_of_slower_kernel(kernel.name, reason)
    return *kernel.forward(call), mask_copy


def _backward(upstream: Tensor, output: Tensor, row_stats: Tensor, *fields: Any) -> tuple[Tensor, ...]:
    """The four gradients."""
    asked = KernelCall(*fields)
    call = asked.without_idle_gradient()
    kernel, _ = choose(call)
    grad_query, grad_key, grad_value, grad_mask = kernel.backward(call, upstream, output, row_stats)
    return grad_query, grad_key, grad_value, _zero_mask_gradient(asked) if grad_mask is None else grad_mask


def _empty_mask_copy(call: KernelCall) -> Tensor:
    return call.query.new_empty(0) if call.mask is None else call.mask.new_empty(call.mask.shape)


def _zero_mask_gradient(call: KernelCall) -> Tensor:
    shape = call.mask.shape if call.mask is not None and call.mask_needs_grad else (0,)
    return call.query.new_zeros(shape, dtype=torch.promote_types(call.query.dtype, torch.float32))


def _forward_shapes(*fields: Any) -> tuple[Tensor, Tensor, Tensor]:
    if torch.onnx.is_in_onnx_export():
        raise AttentionError(
            "A program that torch.export has made holds masked_safe as an operator, which ONNX lacks. Give "
            "torch.onnx.export the model itself."
        )
    call = KernelCall(*fields)
    row_stats = call.query.new_empty(*call.query.shape[:3], 2, dtype=torch.float32)
    return empty_result(call.query, call.value.shape[3]), row_stats, _empty_mask_copy(call)


def _backward_shapes(upstream: Tensor, output: Tensor, row_stats: Tensor, *fields: Any) -> tuple[Tensor, ...]:
    return *map(empty_result, fields[:3]), _zero_mask_gradient(KernelCall(*fields))


def _forward_vmap(info: Any, dims: Dims, *fields: Any) -> tuple[tuple[Tensor, ...], Dims]:
    call, sizes, mask_batch = _folded_call(info.batch_size, dims, fields)
    output, row_stats, mask_copy = forward_operator(*call)
    if mask_batch is not None:
        mask_copy = mask_copy.unflatten(0, sizes)[:, :mask_batch]
    results = output.unflatten(0, sizes), row_stats.unflatten(0, sizes), mask_copy
    return results, (0, 0, None if mask_batch is None else 0)


def _backward_vmap(info: Any, dims: Dims, *arguments: Any) -> tuple[tuple[Tensor, ...], Dims]:
    call, sizes, mask_batch = _folded_call(info.batch_size, dims[3:], arguments[3:])
    *grads, grad_mask = backward_operator(*(_folded(arguments[i], dims[i], sizes) for i in range(3)), *call)
    if call.mask_needs_grad:
        grad_mask = grad_mask.unflatten(0, sizes).sum_to_size(sizes[0], mask_batch, *grad_mask.shape[1:])
    results = *(grad.unflatten(0, sizes) for grad in grads), grad_mask
    return results, (0, 0, 0, 0 if call.mask_needs_grad else None)


def _folded_call(
    count: int, dims: Dims, fields: Sequence[Any]
) -> tuple[KernelCall, tuple[int, int], int | None]:
    """vmap's `count` calls as one larger batch.

    Returns:
        That call; `count` and each call's batch size; and the mask's batch size, or None if it is not folded.
    """

    def batch_of(index: int) -> int:
        return fields[index].shape[1 if dims[index] == 0 else 0]

    call, sizes = KernelCall(*fields), (count, batch_of(0))
    shares_mask = call.mask is None or (dims[3] is None and batch_of(3) == 1 and not call.mask_needs_grad)
    folded: dict[str, Any] = {
        name: _folded(field, dim, sizes)
        for name, field, dim in zip(call._fields, fields, dims, strict=True)
        if isinstance(field, Tensor) and not (name == "mask" and shares_mask)
    }
    return call._replace(**folded), sizes, None if shares_mask else batch_of(3)


def _folded(tensor: Tensor, dim: int | None, sizes: tuple[int, int]) -> Tensor:
    tensor = tensor[None] if dim is None else tensor.movedim(dim, 0)
    return tensor.expand(*sizes, *tensor.shape[2:]).flatten(0, 1)


def _operator(
    name: str, schema: str, run: Callable[..., Any], shapes: Callable[..., Any], vmap: Callable[..., Any]
) -> Any:
    # Not torch.library.custom_op, whose first call imports the whole compiler.
    torch.library.define(
        f"vitmask::{name}", schema, tags=[torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides]
    )
    torch.library.impl(f"vitmask::{name}", "default", run)
    torch.library.register_fake(f"vitmask::{name}", shapes)
    torch.library.register_vmap(f"vitmask::{name}", vmap)
    return getattr(torch.ops.vitmask, name).default


forward_operator = _operator(
    "masked_safe_forward", f"({_CALL}) -> (Tensor, Tensor, Tensor)", _forward, _forward_shapes, _forward_vmap
)
backward_operator = _operator(
    "masked_safe_backward",
    f"(Tensor upstream, Tensor output, Tensor row_stats, {_CALL}) -> (Tensor, Tensor, Tensor, Tensor)",
    _backward,
    _backward_shapes,
    _backward_vmap,
)
register_flop_formulas()
