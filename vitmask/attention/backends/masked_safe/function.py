"""The `masked_safe` function. docs/attention.md lists its guarantees."""

import functools
import math
from collections.abc import Hashable

import torch
from torch import Tensor

from vitmask.attention._compat import in_func_transform
from vitmask.attention.backends.masked_safe.autograd import attend, attend_eagerly
from vitmask.attention.backends.masked_safe.dispatch import choose, known_calls
from vitmask.attention.backends.masked_safe.kernel import Kernel, KernelCall, dropout_seeds, make_call
from vitmask.attention.backends.masked_safe.operators import is_plain
from vitmask.attention.call import Call
from vitmask.attention.masks import require_mask_dtype, without_broadcast_copies
from vitmask.errors import AttentionError


def masked_safe(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Attention with exact zeros on fully masked rows, no leak from padding, and linear memory.

    Args:
        query: (..., L, E).
        key: (..., S, E).
        value: (..., S, Ev).
        attn_mask: Broadcasts to (..., L, S). True allows a position, and a float is added to its score.
        dropout_p: The share of the weights to drop.
        is_causal: Query i sees keys 0 to i. It may be combined with a mask.
        scale: The factor of the scores; by default 1/sqrt(E).
        enable_gqa: Key and value may have fewer heads than query.

    Returns:
        (..., L, Ev), as from torch's `scaled_dot_product_attention`.
    """
    signature = _signature(query, key, value, attn_mask, dropout_p, is_causal, scale)
    if signature is not None and (known := known_calls.get(signature)) is not None:
        kernel, options = known
        seeds = dropout_seeds(query) if dropout_p else None
        checked = make_call((query, key, value, attn_mask, seeds, *options))
        return attend_eagerly(query, key, value, attn_mask, checked, kernel)

    call = Call(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa).as_sdpa_sees_it()
    call = call.with_repeated_heads()
    batch = _validated_batch_shape(call)
    query, key, value, mask = call[:4]
    if len(batch) != 2 or not query.shape[:-2] == key.shape[:-2] == value.shape[:-2]:
        query, key, value = (_as_4d(tensor.expand(*batch, -1, -1), batch) for tensor in call[:3])
    if mask is not None:
        mask = _as_4d(mask if mask.requires_grad else without_broadcast_copies(mask), batch)
    seeds = dropout_seeds(query) if dropout_p > 0 else None
    options = float(dropout_p), bool(call.is_causal), float(call.softmax_scale())
    checked = KernelCall(query, key, value, mask, seeds, *options, mask is not None and mask.requires_grad)
    if in_func_transform() and torch.compiler.is_dynamo_compiling():
        from vitmask.attention.backends.masked_safe.compiled import attend_in_transform

        output = attend_in_transform(*checked)
    elif (direct := _direct_kernel(checked, _signature(*checked[:4], *call[4:7]))) is not None:
        output = attend_eagerly(*checked[:4], checked, direct)
    else:
        output = attend(checked)
    return output if len(batch) == 2 else output.reshape(*batch, *output.shape[-2:])


def _signature(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
) -> Hashable:
    """All that decides whether a call is valid as it is, and its kernel. None if it needs the operators."""
    if not is_plain(query, key, value, mask) or torch.jit.is_tracing():
        return None
    try:
        kind = _kind_of(device := query.device)
        return (
            query.shape, key.shape, value.shape, query.dtype, key.dtype, value.dtype,
            device, key.device, value.device,
            torch.get_autocast_dtype(kind) is not query.dtype and torch.is_autocast_enabled(kind),
            mask is None or (mask.shape, mask.stride(), mask.dtype, mask.device, mask.requires_grad),
            float(dropout_p), bool(is_causal), scale is None or (float(scale),),
        )  # fmt: skip
    except RuntimeError:  # a nested tensor has no shape
        return None


@functools.cache
def _kind_of(device: torch.device) -> str:
    return device.type  # which is as slow as all the rest of a signature


def _direct_kernel(call: KernelCall, signature: Hashable) -> Kernel | None:
    """The kernel of a checked call, if it needs no operator. Calls of that signature then skip the checks."""
    if signature is None or call is not call.without_idle_gradient():
        return None
    if signature not in known_calls:
        kernel, reason = choose(call)
        if reason:  # which the operator gives
            return None
        sized = kernel.for_calls_like(call) if hasattr(kernel, "for_calls_like") else kernel
        known_calls[signature] = sized, call[5:]
    return known_calls[signature][0]


def _as_4d(tensor: Tensor, batch: tuple[int, ...]) -> Tensor:
    """(..., rows, columns) -> (B, H, rows, columns), keeping broadcast axes at size 1 where possible."""
    rank = max(len(batch), 2) + 2
    if tensor.ndim < rank:
        tensor = tensor[(None,) * (rank - tensor.ndim)]
    if rank == 4:
        return tensor
    if math.prod(tensor.shape[:-3]) != 1:
        tensor = tensor.expand(*batch[:-1], -1, -1, -1)
    return tensor.flatten(0, -4)


def _validated_batch_shape(call: Call) -> tuple[int, ...]:
    query, key, value, mask = call[:4]
    if not query.dtype == key.dtype == value.dtype or not query.is_floating_point():
        raise AttentionError(
            f"query, key and value need one floating-point dtype, but are {query.dtype}, {key.dtype} and "
            f"{value.dtype}. Cast them, or call under autocast."
        )
    if not query.device == key.device == value.device == (query if mask is None else mask).device:
        places = (
            f"{name} on {t.device}" for name, t in zip(call._fields, call[:4], strict=False) if t is not None
        )
        raise AttentionError(f"Attention needs its tensors on one device, but has {', '.join(places)}.")
    if not 0 <= call.dropout_p <= 1:
        raise AttentionError(f"dropout_p must be between 0 and 1, but is {call.dropout_p}.")
    batch = _broadcast(query.shape[:-2], key.shape[:-2], value.shape[:-2])
    if (
        batch is None
        or min(query.ndim, key.ndim, value.ndim) < 2
        or query.shape[-1] != key.shape[-1]
        or key.shape[-2] != value.shape[-2]
    ):
        raise AttentionError(
            f"query {tuple(query.shape)}, key {tuple(key.shape)} and value {tuple(value.shape)} do not fit "
            "(..., L, E), (..., S, E) and (..., S, Ev). For fewer key heads, pass enable_gqa=True."
        )
    if mask is not None:
        require_mask_dtype(mask)
        scores = (*batch, query.shape[-2], key.shape[-2])
        if _broadcast(mask.shape, scores) != scores:
            raise AttentionError(
                f"The mask {tuple(mask.shape)} does not broadcast to the scores {scores}. "
                "A (batch, keys) padding mask goes in as mask[:, None, None, :]."
            )
    return batch


def _broadcast(*shapes: tuple[int, ...]) -> tuple[int, ...] | None:
    """Like torch.broadcast_shapes, but None on a mismatch, and without its import of SymPy."""
    if all(shape == shapes[0] for shape in shapes[1:]):
        return tuple(shapes[0])
    result = [1] * max(len(shape) for shape in shapes)
    for shape in shapes:
        for axis in range(-len(shape), 0):
            if result[axis] == 1:
                result[axis] = shape[axis]
            elif shape[axis] != 1 and shape[axis] != result[axis]:
                return None
    return tuple(result)
