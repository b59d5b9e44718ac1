"""Name the likely cause of a wrong output, where the evidence supports one."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn

from vitmask.numerics.diff.interception import Draw, Mistake
from vitmask.numerics.diff.locating import Culprit, equals
from vitmask.numerics.diff.mistakes import mistakes, rescaled_scores
from vitmask.numerics.diff.pair import Passes
from vitmask.numerics.diff.parameters import unmatched
from vitmask.numerics.diff.report import listed
from vitmask.numerics.diff.tensors import error, factor_between
from vitmask.numerics.diff.trace import Activation, ModuleCall, Trace

_MAX_REPLAYED_CALLS = 60  # a few blocks; a mistake is tried by running them again
_SETTINGS = (
    "eps",
    "batch_first",
    "num_heads",
    "approximate",
    "stride",
    "padding",
    "dilation",
    "padding_mode",
)


def output_cause(passes: Passes, culprit: Culprit) -> str:
    """The first explanation that fits."""
    return next(filter(None, _explanations(passes, culprit)), "")


def dropout_cause(theirs: list[Draw], ours: list[Draw], *, with_sizes: bool) -> str:
    """What differs between two lists of dropouts. Nothing, if either has one whose rate cannot be seen."""
    if any(draw.rate is None for draw in theirs + ours):
        return ""
    expected, found = _sizes_by_rate(theirs), _sizes_by_rate(ours)
    if expected.keys() != found.keys():
        ours_text, theirs_text = (
            ", ".join(f"{rate:g}" for rate in side) or "0" for side in (found, expected)
        )
        return f"The dropout rate is {ours_text} in `mine`, and {theirs_text} in `stock`."
    for rate, size in found.items():
        if with_sizes and size != expected[rate]:
            return (
                f"Dropout at rate {rate:g} draws {size:,} random numbers in `mine`, and {expected[rate]:,} "
                "in `stock`: one is missing, added, or applied to another tensor."
            )
    return ""


def _sizes_by_rate(draws: list[Draw]) -> dict[float, int]:
    sizes: dict[float, int] = {}
    for rate, size in draws:
        key = round(rate or 0, 5)
        sizes[key] = sizes.get(key, 0) + size
    return sizes


def _explanations(passes: Passes, culprit: Culprit) -> Iterator[str]:
    call, evidence = culprit
    twin = passes.twin(call)
    around = next(filter(None, map(passes.counterpart, call.lineage())), None)
    if twin:
        yield from _settings(twin.module, call.module)
    if passes.mine.training:
        holder = next(filter(passes.twin, call.lineage()), passes.mine.root)
        yield dropout_cause((passes.twin(holder) or passes.stock.root).draws, holder.draws, with_sizes=True)
    if around and evidence:
        yield _by_replay(passes, around, evidence)
    if evidence and evidence.value.isnan().any():
        yield "It makes a NaN: look for a row of a mask that allows nothing, or an exp that overflows."
    if twin:
        yield from _by_parameters(passes, twin, call)
        if twin.output and call.output and call.input:
            yield from _by_values(twin.output.value, call.output.value, call.input.value)
        classes = type(call.module), type(twin.module)
        if classes[0] is not classes[1] and all(kind.__module__.startswith("torch.nn") for kind in classes):
            yield f"It is {classes[0].__name__}, where `stock` has {classes[1].__name__}."


def _settings(theirs: nn.Module, ours: nn.Module) -> Iterator[str]:
    for name in _SETTINGS:
        if name in vars(theirs) and name in vars(ours) and str(vars(theirs)[name]) != str(vars(ours)[name]):
            yield f"{name} is {vars(ours)[name]} in `mine`, and {vars(theirs)[name]} in `stock`."


def _by_replay(passes: Passes, other: ModuleCall, evidence: Activation) -> str:
    """The mistake with which the module of `stock` computes the wrong activation of `mine`."""
    if sum(other in call.lineage() for call in passes.stock.calls) > _MAX_REPLAYED_CALLS:
        return ""
    replay = partial(Trace, other.module, other.arguments, passes.stock.training)
    plain = replay()

    def explains(mistake: Mistake) -> bool:
        is_used = any(plain.interceptor.functions[function] for function in mistake.functions)
        return is_used and bool(equals(evidence, replay(mistake=mistake).events, passes.tolerance / 10))

    if equals(evidence, plain.events, passes.tolerance / 10):
        return ""
    attention = plain.interceptor.attention
    if found := next(filter(explains, mistakes(attention)), None):
        return found.cause

    def rescaled(factor: float) -> list[Tensor]:
        events = replay(mistake=rescaled_scores(factor, attention)).events
        values = (event.activation.value for event in events if event.activation)
        return [value for value in values if value.shape == evidence.value.shape]

    factor = 1.0
    for _ in range(10):  # Gauss-Newton on the scale, by the first activation of this shape that it moves
        pairs = zip(rescaled(factor), rescaled(factor * 1.001), strict=False)
        if not (moved := next(((a, b) for a, b in pairs if not torch.equal(a, b)), None)):
            return ""
        slope = (moved[1] - moved[0]) / 0.001
        step = (((evidence.value - moved[0]) * slope).sum() / slope.square().sum()).item()
        factor *= 1 + max(-0.7, min(step, 2.0))
        if not abs(step) > passes.tolerance / 100:
            break
    return mistake.cause if explains(mistake := rescaled_scores(factor, attention)) else ""


def _by_parameters(passes: Passes, other: ModuleCall, call: ModuleCall) -> Iterator[str]:
    pair = passes.pair
    for model, module, side, cause in (
        (pair.stock, other.module, 0, "It is missing `stock`'s {}."),
        (pair.mine, call.module, 1, "It has {}, which `stock` has not."),
    ):
        parameters, inside = dict(model.named_parameters()), set(map(id, module.parameters()))
        alone = unmatched(parameters, [link[side] for link in pair.matching.links])
        if names := [name for name in alone if id(parameters[name]) in inside]:
            yield cause.format(listed(names))
    used, inside = passes.mine.interceptor.used, set(map(id, call.module.parameters()))
    if unused := [
        own.name
        for theirs, own in pair.matching.links
        if id(pair.mine.get_parameter(own.name)) in inside - used.keys()
        and id(pair.stock.get_parameter(theirs.name)) in passes.stock.interceptor.used
    ]:
        yield f"It never uses {listed(unused)}."
    buffers = dict(other.module.named_buffers())
    for name, buffer in call.module.named_buffers():
        if name in buffers and buffer.ndim and error(buffer, buffers[name]) > passes.tolerance:
            yield f"Its buffer {name} differs from `stock`'s. If that is drawn at random, copy it over first."


def _by_values(theirs: Tensor, ours: Tensor, given: Tensor) -> Iterator[str]:
    if not torch.equal(ours, theirs) and error(ours.flatten().sort()[0], theirs.flatten().sort()[0]) < 1e-9:
        yield "It has the right values in another order: look for a reshape that should be a transpose."
    if ours.shape != theirs.shape:
        yield f"It returns shape {tuple(ours.shape)}, where `stock` has {tuple(theirs.shape)}."
    elif factor := factor_between(ours, theirs):
        yield f"Its output is {factor:.4g} times `stock`'s."
    elif (factor := factor_between(ours - theirs, given)) and abs(abs(factor) - 1) < 0.01:
        yield f"A residual connection is {'missing' if factor < 0 else 'added'}."
