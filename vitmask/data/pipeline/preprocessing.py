"""Preprocessing: the size, crop and normalisation that a model expects of its input."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from vitmask.data.sources.dataset import Dataset, UnreadableImageError
from vitmask.errors import ConfigError
from vitmask.settings import Colour, DataSettings

Size = tuple[int, int]  # height, width
_KEYS = ("mean", "std", "interpolation", "crop_pct")
_IMAGES_TO_MEASURE = 16


@dataclass(frozen=True)
class Preprocessing:
    """What a model expects of its input."""

    size: Size
    mean: Colour
    std: Colour
    interpolation: str
    crop_pct: float
    squash: bool = False  # resize both sides to fit, as Hugging Face's ViTs do, in place of the short one
    prepared: bool = False  # the data set gives floats, so they are not divided by 255


def choose_preprocessing(
    data: DataSettings, dataset: Dataset, of_model: Mapping[str, Any], of_weights: Mapping[str, Any]
) -> Preprocessing:
    """The settings' word counts first, then that of the weights, then the model's, then timm's defaults.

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
    stated |= {"size": (height, width), "prepared": dataset.prepared}
    found = Preprocessing(**stated)
    return replace(found, **data.model_dump(include=set(_KEYS), exclude_none=True))


def _common_size(dataset: Dataset) -> Size | None:
    """The size of the images, if a spread of them all have the same."""
    count, sizes = len(dataset.val.labels), set()
    for index in range(0, count, -(-count // _IMAGES_TO_MEASURE)):
        with suppress(UnreadableImageError):
            sizes.add(dataset.val.pixels(index).shape[:2])
    return sizes.pop() if len(sizes) == 1 else None
