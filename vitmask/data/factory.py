"""Open the data set that the `data` settings name: the bundled sample, a folder or the user's Datasets."""

import hashlib
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from vitmask.data.dataset import Dataset, with_classes, with_held_out, with_train_fraction
from vitmask.data.decoding import UnreadableImageError, decode
from vitmask.data.files import open_files
from vitmask.data.torch_datasets import from_torch_datasets
from vitmask.errors import DataError
from vitmask.settings import DataSettings
from vitmask.targets import short_name

SAMPLE_FILE = Path(__file__).parent / "fashion_mnist" / "sample.npz"  # scripts/build_sample.py makes it
_SAMPLE_CLASSES = "T-shirt/top,Trouser,Pullover,Dress,Coat,Sandal,Shirt,Sneaker,Bag,Ankle boot"
_BACKGROUND = 16  # the black around an item holds faint compression noise


def open_dataset(
    data: DataSettings, own: Any = None, *, need_train: bool = True, outlined: bool = False
) -> Dataset:
    """The data set, narrowed to the subset that `data` asks for.

    Args:
        own: The user's training and validation Dataset, if the data is theirs.
        need_train: Whether to open the training split too.
        outlined: Give the sample's images different shapes, for native input.
    """
    held_out = None if data.target else data.val_fraction  # the user's function makes its own splits
    opens_train = need_train or bool(held_out)
    if data.target or own is not None:
        dataset = from_torch_datasets(own, short_name(data.target or "Your data"), need_train=opens_train)
    elif data.root is None:
        dataset = open_sample(data.sample_val_images, outlined=outlined, need_train=opens_train)
    else:
        options: dict[str, Any] = {"max_pixels": data.max_pixels, "val_split": data.val_split}
        dataset = open_files(Path(data.root), need_train=opens_train, need_val=not held_out, **options)
    if held_out:
        dataset = with_held_out(dataset, held_out, data.subset_seed)
        dataset = dataset if need_train else replace(dataset, train=None)
    if data.classes_are_indices:
        dataset = replace(dataset, indexed_heads=range(sys.maxsize))
    if data.classes is not None:
        dataset = with_classes(dataset, data.classes)
    if data.train_fraction < 1:
        dataset = with_train_fraction(dataset, data.train_fraction, data.subset_seed)
    return dataset


def open_sample(val_images: int | None = None, *, outlined: bool = False, need_train: bool = True) -> Dataset:
    """The bundled part of Fashion-MNIST. `outlined` crops each item to its outline, so that shapes differ."""
    with np.load(SAMPLE_FILE) as arrays:
        train, val = (
            _ArraySplit(split, arrays[f"{split}_images"][:count], arrays[f"{split}_labels"][:count], outlined)
            for split, count in (("train", None), ("val", val_images))
        )
    splits = train if need_train else None, val
    return Dataset("Fashion-MNIST sample", "bundled", _SAMPLE_CLASSES.split(","), *splits, in_memory=True)


def open_images(files: list[Path], outputs: int, max_pixels: int) -> Dataset:
    """Image files that have no labels, as a validation split that fits a classifier of that many outputs."""
    classes, split = list(map(str, range(outputs))), _Unlabelled(files, max_pixels)
    return Dataset("Your images", "files", classes, None, split, indexed_heads=[outputs])


@dataclass(frozen=True)
class _Unlabelled:
    files: list[Path]
    max_pixels: int

    @property
    def labels(self) -> np.ndarray:
        return np.zeros(len(self.files), np.int64)

    def name(self, index: int) -> str:
        return self.files[index].name

    def pixels(self, index: int, seed: int = 0) -> np.ndarray:
        try:
            return decode(self.files[index].read_bytes(), self.max_pixels)
        except (UnreadableImageError, OSError) as error:
            raise DataError(f"Cannot read {self.files[index]}: {error}. Leave it out.") from None

    def fingerprint(self) -> str:
        return ""


@dataclass(frozen=True)
class _ArraySplit:
    split: str
    images: np.ndarray  # (N, 28, 28)
    labels: np.ndarray
    outlined: bool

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
