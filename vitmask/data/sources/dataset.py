"""What the rest of vitmask knows about a data set, whatever its form on disk."""

from collections.abc import Container
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from vitmask.errors import DataError


class UnreadableImageError(DataError):
    """One image cannot be read or decoded. The message is the reason, without the name."""


def spread(count: int) -> range:
    """Indices through all of a split, few enough to read for its fingerprint."""
    return range(0, count, -(-count // 256))


class Split(Protocol):
    """The training or the validation images, by index."""

    @property
    def labels(self) -> np.ndarray:
        """(N,), indices into the data set's classes."""

    def name(self, index: int) -> str:
        """The image's path, relative to the data set's root."""

    def pixels(self, index: int, seed: int = 0) -> np.ndarray:
        """(H, W, 3) uint8, or float32 if the data set is `prepared`. Raises UnreadableImageError.

        `seed` decides what a data set that augments by itself draws.
        """

    def fingerprint(self) -> str:
        """Changes with the images or their classes, but not with where they are kept."""


@dataclass(frozen=True)
class Dataset:
    """A data set's classes and splits."""

    title: str
    layout: str
    classes: list[str]
    train: Split | None  # None when it was opened for evaluation
    val: Split
    prepared: bool = False  # its images are floats, which its own transforms have made fit for the model
    indexed_heads: Container[
        int
    ] = ()  # the sizes of head whose outputs its numeric class names are sure to be

    def splits(self) -> dict[str, Split]:
        return {"val": self.val} if self.train is None else {"train": self.train, "val": self.val}

    def summary(self) -> str:
        names = {"train": "training", "val": "validation"}
        counts = " and ".join(f"{len(split.labels):,} {names[key]}" for key, split in self.splits().items())
        return f"{self.title} ({self.layout}): {len(self.classes):,} classes, {counts} images"
