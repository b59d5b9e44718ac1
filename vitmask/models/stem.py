"""A convolutional stem for timm's ViTs, whose first layer whitens the image with fixed filters.

Whitening is from Jordan, 94% on CIFAR-10 in 3.29 Seconds, https://arxiv.org/abs/2404.00498, who fits the
filters to the training images. Those of photographs are close to the DCT's, which need no data.
"""

from collections import OrderedDict
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import PatchEmbed
from timm.models import VisionTransformer
from torch import Tensor, nn

from vitmask.errors import ConfigError

_COLOUR_GAINS = 1.0, 5.0, 10.0  # brightness varies that much more than red against blue, and than green


def whitening_filters() -> Tensor:
    """(24, 3, 4, 4): the DCT of brightness and the lowest quarter of colour's, each of about variance 1."""
    frequency = torch.arange(4)[:, None] + torch.arange(4)
    gains = torch.tensor(_COLOUR_GAINS)[:, None, None] * (1 + frequency) ** 2 / 6
    filters = torch.einsum("kc,iy,jx,kij->kijcyx", _dct(3), _dct(4), _dct(4), gains)
    return torch.cat([filters[0].flatten(0, 1), filters[1:, :2, :2].flatten(0, 2)])


class Whiten(nn.Module):
    """Each filter's positive and negative part, at every second pixel."""

    filters: Tensor

    def __init__(self) -> None:
        super().__init__()
        filters = whitening_filters()
        self.register_buffer("filters", torch.cat([filters, -filters]))

    def forward(self, images: Tensor) -> Tensor:
        images = images.contiguous(memory_format=torch.channels_last)  # the layers after it are faster so
        return F.conv2d(images, self.filters, stride=2, padding=1).relu_()


def use_whitening_stem(model: Any, channels: int | None = None) -> None:
    """Embed overlapping patches of the whitened image, on the grid that the patches of pixels had.

    With `channels`, a convolution of that width is max-pooled to the grid, and each token embeds one cell.
    """
    embed = model.patch_embed if isinstance(model, VisionTransformer) else None
    if not isinstance(embed, PatchEmbed) or any(side % 2 for side in embed.patch_size):
        raise ConfigError(
            "model.whitening_stem is for timm's vit_* and deit_* models with input=fixed and an even "
            "model.patch_size. Change those, or set model.whitening_stem=false."
        )
    whiten, half = Whiten(), (embed.patch_size[0] // 2, embed.patch_size[1] // 2)
    layers = OrderedDict[str, nn.Module](whiten=whiten)
    if channels is None:
        overlapping = max(3, half[0] + 1), max(3, half[1] + 1)
        layers["project"] = nn.Conv2d(len(whiten.filters), model.embed_dim, overlapping, half, padding=1)
    else:
        layers.update(
            conv=nn.Conv2d(len(whiten.filters), channels, 3, padding=1, bias=False),
            pool=nn.MaxPool2d(half),
            norm=nn.BatchNorm2d(channels),
            act=nn.GELU(),
            project=nn.Conv2d(channels, model.embed_dim, 1),
        )
    model.patch_embed.proj = nn.Sequential(layers)


def _dct(length: int) -> Tensor:
    """The orthonormal DCT-II, with a row for each frequency."""
    steps = torch.arange(length)
    return F.normalize(torch.cos(torch.pi * steps[:, None] * (steps + 0.5) / length), dim=1)
