"""Mimetic initialisation: attention starts as it is in a trained ViT, setting each token against its like.

Source: Trockman and Kolter, Mimetic Initialization of Self-Attention Layers, https://arxiv.org/abs/2305.09828

There the two products are a multiple of the identity plus noise, factored by SVD. Here the factors are drawn.
"""

from typing import Any

import torch
from timm.models import VisionTransformer
from torch import nn

from vitmask.errors import ConfigError
from vitmask.models.big_vision import classifier_of, sincos_positions

_VALUE_GAIN = -0.5  # a block starts by taking half of what a token attends to away from it
_MLP_GAIN = 0.2  # so that the MLPs do not drown the positions at first
_POSITION_GAIN, _TEMPERATURE = 2.5, 20  # at 10,000, most channels would be the same all over a small grid


@torch.no_grad()
def initialise_mimetically(model: Any) -> None:
    """Keys equal to queries, values that the projection negates, and positions that can steer them."""
    layers = dict(model.named_modules()) if isinstance(model, VisionTransformer) else {}
    if not all(f"blocks.0.{name}" in layers for name in ("attn.qkv", "attn.proj")) or model.embed_dim % 4:
        raise ConfigError(
            "model.init=mimetic is for timm's plain vit_* and deit_* models with input=fixed, and a width "
            "that 4 divides. Change those, or set model.init=timm."
        )
    for name, layer in layers.items():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
            layer.weight.mul_(_MLP_GAIN if name.endswith("mlp.fc2") else 1)
    for block in model.blocks:
        query, key, value = block.attn.qkv.weight.chunk(3)
        key.copy_(query)
        block.attn.proj.weight.copy_(-nn.init.orthogonal_(value, abs(_VALUE_GAIN) ** 0.5).T)
    classifier_of(model).weight.zero_()
    if (table := model.pos_embed) is not None:
        rows, columns = model.patch_embed.grid_size
        patches = sincos_positions(rows, columns, model.embed_dim, _TEMPERATURE).flatten(0, 1)
        table[0, -rows * columns :] = _POSITION_GAIN * patches
