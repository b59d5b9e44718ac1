"""Choose among a model's attention sites, and describe each as a `Site`."""

import fnmatch
from collections.abc import Iterable
from typing import Any

from torch import nn

from vitmask.attention.context import Grid, Site
from vitmask.attention.parameters import is_in_backend
from vitmask.attention.sites import contains
from vitmask.errors import AttentionError

_HEADS = ("num_heads", "num_attention_heads", "heads", "n_heads", "n_head", "nhead")
_HEAD_DIM = ("head_dim", "attention_head_size", "dim_head")


def choose_sites(found: list[str], wanted: Iterable[int | str]) -> list[str]:
    """Those of `found` that are wanted: by index, by a glob pattern, or by a module that holds them."""
    chosen = set()
    for entry in (wanted := list(wanted)):
        if type(entry) is int:
            matches = [found[entry]] if -len(found) <= entry < len(found) else []
        else:
            matches = [
                name for name in found if fnmatch.fnmatchcase(name, str(entry)) or contains(str(entry), name)
            ]
        if not matches:
            listed = ", ".join(found if len(found) <= 4 else [*found[:2], "...", *found[-2:]])
            raise AttentionError(
                f"{entry!r} in attention.sites matches none of the model's {len(found)} sites ({listed}). "
                'List indices such as [-2,-1], or patterns such as ["blocks.1*"].'
            )
        chosen.update(matches)
    if not wanted:
        raise AttentionError("attention.sites is empty. List one or more sites, or leave it out for all.")
    return [name for name in found if name in chosen]


def describe_site(module: nn.Module, name: str, all_sites: list[str], grid: Grid | None) -> Site:
    """From the attributes that timm, torch, Hugging Face and most hand-written attention have."""
    linears = [
        layer
        for own, layer in module.named_modules()
        if isinstance(layer, nn.Linear) and not is_in_backend(own)
    ]
    heads, head_dim = _first_number(module, _HEADS), _first_number(module, _HEAD_DIM)
    dim = _first_number(module, ("embed_dim",)) or (linears[0].in_features if linears else None)
    if head_dim is None and heads and dim:
        qkv: Any = getattr(module, "qkv", None)
        head_dim = (qkv.out_features // 3 if isinstance(qkv, nn.Linear) else dim) // heads
    return Site(name, all_sites.index(name), len(all_sites), heads, head_dim, dim, grid)


def _first_number(module: nn.Module, names: Iterable[str]) -> int | None:
    return next((value for name in names if isinstance(value := getattr(module, name, None), int)), None)
