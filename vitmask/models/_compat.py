"""This package's uses of timm's private names. tests/models/test_compat.py has a test for each."""

import torch
from timm.models.naflexvit import NaFlexEmbeds
from torch import Tensor

from vitmask.models.native import resized_positions


class EmbedsWithoutWaiting(NaFlexEmbeds):
    """NaFlexEmbeds that never waits for the device. timm's own does, twice for each image's grid."""

    @torch.compiler.disable  # as timm's is
    def _apply_learned_naflex_pos_embed(self, x: Tensor, patch_coord: Tensor) -> None:
        is_usual = self.pos_embed_interp_mode == "bicubic" and self.pos_embed_antialias
        is_usual &= not (self.pos_embed_align_corners or self.pos_embed_ar_preserving)
        if is_usual and (table := self.pos_embed) is not None:
            x += resized_positions(table[0], patch_coord).to(x.dtype)
        else:
            super()._apply_learned_naflex_pos_embed(x, patch_coord)
