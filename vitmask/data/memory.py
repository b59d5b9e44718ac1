"""Decode a data set that fits in memory once: each image is kept from its first reading on."""

import copy
import math
import mmap
from contextlib import suppress
from typing import Any

import numpy as np

from vitmask.data.dataset import Split, spread
from vitmask.data.decoding import UnreadableImageError


def kept_if_it_fits(files: Split, room: float) -> Split:
    """The split, which keeps its decoded images if they usually take no more than `room` bytes each."""
    image_bytes = math.prod(usual_shape(files))
    return KeptSplit(files, image_bytes) if image_bytes <= room else files


def usual_shape(split: Split) -> tuple[int, ...]:
    """The (H, W, 3) of the largest among a spread of the images."""
    shapes: list[tuple[int, ...]] = [(1, 1, 3)]
    for index in spread(len(split.labels), at_most=8):
        with suppress(UnreadableImageError):
            shapes.append(split.pixels(index).shape)
    return max(shapes, key=math.prod)


class KeptSplit:
    """A split of files, whose images of up to `image_bytes` are decoded only once.

    Forked loader workers share the memory. Two that meet on an image write the same bytes, so none waits.
    """

    def __init__(self, files: Split, image_bytes: int) -> None:
        self.files, count = files, len(files.labels)
        self._sizes = _shared_zeros(count, 8).view(np.int32)  # height and width, once the pixels are there
        self._pixels = _shared_zeros(count, image_bytes)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.files, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return copy.copy, (self.files,)  # a worker that is spawned could not share it, and reads the files

    def pixels(self, index: int, seed: int = 0) -> np.ndarray:
        height, width = self._sizes[index].tolist()
        if height and width:
            return self._pixels[index, : height * width * 3].reshape(height, width, 3).copy()
        image = self.files.pixels(index, seed)
        if image.size <= self._pixels.shape[1]:
            self._pixels[index, : image.size] = image.ravel()
            self._sizes[index] = image.shape[:2]
        return image


def _shared_zeros(rows: int, columns: int) -> np.ndarray:
    """Bytes that take memory only once they are written, and nothing of /dev/shm."""
    return np.frombuffer(mmap.mmap(-1, rows * columns), np.uint8).reshape(rows, columns)
