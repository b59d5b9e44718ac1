"""This package's uses of timm's private names. tests/models/test_native.py has a test for each."""

from typing import Any

from timm.models.naflexvit import NaFlexEmbeds
from torch import Tensor

from vitmask.models.native import resized_positions


class EmbedsWithoutWaiting(NaFlexEmbeds):
    """timm's own reads each image's grid size on the host. An option that did not would replace this."""

    def _apply_learned_naflex_pos_embed(self: Any, x: Tensor, patch_coord: Tensor) -> None:
        is_usual = self.pos_embed_interp_mode == "bicubic" and self.pos_embed_antialias
        if not is_usual or self.pos_embed_align_corners or self.pos_embed_ar_preserving:
            return NaFlexEmbeds._apply_learned_naflex_pos_embed(self, x, patch_coord)
        x += resized_positions(self.pos_embed[0], patch_coord).to(x.dtype)
        return None
