"""This package's uses of timm's private names. tests/models/test_native.py has a test for each."""

from typing import Any

import torch
from timm.models.naflexvit import NaFlexEmbeds
from torch import Tensor

from vitmask.models.native import resized_positions


class EmbedsWithoutWaiting(NaFlexEmbeds):
    """timm's own waits for the device twice for each image's grid. An option not to would replace this."""

    @torch.compiler.disable  # as timm's is
    def _apply_learned_naflex_pos_embed(self: Any, x: Tensor, patch_coord: Tensor) -> None:
        is_usual = self.pos_embed_interp_mode == "bicubic" and self.pos_embed_antialias
        is_usual &= not (self.pos_embed_align_corners or self.pos_embed_ar_preserving)
        if is_usual and x.device.type != "cpu":
            x += resized_positions(self.pos_embed[0], patch_coord).to(x.dtype)
            return
        # One read, which costs a CPU nothing, and timm's own bits: it adds the stored grid's gradient last.
        places = {tuple(self.pos_embed.shape[1:3]): list[int]()}
        for place, grid in enumerate((patch_coord.amax(1) + 1).tolist()):
            places.setdefault(tuple(grid), []).append(place)
        for (rows, columns), images in places.items():
            if images:
                positions = x.new_zeros(1, rows * columns, x.shape[2])
                self._apply_learned_pos_embed(positions, (rows, columns))
                x[images, : rows * columns] += positions[:, : x.shape[1]]
