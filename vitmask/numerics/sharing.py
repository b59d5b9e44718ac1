"""What earlier sites leave in `context.shared`, for a backend and for its reference."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from vitmask.attention._compat import map_tensors
from vitmask.attention.call import Call
from vitmask.numerics._compat import with_tensors_by_path
from vitmask.numerics.judge import model_tolerance, relative_error
from vitmask.numerics.oracle import reference_of
from vitmask.numerics.runner import SHARED, Runner, copier, shared_tensors

Shared = dict[Any, Any]


def finding(shared: Shared, runner: Runner) -> Runner:
    """The runner with that as its `context.shared`."""
    assert runner.context is not None
    context = runner.context.replica()
    context.shared = shared
    return replace(runner, backend=runner.backend.in_context(context))


def shared_after(runner: Runner, call: Call) -> Shared:
    """`context.shared` as the call leaves it. A tensor in it asks for a gradient if it would get one."""
    with torch.enable_grad():
        inputs = {part: each.detach().requires_grad_() for part, each in runner.inputs(call).items()}
        with runner.with_inputs(call, inputs) as (runner, call):
            context = runner.fresh_context()
            assert context is not None
            runner.in_context(call.cloned(), context)
    return map_tensors(copier(runner.device), context.shared)


def beside_references(sites: Iterable[tuple[Runner, Call]]) -> Iterator[Runner]:
    """The runners of one pass, in order, each with what its reference has shared by then.

    A reference runs at every site by itself, so it may use keys of its own, and a backend that stores the
    wrong tensor differs from it.
    """
    shared: Shared = {}
    earlier: tuple[Runner, Call] | None = None
    for runner, call in sites:
        if runner.yardstick == "reference" and runner.context is not None:
            if earlier is not None and (reference := reference_of(earlier[0])).backend.takes_context:
                shared = shared_after(reference, earlier[1].to(torch.float64))
            shared = _rounded_alike(shared, runner.context.shared, call.value.dtype)
            runner = replace(runner, shared_by_reference=shared)
            earlier = runner, call
        yield runner


def _rounded_alike(exact: Shared, actual: Shared, dtype: torch.dtype) -> Shared:
    """The reference's tensors, with the backend's in place of those that differ by rounding alone.

    That rounding is an earlier site's. Gradients are compared where both use one key for the same tensor.
    """
    own, tolerance = shared_tensors(actual), model_tolerance([dtype, torch.float32])

    def chosen(name: str, truth: Tensor) -> Tensor:
        for candidate in sorted(own, key=name.__ne__):
            if relative_error(own[candidate].to(truth.device), truth) <= tolerance:
                return own[name] if candidate == name else own[candidate].detach()
        return truth.detach()

    tensors = {name: chosen(name, truth) for name, truth in shared_tensors(exact).items()}
    return with_tensors_by_path(exact, SHARED, tensors)
