"""`input=native` on timm's NaFlexVit: a padded batch of patches, and its position embeddings."""

from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def native_input(
    patches: Tensor, coordinates: Tensor, valid: Tensor, *, prefix_tokens: int, mask_queries: bool
) -> dict[str, Tensor]:
    """NaFlexVit's input, from `patches` (B, N, D), `coordinates` (B, N, 2) and `valid` (B, N)."""
    live = F.pad(valid, (prefix_tokens, 0), value=True)
    mask = live[:, None, None, :]
    if mask_queries:
        mask = mask & live[:, None, :, None]
    # NaFlexVit multiplies padding by zero when it pools, and reads each grid's size from all coordinates.
    padding = ~valid[..., None]
    return {
        "patches": patches.masked_fill(padding, 0),
        "patch_coord": coordinates.masked_fill(padding, 0),
        "patch_valid": valid,
        "attn_mask": mask,
    }


def example_input(
    model: Any, size: tuple[int, int], device: torch.device, *, mask_queries: bool
) -> dict[str, Tensor]:
    """Random patches for an image of `size` and for a shorter one, so that there is padding."""
    side = model.embeds.patch_size[0]
    rows, columns = (torch.arange(length // side, device=device) for length in size)
    grid = torch.cartesian_prod(rows, columns)
    valid = torch.stack([grid[:, 0] >= 0, grid[:, 0] <= len(rows) // 2])
    patches = torch.randn(*valid.shape, 3 * side * side, device=device)
    prefix = model.num_prefix_tokens
    return native_input(
        patches, grid.expand(2, -1, -1), valid, prefix_tokens=prefix, mask_queries=mask_queries
    )


def resized_positions(table: Tensor, coordinates: Tensor) -> Tensor:
    """(B, N, D): the learned `table` (rows, columns, D), resized to each image's grid. Padding gets zeros.

    It is antialiased bicubic interpolation as one product, so that no grid's size has to reach the host.
    """
    rows, columns = (coordinates.amax(1, keepdim=True) + 1).unbind(-1)
    place = torch.arange(coordinates.shape[1], device=coordinates.device)
    is_patch, place = place < rows * columns, place % (rows * columns)
    down = _bicubic_weights(place // columns, rows, table.shape[0]) * is_patch[..., None]
    across = _bicubic_weights(place % columns, columns, table.shape[1])
    with torch.autocast(table.device.type, enabled=False) if table.device.type != "meta" else nullcontext():
        return (down[..., :, None] * across[..., None, :]).flatten(2) @ table.flatten(0, 1).float()


def _bicubic_weights(index: Tensor, length: Tensor, stored: int) -> Tensor:
    """(B, N, stored): what each stored entry gives to the entry at `index` of `length`."""
    scale = (stored / length)[..., None]
    centres = torch.arange(stored, device=index.device) + 0.5
    distance = ((centres - (index[..., None] + 0.5) * scale) / scale.clamp(min=1)).abs().clamp(max=2)
    near, far = (
        (1.5 * distance - 2.5) * distance**2 + 1,
        ((2.5 - 0.5 * distance) * distance - 4) * distance + 2,
    )
    weights = near.where(distance < 1, far)  # Keys' kernel, with a = -0.5
    return weights / weights.sum(-1, keepdim=True)
