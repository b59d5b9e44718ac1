"""What a wrapping backend hands to its `inner`, for the weights, scores and budget of a stack."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from vitmask.attention import masked_safe
from vitmask.attention.adapter import Adapter, Inner
from vitmask.attention.call import Call
from vitmask.attention.context import Context
from vitmask.attention.inspection import computes_for_kernel
from vitmask.numerics.runner import Runner, detached


@torch.no_grad()
def handed_over(runner: Runner, call: Call) -> list[tuple[Runner, Call]]:
    """The calls that a wrapping backend makes of its `inner`, each with the runner that serves it."""
    if not inner_backends(runner):
        return []
    runner, calls = runner.copy(), []
    outer = runner.fresh_context()

    def noting(inner: Adapter) -> Callable[..., Tensor]:
        def attend(*args: Any, context: Context | None = None, **kwargs: Any) -> Tensor:
            given, context = Call(*args, **kwargs), context or outer
            own = replace(runner, backend=inner.in_context(context and context.replica()))
            calls.append((own, detached(given).as_autocast_sees_it()))
            return inner(given, context)

        return attend

    vars(runner.backend.module).update(
        {name: noting(inner) for name, inner in inner_backends(runner).items()}
    )
    runner.in_context(call.cloned(), outer)
    return calls


def inner_backends(runner: Runner) -> dict[str, Adapter]:
    """What a backend wraps, by the attribute that holds it."""
    wrapped = {} if runner.backend.module is None else _wrapped_by(runner.backend.module)
    return {
        name: inner.adapter.with_module(inner.backend) if isinstance(inner, Inner) else Adapter(inner)
        for name, inner in wrapped.items()
    }


def _wrapped_by(module: nn.Module) -> dict[str, Callable[..., Tensor]]:
    members = vars(module) | dict(module.named_children())
    return {name: item for name, item in members.items() if item is masked_safe or isinstance(item, Inner)}


@torch.enable_grad()
def rounds_for_kernel(runner: Runner, call: Call) -> bool:
    """Whether it computes a new query or key for SDPA or `masked_safe`, which take them only rounded."""
    query, key = (tensor.detach().requires_grad_() for tensor in call[:2])
    return computes_for_kernel(runner(call._replace(query=query, key=key).cloned()))


def innermost_calls(runner: Runner, call: Call) -> Iterator[Call]:
    """The calls that reach the end of a stack. Without a stack, that is the call itself."""
    if not (calls := handed_over(runner, call)):
        yield call
    for inner, given in calls:
        yield from innermost_calls(inner, given)


def rounding_around_inner(runner: Runner, dtype: torch.dtype) -> Runner:
    """A copy that rounds to `dtype` all that passes between a wrapper and its `inner`, gradients too."""

    def rounded(tensor: Tensor) -> Tensor:
        return tensor.to(dtype).to(tensor.dtype)

    def around(inner: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def attend(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            return rounded(inner(*map(rounded, (query, key, value)), *args, **kwargs))

        return attend

    runner = runner.copy()
    assert runner.backend.module is not None
    for module in list(runner.backend.module.modules()):
        vars(module).update({name: around(inner) for name, inner in _wrapped_by(module).items()})
    return runner
