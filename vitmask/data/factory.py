"""Open the data set that the `data` settings name: the bundled sample, a folder or the user's Datasets."""

import hashlib
import os
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from vitmask.data.dataset import (
    Dataset,
    chosen_labels,
    with_classes,
    with_held_out,
    with_train_fraction,
    without_copies,
)
from vitmask.data.decoding import Decoder, UnreadableImageError, traits_of
from vitmask.data.files import open_files
from vitmask.data.survey import SURVEY, decoder_for
from vitmask.data.torch_datasets import from_torch_datasets
from vitmask.errors import DataError
from vitmask.settings import DataSettings
from vitmask.targets import short_name

SAMPLE_FILE = Path(__file__).parent / "fashion_mnist" / "sample.npz"  # scripts/build_sample.py makes it
_SAMPLE_CLASSES = "T-shirt/top,Trouser,Pullover,Dress,Coat,Sandal,Shirt,Sneaker,Bag,Ankle boot"
_USUAL_VAL_FRACTION = 0.1
_BACKGROUND = 16  # the black around an item holds faint compression noise


def open_dataset(
    data: DataSettings,
    own: Any = None,
    *,
    need_train: bool = True,
    outlined: bool = False,
    held_out: dict[str, Any] | None = None,
) -> Dataset:
    """The data set, narrowed to the subset that `data` asks for.

    Args:
        own: The user's training and validation Dataset, if the data is theirs.
        need_train: Whether to open the training split too.
        outlined: Give the sample's images different shapes, for native input.
        held_out: `Dataset.held_out` of the weights that are to be scored.
    """
    is_own = bool(data.target) or own is not None
    if is_own:
        dataset = from_torch_datasets(own, short_name(data.target or "Your data"), data)
    elif data.root is None:
        dataset = open_sample(data.sample_val_images, outlined=outlined)
    else:
        dataset = open_files(data, need_train=need_train)
    if dataset.val is dataset.train or (data.val_fraction and not data.target):  # a target gets that key
        dataset = _holding_out(dataset, data, held_out, may_take_all=dataset.is_unsplit and not need_train)
    # ImageNet's published figures come from all its images, and the user's function makes its own splits.
    keeps_copies = is_own or data.legacy_reading or (data.name == "imagenet" and dataset.is_imagenet)
    if data.classes_are_indices:
        dataset = replace(dataset, indexed_heads=range(sys.maxsize))
    if data.classes is not None:
        dataset = with_classes(dataset, chosen_labels(dataset, data))
    dataset = without_copies(dataset, leave_out=not keeps_copies)
    if not need_train:
        return replace(dataset, train=None)
    if data.train_fraction < 1:
        dataset = with_train_fraction(dataset, data.train_fraction, data.subset_seed)
    return dataset


def _holding_out(
    dataset: Dataset, data: DataSettings, earlier: dict[str, Any] | None, *, may_take_all: bool
) -> Dataset:
    """The data set with `val` taken from `train`. Weights that were trained on it get what they held out."""
    assert dataset.train is not None
    place = hashlib.sha256(os.fsencode(data.root or "")).hexdigest()[:16]  # an export must not show the path
    source = {"place": place, "fingerprint": dataset.train.fingerprint()}
    fraction, seed = data.val_fraction, data.subset_seed
    if earlier and earlier["fingerprint"] == source["fingerprint"]:
        if fraction and (fraction > earlier["fraction"] or seed != earlier["seed"]):
            raise DataError(
                f"These weights were trained on some of that share of {dataset.title}. For the images that "
                f"they have not seen, set data.val_fraction={earlier['fraction']} "
                f"data.subset_seed={earlier['seed']}."
            )
        fraction, seed = fraction or earlier["fraction"], earlier["seed"]
    elif earlier and data.root and earlier["place"] == place:
        raise DataError(
            f"{dataset.title} has changed since these weights were trained on it, so it is not known which "
            "of its images they have seen. Restore it, or point data.root at other images."
        )
    if may_take_all and not fraction:
        return replace(dataset, train=None, layout=f"{dataset.layout}, all of them")
    share = {"fraction": fraction or _USUAL_VAL_FRACTION, "seed": seed}
    return with_held_out(replace(dataset, held_out=source | share), share["fraction"], seed)


def open_sample(val_images: int | None = None, *, outlined: bool = False) -> Dataset:
    """The bundled part of Fashion-MNIST. `outlined` crops each item to its outline, so that shapes differ."""
    with np.load(SAMPLE_FILE) as arrays:
        train, val = (
            _ArraySplit(split, arrays[f"{split}_images"][:count], arrays[f"{split}_labels"][:count], outlined)
            for split, count in (("train", None), ("val", val_images))
        )
    return Dataset("Fashion-MNIST sample", "bundled", _SAMPLE_CLASSES.split(","), train, val, in_memory=True)


def open_images(files: list[Path], outputs: int, data: DataSettings, white_level: float | None) -> Dataset:
    """Image files that have no labels, as a validation split that fits a classifier of that many outputs.

    `white_level` is that of the classifier's training images. A few dark images could not tell it.
    """
    # They are the user's own pictures, however ImageNet or a stored run was read.
    data = data.model_copy(update={"legacy_reading": False})
    survey = np.array([(0, *traits_of(_content(file), data.max_pixels)) for file in files], SURVEY)
    if white_level and not data.white_level:
        if (survey["peak"] > white_level).any():
            raise DataError(
                f"{files[np.nanargmax(survey['peak'])]} has values above {white_level:g}, which was white in "
                "training. Set data.white_level to the value that is white in these images."
            )
        data = data.model_copy(update={"white_level": white_level})
    classes, split = list(map(str, range(outputs))), _Unlabelled(files, decoder_for(data, [survey]))
    return Dataset("Your images", "files", classes, None, split, indexed_heads=[outputs])


def _content(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError as error:
        raise DataError(f"Cannot read {file}: {error}. Leave it out.") from None


@dataclass(frozen=True)
class _Unlabelled:
    files: list[Path]
    decode: Decoder

    @property
    def digests(self) -> np.ndarray:
        return np.zeros(len(self.files), np.uint64)

    @property
    def labels(self) -> np.ndarray:
        return np.zeros(len(self.files), np.int64)

    def name(self, index: int) -> str:
        return self.files[index].name

    def pixels(self, index: int, seed: int = 0) -> np.ndarray:
        try:
            return self.decode(_content(self.files[index]))
        except UnreadableImageError as error:
            raise DataError(f"Cannot read {self.files[index]}: {error}. Leave it out.") from None

    def fingerprint(self) -> str:
        return ""


@dataclass(frozen=True)
class _ArraySplit:
    split: str
    images: np.ndarray  # (N, 28, 28)
    labels: np.ndarray
    outlined: bool

    @property
    def digests(self) -> np.ndarray:
        return np.zeros(len(self.labels), np.uint64)  # its fingerprint has every image already

    def name(self, index: int) -> str:
        return f"{self.split}/{index:05d}"

    def pixels(self, index: int, seed: int = 0) -> np.ndarray:
        image = self.images[index]
        if self.outlined:
            rows, columns = (np.flatnonzero(image.max(axis) > _BACKGROUND) for axis in (1, 0))
            image = image[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
        return image[:, :, None].repeat(3, axis=2)

    def fingerprint(self) -> str:
        return hashlib.sha256(self.images.tobytes() + self.labels.tobytes()).hexdigest()[:16]
