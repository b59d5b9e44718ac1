"""The input that timm's NaFlexVit takes for a padded batch of patches."""

import torch.nn.functional as F
from torch import Tensor


def native_input(
    patches: Tensor, coordinates: Tensor, valid: Tensor, *, prefix_tokens: int, mask_queries: bool
) -> dict[str, Tensor]:
    """`patches` is (B, N, D), `coordinates` (B, N, 2) and `valid` (B, N)."""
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
