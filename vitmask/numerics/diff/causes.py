"""The differences that two traces show in outputs, gradients, dropout and settings, with their causes.

A finding here does not name the mode. `compare` adds that, once it has tried both.
"""

import math
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from statistics import median

import torch
from torch import Tensor

from vitmask.numerics.diff.locating import Culprit, TracePair, equals
from vitmask.numerics.diff.report import Difference, described, listed, place
from vitmask.numerics.diff.trace import Activation, Draw, ModuleCall, Trace, gradient_of
from vitmask.numerics.judge import relative_error, rms
from vitmask.numerics.mistakes import (
    Mistake,
    attention_mistakes,
    factor_between,
    fit_scale,
    layer_mistakes,
    wrong_scale,
)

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
_DETACHED = "a path is detached. Look for detach(), .data or no_grad()."

_GradientPairs = dict[str, tuple[Tensor, Tensor]]  # by a parameter of `mine`: the right gradient, and its own


def error_difference(trace: Trace) -> Difference:
    """An exception, blamed on the innermost module that was running, short of torch's own layers."""
    calls = [call for call, _ in trace.open_calls]
    own = [call for call in calls if not type(call.module).__module__.startswith("torch.nn")] or calls
    name = own[-1].name if own else ""
    assert trace.error is not None
    return Difference("error", f"{place(name)} raises {described(trace.error)}", module=name)


def output_difference(pair: TracePair, culprit: Culprit) -> Difference:
    if not pair.outputs:
        effect = "`mine` returns no tensor"
    elif shapes := [(tuple(a.shape), tuple(b.shape)) for a, b in pair.outputs if a.shape != b.shape]:
        effect = f"The result has shape {shapes[0][1]}, and `stock`'s {shapes[0][0]}"
    elif math.isinf(pair.error):
        is_ours = any((theirs.isfinite() & ~ours.isfinite()).any() for theirs, ours in pair.outputs)
        effect = f"`{'mine' if is_ours else 'stock'}` returns a NaN or an infinity where the other does not"
    else:
        effect = f"The model's result has a relative error of {pair.error:.2g}"
    name, cause = culprit.call.name, next(filter(None, _output_causes(pair, *culprit)), "")
    finding = f"with the same weights, the output differs from {place(name)} on. {effect}."
    return Difference("output", finding, cause, name)


def _output_causes(pair: TracePair, call: ModuleCall, evidence: Activation | None) -> Iterator[str]:
    """The explanations that the evidence supports, likeliest first."""
    twin = pair.twin(call)
    theirs, ours = vars(twin.module) if twin else {}, vars(call.module)
    for name in _SETTINGS:
        if name in theirs and name in ours and str(theirs[name]) != str(ours[name]):
            yield f"{name} is {ours[name]} in `mine`, and {theirs[name]} in `stock`."
    if pair.mine.training:
        holder = next(filter(pair.twin, call.lineage()), pair.mine.root)
        yield _dropout_cause((pair.twin(holder) or pair.stock.root).draws, holder.draws, with_sizes=True)
    if evidence and (around := next(filter(None, map(pair.counterpart, call.lineage())), None)):
        yield _known_mistake(pair, around, evidence)
    if evidence and evidence.value.isnan().any():
        yield "It makes a NaN: look for a row of a mask that allows nothing, or an exp that overflows."
    if twin:
        yield from _causes_in_parameters(pair, twin, call)
        if twin.output and call.output and call.input:
            yield from _causes_in_values(twin.output.value, call.output.value, call.input.value)
        classes = type(call.module), type(twin.module)
        if classes[0] is not classes[1] and all(kind.__module__.startswith("torch.nn") for kind in classes):
            yield f"It is {classes[0].__name__}, where `stock` has {classes[1].__name__}."


def _known_mistake(pair: TracePair, other: ModuleCall, evidence: Activation) -> str:
    """The mistake with which the module of `stock` computes the wrong activation of `mine`."""
    if sum(other in call.lineage() for call in pair.stock.calls) > _MAX_REPLAYED_CALLS:
        return ""
    plain, tolerance = Trace(other.module, other.arguments, pair.stock.training), pair.tolerance / 10
    if equals(evidence, plain.events, tolerance):
        return ""

    def explains(mistake: Mistake) -> bool:
        is_used = not plain.torch_calls.functions.isdisjoint(mistake.functions)
        return is_used and bool(equals(evidence, plain.again(mistake=mistake).events, tolerance))

    attention = plain.torch_calls.attention
    known = chain(attention_mistakes(attention) if attention else (), layer_mistakes())
    if found := next(filter(explains, known), None):
        return found.cause

    def rescaled(factor: float) -> list[Tensor]:
        events = plain.again(mistake=wrong_scale(factor, by_hand=not attention)).events
        values = (event.activation.value for event in events if event.activation)
        return [value for value in values if value.shape == evidence.value.shape]

    # The scale is fitted on the first activation of the evidence's shape that it moves.
    is_still = list(map(torch.equal, rescaled(1.0), rescaled(1.001)))
    if all(is_still):
        return ""
    factor = fit_scale(evidence.value, lambda factor: rescaled(factor)[is_still.index(False)], tolerance / 10)
    return mistake.cause if explains(mistake := wrong_scale(factor, by_hand=not attention)) else ""


def _causes_in_parameters(pair: TracePair, other: ModuleCall, call: ModuleCall) -> Iterator[str]:
    stock, mine = pair.stock.model, pair.mine.model
    missing, extra = pair.matching.unmatched(stock, mine)
    for model, module, alone, cause in (
        (stock, other.module, missing, "It is missing `stock`'s {}."),
        (mine, call.module, extra, "It has {}, which `stock` has not."),
    ):
        inside = set(map(id, module.parameters()))
        if names := [name for name in alone if id(model.get_parameter(name)) in inside]:
            yield cause.format(listed(names))
    if unused := [
        own.name
        for theirs, own in pair.links_in(call)
        if id(mine.get_parameter(own.name)) not in pair.mine.torch_calls.used
        and id(stock.get_parameter(theirs.name)) in pair.stock.torch_calls.used
    ]:
        yield f"It never uses {listed(unused)}."
    buffers = dict(other.module.named_buffers())
    for name, buffer in call.module.named_buffers():
        if name in buffers and buffer.ndim and relative_error(buffer, buffers[name]) > pair.tolerance:
            yield f"Its buffer {name} differs from `stock`'s. If that is drawn at random, copy it over first."


def _causes_in_values(theirs: Tensor, ours: Tensor, given: Tensor) -> Iterator[str]:
    is_permuted = relative_error(ours.flatten().sort()[0], theirs.flatten().sort()[0]) < 1e-9
    if is_permuted and not torch.equal(ours, theirs):
        yield "It has the right values in another order: look for a reshape that should be a transpose."
    if ours.shape != theirs.shape:
        yield f"It returns shape {tuple(ours.shape)}, where `stock` has {tuple(theirs.shape)}."
    elif factor := factor_between(ours, theirs):
        yield f"Its output is {factor:.4g} times `stock`'s."
    elif (factor := factor_between(ours - theirs, given)) and abs(abs(factor) - 1) < 0.01:
        yield f"A residual connection is {'missing' if factor < 0 else 'added'}."


def gradient_difference(pair: TracePair, theirs: dict[str, Tensor]) -> Difference | None:
    """The first wrong gradient of `mine`, for traces whose outputs agree. `theirs` are those of `stock`."""
    ours, tolerance = _backward(pair), 5 * pair.tolerance
    wrong, error = {}, math.inf
    if not isinstance(ours, Exception):
        # Some gradients are nothing but rounding: a key's bias moves every score of a row alike.
        floor = 0.05 * median([size for gradient in theirs.values() if (size := rms(gradient))] or [0])
        both = {link: link.of(theirs, ours) for link in pair.matching.links}
        errors = {link: relative_error(own, right, floor) for link, (right, own) in both.items()}
        wrong = {link: both[link] for link in both if errors[link] > tolerance}
        of_images = relative_error(gradient_of(pair.mine.images), gradient_of(pair.stock.images))
        error = max([of_images, *errors.values()])
    if error <= tolerance:
        return None

    # Both run again, to leave each activation its gradient.
    pair = TracePair(
        pair.stock.again(with_gradients=True), pair.mine.again(with_gradients=True), pair.matching
    )
    stock_gradients(pair)
    _backward(pair)
    call, evidence = pair.first_wrong_gradient(tolerance, wrong)
    if isinstance(ours, Exception):
        finding = f"the backward pass fails in {place(call.name)}, with {described(ours)}"
        return Difference("error", finding, module=call.name)
    effect = f"has a relative error of {error:.2g}" if error < math.inf else "is finite in one model only"
    finding = f"the output is right, but the gradient {effect}. It goes wrong in {place(call.name)}."
    inside = {link.mine.name: wrong[link] for link in pair.links_in(call) if link in wrong}
    return Difference("gradient", finding, next(_gradient_causes(pair, inside, evidence)), call.name)


def stock_gradients(pair: TracePair) -> dict[str, Tensor]:
    return pair.stock.backward([theirs for theirs, _ in pair.outputs])


def _backward(pair: TracePair) -> dict[str, Tensor] | Exception:
    try:
        return pair.mine.backward([ours for _, ours in pair.outputs])
    except Exception as error:
        return error


def _gradient_causes(pair: TracePair, wrong: _GradientPairs, evidence: Activation | None) -> Iterator[str]:
    if any(not ours.isfinite().all() for _, ours in wrong.values()):
        yield "The backward pass makes a NaN: look for a division, root or logarithm under a mask."
    if cut_off := [name for name, (_, ours) in wrong.items() if not ours.any()]:
        yield f"No gradient reaches {listed(cut_off)}: {_DETACHED}"
    for name, (theirs, ours) in wrong.items():
        if ours.ndim == 2 and len(ours) == 3 * ours.shape[1]:
            for third, part in enumerate(("query", "key", "value")):
                if theirs.chunk(3)[third].any() and not ours.chunk(3)[third].any():
                    yield f"No gradient reaches the {part}'s rows of {name}: {_DETACHED}"
    if evidence and evidence.gradient is None:
        yield f"No gradient passes through it: {_DETACHED}"
    elif evidence and evidence.gradient is not None:
        for twin in equals(evidence, pair.stock.events, pair.tolerance):
            if twin.gradient is not None and (factor := factor_between(evidence.gradient, twin.gradient)):
                yield f"Its backward pass gives {factor:.4g} times the right gradient."
    yield f"A custom backward pass is wrong, or {_DETACHED}"


def dropout_difference(pair: TracePair) -> Difference | None:
    """A dropout at another rate, or on another tensor, where it scales alike but draws another number.

    Where the outputs differ, so may the shapes. Then only the rates are compared.
    """
    if not (cause := _dropout_cause(pair.stock.draws, pair.mine.draws, with_sizes=pair.agree)):
        return None
    name = ""
    for call in pair.mine.calls:
        twin = pair.twin(call)
        if twin and (own := _dropout_cause(twin.draws, call.draws, with_sizes=pair.agree)):
            name, cause = call.name, own
            break
    return Difference("dropout", f"the dropout differs in {place(name)}.", cause, name)


def _dropout_cause(theirs: list[Draw], ours: list[Draw], *, with_sizes: bool) -> str:
    """What differs between two lists of dropouts. Nothing, if either has one whose rate cannot be seen."""
    expected, found = Counter[float](), Counter[float]()
    for sizes, draws in ((expected, theirs), (found, ours)):
        for rate, size in draws:
            if rate is None:
                return ""
            sizes[round(rate, 5)] += size
    if expected.keys() != found.keys():
        rates = [", ".join(f"{rate:g}" for rate in sizes) or "0" for sizes in (found, expected)]
        return f"The dropout rate is {rates[0]} in `mine`, and {rates[1]} in `stock`."
    for rate, size in found.items():
        if with_sizes and size != expected[rate]:
            return (
                f"Dropout at rate {rate:g} draws {size:,} random numbers in `mine`, and {expected[rate]:,} "
                "in `stock`: one is missing, added, or applied to another tensor."
            )
    return ""


def setting_differences(pair: TracePair, blamed: set[str | None]) -> Iterator[Difference]:
    """A norm's eps, which may matter too little to show on this input, and its momentum, which shows later.

    An eps is left out if it belongs to a module that is `blamed` for a wrong output, whose cause names it.
    """
    found: dict[tuple[str, float, float], list[str]] = {}
    for call in pair.mine.calls:
        for name in ("eps", "momentum"):
            if isinstance(ours := vars(call.module).get(name), float) and (twin := pair.twin(call)):
                theirs = vars(twin.module).get(name)
                if isinstance(theirs, float) and not math.isclose(ours, theirs):
                    found.setdefault((name, ours, theirs), []).append(call.name)
    for (name, ours, theirs), where in found.items():
        if name != "eps" or blamed.isdisjoint(where):
            finding = f"{name} is {ours:g} in `mine`, and {theirs:g} in `stock`, in {listed(where)}."
            yield Difference("setting", finding, module=where[0])
