"""The weights that a backend really gives to each key, and statistics of them."""

import inspect
from collections.abc import Callable

import torch
from torch import Tensor

from vitmask.attention.adapter import Adapter
from vitmask.attention.call import Call
from vitmask.errors import AttentionError
from vitmask.numerics.oracle import distance, norm, visible
from vitmask.numerics.precision import HALF, reseed
from vitmask.numerics.subject import device_of
from vitmask.targets import place_of

NO_WEIGHTS = (
    "its output is not a weighted sum of the values, so it has no weights to recover. A class can state "
    "them in a method attention_weights(query, key, ...)"
)


@torch.no_grad()
def attention_weights(backend: Adapter, call: Call) -> Tensor | None:
    """(B, H, L, S), or None if there are none.

    A backend may state them. Otherwise they are read off its output for one-hot values, and kept only if
    they predict its output for other values.
    """
    live = visible(call).any(-1, keepdim=True)
    if stated := getattr(backend.module, "attention_weights", None):
        return torch.where(live, _stated_weights(stated, backend, call), 0)

    def output_for(value: Tensor) -> Tensor:
        reseed(device_of(backend, call))
        return torch.where(
            live, backend(call._replace(value=value.expand_as(call.value)).cloned()).float(), 0
        )

    keys, width = call.value.shape[-2:]
    # In slices as wide as the real values, which is all that a backend with parameters may take.
    one_hot = torch.eye(keys, -(-keys // width) * width).to(call.value)
    weights = torch.cat([output_for(part) for part in one_hot.split(width, -1)], dim=-1)[..., :keys]
    noise = torch.randn(call.value.shape, generator=torch.Generator().manual_seed(0), device="cpu")
    for value in (call.value, noise.to(call.value)):
        actual = output_for(value)
        predicted = weights @ call._replace(value=value).with_repeated_heads().value.float()
        if not distance(predicted, actual.double()) <= (3e-2 if value.dtype in HALF else 3e-3) * norm(actual):
            return None
    return weights


def _stated_weights(method: Callable[..., Tensor], backend: Adapter, call: Call) -> Tensor:
    offered, shape = (
        call._asdict() | {"context": backend.context},
        (*call.query.shape[:-1], call.key.shape[-2]),
    )
    options = {
        name: offered[name] for name in list(inspect.signature(method).parameters)[2:] if name in offered
    }
    try:
        return method(call.query, call.key, **options).float().expand(shape)
    except Exception as error:
        raise AttentionError(
            f"{backend.name}.attention_weights fails{place_of(error)}: {type(error).__name__}: {error}\n"
            f"It takes query and key, then any other argument of a backend, and returns the shape {shape}."
        ) from error


def shares(weights: Tensor) -> Tensor:
    """Each key's share of its row's absolute weight, since a variant's may be negative or not sum to 1."""
    return torch.nn.functional.normalize(weights.abs(), p=1, dim=-1, eps=1e-30)


def mean_entropy(weights: Tensor, rows: Tensor) -> Tensor:
    """In nats, for each head, over the `rows` that count. `rows` broadcasts to (B, H, L, 1)."""
    return _mean_over(torch.special.entr(shares(weights)).sum(-1, keepdim=True), rows)


def mean_distance(weights: Tensor, positions: Tensor, rows: Tensor) -> Tensor:
    """In patches, for each head: how far from a patch the patches are that it attends to.

    `weights` and `rows` cover the patches only, and `positions` is (B or 1, patches, 2).
    """
    apart = torch.cdist(positions.float(), positions.float())[:, None]
    return _mean_over((shares(weights) * apart).sum(-1, keepdim=True), rows)


def wrong_softmax_axis(weights: Tensor | None) -> str | None:
    """A sentence, if the weights sum to 1 over the queries or the heads, and not over the keys."""

    def sums_to_one(axis: int) -> bool:
        return (
            weights is not None
            and weights.shape[axis] > 1
            and bool((weights.sum(axis) - 1).abs().max() < 1e-4)
        )

    if weights is None or weights.ndim < 3 or sums_to_one(-1):
        return None
    axis = next((name for axis, name in ((-2, "queries"), (-3, "heads")) if sums_to_one(axis)), None)
    return axis and (
        f"The softmax runs over the wrong axis ({axis}): use dim=-1, the keys. If that is meant, give a "
        "reference."
    )


def _mean_over(values: Tensor, rows: Tensor) -> Tensor:
    rows = rows.expand_as(values)
    others = [axis for axis in range(values.ndim) if axis != values.ndim - 3]
    return (values * rows).sum(others) / rows.sum(others)
