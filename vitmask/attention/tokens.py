"""`TokenTracker`: follows a model's patch embedding, to know how the tokens of each pass lie."""

import threading
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from vitmask.attention._compat import autograd_clock, autograd_clock_of_recomputed_pass
from vitmask.attention.context import NOT_SELF_ATTENTION, Context, Grid, Site

_PREFIX_PARAMETERS = ("cls_token", "class_token", "dist_token", "distillation_token", "register_tokens")
_PASSES_KEPT = 32  # that may all come before one backward pass, as the crops of DINO do


class _Patches(NamedTuple):
    grid: Grid | None
    positions: Tensor | None  # where the images differ in shape
    images: int | None = None


class TokenTracker:
    """The source of contexts. What the user supplies counts first, then the embedding, then the model."""

    def __init__(self, model: nn.Module, first_site: str) -> None:
        self.supplied_grid: Grid | None = None
        self.prefix_tokens = _stated_prefix_tokens(model)
        self.latest = _Patches(usual_grid(model), None)
        self.by_thread: dict[int, _Patches] = {}  # DataParallel's replicas share a tracker, and run at once
        self.passes: list[tuple[int, _Patches]] = []
        if (embedding := _patch_embedding(model, first_site)) is not None:
            embedding.register_forward_hook(self.note_patches, with_kwargs=True)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, by_thread={})

    def note_patches(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
    ) -> None:
        if isinstance(module, nn.Conv2d):
            patches = _Patches((output.shape[-2], output.shape[-1]), None, output.shape[0])
        elif (coordinates := kwargs.get("patch_coord")) is None:
            patches = _Patches(output[1], None)
        else:
            patches = _Patches(None, coordinates)
        self.latest = patches
        if torch.compiler.is_compiling():
            self.by_thread = {}
            return
        self.by_thread[threading.get_ident()] = patches
        # A GPU recomputes in a thread of its own, whose clock is another.
        if torch.is_grad_enabled() and autograd_clock_of_recomputed_pass() is None:
            self.passes = [*self.passes[-_PASSES_KEPT:], (autograd_clock(), patches)]

    def context(self, site: Site, input: Tensor | None, keys: torch.Size, is_self_attention: bool) -> Context:
        """The context of a call whose keys have that shape."""
        if not is_self_attention:
            return Context(site, input, no_grid=NOT_SELF_ATTENTION)
        embedded = self._of_this_pass() if self.supplied_grid is None else _Patches(self.supplied_grid, None)
        grid, positions, tokens = embedded.grid, embedded.positions, keys[-2]
        if grid is None and positions is None:
            return Context(site, input, self.prefix_tokens)
        patches = grid[0] * grid[1] if grid is not None else positions.shape[1]  # type: ignore[union-attr]
        prefix = self.prefix_tokens or 0
        if tokens != prefix + patches:
            why = (
                f"it has {tokens} tokens, not {patches} patches after {prefix} prefix tokens, as when "
                "patches are dropped, merged or cut into windows"
            )
            context = Context(site, input, self.prefix_tokens, no_grid=why)
            context.is_windowed = embedded.images is not None and keys[0] > embedded.images
            return context
        return Context(site, input, prefix, grid, positions)

    def _of_this_pass(self) -> _Patches:
        """The patches of the running pass, which checkpointing may be recomputing after several others."""
        if torch.compiler.is_compiling():
            return self.latest
        if (moment := autograd_clock_of_recomputed_pass()) is None:
            return self.by_thread.get(threading.get_ident(), self.latest)
        return next((patches for began, patches in reversed(self.passes) if began <= moment), self.latest)


def usual_grid(model: nn.Module) -> Grid | None:
    """The grid at the image size that the model was built for."""
    for module in model.modules():
        grid = getattr(module, "grid_size", None) or getattr(module, "pos_embed_grid_size", None)
        if isinstance(grid, tuple | list) and len(grid) == 2:  # timm
            return grid[0], grid[1]
        image, patch = (getattr(module, name, None) for name in ("image_size", "patch_size"))
        if image and patch:  # torchvision and Hugging Face
            (height, width), (down, across) = ((n, n) if isinstance(n, int) else n for n in (image, patch))
            return height // down, width // across
    return None


def _stated_prefix_tokens(model: nn.Module) -> int | None:
    for module in model.modules():
        if isinstance(count := getattr(module, "num_prefix_tokens", None), int):
            return count
    tokens = [p for name, p in model.named_parameters() if name.rpartition(".")[2] in _PREFIX_PARAMETERS]
    return sum(parameter[..., 0].numel() for parameter in tokens) if tokens else None


def _patch_embedding(model: nn.Module, first_site: str) -> nn.Module | None:
    """timm's NaFlex embedding, or else the last convolution before the first attention."""
    found = None
    for name, module in model.named_modules():
        if any(base.__name__ == "NaFlexEmbeds" for base in type(module).__mro__):
            return module
        if name == first_site:
            break
        found = module if isinstance(module, nn.Conv2d) else found
    return found
