"""The weights that a backend really gives to each key, and statistics of them."""

import inspect
from collections.abc import Callable

import torch
from torch import Tensor

from vitmask.attention import masked_safe
from vitmask.attention.call import Call
from vitmask.errors import AttentionError
from vitmask.numerics.oracle import distance, live_rows, norm
from vitmask.numerics.precision import HALF, noise_like, seeded
from vitmask.numerics.runner import Runner
from vitmask.numerics.stacks import handed_over, inner_backends
from vitmask.targets import place_of

NO_WEIGHTS = (
    "its output is not a weighted sum of the values, so it has no weights to recover. A class can state "
    "them in a method attention_weights(query, key, ...), which names inner_weights if it wraps a backend"
)


@torch.no_grad()
def attention_weights(runner: Runner, call: Call) -> Tensor | None:
    """The attention weights of a call, (B, H, L, S), or None if the output is no weighted sum of the values.

    A backend may state them. Otherwise they are read off its output. Where that fails, as behind a gate, they
    are those of the backend that it wraps.
    """
    if runner.backend.is_whole_module:
        return None
    if stated := getattr(runner.backend.module, "attention_weights", None):
        weights = _stated_weights(stated, runner, call)
    elif (weights := _weights_in_output(runner, call)) is None:
        weights = _weights_of_inner(runner, call)
    return None if weights is None else torch.where(live_rows(call), weights, 0)


def _weights_of_inner(runner: Runner, call: Call) -> Tensor | None:
    """The weights of the one call that it hands over, if that has the same queries and keys, or more keys."""
    if len(calls := handed_over(runner, call)) != 1:
        return None
    (inner, given), keys = calls[0], call.key.shape[-2]
    has_the_keys = given.key.shape[-2] == keys or torch.equal(given.key[..., :keys, :].to(call.key), call.key)
    if given.query.shape[:-1] != call.query.shape[:-1] or not has_the_keys:
        return None
    weights = attention_weights(inner, given)
    return None if weights is None else weights[..., :keys].to(call.query.device)


def _weights_in_output(runner: Runner, call: Call) -> Tensor | None:
    """The output for one-hot values, if as weights it predicts the output for other values."""
    live = live_rows(call)

    def output_for(value: Tensor) -> Tensor:
        return torch.where(live, runner.output(call._replace(value=value.expand_as(call.value))).float(), 0)

    keys, width = call.value.shape[-2:]
    # In slices as wide as the real values, which is all that a backend with parameters may take.
    one_hot = torch.eye(keys, -(-keys // width) * width).to(call.value)
    weights = torch.cat([output_for(part) for part in one_hot.split(width, -1)], dim=-1)[..., :keys]
    for value in (call.value, noise_like(call.value, seeded())):
        actual = output_for(value)
        predicted = weights @ call._replace(value=value).with_repeated_heads().value.float()
        if not distance(predicted, actual.double()) <= (3e-2 if value.dtype in HALF else 3e-3) * norm(actual):
            return None
    return weights


def _stated_weights(method: Callable[..., Tensor], runner: Runner, call: Call) -> Tensor | None:
    """What the method returns. In a stack it must build on `inner_weights`, or it cannot be true."""
    offered = call._asdict() | {"context": runner.fresh_context()}
    wanted = list(inspect.signature(method).parameters)[2:]
    if "inner_weights" in wanted:
        offered["inner_weights"] = inner = [attention_weights(*each) for each in handed_over(runner, call)]
        if any(weights is None for weights in inner):
            return None
    elif any(each.backend is not masked_safe for each in inner_backends(runner).values()):
        return None
    options = {name: offered[name] for name in wanted if name in offered}
    shape = (*call.query.shape[:-1], call.key.shape[-2])
    try:
        return method(call.query, call.key, **options).float().expand(shape)
    except Exception as error:
        raise AttentionError(
            f"{runner.backend.name}.attention_weights fails{place_of(error)}: {type(error).__name__}: {error}"
            f"\nIt takes query and key, then any other argument of a backend, and returns the shape {shape}."
        ) from error


def mean_entropy(weights: Tensor, rows: Tensor) -> Tensor:
    """Each head's entropy in nats, averaged over the `rows` that count, which broadcast to (B, H, L, 1)."""
    return _mean_over(torch.special.entr(_shares(weights)).sum(-1, keepdim=True), rows)


def mean_distance(weights: Tensor, positions: Tensor, rows: Tensor) -> Tensor:
    """Each head's mean attention distance, in patches.

    `weights` and `rows` cover the patches only, and `positions` is (B or 1, patches, 2).
    """
    apart = torch.cdist(positions.float(), positions.float())[:, None]
    return _mean_over((_shares(weights) * apart).sum(-1, keepdim=True), rows)


def _shares(weights: Tensor) -> Tensor:
    """Each key's share of its row's absolute weight, since a variant's may be negative or not sum to 1."""
    return torch.nn.functional.normalize(weights.abs(), p=1, dim=-1, eps=1e-30)


def _mean_over(values: Tensor, rows: Tensor) -> Tensor:
    rows = rows.expand_as(values)
    others = [axis for axis in range(values.ndim) if axis != values.ndim - 3]
    return (values * rows).sum(others) / rows.sum(others)
