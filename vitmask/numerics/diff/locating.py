"""`TracePair`: a pass through each of two models with the same weights, and the module where they part.

Modules need not correspond one to one. An activation of `mine` is right if `stock` computed the same values
anywhere, in any layout, or if one that is computed from it is right.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import permutations
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node

from vitmask.numerics.diff.matching import Link, Matching
from vitmask.numerics.diff.trace import Activation, Event, ModuleCall, Trace, paired_outputs
from vitmask.numerics.judge import model_tolerance, relative_error

_MAX_PERMUTED_AXES = 5


class Culprit(NamedTuple):
    """The call to blame, and the first activation that shows why."""

    call: ModuleCall
    evidence: Activation | None


@dataclass
class TracePair:
    """A trace of each model, and the matching of parameters that tells which of their modules correspond."""

    stock: Trace
    mine: Trace
    matching: Matching

    @cached_property
    def outputs(self) -> list[tuple[Tensor, Tensor]]:
        return paired_outputs(self.stock.result, self.mine.result)

    @cached_property
    def error(self) -> float:
        return max((relative_error(ours, theirs) for theirs, ours in self.outputs), default=torch.inf)

    @property
    def dtypes(self) -> set[torch.dtype]:
        return self.stock.torch_calls.dtypes | self.mine.torch_calls.dtypes

    @property
    def tolerance(self) -> float:
        return model_tolerance(self.dtypes)

    @property
    def agree(self) -> bool:
        return self.error <= self.tolerance

    def links_in(self, call: ModuleCall) -> list[Link]:
        """The links of the parameters that a call's module holds, in either model."""
        return [link for weight in call.module.parameters() for link in self._links.get(id(weight), ())]

    def counterpart(self, call: ModuleCall) -> ModuleCall | None:
        """The smallest call in `stock` that holds the same weights. Without any, one of the same name."""
        if not (wanted := self._weights(call)):
            return next((other for other in self.stock.calls if other.name == call.name), None)
        holders = [other for other, held in self._stock_weights.items() if wanted <= held]

        def distance(other: ModuleCall) -> tuple[int, bool]:
            return len(self._stock_weights[other]), type(other.module).__name__ != type(call.module).__name__

        return min(holders, key=distance, default=None)

    def twin(self, call: ModuleCall) -> ModuleCall | None:
        """The counterpart, if it holds no other weights."""
        other = self.counterpart(call)
        return other if other and self._stock_weights[other] == self._weights(call) else None

    def right_activations(self) -> set[Activation]:
        activations = {event.activation for event in self.mine.events if event.activation}
        return {found for found in activations if equals(found, self.stock.events, self._fine_tolerance)}

    def first_wrong_output(self) -> Culprit:
        right = self.right_activations()
        vouched = _ancestors(activation.node for activation in right if activation.size)

        def is_misplaced(event: Event) -> bool:
            """Whether `stock` has other values at this boundary, as when a residual or a norm is left out."""
            found, alike = event.activation, self._same_boundary(event)
            return bool(alike and found and not equals(found, alike, self._fine_tolerance))

        for event in self.mine.events[1:]:
            found = event.activation
            if not found or found.node in vouched or not self._is_comparable(event.call):
                continue
            if found not in right:
                call = _maker(event, self.mine, lambda given: given in right or given.node in vouched)
            elif event.is_return and is_misplaced(event):
                call = event.call
            else:
                continue
            while call.parent and is_misplaced(Event(call, is_return=False)):  # it was given the wrong tensor
                call = call.parent
            return Culprit(call, found)
        return Culprit(self.mine.root, self.mine.root.output)

    def first_wrong_gradient(self, tolerance: float, wrong_links: Iterable[Link]) -> Culprit:
        """The first culprit in the order of the backward pass. Both traces must hold their gradients."""

        def is_wrong(event: Event) -> bool:
            found = event.activation
            if found is None or found.node is None or found.was_overwritten:
                return False
            others = equals(found, self._same_boundary(event), self.tolerance)
            others = others or equals(found, self.stock.events, self.tolerance)
            gradients = [other.gradient for other in others if other.gradient is not None]
            if not gradients or any(other.was_overwritten for other in others):
                return False
            own = found.gradient
            return own is None or not any(_same_values(own, gradient, tolerance) for gradient in gradients)

        for event in reversed(self.mine.events):
            if not self._is_comparable(call := event.call):
                continue
            has_wrong_weights = not set(self.links_in(call)).isdisjoint(wrong_links)
            if not event.is_return:
                if has_wrong_weights or is_wrong(event):
                    return Culprit(call, call.input)
            elif has_wrong_weights and call.output and call.output.node is None:  # it ran under no_grad
                return Culprit(call, None)
            elif is_wrong(event):
                return Culprit(call.parent or call, call.output)
        return Culprit(self.mine.root, None)

    @property
    def _fine_tolerance(self) -> float:
        """A tolerance that catches a small difference where it begins, and not only where it has grown."""
        return min(self.tolerance, max(self.error / 1000, self.tolerance / 10))

    def _same_boundary(self, event: Event) -> list[Event]:
        """The events at which modules of `stock` with just the same weights are entered, or return."""
        wanted = self._weights(event.call)
        alike = (call for call, held in self._stock_weights.items() if wanted and held == wanted)
        return [Event(call, event.is_return) for call in alike]

    def _is_comparable(self, call: ModuleCall) -> bool:
        """Whether `stock` has a module boundary where this call of `mine` has its own.

        It has if the call does the work of whole modules of `stock`. A third of a fused projection does not.
        """
        if not (wanted := self._weights(call)):
            return call.parent is None or self.counterpart(call) is not None
        needed = {link for link in self.matching.links if link.stock.name in wanted}
        covered = {name for held in self._stock_weights.values() if held <= wanted for name in held}
        return needed.issubset(self.links_in(call)) and covered == wanted

    def _weights(self, call: ModuleCall) -> frozenset[str]:
        """The matched parameters that a call's module holds, by their names in `stock`."""
        return frozenset(link.stock.name for link in self.links_in(call))

    @cached_property
    def _stock_weights(self) -> dict[ModuleCall, frozenset[str]]:
        return {call: self._weights(call) for call in self.stock.calls}

    @cached_property
    def _links(self) -> dict[int, list[Link]]:
        links: dict[int, list[Link]] = {}
        for link in self.matching.links:
            for trace, piece in zip((self.stock, self.mine), link, strict=True):
                links.setdefault(id(trace.model.get_parameter(piece.name)), []).append(link)
        return links


def equals(activation: Activation, events: Iterable[Event], tolerance: float) -> list[Activation]:
    """The activations at these events that hold the same values."""
    return [
        other
        for other in dict.fromkeys(event.activation for event in events)
        if other is not None
        and other.value.numel() == activation.value.numel()
        and abs(other.size - activation.size) <= tolerance * other.size
        and _same_values(activation.value, other.value, tolerance)
    ]


def first_to_change(
    before: Trace, after: Trace, has_changed: Callable[[Tensor, Tensor], bool]
) -> ModuleCall | None:
    """The call in which two passes through one model part, as far as they call the same modules."""
    unchanged: set[Activation] = set()
    for event, other in zip(before.events, after.events, strict=False):
        if event.call.module is not other.call.module:
            break
        if event.activation and other.activation:
            if event.call.parent and has_changed(event.activation.value, other.activation.value):
                return _maker(event, before, lambda found: found in unchanged)
            unchanged.add(event.activation)
    return None


def _same_values(ours: Tensor, theirs: Tensor, tolerance: float) -> bool:
    """Whether two tensors agree once the axes of one are reordered and merged, as heads or a batch are."""
    if ours.numel() != theirs.numel():
        return False
    finer, coarser = sorted((ours.squeeze(), theirs.squeeze()), key=Tensor.dim, reverse=True)
    orders = permutations(range(finer.ndim)) if finer.ndim <= _MAX_PERMUTED_AXES else [range(finer.ndim)]
    layouts = (finer.permute(tuple(order)).flatten() for order in orders)
    return any(relative_error(layout, coarser.flatten()) <= tolerance for layout in layouts)


def _maker(event: Event, trace: Trace, is_right: Callable[[Activation], bool]) -> ModuleCall:
    """The call whose own code made the activation of this event out of right ones."""
    for call in trace.calls:
        if call.output is event.activation and call.input and is_right(call.input):
            return call
    callers = list(event.call.lineage())[0 if event.is_return else 1 :]
    return next((call for call in callers if call.input is not event.activation), trace.root)


def _ancestors(nodes: Iterable[Node | None]) -> set[Node]:
    found: set[Node] = set()
    pending = [parent for node in nodes if node for parent, _ in node.next_functions]
    while pending:
        if (node := pending.pop()) is not None and node not in found:
            found.add(node)
            pending += [parent for parent, _ in node.next_functions]
    return found
