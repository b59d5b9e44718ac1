"""`Dataset` and `Split`: a data set's classes and images, whatever its form on disk, and its subsets."""

import difflib
import hashlib
import re
from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from vitmask.data.classes import IMAGENET_OUTPUTS, are_indices
from vitmask.errors import DataError
from vitmask.settings import DataSettings


def spread(count: int, at_most: int = 256) -> range:
    """Evenly spaced indices below `count`, for what reads only some images, such as a fingerprint."""
    return range(0, count, -(-count // at_most))


class Split(Protocol):
    """The training or the validation images, by index."""

    @property
    def labels(self) -> np.ndarray:
        """(N,), indices into the data set's classes."""

    @property
    def digests(self) -> np.ndarray:
        """(N,) uint64, of each image's content. It is 0 where that was not read."""

    def name(self, index: int) -> str:
        """The image's path, relative to the data set's root."""

    def pixels(self, index: int, seed: int = 0) -> np.ndarray:
        """(H, W, 3) uint8, or float32 if the data set is `prepared`. Raises UnreadableImageError.

        `seed` decides what a data set that augments by itself draws.
        """

    def fingerprint(self) -> str:
        """A digest of all names and labels, and of some images. `full_fingerprint` adds the others."""


def full_fingerprint(split: Split) -> str:
    """A digest that changes with any image or label, but not with where or since when they are kept."""
    if not split.digests.any():
        return split.fingerprint()
    return hashlib.sha256(split.fingerprint().encode() + split.digests.tobytes()).hexdigest()[:16]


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
    white_level: float | None = None  # of its images with more than 8 bits
    is_unsplit: bool = False  # its folder has no splits
    is_unnamed_test: bool = False  # `val` is its test split, unasked, so nothing may be chosen on it
    held_out: dict[str, Any] | None = None  # how `val` was taken from the training images
    copies: int = 0  # validation images that are trained on too
    spared: int = 0  # those that the training split holds too, but that training leaves out

    @property
    def is_imagenet(self) -> bool:
        """Whether its classes are ImageNet's, or some of them."""
        return IMAGENET_OUTPUTS in self.indexed_heads or all(re.fullmatch(r"n\d{8}", c) for c in self.classes)

    def splits(self) -> dict[str, Split]:
        return {"val": self.val} if self.train is None else {"train": self.train, "val": self.val}

    def summary(self) -> str:
        names = {"train": "training", "val": "validation"}
        counts = " and ".join(f"{len(split.labels):,} {names[key]}" for key, split in self.splits().items())
        counts += f" images{self._copies_note()}"
        return f"{self.title} ({self.layout}): {len(self.classes):,} classes, {counts}"

    def score_note(self) -> str:
        """What a reader must know about a score on `val`, to follow it."""
        return " (the test split)" * self.is_unnamed_test + self._copies_note()

    def _copies_note(self) -> str:
        notes = {
            "are copies of training images": self.copies,
            "have copies in the training split, which training leaves out": self.spared,
        }
        total = len(self.val.labels)
        return "".join(f"; {n:,} of {total:,} validation images {what}" for what, n in notes.items() if n)


@dataclass(frozen=True)
class _Subset:
    whole: Split
    indices: np.ndarray
    labels: np.ndarray

    @property
    def digests(self) -> np.ndarray:
        return self.whole.digests[self.indices]

    def name(self, index: int) -> str:
        return self.whole.name(int(self.indices[index]))

    def pixels(self, index: int, seed: int = 0) -> np.ndarray:
        return self.whole.pixels(int(self.indices[index]), seed)

    def fingerprint(self) -> str:
        return hashlib.sha256(self.whole.fingerprint().encode() + self.indices.tobytes()).hexdigest()[:16]


def chosen_labels(dataset: Dataset, data: DataSettings) -> Sequence[int]:
    """The labels of `data.classes`: the first so many, or those listed by name or index, in their order."""
    total = len(dataset.classes)
    if isinstance(wanted := data.classes or total, list):
        wanted = wanted if data.legacy_reading else _numbers_as_names(dataset, wanted)
        return sorted({_label(dataset, name) for name in wanted})
    if wanted > total:
        raise DataError(f"data.classes={wanted} is more than the {total:,} classes of {dataset.title}.")
    return range(wanted)


def with_classes(dataset: Dataset, kept: Sequence[int]) -> Dataset:
    """Only the images with those labels."""
    total = len(dataset.classes)

    def narrowed(split: Split, title: str) -> Split:
        indices = np.flatnonzero(np.isin(split.labels, kept))
        if not len(indices):
            raise DataError(f"The {title} split has no image of data.classes. Choose other classes.")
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
        raise DataError(
            f"No class of {dataset.title} has two images, so none can be held out. Add val/<class>/."
        )
    train, val = (_Subset(whole, np.flatnonzero(part), whole.labels[part]) for part in (~is_held, is_held))
    layout = f"{dataset.layout}, validating on {100 * fraction:g}% of the training images"
    return replace(dataset, layout=layout, train=train, val=val)


def without_copies(dataset: Dataset, *, leave_out: bool) -> Dataset:
    """The data set with its validation images that are also training images counted.

    With `leave_out`, training does without them, except in a class that has no others.
    """
    train, val = dataset.train, dataset.val.digests
    if train is None or not (is_copy := np.isin(train.digests, val[val != 0])).any():
        return dataset
    is_spared = is_copy & np.isin(train.labels, train.labels[~is_copy]) & leave_out
    if is_spared.any():
        dataset = replace(dataset, train=_Subset(train, np.flatnonzero(~is_spared), train.labels[~is_spared]))
    copies, both = (int(np.isin(val, train.digests[part]).sum()) for part in (is_copy & ~is_spared, is_copy))
    return replace(dataset, copies=copies, spared=both - copies)


def _shuffled_classes(split: Split, seed: int) -> list[np.ndarray]:
    """Each class's indices, in a seeded order."""
    labels = split.labels
    shuffled = np.random.RandomState(seed % 2**32).permutation(len(labels))
    return np.split(shuffled[np.argsort(labels[shuffled], kind="stable")], np.bincount(labels).cumsum())


def _numbers_as_names(dataset: Dataset, wanted: list[int | str]) -> list[int | str]:
    """The list with its numbers as names, if classes have such names. YAML reads 01 as 1, and 010 as 8."""
    names = defaultdict[int | str, set[str]](set)
    for name in filter(str.isdecimal, dataset.classes):
        for base in (10, 8) if re.fullmatch("0[0-7]+", name) else (10,):
            names[int(name, base)].add(name)
    if not any(number in names for number in wanted):
        return wanted
    for number in wanted:
        if isinstance(number, int) and len(names[number]) != 1:
            meant = f"may be {' or '.join(sorted(names[number]))}" if names[number] else "is not one of them"
            raise DataError(
                f"The classes of {dataset.title} are named by numbers, and {number} in data.classes {meant}. "
                f"List their names in quotes, such as ['{dataset.classes[0]}']."
            )
    return [min(names[name]) if isinstance(name, int) else name for name in wanted]


def _label(dataset: Dataset, name: int | str) -> int:
    if str(name) in dataset.classes:
        return dataset.classes.index(str(name))
    if isinstance(name, int) and 0 <= name < len(dataset.classes):
        return name
    close = ", ".join(difflib.get_close_matches(str(name), dataset.classes, cutoff=0))
    raise DataError(f"data.classes lists {name}, which {dataset.title} lacks. The closest are {close}.")
