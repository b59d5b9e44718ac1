"""Crop, resize and augment one image. Everything stays (H, W, 3) uint8 until it is on the device."""

import math
import random
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from vitmask.data.pipeline.preprocessing import Preprocessing, Size
from vitmask.errors import ConfigError
from vitmask.settings import AugmentSettings

_CROP_RATIOS = 3 / 4, 4 / 3
_ERASED_AREA, _ERASED_RATIOS = (0.02, 1 / 3), (0.3, 1 / 0.3)
_MAX_ASPECT = 8


@dataclass(frozen=True)
class Patching:
    """How `input=native` cuts images: each becomes at most `max_patches` squares of `size` pixels."""

    size: int
    max_patches: int

    def target(self, image: Size, crop: Size) -> Size:
        """The crop's shape in whole patches. It never gets more of them than the whole image has."""
        own = [math.ceil(side / self.size) for side in image]
        budget = min(math.prod(own), self.max_patches)
        if crop == image and math.prod(own) == budget:
            return own[0] * self.size, own[1] * self.size
        ratio = max(crop) / min(crop)
        short = max(1, min(round(math.sqrt(budget / ratio)), math.isqrt(budget)))
        long = min(round(short * ratio), budget // short)
        rows, columns = (short, long) if crop[0] <= crop[1] else (long, short)
        return rows * self.size, columns * self.size


class Transform:
    """The steps from a decoded image to what goes into a batch."""

    def __init__(
        self, preprocessing: Preprocessing, augment: AugmentSettings, patching: Patching | None
    ) -> None:
        self.preprocessing, self.augment, self.patching = preprocessing, augment, patching
        if preprocessing.prepared and (augment.rand_augment or augment.erase):
            raise ConfigError(
                "RandAugment and erasing work on pixels, and your Dataset gives floats. Return PIL or uint8 "
                "images, or set augment.rand_augment=null augment.erase=0."
            )
        self.rand_augment = None
        if augment.rand_augment:
            from timm.data import rand_augment_transform

            options = {
                "img_mean": tuple(round(255 * channel) for channel in preprocessing.mean),
                "interpolation": Image.Resampling[preprocessing.interpolation.upper()],
            }
            try:
                self.rand_augment = rand_augment_transform(augment.rand_augment, options)
            except (AssertionError, ValueError):
                raise ConfigError(
                    f"timm cannot read augment.rand_augment={augment.rand_augment}. "
                    "A policy looks like rand-m9-mstd0.5-inc1."
                ) from None

    @property
    def image_bytes(self) -> int:
        """The most that one image takes in a batch of uint8."""
        patching = self.patching
        return 3 * (
            patching.max_patches * patching.size**2 if patching else math.prod(self.preprocessing.size)
        )

    def summary(self) -> str:
        def colour(values: tuple[float, ...]) -> str:
            return "/".join(f"{value:g}" for value in (values if len(set(values)) > 1 else values[:1]))

        stated, (height, width) = self.preprocessing, self.preprocessing.size
        shape = f"{width}x{height} px, {'squashed' if stated.squash else f'centre crop {stated.crop_pct:g}'}"
        if self.patching:
            shape = f"up to {self.patching.max_patches} patches of {self.patching.size} px"
        source = " on your Dataset's floats" if stated.prepared else ""
        return (
            f"{shape}, {stated.interpolation}, mean {colour(stated.mean)}, std {colour(stated.std)}{source}"
        )

    def for_evaluation(self, image: np.ndarray) -> np.ndarray:
        if self.patching:
            return self._resize(image, self.patching.target(_size(image), _size(image)))
        size = self.preprocessing.size
        scaled = [math.floor(side / self.preprocessing.crop_pct) for side in size]
        if not self.preprocessing.squash:
            # Enlarging all of a thin strip could take gigabytes, and only its middle is kept.
            image = _centre(image, [min(side, _MAX_ASPECT * min(_size(image))) for side in _size(image)])
            height, width = _size(image)
            scaled = [
                max(scaled[0], scaled[1] * height // width),
                max(scaled[1], scaled[0] * width // height),
            ]
        return _centre(self._resize(image, (scaled[0], scaled[1])), list(size))

    def for_training(self, image: np.ndarray, seed: int) -> np.ndarray:
        """The same image and seed give the same pixels in any process."""
        augment = self.augment
        rng = random.Random(seed)
        if augment.min_crop_area is None:
            image = self.for_evaluation(image)
        else:
            whole = _size(image)
            shape = whole[1] / whole[0] if self.patching else 1.0
            ratios = _CROP_RATIOS[0] * shape, _CROP_RATIOS[1] * shape
            box = _random_box(rng, whole, (augment.min_crop_area, 1.0), ratios)
            image = _centre(image, _nearest_ratio(whole, ratios)) if box is None else image[box]
            size = self.patching.target(whole, _size(image)) if self.patching else self.preprocessing.size
            image = self._resize(image, size)
        if augment.pad:
            image = _shifted(image, *(rng.randint(-augment.pad, augment.pad) for _ in range(2)))
        if rng.random() < augment.flip:
            image = torch.from_numpy(image).flip(1).numpy()  # several times as fast as NumPy's copy
        if self.rand_augment is not None:
            random.seed(rng.getrandbits(64))  # timm draws from the global generators
            np.random.seed(rng.getrandbits(32))
            image = np.array(self.rand_augment(Image.fromarray(image)))
        if rng.random() < augment.erase and (
            box := _random_box(rng, _size(image), _ERASED_AREA, _ERASED_RATIOS)
        ):
            noise = np.random.default_rng(rng.getrandbits(64)).standard_normal(image[box].shape, np.float32)
            image[box] = (255 * (noise * self.preprocessing.std + self.preprocessing.mean)).clip(0, 255)
        return image

    def _resize(self, image: np.ndarray, size: Size) -> np.ndarray:
        if _size(image) == size:
            return image
        # The batch axis goes on before the permutation: only then does torch take its vectorised path.
        channels_last = torch.from_numpy(image).unsqueeze(0).permute(0, 3, 1, 2)
        resized = F.interpolate(channels_last, size, mode=self.preprocessing.interpolation, antialias=True)
        return resized[0].permute(1, 2, 0).numpy()


def _size(image: np.ndarray) -> Size:
    return image.shape[0], image.shape[1]


def _centre(image: np.ndarray, size: list[int]) -> np.ndarray:
    top, left = (round((whole - part) / 2) for whole, part in zip(_size(image), size, strict=True))
    return image[top : top + size[0], left : left + size[1]]


def _shifted(image: np.ndarray, down: int, right: int) -> np.ndarray:
    """What padding with zeros and cropping to the old size gives."""
    (height, width), margin = _size(image), max(abs(down), abs(right))
    padded = np.zeros((height + 2 * margin, width + 2 * margin, 3), image.dtype)
    padded[margin + down : margin + down + height, margin + right : margin + right + width] = image
    return _centre(padded, [height, width])


def _random_box(
    rng: random.Random, size: Size, areas: tuple[float, float], ratios: tuple[float, float]
) -> tuple[slice, slice] | None:
    """Inception's crop: a uniform share of the area and a log-uniform shape, given ten tries to fit."""
    for _ in range(10):
        area = size[0] * size[1] * rng.uniform(*areas)
        ratio = math.exp(rng.uniform(math.log(ratios[0]), math.log(ratios[1])))
        height, width = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if 0 < height <= size[0] and 0 < width <= size[1]:
            top, left = rng.randint(0, size[0] - height), rng.randint(0, size[1] - width)
            return slice(top, top + height), slice(left, left + width)
    return None


def _nearest_ratio(size: Size, ratios: tuple[float, float]) -> list[int]:
    height, width = size
    return [min(height, max(1, round(width / ratios[0]))), min(width, max(1, round(height * ratios[1])))]
