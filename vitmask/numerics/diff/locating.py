"""Find the module in which a difference begins.

Modules need not correspond one to one. An activation of `mine` is right if `stock` computed the same values
anywhere, in any layout, or if one that is computed from it is right.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from torch.autograd.graph import Node

from vitmask.numerics.diff.pair import Passes
from vitmask.numerics.diff.tensors import same_values
from vitmask.numerics.diff.trace import Activation, Event, ModuleCall, Trace


class Culprit(NamedTuple):
    """The call to blame, and the first activation that shows why."""

    call: ModuleCall
    evidence: Activation | None


def equals(activation: Activation, events: Iterable[Event], tolerance: float) -> list[Activation]:
    """The activations at these events that hold the same values."""
    return [
        other
        for other in dict.fromkeys(event.activation for event in events)
        if other is not None
        and other.value.numel() == activation.value.numel()
        and abs(other.size - activation.size) <= tolerance * other.size
        and same_values(activation.value, other.value, tolerance)
    ]


def right_activations(passes: Passes) -> set[Activation]:
    activations = {event.activation for event in passes.mine.events if event.activation}
    return {found for found in activations if equals(found, passes.stock.events, _fine_tolerance(passes))}


def first_wrong_output(passes: Passes) -> Culprit:
    right = right_activations(passes)
    vouched = _ancestors(activation.node for activation in right if activation.size)

    def is_misplaced(event: Event) -> bool:
        """`stock` has other values at this boundary, as when a residual or a norm is left out."""
        alike = passes.same_boundary(event)
        return bool(
            alike and event.activation and not equals(event.activation, alike, _fine_tolerance(passes))
        )

    for event in passes.mine.events[1:]:
        found = event.activation
        if not found or found.node in vouched or not passes.is_comparable(event.call):
            continue
        if found not in right:
            call = _maker(event, passes.mine, lambda given: given in right or given.node in vouched)
        elif event.is_return and is_misplaced(event):
            call = event.call
        else:
            continue
        while call.parent and is_misplaced(Event(call, is_return=False)):  # it was given the wrong tensor
            call = call.parent
        return Culprit(call, found)
    return Culprit(passes.mine.root, passes.mine.root.output)


def _fine_tolerance(passes: Passes) -> float:
    """A small difference must be caught where it begins, and not where it has grown past the tolerance."""
    return min(passes.tolerance, max(passes.error / 1000, passes.tolerance / 10))


def first_wrong_gradient(passes: Passes, tolerance: float, wrong_weights: set[int]) -> Culprit:
    """The first in the order of the backward pass. `wrong_weights` are the ids of parameters of `mine`."""

    def is_wrong(event: Event) -> bool:
        found = event.activation
        if found is None or found.node is None or found.was_overwritten:
            return False
        others = equals(found, passes.same_boundary(event), passes.tolerance)
        others = others or equals(found, passes.stock.events, passes.tolerance)
        gradients = [other.gradient for other in others if other.gradient is not None]
        if not gradients or any(other.was_overwritten for other in others):
            return False
        return found.gradient is None or not any(same_values(found.gradient, g, tolerance) for g in gradients)

    for event in reversed(passes.mine.events):
        if not passes.is_comparable(call := event.call):
            continue
        has_wrong_weights = not wrong_weights.isdisjoint(map(id, call.module.parameters()))
        if not event.is_return:
            if has_wrong_weights or is_wrong(event):
                return Culprit(call, call.input)
        elif has_wrong_weights and call.output and call.output.node is None:  # it ran under no_grad
            return Culprit(call, None)
        elif is_wrong(event):
            return Culprit(call.parent or call, call.output)
    return Culprit(passes.mine.root, None)


def first_to_change(
    before: Trace, after: Trace, has_changed: Callable[[Activation, Activation], bool]
) -> ModuleCall | None:
    """Where two passes through one model part, as far as they call the same modules."""
    unchanged: set[Activation] = set()
    for event, other in zip(before.events, after.events, strict=False):
        if event.call.module is not other.call.module:
            break
        if event.activation and other.activation:
            if event.call.parent and has_changed(event.activation, other.activation):
                return _maker(event, before, lambda found: found in unchanged)
            unchanged.add(event.activation)
    return None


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
