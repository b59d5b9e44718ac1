"""The well-known mistakes in attention and the layers around it, each with the words for its cause.

A wrong result is explained by committing each mistake on purpose, until one gives the same numbers.
`check_attention` and the probes do so on one call, and `diff_models` inside a module of the right model.
"""

import math
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import permutations
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vitmask.attention.backends.reference import reference
from vitmask.attention.call import Call
from vitmask.numerics.judge import Judgement, relative_error, rms, widened
from vitmask.numerics.oracle import live_rows, reference_of, without_empty_rows
from vitmask.numerics.runner import SHARED, Runner

SDPA = F.scaled_dot_product_attention
WRONG_AXIS = "The softmax runs over the wrong axis ({}): use dim=-1, the keys."
_WRONG_SCALE = "The scale is wrong: {:.6g} times what it should be."
_SOFTMAXES = (F.softmax, torch.softmax, Tensor.softmax)
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "exact GELU": F.gelu,
    "GELU's tanh approximation": partial(F.gelu, approximate="tanh"),
    "QuickGELU": lambda x: x * (1.702 * x).sigmoid(),
    "ReLU": F.relu,
    "SiLU": F.silu,
    "missing": lambda x: x,
}
_Formula = Callable[[Call], Tensor]
_Formulas = Iterator[tuple[str, _Formula]]  # each with its cause


class Mistake(NamedTuple):
    """A well-known error, as a replacement for some of torch's functions. That for SDPA takes a `Call`."""

    cause: str
    replacement: Callable[..., Tensor]
    functions: Collection[Any] = (SDPA,)


@dataclass(frozen=True)
class Cause:
    """Why a result is wrong. Two are equal if they are the same mistake, whatever factor was measured."""

    wording: str = ""  # with {} for the factor
    factor: float = field(default=1.0, compare=False)

    def __str__(self) -> str:
        return self.wording.format(self.factor)


def attention_mistakes(example: Call) -> Iterator[Mistake]:
    """The mistakes that can be made on a call with these options. One may still raise at an unusual shape."""
    for formulas in (_in_scale, _in_mask, _in_causal_mask, _in_softmax, _in_layout):
        yield from (Mistake(*formula) for formula in formulas(example))


def layer_mistakes() -> Iterator[Mistake]:
    """The mistakes in a softmax that is written by hand, an activation, or a layer norm."""
    yield Mistake(WRONG_AXIS.format("queries"), lambda x, *_, **__: x.softmax(-2), _SOFTMAXES)
    for name, activation in _ACTIVATIONS.items():
        replacement = partial(lambda activation, x, *_, **__: activation(x), activation)
        yield Mistake(f"The activation is {name}, unlike `stock`'s.", replacement, (F.gelu, F.relu, F.silu))

    def norm(cause: str, **how: Any) -> Mistake:
        return Mistake(cause, partial(_layer_norm, **how), (F.layer_norm,))

    yield norm("The variance divides by n - 1: pass correction=0.", correction=1)
    yield norm("The norm adds eps to the deviation, not to the variance.", outside=True)
    by_std = "The norm divides by x.std() + eps, not by sqrt(x.var(correction=0) + eps)."
    yield norm(by_std, correction=1, outside=True)
    yield from (norm(f"eps is {eps:g}, unlike `stock`'s.", own_eps=eps) for eps in (1e-5, 1e-6, 1e-12, 1e-3))


def wrong_scale(factor: float, *, by_hand: bool = False) -> Mistake:
    """The mistake of scores that are `factor` times too large, in SDPA or in a softmax `by_hand`."""
    if by_hand:
        return Mistake(_WRONG_SCALE.format(factor), lambda x, *_, **__: (x * factor).softmax(-1), _SOFTMAXES)
    return Mistake(_WRONG_SCALE.format(factor), lambda call: _with(call, scale=call.softmax_scale() * factor))


def fit_scale(actual: Tensor, result_for: Callable[[float], Tensor], precision: float = 1e-8) -> float:
    """The factor on the scores with which `result_for` comes closest to `actual`, by Gauss-Newton."""
    factor = 1.0
    for _ in range(12):
        here = result_for(factor)
        step = _best_factor(actual - here, (result_for(factor * 1.001) - here) / 0.001)
        if not abs(step) > precision:
            break
        factor *= 1 + max(-0.5, min(step, 2.0))
    return factor


def factor_between(actual: Tensor, truth: Tensor, share: float = 0.01) -> float | None:
    """The factor on `truth` that leaves only a `share` of its distance to `actual`, if there is one."""
    if not 0 < (error := relative_error(actual, truth)) < torch.inf or not truth.any():
        return None
    factor = _best_factor(widened(actual), widened(truth))
    return factor if rms(widened(actual) - factor * widened(truth)) < share * error * rms(truth) else None


def explain(runner: Runner, found: Judgement) -> Cause | None:
    """The likely cause of the result that a judgement found wrong."""
    part = found.culprit.part
    actual, truth = found.results[part].double(), found.oracle.truth[part]
    call = found.oracle.call.to(torch.float64)
    if part == "output" and not runner.backend.variant:
        return explain_output(call, actual, truth)
    if not actual.isfinite().all():
        return None
    if part == "output":
        with suppress(Exception):  # the user's reference may refuse other inputs
            if runner.yardstick == "reference" and (cause := _explain_variant(runner, call, actual, truth)):
                return cause
        return Cause("It differs from its reference.")
    if not actual.any():
        return Cause(
            f"No gradient reaches {'' if part.startswith(SHARED) else 'the '}{part}: a path is detached."
        )
    if (factor := factor_between(actual, truth, share=0.05)) is not None:
        wrong = f"The backward pass is wrong: the {runner.describe(part)} is"
        return Cause(wrong + " {:.6g} times what it should be.", factor)
    return Cause("The output is right, so the backward pass is wrong or part of the path is detached.")


def explain_scale(call: Call) -> str | None:
    """The mistake that gives a call its scale, if it should have the usual one."""
    wrong = _wrong_scales(call._replace(scale=None))
    return next(
        (cause for cause, scale in wrong if math.isclose(scale, call.softmax_scale(), rel_tol=0.01)), None
    )


@torch.no_grad()
def explain_output(call: Call, actual: Tensor, truth: Tensor) -> Cause | None:
    """The mistake with which softmax attention gives `actual` in place of `truth`, all in float64."""

    def explains(mistake: Mistake, share: float = 0.05) -> bool:
        with suppress(RuntimeError, IndexError):  # it cannot be made at this shape
            return _is_explained(actual, truth, mistake.replacement(call), share)
        return False

    if mistake := next(filter(explains, attention_mistakes(call)), None):
        return Cause(mistake.cause)
    if not actual.isfinite().all():
        return None
    if (factor := factor_between(actual, truth, share=0.05)) is not None:
        return Cause("The output is {:.6g} times what it should be: the weights do not sum to 1.", factor)
    factor = fit_scale(actual, lambda factor: wrong_scale(factor).replacement(call))
    if explains(wrong_scale(factor)):
        return Cause(_WRONG_SCALE, factor)
    if explains(wrong_scale(factor), share=0.5):  # the rest may be coarse rounding
        return Cause("The scale is wrong: about {:.3g} times what it should be.", factor)
    return None


@torch.no_grad()
def _explain_variant(runner: Runner, call: Call, actual: Tensor, truth: Tensor) -> Cause | None:
    """The same for a variant, whose reference can only be given other inputs."""
    if (factor := factor_between(actual, truth, share=0.05)) is not None:
        return Cause("The output is {:.6g} times that of its reference.", factor)
    if runner.backend.is_whole_module:
        return None
    exact, live, call = reference_of(runner), live_rows(call), without_empty_rows(call)
    if call.attn_mask is not None and call.attn_mask.is_floating_point():
        call = call._replace(attn_mask=call.attn_mask.double())

    def output_with(**changes: Any) -> Tensor:
        return exact.output(call._replace(**changes)) * live

    if _is_explained(actual, truth, output_with(attn_mask=None, is_causal=False)):
        return Cause("The mask is ignored.")
    factor = fit_scale(actual, lambda factor: output_with(query=call.query * factor))
    if not _is_explained(actual, truth, output_with(query=call.query * factor)):
        return None
    named = explain_scale(call._replace(scale=call.softmax_scale() * factor))
    return Cause(named) if named else Cause(_WRONG_SCALE, factor)


def _is_explained(actual: Tensor, truth: Tensor, candidate: Tensor, share: float = 0.05) -> bool:
    """Whether the candidate leaves only a `share` of the distance from `truth` to `actual`."""
    close = share * (actual - truth).nan_to_num().norm() + 1e-12
    same_gaps = torch.equal(candidate.isnan(), actual.isnan())
    return same_gaps and bool((actual - candidate).nan_to_num().norm() < close)


def _in_scale(example: Call) -> _Formulas:
    if example.scale is not None:
        yield "The `scale` argument is ignored.", partial(_with, scale=None)
    yield from ((cause, partial(_with, scale=scale)) for cause, scale in _wrong_scales(example))


def _wrong_scales(example: Call) -> Iterator[tuple[str, float]]:
    scale, width = example.softmax_scale(), example.query.shape[-1]
    yield "The scale is missing: multiply the scores by 1/sqrt(head width).", 1.0
    for wrong in (scale**2, 1 / width):
        yield "The scale is applied twice, or is 1/(head width).", wrong
    yield "The scale multiplies by sqrt(head width), and should divide.", width**0.5
    if example.query.ndim > 2:
        yield "The scale uses the model's width, not a head's.", (example.query.shape[-3] * width) ** -0.5
    yield "The scale is doubled.", scale * 2


def _in_mask(example: Call) -> _Formulas:
    def as_if(change: Callable[[Any], Tensor]) -> _Formula:
        return lambda call: _with(call, attn_mask=change(call.attn_mask))

    if example.attn_mask is None:
        return
    inverted = "The mask is inverted: True allows in SDPA, but blocks in nn.MultiheadAttention."
    yield "The mask is ignored.", partial(_with, attn_mask=None, is_causal=False)
    if (allowed := example.attn_mask).dtype == torch.bool:
        yield inverted, as_if(torch.logical_not)
        yield "The boolean mask is added as 0/1: set blocked scores to -inf.", as_if(Tensor.float)
        yield "The mask is applied after the softmax.", _weighted_by(lambda x: x.softmax(-1) * allowed)
        multiplied = _weighted_by(lambda scores: (scores * allowed).softmax(-1))
        yield "The scores are multiplied by the mask: set blocked ones to -inf, not 0.", multiplied
    else:
        scale = example.softmax_scale()
        yield inverted, as_if(lambda mask: mask < 0)
        yield "The float mask is added before the scale, not after it.", as_if(lambda mask: mask * scale)
        yield "The float mask is read as a boolean one.", as_if(Tensor.bool)
    if example.attn_mask.ndim == 4:
        yield "The first image's mask is used for the whole batch.", as_if(lambda mask: mask[:1])


def _in_causal_mask(example: Call) -> _Formulas:
    if not example.is_causal:
        yield "The attention is causal.", partial(_with, is_causal=True)
        return
    queries, keys = example.query.shape[-2], example.key.shape[-2]
    seen = example.query.new_ones(queries, keys, dtype=torch.bool).tril

    def up_to(diagonal: int) -> _Formula:
        return partial(_with, is_causal=False, attn_mask=seen(diagonal))

    def hides_itself(first_row: int, call: Call) -> Tensor:
        """The first query then sees nothing, and each way to write a mask gives it another output."""
        hard = up_to(-1)(call)
        soft = _with(call, is_causal=False, attn_mask=~seen(-1) * -1e9 + call.query.new_zeros(()))
        first = (hard, soft, hard.nan_to_num(), _with(call), call.value.mean(-2, keepdim=True))[first_row]
        return torch.cat([first[..., :1, :], hard[..., 1:, :]], dim=-2)

    off_by_one = "The causal mask is off by one: query i must see keys 0 to i, itself included."
    yield "The causal mask is missing: `is_causal` is ignored.", partial(_with, is_causal=False)
    yield off_by_one, up_to(1)
    yield from ((off_by_one, partial(hides_itself, first_row)) for first_row in range(5))
    yield "The causal mask is aligned to the last key, not the first.", up_to(keys - queries)


def _in_softmax(example: Call) -> _Formulas:
    for axis, name in {-4: "images", -3: "heads", -2: "queries"}.items():
        yield WRONG_AXIS.format(name), _weighted_by(partial(torch.softmax, dim=axis))
    yield "The softmax is missing.", _weighted_by(_as_is)


def _in_layout(example: Call) -> _Formulas:
    if example.query.ndim != 4:
        return
    _, heads, tokens, width = example.query.shape
    if example.enable_gqa:
        copies = (1, heads // example.key.shape[1], 1, 1)
        yield (
            "Grouped heads are tiled: use repeat_interleave, not repeat.",
            lambda call: _with(call, key=call.key.repeat(copies), value=call.value.repeat(copies)),
        )

    def merged_as_is(output: Tensor) -> Tensor:
        return _split(output.reshape(len(output), tokens, -1), heads)

    swapped = "The head and token axes are swapped: attention takes and gives (batch, heads, tokens, width)."
    mixed_up = "The batch and token axes are mixed up (batch_first), so each token attends across the images."
    yield mixed_up, _between(lambda x: x.transpose(0, 2), lambda out: out.transpose(0, 2))
    yield "The heads are merged wrongly: transpose(1, 2) before the reshape.", _between(_as_is, merged_as_is)
    yield swapped, _between(_as_is, lambda out: out.transpose(1, 2).reshape(out.shape))
    if example.query.shape != example.key.shape:
        return
    yield swapped, _between(lambda x: x.transpose(1, 2), lambda out: out.transpose(1, 2))
    for order in list(permutations(range(3)))[1:]:
        cause = f"q, k and v are taken in the wrong order: {', '.join('qkv'[index] for index in order)}."
        yield cause, partial(lambda order, call: _with(call, *(call[index] for index in order)), order)
    yield (
        "The fused projection is read as (heads, 3, width), not as (3, heads, width).",
        lambda call: _with(call, *_split(torch.cat([_merged(x) for x in call[:3]], -1), heads).chunk(3, -1)),
    )
    split = "The heads are split wrongly: reshape to (batch, tokens, heads, width), then transpose(1, 2)."
    for merge in (_as_is, merged_as_is):
        yield split, _between(lambda x: _merged(x).reshape(-1, heads, tokens, width), merge)
    for merge in (_as_is, lambda out: _split(out.permute(0, 2, 3, 1).flatten(2), heads)):
        yield split, _between(lambda x: _merged(x).unflatten(-1, (width, heads)).permute(0, 3, 1, 2), merge)
    for count in sorted({1, 2, 3, 4, 6, 8, 12, 16, width} - {heads}):
        if heads * width % count == 0:
            wrong = _between(partial(_with_heads, count), partial(_with_heads, heads))
            yield f"The number of heads is {count}, not {heads}.", wrong


def _with(call: Call, *tensors: Tensor, **changes: Any) -> Tensor:
    """Softmax attention with the first arguments, or the named ones, replaced."""
    changes.update(zip(Call._fields, tensors, strict=False))
    return reference(*call._replace(**changes))


def _between(before: Callable[[Tensor], Tensor], after: Callable[[Tensor], Tensor]) -> _Formula:
    """Softmax attention with `before` applied to query, key and value, and `after` to the output."""
    return lambda call: after(_with(call, *map(before, call[:3])))


def _as_is(tensor: Tensor) -> Tensor:
    return tensor


def _weighted_by(weights_of: Callable[[Tensor], Tensor]) -> _Formula:
    """Attention with another function from the scores to the weights."""
    return lambda call: weights_of(call.query @ call.key.mT * call.softmax_scale()) @ call.value


def _split(tokens: Tensor, heads: int) -> Tensor:
    return tokens.unflatten(-1, (heads, -1)).transpose(1, 2)


def _merged(heads: Tensor) -> Tensor:
    return heads.transpose(1, 2).flatten(2)


def _with_heads(count: int, tensor: Tensor) -> Tensor:
    return _split(_merged(tensor), count)


def _best_factor(actual: Tensor, truth: Tensor) -> float:
    return ((actual * truth).sum() / truth.square().sum()).item()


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
