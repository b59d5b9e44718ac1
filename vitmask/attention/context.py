"""`Site` and `Context`: what a backend may know about where it sits, and about the tokens of one call."""

import copy
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from vitmask.attention._compat import map_tensors
from vitmask.errors import AttentionError

Grid = tuple[int, int]  # rows, columns

_SUPPLY_GRID = (
    "Supply it with swap_attention(..., grid=(rows, columns), prefix_tokens=N), or give the model the "
    "attributes `grid_size` and `num_prefix_tokens`"
)
_SUPPLY_SITE = {
    "heads": "Give that module a `num_heads` attribute",
    "head_dim": "Give that module a `head_dim` attribute",
    "dim": "Give that module an `embed_dim` attribute",
    "grid": _SUPPLY_GRID,
}
_LOGGED_ALREADY = ("loss", "lr", "grad_norm", "loss_scale")
LEAVE_OUT = "leave that site out with attention.sites, or with swap_attention(..., sites=[...])"


class Site:
    """One attention module of a model. A class that is used as a backend is built once for each.

    Reading what the model cannot tell raises an error that says how to supply it.

    Attributes:
        name: The module's name, as in `named_modules()`.
        index: Its place among all of the model's sites, from 0.
        count: How many sites the model has.
        heads: The number of query heads.
        head_dim: The width of one head.
        dim: The width of the module's input.
        grid: The (rows, columns) of patches at the model's usual image size.
    """

    heads: int
    head_dim: int
    dim: int
    grid: Grid

    def __init__(
        self,
        name: str,
        index: int,
        count: int,
        heads: int | None,
        head_dim: int | None,
        dim: int | None,
        grid: Grid | None = None,
    ) -> None:
        self.name, self.index, self.count = name, index, count
        told = {"heads": heads, "head_dim": head_dim, "dim": dim, "grid": grid}
        vars(self).update({key: value for key, value in told.items() if value is not None})

    def __getattr__(self, key: str) -> Any:
        if key not in _SUPPLY_SITE:
            raise AttributeError(
                f"A Site has no `{key}`. It has name, index, count, {', '.join(_SUPPLY_SITE)}."
            )
        raise AttentionError(
            f"vitmask cannot tell site.{key} of {self.name or 'the model'}. {_SUPPLY_SITE[key]}."
        )

    def known(self, key: str) -> Any:
        """An attribute, or None if the model cannot tell it."""
        return self.__dict__.get(key)

    def __repr__(self) -> str:
        return f"Site({', '.join(f'{key}={value!r}' for key, value in vars(self).items())})"


class Context:
    """The surroundings of one attention call. A backend gets it if its signature names `context`.

    Reading what the model cannot tell raises an error that says how to supply it.

    Args:
        site: Where the call is made.
        input: (B, N, dim), what the attention module was given.
        prefix_tokens: How many class, distillation and register tokens come before the patches.
        grid: The (rows, columns) of the patches, which lie row by row.
        positions: (B, N - prefix_tokens, 2), each patch's row and column, if the images differ in shape.
        no_grid: Why this call has no grid, if it has none.

    Attributes:
        shared: A dict that all sites share for one forward pass of the model.
        step: The optimiser steps done.
        progress: Their share of the run, from 0 to 1. Under `torch.compile`, it and `step` are tensors.
    """

    def __init__(
        self,
        site: Site,
        input: Tensor | None = None,
        prefix_tokens: int | None = None,
        grid: Grid | None = None,
        positions: Tensor | None = None,
        no_grid: str = "the model does not say how its tokens lie",
    ) -> None:
        self.site, self.given_input = site, input
        self._prefix_tokens, self._grid, self._positions = prefix_tokens, grid, positions
        self._no_grid = no_grid
        self.shared: dict[Any, Any] = {}
        self.losses: dict[str, Tensor] = {}
        self.step, self.progress = 0, 0.0
        self.is_windowed = False  # the batch holds windows of images, as in Swin
        self.is_live = False  # part of a running pass, and not kept to make a call again

    def add_loss(self, name: str, value: Tensor) -> None:
        """Add a scalar to the training loss. The sum over the sites is logged as `train/NAME`."""
        if not isinstance(name, str) or not name or name in _LOGGED_ALREADY:
            raise AttentionError(f"context.add_loss cannot log train/{name}. Give the loss another name.")
        if not isinstance(value, Tensor) or value.numel() != 1:
            what = f"of shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
            raise AttentionError(
                f"context.add_loss takes a tensor of one number, and `{name}` is {what}. Give its mean."
            )
        value = value.reshape(()).to(torch.promote_types(value.dtype, torch.float32))
        self.losses[name] = self.losses[name] + value if name in self.losses else value

    @property
    def input(self) -> Tensor:
        if self.given_input is None:
            raise AttentionError(
                f"{self.site.name or 'The model'} has no context.input. Pass that module its tokens first, "
                f"as (batch, tokens, width), or {LEAVE_OUT}."
            )
        return self.given_input

    @property
    def prefix_tokens(self) -> int:
        return self._unknown("prefix_tokens") if self._prefix_tokens is None else self._prefix_tokens

    @property
    def grid(self) -> Grid:
        if self._grid is not None:
            return self._grid
        if self._positions is None:
            self._unknown("grid")
        rows, columns = (self._positions.amax((0, 1)) + 1).tolist()
        whole = _row_by_row((rows, columns), self._positions.device)
        if whole.shape[1] != self._positions.shape[1] or not (self._positions == whole).all():
            raise AttentionError(
                "The images of this batch differ in shape, so there is no one context.grid. Use "
                "context.positions, which has each patch's row and column, or input=fixed."
            )
        return rows, columns

    @property
    def positions(self) -> Tensor:
        """(B or 1, N - prefix_tokens, 2). Padding has the position (0, 0), and the mask blocks it."""
        if self._positions is not None:
            return self._positions
        if self._grid is None:
            self._unknown("positions")
        return _row_by_row(self._grid, None if self.given_input is None else self.given_input.device)

    def with_input(self, input: Tensor | None) -> "Context":
        twin = copy.copy(self)
        twin.given_input = input
        return twin

    def replica(self, change: Callable[[Tensor], Tensor] = lambda tensor: tensor) -> "Context":
        """A copy in which a call leaves no mark on this one. `change` is applied to its input and shares."""
        twin = self.with_input(None if self.given_input is None else change(self.given_input))
        twin.shared, twin.losses, twin.is_live = map_tensors(change, self.shared), {}, False
        return twin

    def _unknown(self, key: str) -> NoReturn:
        raise AttentionError(
            f"There is no context.{key} at {self.site.name or 'the model'}: {self._no_grid}. "
            + (
                f"So {LEAVE_OUT}."
                if self._no_grid == NOT_SELF_ATTENTION
                else f"{_SUPPLY_GRID}, or {LEAVE_OUT}."
            )
        )


NOT_SELF_ATTENTION = "it is attention pooling or cross-attention, whose queries and keys share no grid"


def _row_by_row(grid: Grid, device: torch.device | None) -> Tensor:
    places = torch.arange(grid[0] * grid[1], device=device)
    return torch.stack([places // grid[1], places % grid[1]], dim=-1)[None]
