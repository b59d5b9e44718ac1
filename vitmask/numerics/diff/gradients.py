"""With the same weights and the same output: gradients that differ."""

from collections.abc import Iterator
from statistics import median

import torch
from torch import Tensor

from vitmask.numerics.diff.locating import Culprit, equals, first_wrong_gradient
from vitmask.numerics.diff.matching import Link
from vitmask.numerics.diff.pair import Passes
from vitmask.numerics.diff.report import Difference, described, listed, place
from vitmask.numerics.diff.tensors import error, factor_between, rms
from vitmask.numerics.diff.trace import Trace

_DETACHED = "a path is detached. Look for detach(), .data or no_grad()."


class Gradients:
    """The backward pass of `mine`, and the links whose gradients are `wrong`, given those of `stock`."""

    def __init__(self, passes: Passes, theirs: dict[str, Tensor]) -> None:
        self.tolerance = 5 * passes.tolerance
        self.theirs = theirs
        self.ours: dict[str, Tensor] = {}
        self.raised: Exception | None = None
        self.wrong: list[Link] = []
        self.error = torch.inf
        try:
            self.ours = passes.mine.backward([ours for _, ours in passes.outputs])
        except Exception as raised:
            self.raised = raised
            return
        # Some gradients are nothing but rounding: a key's bias moves every score of a row alike.
        self.floor = 0.05 * median(
            [size for gradient in self.theirs.values() if (size := rms(gradient))] or [0]
        )
        errors = {link: error(*self.of(link), self.floor) for link in passes.pair.matching.links}
        self.wrong = [link for link, found in errors.items() if found > self.tolerance]
        self.error = max(errors.values(), default=0.0)
        images = passes.mine.images, passes.stock.images
        if images[0] is not None and images[1] is not None:
            self.error = max(self.error, error(_gradient_of(images[0]), _gradient_of(images[1])))

    def of(self, link: Link) -> tuple[Tensor, Tensor]:
        """That of `mine`, and that of `stock`."""
        ours = link.mine.of(self.ours)
        return ours, link.stock.of(self.theirs).reshape(ours.shape)


def stock_gradients(passes: Passes) -> dict[str, Tensor]:
    return passes.stock.backward([theirs for theirs, _ in passes.outputs])


def gradient_difference(passes: Passes, theirs: dict[str, Tensor], when: str) -> Difference | None:
    if (gradients := Gradients(passes, theirs)).error <= gradients.tolerance:
        return None
    pair = passes.pair
    stock, mine = (
        Trace(trace.model, inputs, trace.training, uniform=trace.interceptor.uniform, with_gradients=True)
        for trace, inputs in ((passes.stock, pair.stock_inputs), (passes.mine, pair.inputs))
    )
    passes = Passes(pair, stock, mine)
    Gradients(passes, stock_gradients(passes))  # again, to leave each activation its gradient
    wrong_weights = {id(pair.mine.get_parameter(link.mine.name)) for link in gradients.wrong}
    culprit = first_wrong_gradient(passes, gradients.tolerance, wrong_weights)
    name = culprit.call.name
    if gradients.raised:
        finding = f"{when}, the backward pass fails in {place(name)}, with {described(gradients.raised)}"
        return Difference("error", finding, module=name)
    is_finite = gradients.error < torch.inf
    effect = f"has a relative error of {gradients.error:.2g}" if is_finite else "is finite in one model only"
    finding = f"{when}, the output is right, but the gradient {effect}. It goes wrong in {place(name)}."
    return Difference("gradient", finding, next(_explanations(passes, gradients, culprit)), name)


def _gradient_of(leaf: Tensor) -> Tensor:
    return torch.zeros_like(leaf) if leaf.grad is None else leaf.grad


def _explanations(passes: Passes, gradients: Gradients, culprit: Culprit) -> Iterator[str]:
    inside = set(map(id, culprit.call.module.parameters()))
    links = [link for link in gradients.wrong if id(passes.pair.mine.get_parameter(link.mine.name)) in inside]
    pairs = {link.mine.name: gradients.of(link) for link in links}
    if any(not ours.isfinite().all() for ours, _ in pairs.values()):
        yield "The backward pass makes a NaN: look for a division, root or logarithm under a mask."
    if cut_off := [name for name, (ours, _) in pairs.items() if not ours.any()]:
        yield f"No gradient reaches {listed(cut_off)}: {_DETACHED}"
    for name, (ours, theirs) in pairs.items():
        if ours.ndim == 2 and len(ours) == 3 * ours.shape[1]:
            for part, third, expected in zip(
                ("query", "key", "value"), ours.chunk(3), theirs.chunk(3), strict=True
            ):
                if expected.any() and not third.any():
                    yield f"No gradient reaches the {part}'s rows of {name}: {_DETACHED}"
    if evidence := culprit.evidence:
        if evidence.gradient is None:
            yield f"No gradient passes through it: {_DETACHED}"
        else:
            for twin in equals(evidence, passes.stock.events, passes.tolerance):
                if twin.gradient is not None and (factor := factor_between(evidence.gradient, twin.gradient)):
                    yield f"Its backward pass gives {factor:.4g} times the right gradient."
    yield f"A custom backward pass is wrong, or {_DETACHED}"
