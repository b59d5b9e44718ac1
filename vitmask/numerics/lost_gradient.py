"""A gradient that is mostly error, although the kernel rounds no worse than a careful one.

A fused backward pass subtracts a term made from the rounded output. When the keys share a large offset, and
the values another, that rounding swamps the query gradient. The rounding budget is measured on the same
arithmetic, so it grows with this error and cannot show it.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from vitmask.attention import masked_safe, reference
from vitmask.attention.adapter import Adapter
from vitmask.attention.call import Backend
from vitmask.numerics.differentiate import Results, differentiate
from vitmask.numerics.oracle import Oracle, distance, norm
from vitmask.numerics.subject import Subject
from vitmask.numerics.variant_oracle import VariantOracle

LOST = 0.1  # the relative error from which a gradient counts as lost
_NEGLIGIBLE = 1e-3  # of the largest gradient of the call
_PARTS = ("query", "key", "value")
_ALTERNATIVES: dict[str, Backend] = {
    "masked_safe": masked_safe,
    "reference_upcast": partial(reference, upcast=True),
}


class GradientError(NamedTuple):
    """The query, key or value gradient with the largest relative error."""

    part: str
    error: float
    bias: float  # 1 if every token has the same error, which adds up in the weights; near 0 if they cancel


def largest_gradient_error(results: Results, truth: Results) -> GradientError:
    floor = _NEGLIGIBLE * max(norm(truth[part]) for part in _PARTS) + 1e-300
    errors = {part: distance(results[part], truth[part]) / max(norm(truth[part]), floor) for part in _PARTS}
    part = max(_PARTS, key=errors.__getitem__)
    return GradientError(part, errors[part], _bias(results[part].double() - truth[part]))


def better_backend(oracle: Oracle | VariantOracle, device: torch.device) -> tuple[str, float] | None:
    """The first built-in backend that keeps the gradient on this very call, and its error."""
    for name, backend in _ALTERNATIVES.items() if isinstance(oracle, Oracle) else ():
        subject = Subject.of(Adapter(backend), device, autocast=True)
        error = largest_gradient_error(
            differentiate(subject, oracle.call, oracle.upstream), oracle.truth
        ).error
        if error < LOST / 2:
            return name, error
    return None


def _bias(error: Tensor) -> float:
    return norm(error.mean(-2)) * error.shape[-2] ** 0.5 / (norm(error) or 1)
