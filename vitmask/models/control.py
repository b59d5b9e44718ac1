"""The perturbation behind `attention=control`."""

import torch
from torch import nn


@torch.no_grad()
def nudge_weights(model: nn.Module, seed: int) -> None:
    """Move every weight one unit in the last place, up or down at random.

    Zeros stay: their neighbours are subnormal, which slows a CPU and changes nothing.
    """
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        direction = torch.where(torch.rand(parameter.shape, generator=generator) < 0.5, -torch.inf, torch.inf)
        parameter.copy_(torch.where(parameter == 0, parameter, parameter.nextafter(direction.to(parameter))))
