"""big_vision's plain ViT on top of timm's: sine-cosine positions, a tanh head and its initialisation."""

from collections import OrderedDict
from typing import Any

import torch
from timm.layers import lecun_normal_
from timm.models import VisionTransformer
from timm.models.naflexvit import NaFlexVit
from torch import Tensor, nn

from vitmask.errors import ConfigError


def sincos_positions(rows: int, columns: int, width: int, temperature: float = 10_000) -> Tensor:
    """(rows, columns, width): sine and cosine of the column, then of the row."""
    frequencies = temperature ** -torch.linspace(0, 1, width // 4, dtype=torch.float64)
    y, x = (
        axis[..., None] * frequencies
        for axis in torch.meshgrid(torch.arange(rows), torch.arange(columns), indexing="ij")
    )
    return torch.cat([x.sin(), x.cos(), y.sin(), y.cos()], dim=-1).float()


def use_sincos_positions(model: Any) -> None:
    """Replace the learned positions with a buffer of the same name, so that timm's own class loads it."""
    _require_vit(model, "positions=sincos")
    owner = model.embeds if isinstance(model, NaFlexVit) else model
    learned = owner.pos_embed
    if learned is None or learned.shape[-1] % 4:
        raise ConfigError(
            "model.positions=sincos needs a model with learned positions and a width that 4 divides."
        )
    rows, columns = learned.shape[1:3] if learned.ndim == 4 else model.patch_embed.grid_size
    table = torch.zeros_like(learned)  # class and register tokens keep zeros
    table.view(-1, table.shape[-1])[-rows * columns :] = sincos_positions(
        rows, columns, table.shape[-1]
    ).flatten(0, 1)
    del owner.pos_embed
    owner.register_buffer("pos_embed", table)


def add_pre_logits(model: Any) -> None:
    """Put a linear layer and a tanh before the classifier."""
    _require_vit(model, "pre_logits")
    width = model.head.in_features
    model.head = nn.Sequential(OrderedDict(pre_logits=nn.Linear(width, width), act=nn.Tanh(), fc=model.head))


@torch.no_grad()
def initialise_as_big_vision(model: Any) -> None:
    """Xavier in the blocks, LeCun outside them, and a zero classifier."""
    _require_vit(model, "init=big_vision")
    classifier = classifier_of(model)
    for name, module in model.named_modules():
        if not isinstance(module, nn.Linear | nn.Conv2d):
            continue
        if module is classifier:
            module.weight.zero_()
        elif name.startswith("blocks."):
            # q, k and v each on its own: Xavier on the fused matrix is too small by the square root of 2.
            for kernel in module.weight.chunk(3 if name.endswith(".qkv") else 1):
                nn.init.xavier_uniform_(kernel)
        else:
            lecun_normal_(module.weight)
        if module.bias is not None:
            module.bias.normal_(std=1e-6) if ".mlp." in name else module.bias.zero_()


def classifier_of(model: Any) -> Any:
    return model.head.fc if isinstance(model.head, nn.Sequential) else model.head


def _require_vit(model: nn.Module, setting: str) -> None:
    if not isinstance(model, VisionTransformer | NaFlexVit):
        raise ConfigError(
            f"model.{setting} is for timm's vit_* and deit_* models, not {type(model).__name__}."
        )
