"""The user's own torch Datasets of (image, label), as a vitmask data set."""

import hashlib
import operator
import os
import random
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import IterableDataset, Subset

from vitmask.data._compat import has_sixteen_bit_colour
from vitmask.data.classes import MAX_CLASSES
from vitmask.data.dataset import Dataset, spread
from vitmask.data.decoding import Decoder, Traits, UnreadableImageError, traits_of_image
from vitmask.data.survey import SURVEY, UNKNOWN, Place, decoder_for, digest_of, survey_files
from vitmask.errors import DataError
from vitmask.settings import DataSettings
from vitmask.terminal import progress

# What a run reads at its start, only for the fingerprint.
_MOST_ITEMS, _MOST_ITEM_BYTES, _MOST_ARRAY_BYTES = 20_000, 500 * 10**6, 4 * 10**9


@dataclass(frozen=True)
class _TorchSplit:
    split: str
    items: Any
    labels: np.ndarray
    digests: np.ndarray
    decoder: Decoder

    def name(self, index: int) -> str:
        return f"{self.split}/{index:05d}"

    def pixels(self, index: int, seed: int = 0) -> np.ndarray:
        image, label = _item(self.items, index, seed)
        if label != self.labels[index]:
            raise DataError(
                f"Item {index} of the {self.split} Dataset has the label {label}, and had "
                f"{self.labels[index]} at the start or in its `targets`. Give each item one label."
            )
        return _as_pixels(image, self.decoder)

    def fingerprint(self) -> str:
        digest = hashlib.sha256(self.labels.tobytes())
        for index in spread(len(self.labels)):
            digest.update(self.pixels(index).tobytes())
        return digest.hexdigest()[:16]


def from_torch_datasets(pair: Any, title: str, data: DataSettings) -> Dataset:
    """The data set that a pair of torch Datasets makes: the training and the validation one."""
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise DataError(
            f"{title} gives a {type(pair).__name__}. Return two Datasets: the training and the validation "
            "one."
        )
    given = dict(zip(("train", "val"), pair, strict=True))
    found = {split: _labels_and_survey(split, items, data.max_pixels) for split, items in given.items()}
    decoder = decoder_for(data, (survey for _, survey in found.values()))
    train, val = (
        _TorchSplit(split, given[split], labels, survey["digest"], decoder)
        for split, (labels, survey) in found.items()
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
    return Dataset(title, "torch Datasets", classes, train, val, prepared, white_level=decoder.white_level)


def seed_generators(seed: int) -> None:
    """Seed the global generators of torch's CPU, NumPy and Python."""
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """A block in which those generators follow `seed`. After it, they go on from where they were."""
    of_numpy, of_python = np.random.get_state(), random.getstate()
    try:
        with torch.random.fork_rng([]):
            seed_generators(seed)
            yield
    finally:
        np.random.set_state(of_numpy)
        random.setstate(of_python)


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


def _labels_and_survey(split: str, items: Any, max_pixels: int) -> tuple[np.ndarray, np.ndarray]:
    """It reads every item, unless the labels are listed, and its sources are known or it is too large."""
    if isinstance(items, IterableDataset) or not all(hasattr(items, n) for n in ("__len__", "__getitem__")):
        raise DataError(
            f"The {split} data is a {type(items).__name__}. Give a Dataset with __len__ and __getitem__: "
            "resuming exactly and counting each image once both go by index."
        )
    if not len(items):
        raise DataError(f"The {split} Dataset is empty.")
    count, stated, sources = len(items), _targets(items), _source_digests(items, max_pixels)
    first, plain = _item(items, 0)[0], Decoder(max_pixels)
    is_deep = not np.isnan(_traits(first).peak)  # so the white level needs them all
    affordable = min(_MOST_ITEMS, _MOST_ITEM_BYTES // _as_pixels(first, plain).nbytes + 1)
    indices = (
        range(count) if stated is None or is_deep else spread(count, affordable if sources is None else 1)
    )
    labels, survey = np.empty(count, np.int64), np.full(count, np.array(UNKNOWN, SURVEY))
    with progress(f"Reading the {split} items", count) as update:
        for index in indices:
            image, labels[index] = _item(items, index)
            with suppress(UnreadableImageError):
                traits = _traits(image)
                survey[index] = digest_of(_as_pixels(image, plain).tobytes()), *traits
            update(index + 1)
    if sources is not None:
        survey["digest"] = sources
    return labels if stated is None else stated, survey


def _source_digests(items: Any, max_pixels: int) -> np.ndarray | None:
    """Each item's digest, if the Dataset lists its files or holds its pixels as torchvision's do."""
    if isinstance(items, Subset):
        whole = _source_digests(items.dataset, max_pixels)
        return None if whole is None else whole[np.asarray(items.indices)]
    samples, pixels = getattr(items, "samples", None), getattr(items, "data", np.empty(0))
    with suppress(TypeError, LookupError):  # those names mean something else
        if (
            isinstance(samples, list)
            and len(samples) == len(items)
            and os.path.isfile(os.fspath(samples[0][0]))
        ):
            key, every = os.path.abspath(samples[0][0]), np.ones(len(samples), bool)
            return survey_files(key, lambda n: Place(os.fspath(samples[n][0])), every, max_pixels)["digest"]
        is_array = isinstance(pixels, np.ndarray | torch.Tensor) and pixels.ndim >= 3
        if is_array and len(pixels) == len(items) and pixels.nbytes <= _MOST_ARRAY_BYTES:
            return np.array([digest_of(row.tobytes()) for row in np.asarray(pixels)], np.uint64)
    return None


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


def _traits(image: Any) -> Traits:
    return traits_of_image(image, _file_of(image)) if isinstance(image, Image.Image) else Traits()


def _file_of(image: Any) -> bytes:
    """The file behind a PIL image, where Pillow would lose half of its bits."""
    return Path(image.filename).read_bytes() if has_sixteen_bit_colour(image) and image.filename else b""


def _as_pixels(image: Any, decoder: Decoder) -> np.ndarray:
    if isinstance(image, Image.Image):
        return decoder.convert(image, _file_of(image))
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
