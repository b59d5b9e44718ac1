"""The user's own torch Datasets of (image, label), as a vitmask data set."""

import hashlib
import operator
import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import IterableDataset, Subset

from vitmask.data.classes import MAX_CLASSES
from vitmask.data.dataset import Dataset, spread
from vitmask.data.decoding import to_rgb
from vitmask.errors import DataError
from vitmask.terminal import progress


@dataclass(frozen=True)
class _TorchSplit:
    split: str
    items: Any
    labels: np.ndarray

    def name(self, index: int) -> str:
        return f"{self.split}/{index:05d}"

    def pixels(self, index: int, seed: int = 0) -> np.ndarray:
        image, label = _item(self.items, index, seed)
        if label != self.labels[index]:
            raise DataError(
                f"Item {index} of the {self.split} Dataset has the label {label}, and had "
                f"{self.labels[index]} at the start or in its `targets`. Give each item one label."
            )
        return _as_pixels(image)

    def fingerprint(self) -> str:
        digest = hashlib.sha256(self.labels.tobytes())
        for index in spread(len(self.labels)):
            digest.update(self.pixels(index).tobytes())
        return digest.hexdigest()[:16]


def from_torch_datasets(pair: Any, title: str, *, need_train: bool = True) -> Dataset:
    """The data set that a pair of torch Datasets makes: the training and the validation one."""
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise DataError(
            f"{title} gives a {type(pair).__name__}. Return two Datasets: the training and the validation "
            "one."
        )
    train, val = (
        _TorchSplit(split, items, _labels(split, items))
        for split, items in zip(("train", "val"), pair, strict=True)
    )
    labels = np.concatenate([train.labels, val.labels])
    classes = _class_names(train.items) or list(map(str, range(min(train.labels.max() + 1, MAX_CLASSES))))
    if len(strays := labels[(labels < 0) | (labels >= len(classes))]):
        raise DataError(
            f"{title} has the label {strays[0]}, but its training Dataset has {len(classes):,} classes. "
            "Labels count from 0, and both Datasets must give a class the same one."
        )
    if _class_names(val.items) not in ([], classes):
        raise DataError(f"The two Datasets of {title} list different `classes`. Give both the same list.")
    if train.pixels(0).dtype != val.pixels(0).dtype:
        raise DataError(f"One Dataset of {title} gives float images and the other does not. Make them alike.")
    prepared = val.pixels(0).dtype != np.uint8
    return Dataset(title, "torch Datasets", classes, train if need_train else None, val, prepared)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """A block in which the global generators of torch, NumPy and Python all follow `seed`."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        np.random.seed(seed % 2**32)
        random.seed(seed)
        yield


def _item(items: Any, index: int, seed: int = 0) -> tuple[Any, int]:
    with seeded(seed):
        item = items[index]
    try:
        image, label = item
        return image, operator.index(label)
    except (TypeError, ValueError):
        raise DataError(
            f"Item {index} of {type(items).__name__} is {item!r:.80}. Make it (image, label), with an "
            "integer label."
        ) from None


def _labels(split: str, items: Any) -> np.ndarray:
    if isinstance(items, IterableDataset) or not all(hasattr(items, n) for n in ("__len__", "__getitem__")):
        raise DataError(
            f"The {split} data is a {type(items).__name__}. Give a Dataset with __len__ and __getitem__: "
            "resuming exactly and counting each image once both go by index."
        )
    if not len(items):
        raise DataError(f"The {split} Dataset is empty.")
    if (stated := _targets(items)) is not None:
        return stated
    labels = np.empty(len(items), np.int64)
    with progress(f"Reading the {split} labels", len(items)) as update:
        for index in range(len(items)):
            labels[index] = _item(items, index)[1]
            update(index + 1)
    return labels


def _targets(items: Any) -> np.ndarray | None:
    """The labels, if the Dataset lists them as torchvision's do. That saves reading every image."""
    if isinstance(items, Subset):
        whole = _targets(items.dataset)
        return None if whole is None else whole[np.asarray(items.indices)]
    targets = np.asarray(getattr(items, "targets", ()))
    usable = targets.shape == (len(items),) and targets.dtype.kind in "iu"
    return targets.astype(np.int64) if usable and not getattr(items, "target_transform", None) else None


def _class_names(items: Any) -> list[str]:
    if isinstance(items, Subset):
        return _class_names(items.dataset)
    return [] if getattr(items, "target_transform", None) else list(map(str, getattr(items, "classes", [])))


def _as_pixels(image: Any) -> np.ndarray:
    if isinstance(image, Image.Image):
        return to_rgb(image)
    is_tensor = isinstance(image, torch.Tensor)
    array = np.asarray(image.float() if is_tensor and image.is_floating_point() else image)
    pixels = array[:, :, None] if array.ndim == 2 else array
    if array.ndim == 3 and array.shape[0] in (1, 3) and (is_tensor or array.shape[2] not in (1, 3)):
        pixels = array.transpose(1, 2, 0)
    if (
        pixels.ndim != 3
        or pixels.shape[2] not in (1, 3)
        or (array.dtype != np.uint8 and array.dtype.kind != "f")
    ):
        raise DataError(
            f"The Dataset gives an image of shape {array.shape} and type {array.dtype}. Give a PIL image, a "
            "(C, H, W) tensor or an (H, W, C) array, grey or RGB, in uint8 or floats."
        )
    dtype = np.uint8 if array.dtype == np.uint8 else np.float32
    return np.broadcast_to(pixels, (*pixels.shape[:2], 3)).astype(dtype, order="C")
