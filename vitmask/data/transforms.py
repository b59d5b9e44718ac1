"""Preprocess and augment one image: crop, resize, flip, RandAugment and erasing, all on (H, W, 3) uint8."""

import math
import random
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from vitmask.data.dataset import Dataset, spread
from vitmask.data.decoding import UnreadableImageError
from vitmask.data.device_augment import Edit, Planner
from vitmask.errors import ConfigError
from vitmask.settings import AugmentSettings, Colour, DataSettings

Size = tuple[int, int]  # height, width
Box = tuple[slice, slice]  # rows, columns
_CROP_RATIOS = 3 / 4, 4 / 3
_ERASED_AREA, _ERASED_RATIOS = (0.02, 1 / 3), (0.3, 1 / 0.3)
_MAX_ASPECT = 8
_SMALL_PIXELS = 64 * 64  # up to here, the calls for each image cost more than the work that they do
_KEYS = ("mean", "std", "interpolation", "crop_pct")


@dataclass(frozen=True)
class Preprocessing:
    """The size, crop and normalisation that a model expects of its input."""

    size: Size
    mean: Colour
    std: Colour
    interpolation: str
    crop_pct: float
    squash: bool = False  # resize both sides to fit, as Hugging Face's ViTs do, in place of the short one
    prepared: bool = False  # the data set gives floats, so they are not divided by 255
    white_level: float | None = None  # of images with more than 8 bits


def choose_preprocessing(
    data: DataSettings, dataset: Dataset, of_model: Mapping[str, Any], of_weights: Mapping[str, Any]
) -> Preprocessing:
    """A run's preprocessing: each value from the settings, or else the weights, the model, or timm.

    Args:
        of_model: What the model states, with the keys of timm's `pretrained_cfg`.
        of_weights: The fields of Preprocessing that came with the weights.
    """
    from timm.data import resolve_data_config

    usual = resolve_data_config(pretrained_cfg={"input_size": (3, 224, 224), **of_model})
    stated: dict[str, Any] = {key: usual[key] for key in _KEYS}
    own_size = None if {"input_size", "crop_pct"} <= of_model.keys() else _common_size(dataset)
    unstated = None if "input_size" in of_model else of_weights.get("size") or own_size
    size = data.image_size or unstated or usual["input_size"][1:]
    height, width = (size, size) if isinstance(size, int) else size
    if "crop_pct" not in of_model and own_size == (height, width):
        stated["crop_pct"] = 1.0
    stated |= of_weights
    if dataset.prepared:
        stated |= {"mean": (0.0,) * 3, "std": (1.0,) * 3, "crop_pct": 1.0}
    elif of_weights.get("prepared") and not (data.mean and data.std):
        raise ConfigError(
            "These weights were trained on floats that a Dataset had normalised by itself. Give that "
            "data._target_ again, or set data.mean and data.std to what it used."
        )
    if data.crop_pct is not None and stated.get("squash"):  # asking for a crop is asking for timm's protocol
        stated |= {"squash": False, "interpolation": usual["interpolation"]}
    stated |= {"size": (height, width), "prepared": dataset.prepared, "white_level": dataset.white_level}
    found = Preprocessing(**stated)
    return replace(found, **data.model_dump(include=set(_KEYS), exclude_none=True))


def _common_size(dataset: Dataset) -> Size | None:
    """The size of the images, if a spread of them all have the same."""
    sizes = set()
    for index in spread(len(dataset.val.labels), at_most=16):
        with suppress(UnreadableImageError):
            sizes.add(dataset.val.pixels(index).shape[:2])
    return sizes.pop() if len(sizes) == 1 else None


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
        if patching and (key := "on_device" if augment.on_device else augment.sizes and "sizes"):
            raise ConfigError(
                f"augment.{key} needs images of one size, and input=native gives many. Leave one out."
            )
        if max(augment.sizes or [0]) > (side := min(preprocessing.size)):
            raise ConfigError(
                f"augment.sizes={augment.sizes} would enlarge images that are cropped to {side} px. Lower "
                "those sizes, or set augment.sizes=null."
            )
        # Whether `augment_crop` only lists an image's edits, to be made to the whole batch at once.
        is_small = math.prod(preprocessing.size) <= _SMALL_PIXELS and not (patching or preprocessing.prepared)
        self.by_batch = augment.on_device or is_small
        self.rand_augment = self._policy(augment.rand_augment) if augment.rand_augment else None

    def _policy(self, name: str) -> Any:
        from timm.data import rand_augment_transform

        size, interpolation = self.preprocessing.size, self.preprocessing.interpolation
        fill = tuple(round(255 * channel) for channel in self.preprocessing.mean)
        try:
            policy = rand_augment_transform(
                name, {"img_mean": fill, "interpolation": Image.Resampling[interpolation.upper()]}
            )
        except (AssertionError, ValueError):
            raise ConfigError(
                f"timm cannot read augment.rand_augment={name}. A policy looks like rand-m9-mstd0.5-inc1."
            ) from None
        return Planner(policy, size, fill, interpolation) if self.by_batch else policy

    @property
    def image_bytes(self) -> int:
        """The most that one image takes in a batch of uint8."""
        patching = self.patching
        return 3 * (
            patching.max_patches * patching.size**2 if patching else math.prod(self.preprocessing.size)
        )

    @property
    def shape(self) -> str:
        """The size of the model's input, in words."""
        if self.patching:
            return f"up to {self.patching.max_patches} patches of {self.patching.size} px"
        return f"{self.preprocessing.size[1]}x{self.preprocessing.size[0]} px"

    def summary(self) -> str:
        def colour(values: tuple[float, ...]) -> str:
            return "/".join(f"{value:g}" for value in (values if len(set(values)) > 1 else values[:1]))

        stated, shape = self.preprocessing, self.shape
        if not self.patching:
            shape += ", squashed" if stated.squash else f", centre crop {stated.crop_pct:g}"
        source = " on your Dataset's floats" if stated.prepared else ""
        if sizes := self.augment.sizes:
            source += f"; trained at {', then '.join(map(str, dict.fromkeys(sizes)))} px"
        source += "; augmented on the device" if self.augment.on_device else ""
        return (
            f"{shape}, {stated.interpolation}, mean {colour(stated.mean)}, std {colour(stated.std)}{source}"
        )

    def for_evaluation(self, image: np.ndarray) -> np.ndarray:
        """The image resized and centre-cropped as timm does it, or resized to whole patches."""
        if self.patching:
            return self._resize(image, self.patching.target(_size(image), _size(image)))
        size = self.preprocessing.size
        if _size(image) == size and self.preprocessing.crop_pct == 1:
            return image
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

    def crop(self, image: np.ndarray, rng: random.Random) -> np.ndarray:
        """A training image's random resized crop, or its padded crop. All randomness comes from `rng`."""
        augment = self.augment
        if augment.min_crop_area is None:
            image = self.for_evaluation(image)
        else:
            whole = _size(image)
            image = image[self._random_crop(rng, whole, augment.min_crop_area)]
            size = self.patching.target(whole, _size(image)) if self.patching else self.preprocessing.size
            image = self._resize(image, size)
        if augment.pad:
            image = _shifted(image, *(rng.randint(-augment.pad, augment.pad) for _ in range(2)))
        return image

    def augment_crop(self, image: np.ndarray, rng: random.Random) -> tuple[np.ndarray, list[Edit]]:
        """Flip, RandAugment and erase a crop. Returns the pixels, and the edits left for the batch."""
        augment, edits = self.augment, list[Edit]()
        if rng.random() < augment.flip:
            if self.by_batch:
                edits.append(Edit("Flip", ()))
            else:
                image = torch.from_numpy(image).flip(1).numpy()  # several times as fast as NumPy's copy
        if self.rand_augment is not None:
            random.seed(rng.getrandbits(64))  # timm draws from the global generators
            np.random.seed(rng.getrandbits(32))
            if self.by_batch:
                edits += self.rand_augment()
            else:
                image = np.array(self.rand_augment(Image.fromarray(image)))
        if rng.random() < augment.erase and (
            box := _random_box(rng, _size(image), _ERASED_AREA, _ERASED_RATIOS)
        ):
            noise = np.random.default_rng(rng.getrandbits(64)).standard_normal(image[box].shape, np.float32)
            noise = (255 * (noise * self.preprocessing.std + self.preprocessing.mean)).clip(0, 255)
            if edits:  # it has to come after them
                overlay = np.zeros((*_size(image), 4), np.uint8)
                overlay[*box, :3], overlay[*box, 3] = noise, 255
                edits.append(Edit("Erase", overlay))
            else:
                image[box] = noise
        return image, edits

    def _random_crop(self, rng: random.Random, size: Size, min_area: float) -> Box:
        shape = size[1] / size[0] if self.patching else 1.0
        ratios = _CROP_RATIOS[0] * shape, _CROP_RATIOS[1] * shape
        return _random_box(rng, size, (min_area, 1.0), ratios) or _centre_box(
            size, _nearest_ratio(size, ratios)
        )

    def _resize(self, image: np.ndarray, size: Size) -> np.ndarray:
        if _size(image) == size:
            return image
        # The batch axis goes on before the permutation: only then does torch take its vectorised path.
        channels_last = torch.from_numpy(image).unsqueeze(0).permute(0, 3, 1, 2)
        resized = F.interpolate(channels_last, size, mode=self.preprocessing.interpolation, antialias=True)
        return resized[0].permute(1, 2, 0).numpy()


def with_short_side(images: torch.Tensor, side: int) -> torch.Tensor:
    """A batch of normalised (B, 3, H, W) images, shrunk as `augment.sizes` asks."""
    if side == (short := min(images.shape[2:])):
        return images
    size = [round(length * side / short) for length in images.shape[2:]]
    return F.interpolate(images, size, mode="bilinear", antialias=True)


def _size(image: np.ndarray) -> Size:
    return image.shape[0], image.shape[1]


def _centre(image: np.ndarray, size: list[int]) -> np.ndarray:
    return image[_centre_box(_size(image), size)]


def _centre_box(image: Size, size: list[int]) -> Box:
    top, left = (round((whole - part) / 2) for whole, part in zip(image, size, strict=True))
    return slice(top, top + size[0]), slice(left, left + size[1])


def _shifted(image: np.ndarray, down: int, right: int) -> np.ndarray:
    """The image moved within its frame, as padding with zeros and cropping gives."""
    shifted = np.zeros(image.shape, image.dtype)
    kept = image[max(0, -down) : -down if down > 0 else None, max(0, -right) : -right if right > 0 else None]
    shifted[max(0, down) :, max(0, right) :][: kept.shape[0], : kept.shape[1]] = kept
    return shifted


def _random_box(
    rng: random.Random, size: Size, areas: tuple[float, float], ratios: tuple[float, float]
) -> Box | None:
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
