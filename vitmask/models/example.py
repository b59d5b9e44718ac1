"""A model with made-up images for it, to see what it asks of its attention when there is no data."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from vitmask.models.build import build_model, stated_input
from vitmask.models.design import choose_design
from vitmask.models.native import native_input
from vitmask.models.weights import read_weights
from vitmask.settings import ModelSettings, Settings
from vitmask.targets import Instantiate

_CLASSES = 10


def example_model(
    settings: Settings, device: torch.device, instantiate: Instantiate
) -> tuple[nn.Module, Callable[[], Tensor]]:
    """A fresh model, and a function that runs it on two images. Weights lend only their design."""
    weights = read_weights(settings.model.weights) if settings.model.weights else None
    design = ModelSettings.parse(choose_design(settings.model, weights, settings.data.image_size))
    torch.manual_seed(settings.seed)
    native = settings.input.name == "native"
    model: Any = build_model(design, _CLASSES, native=native, instantiate=instantiate).to(device)
    size = settings.data.image_size or stated_input(model).get("input_size", (3, 224, 224))[1:]
    height, width = (size, size) if isinstance(size, int) else size
    inputs: Any = torch.randn(2, 3, height, width, device=device)
    if native:
        side = model.embeds.patch_size[0]
        coordinates = torch.cartesian_prod(torch.arange(height // side), torch.arange(width // side)).to(
            device
        )
        # The second image is shorter, so that there is padding.
        valid = torch.stack([coordinates[:, 0] >= 0, coordinates[:, 0] <= height // side // 2])
        inputs = native_input(
            torch.randn(*valid.shape, 3 * side * side, device=device),
            coordinates.expand(2, -1, -1),
            valid,
            prefix_tokens=model.num_prefix_tokens,
            mask_queries=settings.input.mask_queries,
        )
    return model, lambda: model(inputs)
