"""Scratch tensors for two models, and the same revealing weights in both.

A deep copy would not do: a patched `forward` that closes over its module would still run the original.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from vitmask.attention._compat import map_tensors
from vitmask.numerics.diff.matching import Matching
from vitmask.numerics.judge import relative_error, rms
from vitmask.numerics.precision import noise_like, seeded

_NEGLIGIBLE = 1e-4  # layer scales start at 1e-5 or 1e-6
_STATISTICS = ("running_mean", "running_var")


@contextmanager
def scratch_tensors(model: nn.Module, device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    """A block in which the model's attributes are copies, its floats are `dtype`, and nothing is frozen."""

    @cache  # for the whole model, so that tied weights stay tied
    def scratch(tensor: Tensor) -> Tensor:
        twin = converted(tensor, device, dtype)
        return nn.Parameter(twin, twin.is_floating_point()) if isinstance(tensor, nn.Parameter) else twin

    def copied(value: Any) -> Any:
        if isinstance(value, torch.Generator):
            return value.clone_state()
        return map_tensors(scratch, copy.copy(value) if isinstance(value, set | dict) else value)

    outside = [inner for module in unregistered(model).values() for inner in module.modules()]
    originals = {module: dict(vars(module)) for module in (*model.modules(), *outside)}
    try:
        for module, attributes in originals.items():
            vars(module).update({name: copied(value) for name, value in attributes.items()})
        yield
    finally:
        for module, attributes in originals.items():
            vars(module).clear()
            vars(module).update(attributes)


def converted(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    return tensor.detach().to(device, dtype if tensor.is_floating_point() else None, copy=True)


def unregistered(model: nn.Module) -> dict[str, nn.Module]:
    """Modules with parameters that sit in a plain list or dict, where `parameters()` does not look."""
    registered, found = set(model.modules()), {}
    for path, module in model.named_modules():
        for name, held in vars(module).items():
            items = enumerate(held) if isinstance(held, list | tuple) else ()
            for key, item in held.items() if isinstance(held, dict) else items:
                if isinstance(item, nn.Module) and item not in registered and list(item.parameters()):
                    found[f"{path}.{name}.{key}".lstrip(".")] = item
    return found


@torch.no_grad()
def perturb_weights(model: nn.Module, seed: int) -> None:
    """Put random values into parameters that are constant or next to zero, and enlarge small matrices.

    A head of zeros hides the whole model, a small layer scale its branch, and a zero bias its own absence.
    """
    generator = seeded(seed)
    for weight in model.parameters():
        if not weight.is_floating_point() or not weight.numel():
            continue
        is_negligible = rms(weight) < _NEGLIGIBLE
        if is_negligible or weight.min() == weight.max():
            noise = noise_like(weight, generator)
            spread = weight[0].numel() ** -0.5 if weight.squeeze().ndim > 1 else 0.1
            weight.copy_(noise * spread if is_negligible else weight * (noise / 5).exp())
        elif weight.ndim == 2:  # small projections make every attention uniform, whatever its formula
            weight.mul_(max(1.0, 0.5 * max(weight.shape) ** -0.5 / rms(weight)))


@torch.no_grad()
def copy_weights(stock: nn.Module, mine: nn.Module, matching: Matching, rounding: float) -> None:
    """Copy the matched parameters into `mine`, and their layers' running statistics.

    Other buffers are part of what a model computes. They are copied only if within `rounding`.
    """
    theirs, ours = dict(stock.named_parameters()), dict(mine.named_parameters())
    for link in matching.links:
        source, target = link.of(theirs, ours)
        target.copy_(source)

    modules = {own.name.rpartition(".")[0]: other.name.rpartition(".")[0] for other, own in matching.links}
    buffers: dict[str, Tensor] = dict(stock.named_buffers())
    for name, buffer in mine.named_buffers():
        module, _, kind = name.rpartition(".")
        known = buffers.get(f"{modules.get(module, module)}.{kind}".lstrip("."))
        if known is None or known.shape != buffer.shape or not buffer.is_floating_point():
            continue
        if kind in _STATISTICS or relative_error(buffer, known) <= rounding:
            buffer.copy_(known)
