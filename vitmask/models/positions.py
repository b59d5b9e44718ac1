"""Resize learned positions and relative position biases for another image size, as timm does."""

import math
import warnings
from contextlib import suppress

from timm.layers import (
    resample_abs_pos_embed,
    resample_abs_pos_embed_nhwc,
    resize_rel_pos_bias_table,
    to_2tuple,
)
from timm.models import naflexvit
from torch import Tensor, nn

from vitmask.attention.tokens import usual_grid
from vitmask.attention.variants import RelativeBias
from vitmask.models.weights import Weights

Grid = tuple[int, int]

_POSITIONS = ("pos_embed", "pos_embedding")  # timm's name and torchvision's


def trained_grid(model: nn.Module, weights: Weights) -> Grid | None:
    """The rows and columns of patches that the weights' tables were made for, if their source tells."""
    patch = next(filter(None, (getattr(module, "patch_size", None) for module in model.modules())), None)
    if not weights.built_for or not patch:
        return None
    (height, width), (down, across) = weights.built_for, to_2tuple(patch)
    return height // down, width // across


def resized(model: nn.Module, key: str, stored: Tensor, old: Grid | None) -> Tensor | None:
    """What was `stored` for a state key, on the model's grid. None if it has no grid, or has that one."""
    place, _, name = key.rpartition(".")
    if not name.endswith((*_POSITIONS, "table")) or (new := usual_grid(model)) is None:
        return None
    own = getattr(owner := model.get_submodule(place), name)
    if own.ndim != stored.ndim or own.shape[-1] != stored.shape[-1]:
        return None
    if own.shape == stored.shape and old in (None, new):
        return None
    if name in _POSITIONS and own.shape[:-1] == (1, *new):
        return resample_abs_pos_embed_nhwc(stored, list(new))
    if name in _POSITIONS and own.ndim == 3 and (prefix := own.shape[1] - math.prod(new)) >= 0:
        old = _grid_of(stored.shape[1] - prefix, old)
        return old and resample_abs_pos_embed(stored, list(new), list(old), num_prefix_tokens=prefix)
    window = (
        (owner.rows, owner.columns) if isinstance(owner, RelativeBias) else vars(owner).get("window_size")
    )
    if window and own.ndim == 2 and (tuple(window) == new or own.shape != stored.shape):
        # It fails on a table of an unknown window, and torch warns of how timm indexes.
        with suppress(ValueError, RuntimeError), warnings.catch_warnings(action="ignore"):
            return resize_rel_pos_bias_table(stored, window, own.shape, old if tuple(window) == new else None)
    return None


def as_native(state: dict[str, Tensor], model: naflexvit.NaFlexVit, old: Grid | None) -> dict[str, Tensor]:
    """A ViT's weights with NaFlexVit's keys. timm's own conversion takes every grid for a square."""
    state, tokens = dict(state), [key for key in ("cls_token", "reg_token") if key in state]
    counts = [state[key].shape[1] for key in tokens]
    if (table := state.pop("pos_embed", None)) is not None:
        if grid := _grid_of(table.shape[1] - sum(counts), old):  # the tokens have positions, which join them
            *of_tokens, table = table.split([*counts, math.prod(grid)], dim=1)
            state |= {key: state[key] + own for key, own in zip(tokens, of_tokens, strict=True)}
        grid = _grid_of(table.shape[1], old)
        state["embeds.pos_embed"] = table.unflatten(1, grid) if grid else table
    return naflexvit.checkpoint_filter_fn(state, model)


def _grid_of(patches: int, stated: Grid | None) -> Grid | None:
    grid = stated or (side := math.isqrt(max(patches, 0)), side)
    return grid if math.prod(grid) == patches else None
