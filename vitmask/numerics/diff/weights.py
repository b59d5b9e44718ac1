"""Give two borrowed models the same weights, chosen so that they hide nothing."""

import torch
from torch import Tensor, nn

from vitmask.numerics.diff.matching import Matching
from vitmask.numerics.diff.tensors import error, rms

_NEGLIGIBLE = 1e-4  # layer scales start at 1e-5 or 1e-6
_STATISTICS = ("running_mean", "running_var")


@torch.no_grad()
def wake_weights(model: nn.Module, seed: int) -> None:
    """Put random values into parameters that are constant or next to zero, and enlarge small matrices.

    A head of zeros hides the whole model, a small layer scale its branch, and a zero bias its own absence.
    """
    generator = torch.Generator().manual_seed(seed)
    for weight in model.parameters():
        if not weight.is_floating_point() or not weight.numel():
            continue
        is_negligible = rms(weight) < _NEGLIGIBLE
        if is_negligible or weight.min() == weight.max():
            noise = torch.randn(weight.shape, generator=generator).to(weight)
            spread = weight[0].numel() ** -0.5 if weight.squeeze().ndim > 1 else 0.1
            weight.copy_(noise * spread if is_negligible else weight * (noise / 5).exp())
        elif weight.ndim == 2:  # small projections make every attention uniform, whatever its formula
            weight.mul_(max(1.0, 0.5 * max(weight.shape) ** -0.5 / rms(weight)))


@torch.no_grad()
def share_weights(stock: nn.Module, mine: nn.Module, matching: Matching, rounding: float) -> None:
    """Copy the matched parameters into `mine`, and their layers' running statistics.

    Other buffers are part of what a model computes. They are copied only if within `rounding`.
    """
    theirs, ours = dict(stock.named_parameters()), dict(mine.named_parameters())
    for other, own in matching.links:
        target = own.of(ours)
        target.copy_(other.of(theirs).reshape(target.shape))

    modules = {own.name.rpartition(".")[0]: other.name.rpartition(".")[0] for other, own in matching.links}
    buffers: dict[str, Tensor] = dict(stock.named_buffers())
    for name, buffer in mine.named_buffers():
        module, _, kind = name.rpartition(".")
        source = buffers.get(f"{modules.get(module, module)}.{kind}".lstrip("."))
        if source is None or source.shape != buffer.shape or not buffer.is_floating_point():
            continue
        if kind in _STATISTICS or error(buffer, source) <= rounding:
            buffer.copy_(source)
