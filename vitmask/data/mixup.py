"""Mixup and cutmix. Loader workers plan them, and the device carries them out."""

import math
import random
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vitmask.settings import AugmentSettings


class Mix(NamedTuple):
    """The plan to blend each of n images with a partner from the same batch."""

    partner: Tensor  # (n,)
    weight: Tensor  # of the partner: (H, W, 3) per pixel, or (n, N, 1) per patch
    source: Tensor | None  # (n, N): which of the partner's patches lies under each of ours
    share: Tensor  # (n,), the partner's part in the label

    def apply(self, pixels: Tensor) -> Tensor:
        if self.source is None:
            others = pixels.index_select(0, self.partner)
        else:
            others = pixels[self.partner[:, None], self.source]
        return pixels[: len(self.partner)].lerp(others, self.weight)


@dataclass(frozen=True)
class Blend:
    """One step's draw of mixup or cutmix, shared by all its images."""

    amount: float
    box_centre: tuple[float, float] | None  # None for mixup

    @classmethod
    def draw(cls, augment: AugmentSettings, seed: int) -> "Blend | None":
        rng = random.Random(seed)
        cut = augment.cutmix > 0 and (augment.mixup == 0 or rng.random() < 0.5)
        alpha = augment.cutmix if cut else augment.mixup
        if not alpha:
            return None
        return cls(rng.betavariate(alpha, alpha), (rng.random(), rng.random()) if cut else None)

    def of_pixels(self, partners: list[int], height: int, width: int) -> Mix:
        weight = self._weights(height, width)
        share = torch.full((len(partners),), float(weight.mean(dtype=np.float64)))
        by_channel = weight[:, :, None].repeat(3, axis=2)  # broadcasting over a last axis of 3 is slow
        return Mix(torch.tensor(partners), torch.from_numpy(by_channel), None, share)

    def of_patches(self, partners: list[int], grids: list[tuple[int, int]]) -> Mix:
        """The Mix for native input. A partner's grid is centred on ours, and their overlap is blended."""
        shape = len(partners), max(map(math.prod, grids))
        weight, source, share = np.zeros(shape, np.float32), np.zeros(shape, np.int64), []
        for own, partner in enumerate(partners):
            (rows, columns), (their_rows, their_columns) = grids[own], grids[partner]
            y, x = np.divmod(np.arange(rows * columns), columns)
            y, x = y + (their_rows - rows) // 2, x + (their_columns - columns) // 2
            overlap = (y >= 0) & (y < their_rows) & (x >= 0) & (x < their_columns)
            weight[own, : len(y)] = self._weights(rows, columns).ravel() * overlap
            source[own, : len(y)] = (y * their_columns + x) * overlap
            share.append(float(weight[own, : len(y)].mean(dtype=np.float64)))
        return Mix(
            torch.tensor(partners),
            torch.from_numpy(weight)[..., None],
            torch.from_numpy(source),
            torch.tensor(share),
        )

    def _weights(self, height: int, width: int) -> np.ndarray:
        if self.box_centre is None:
            return np.full((height, width), self.amount, np.float32)
        rows, columns = (
            abs((np.arange(size) + 0.5) / size - centre) < math.sqrt(self.amount) / 2
            for size, centre in zip((height, width), self.box_centre, strict=True)
        )
        return np.outer(rows, columns).astype(np.float32)


def partner_of(slot: int, batch_size: int) -> int:
    """The slot that a slot is mixed with: its neighbour, so that a slice needs at most two more images."""
    return slot ^ 1 if slot ^ 1 < batch_size else max(slot - 1, 0)
