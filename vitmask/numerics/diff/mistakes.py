"""Well-known mistakes in a transformer. `stock` runs with each, to see if it then agrees with `mine`."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import permutations
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vitmask.attention.backends.reference import reference
from vitmask.attention.call import Call
from vitmask.numerics.diff.interception import SDPA, Mistake

_SOFTMAXES = {F.softmax, torch.softmax, Tensor.softmax}
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "exact GELU": F.gelu,
    "GELU's tanh approximation": partial(F.gelu, approximate="tanh"),
    "QuickGELU": lambda x: x * (1.702 * x).sigmoid(),
    "ReLU": F.relu,
    "SiLU": F.silu,
    "missing": lambda x: x,
}


def mistakes(attention: Call | None) -> Iterator[Mistake]:
    """`attention` is an SDPA call of the module, if it makes one."""
    if attention is not None and attention.query.ndim == 4:
        yield from (Mistake(cause, {SDPA}, wrong) for cause, wrong in _in_attention(attention))
    yield Mistake(
        "The softmax runs over the wrong axis: use dim=-1.", _SOFTMAXES, lambda x, *_, **__: x.softmax(-2)
    )
    for name, activation in _ACTIVATIONS.items():
        replacement = partial(lambda activation, x, *_, **__: activation(x), activation)
        yield Mistake(f"The activation is {name}, unlike `stock`'s.", {F.gelu, F.relu, F.silu}, replacement)
    yield from (Mistake(cause, {F.layer_norm}, wrong) for cause, wrong in _in_layer_norm())


def rescaled_scores(factor: float, attention: Call | None) -> Mistake:
    """The scores are `factor` times too large."""
    cause = f"The scale of the attention scores is wrong: {factor:.4g} times what it should be."
    if attention is None:
        return Mistake(cause, _SOFTMAXES, lambda x, *_, **__: (x * factor).softmax(-1))
    return Mistake(cause, {SDPA}, lambda call: _with(call, scale=call.softmax_scale() * factor))


def _in_attention(example: Call) -> Iterator[tuple[str, Callable[[Call], Tensor]]]:
    _, heads, tokens, width = example.query.shape
    yield "The scale is missing: multiply the scores by 1/sqrt(head width).", partial(_with, scale=1.0)
    yield "The scale is 1/(head width), or is applied twice.", partial(_with, scale=1 / width)
    yield "The scale multiplies by sqrt(head width), and should divide.", partial(_with, scale=width**0.5)
    yield "The scale uses the model's width, not a head's.", partial(_with, scale=(heads * width) ** -0.5)
    if example.attn_mask is not None or example.is_causal:
        yield "The mask is ignored.", partial(_with, attn_mask=None, is_causal=False)
        yield (
            "The mask is inverted: True allows in SDPA, but blocks in nn.MultiheadAttention.",
            _inverted_mask,
        )
    else:
        yield "The attention is causal.", partial(_with, is_causal=True)
    yield (
        "The batch and token axes are mixed up (batch_first), so each token attends across the images.",
        lambda call: _with(call, *(tensor.transpose(0, 2) for tensor in call[:3])).transpose(0, 2),
    )
    for axis, name in enumerate(("images", "heads", "queries")):
        yield f"The softmax runs over the wrong axis ({name}): use dim=-1.", partial(_softmax_over, axis)
    yield "The softmax is missing.", lambda call: _scores(call) @ call.value
    yield (
        "The heads are merged wrongly: transpose(1, 2) before the reshape.",
        lambda call: _split(_with(call).reshape(len(call.query), tokens, -1), heads),
    )
    if not example.query.shape == example.key.shape == example.value.shape:
        return
    for order in list(permutations(range(3)))[1:]:
        cause = f"q, k and v are taken in the wrong order: {', '.join('qkv'[index] for index in order)}."
        yield cause, partial(lambda order, call: _with(call, *(call[index] for index in order)), order)
    yield "The fused projection is read as (heads, 3, width), not as (3, heads, width).", _qkv_by_head
    yield (
        "The head and token axes are swapped: transpose(1, 2) after splitting the heads.",
        lambda call: _with(call, *(tensor.transpose(1, 2) for tensor in call[:3])).transpose(1, 2),
    )
    split = "The heads are split wrongly: reshape to (batch, tokens, heads, width), then transpose(1, 2)."
    for unsplit in (lambda out: out, lambda out: _split(out.reshape(len(out), tokens, -1), heads)):
        yield split, partial(_split_by, lambda x: x.reshape(-1, heads, tokens, width), unsplit)
    for unsplit in (lambda out: out, lambda out: _split(out.permute(0, 2, 3, 1).flatten(2), heads)):
        yield (
            split,
            partial(_split_by, lambda x: x.unflatten(-1, (width, heads)).permute(0, 3, 1, 2), unsplit),
        )
    for count in sorted({1, 2, 3, 4, 6, 8, 12, 16, width} - {heads}):
        if heads * width % count == 0:
            wrong = partial(_split_by, partial(_split, heads=count), lambda out: _split(_merged(out), heads))
            yield f"The number of heads is {count}, not {heads}.", wrong


def _in_layer_norm() -> Iterator[tuple[str, Callable[..., Tensor]]]:
    yield "The variance divides by n - 1: pass correction=0.", partial(_layer_norm, correction=1)
    yield "The norm adds eps to the deviation, not to the variance.", partial(_layer_norm, outside=True)
    yield (
        "The norm divides by x.std() + eps, not by sqrt(x.var(correction=0) + eps).",
        partial(_layer_norm, correction=1, outside=True),
    )
    for eps in (1e-5, 1e-6, 1e-12, 1e-3):
        yield f"eps is {eps:g}, unlike `stock`'s.", partial(_layer_norm, own_eps=eps)


def _with(call: Call, *tensors: Tensor, **changes: Any) -> Tensor:
    replaced: dict[str, Any] = dict(zip(Call._fields, tensors, strict=False))
    return reference(**call._asdict() | replaced | changes)


def _scores(call: Call) -> Tensor:
    return call.query @ call.key.mT * call.softmax_scale()


def _softmax_over(axis: int, call: Call) -> Tensor:
    return _scores(call).softmax(axis) @ call.value


def _inverted_mask(call: Call) -> Tensor:
    assert call.attn_mask is not None
    return _with(
        call, attn_mask=~call.attn_mask if call.attn_mask.dtype == torch.bool else call.attn_mask < 0
    )


def _split(tokens: Tensor, heads: int) -> Tensor:
    return tokens.unflatten(-1, (heads, -1)).transpose(1, 2)


def _merged(heads: Tensor) -> Tensor:
    return heads.transpose(1, 2).flatten(2)


def _split_by(split: Callable[[Tensor], Tensor], unsplit: Callable[[Tensor], Tensor], call: Call) -> Tensor:
    return unsplit(_with(call, *(split(_merged(tensor)) for tensor in call[:3])))


def _qkv_by_head(call: Call) -> Tensor:
    fused = torch.cat([_merged(tensor) for tensor in call[:3]], dim=-1)
    return _with(call, *_split(fused, call.query.shape[1]).chunk(3, dim=-1))


def _layer_norm(
    x: Tensor,
    shape: Any,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    *,
    own_eps: float | None = None,
    correction: int = 0,
    outside: bool = False,
) -> Tensor:
    variance, eps = x.var(-1, keepdim=True, correction=correction), own_eps or eps
    x = (x - x.mean(-1, keepdim=True)) / (variance.sqrt() + eps if outside else (variance + eps).sqrt())
    return x * (1 if weight is None else weight) + (0 if bias is None else bias)
