"""`Dataset` and `Split`: a data set's classes and images, whatever its form on disk, and its subsets."""

import difflib
import hashlib
from collections.abc import Container
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from vitmask.data.classes import IMAGENET_OUTPUTS, are_indices
from vitmask.errors import DataError


def spread(count: int, at_most: int = 256) -> range:
    """Evenly spaced indices below `count`, for what reads only some images, such as a fingerprint."""
    return range(0, count, -(-count // at_most))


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
        """A digest that changes with the images or their labels, but not with where they are kept."""


@dataclass(frozen=True)
class Dataset:
    """A data set's classes and splits."""

    title: str
    layout: str  # in words, for people
    classes: list[str]
    train: Split | None  # None when it was opened for evaluation
    val: Split
    prepared: bool = False  # its images are floats, which its own transforms have made fit for the model
    indexed_heads: Container[int] = ()  # sizes of head whose outputs its numeric class names are sure to be
    in_memory: bool = False  # its images need no reading or decoding, so loader workers would not help

    def splits(self) -> dict[str, Split]:
        return {"val": self.val} if self.train is None else {"train": self.train, "val": self.val}

    def summary(self) -> str:
        names = {"train": "training", "val": "validation"}
        counts = " and ".join(f"{len(split.labels):,} {names[key]}" for key, split in self.splits().items())
        return f"{self.title} ({self.layout}): {len(self.classes):,} classes, {counts} images"


@dataclass(frozen=True)
class _Subset:
    whole: Split
    indices: np.ndarray
    labels: np.ndarray

    def name(self, index: int) -> str:
        return self.whole.name(int(self.indices[index]))

    def pixels(self, index: int, seed: int = 0) -> np.ndarray:
        return self.whole.pixels(int(self.indices[index]), seed)

    def fingerprint(self) -> str:
        return hashlib.sha256(self.whole.fingerprint().encode() + self.indices.tobytes()).hexdigest()[:16]


def with_classes(dataset: Dataset, wanted: int | list[int | str]) -> Dataset:
    """The first `wanted` classes, or those listed by name or index. They keep their order in the data set."""
    total = len(dataset.classes)
    if isinstance(wanted, int) and wanted > total:
        raise DataError(f"data.classes={wanted} is more than the {total:,} classes of {dataset.title}.")
    kept = range(wanted) if isinstance(wanted, int) else sorted({_label(dataset, name) for name in wanted})

    def narrowed(split: Split, title: str) -> Split:
        indices = np.flatnonzero(np.isin(split.labels, kept))
        if not len(indices):
            raise DataError(f"The {title} split has no image of data.classes={wanted}. Choose other classes.")
        return _Subset(split, indices, np.searchsorted(kept, split.labels[indices]))

    is_imagenet = total == IMAGENET_OUTPUTS and are_indices(dataset.classes)
    return replace(
        dataset,
        indexed_heads=dataset.indexed_heads or ((total,) if is_imagenet else ()),
        layout=f"{dataset.layout}, {len(kept):,} of {total:,} classes",
        classes=[dataset.classes[label] for label in kept],
        train=dataset.train and narrowed(dataset.train, "training"),
        val=narrowed(dataset.val, "validation"),
    )


def with_train_fraction(dataset: Dataset, fraction: float, seed: int) -> Dataset:
    """That share of each class, and at least one image. With one seed, a larger share holds a smaller."""
    if dataset.train is None:
        return dataset
    labels, by_class = dataset.train.labels, _shuffled_classes(dataset.train, seed)
    indices = np.sort(np.concatenate([own[: max(1, round(fraction * len(own)))] for own in by_class]))
    layout = f"{dataset.layout}, {100 * fraction:g}% of each class"
    return replace(dataset, layout=layout, train=_Subset(dataset.train, indices, labels[indices]))


def with_held_out(dataset: Dataset, fraction: float, seed: int) -> Dataset:
    """The data set with that share of each training class as its validation split.

    A class of two or more images has at least one in each split.
    """
    assert dataset.train is not None
    whole, is_held = dataset.train, np.zeros(len(dataset.train.labels), bool)
    for own in _shuffled_classes(whole, seed):
        is_held[own[: min(max(1, round(fraction * len(own))), len(own) - 1)]] = True
    if not is_held.any():
        raise DataError(f"No class of {dataset.title} has two images, so data.val_fraction can spare none.")
    train, val = (_Subset(whole, np.flatnonzero(part), whole.labels[part]) for part in (~is_held, is_held))
    layout = f"{dataset.layout}, validating on {100 * fraction:g}% of the training images"
    return replace(dataset, layout=layout, train=train, val=val)


def _shuffled_classes(split: Split, seed: int) -> list[np.ndarray]:
    """Each class's indices, in a seeded order."""
    labels = split.labels
    shuffled = np.random.RandomState(seed % 2**32).permutation(len(labels))
    return np.split(shuffled[np.argsort(labels[shuffled], kind="stable")], np.bincount(labels).cumsum())


def _label(dataset: Dataset, name: int | str) -> int:
    if str(name) in dataset.classes:
        return dataset.classes.index(str(name))
    if isinstance(name, int) and 0 <= name < len(dataset.classes):
        return name
    close = ", ".join(difflib.get_close_matches(str(name), dataset.classes, cutoff=0))
    raise DataError(f"data.classes lists {name}, which {dataset.title} lacks. The closest are {close}.")
