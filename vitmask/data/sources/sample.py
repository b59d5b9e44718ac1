"""The bundled subset of Fashion-MNIST. scripts/build_sample.py makes it."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from vitmask.data.sources.dataset import Dataset

SAMPLE_FILE = Path(__file__).parents[1] / "fashion_mnist" / "sample.npz"
CLASSES = [
    "T-shirt/top",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Ankle boot",
]
_BACKGROUND = 16  # the black around an item holds faint compression noise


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


def open_sample(*, outlined: bool = False, need_train: bool = True) -> Dataset:
    """`outlined` crops each item to its outline, which gives the images different shapes."""
    with np.load(SAMPLE_FILE) as arrays:
        train, val = (
            _ArraySplit(split, arrays[f"{split}_images"], arrays[f"{split}_labels"], outlined)
            for split in ("train", "val")
        )
    return Dataset("Fashion-MNIST sample", "bundled", CLASSES, train if need_train else None, val)
