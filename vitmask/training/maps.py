"""Measure attention maps: run a checkpoint on some images, and recover the weights at each site."""

from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch

from vitmask.attention.call import Call
from vitmask.attention.swap import track_tokens
from vitmask.data.dataset import Dataset
from vitmask.data.decoding import UnreadableImageError, decode
from vitmask.distributed.cluster import RankAddress
from vitmask.distributed.devices import find_hardware
from vitmask.distributed.ranks import Ranks
from vitmask.errors import AttentionError, ConfigError, DataError
from vitmask.models.weights import read_weights
from vitmask.numerics.attention_weights import NO_WEIGHTS, attention_weights, mean_distance, mean_entropy
from vitmask.numerics.runner import Runner, capture_calls
from vitmask.runs.maps import ImageMaps, SiteMaps
from vitmask.terminal import some_of
from vitmask.training.job import Job
from vitmask.training.setup import load_inputs, set_up

_USUAL_IMAGES = 4


def measure_maps(
    job: Job, files: list[Path], query: tuple[int, int] | None
) -> tuple[list[ImageMaps], dict[str, str]]:
    """The maps of `files`, or of a few validation images. Also the sites that have none, by the reason."""
    settings = job.settings
    assert settings.model.weights is not None
    weights = read_weights(settings.model.weights, use_ema=settings.model.use_ema)
    attention, dataset = load_inputs(job)
    count = len(dataset.val.labels)
    indices = range(len(files)) if files else range(0, count, -(-count // _USUAL_IMAGES))
    if files:
        classes = weights.classes or list(map(str, range(weights.outputs or 1)))
        dataset = Dataset("Your images", "files", classes, None, _Files(files, settings.data.max_pixels))
    ranks = Ranks(find_hardware(settings.trainer, None), RankAddress())
    setup = set_up(job, ranks, attention, dataset, weights)
    module, data = setup.module, setup.data
    track_tokens(module.model)

    maps, left_out = [], defaultdict[str, dict[str, None]](dict)
    for index in indices:
        batch = data.validation.batches.for_evaluation(range(index, index + 1))
        images, _ = data.on_device(data.on_before_batch_transfer(batch, 0))
        pixels, sites = data.transform.for_evaluation(dataset.val.pixels(index, index)), {}
        calls = capture_calls(module.model, partial(module, images), torch.float32)
        for site, (backend, call, _) in calls.items():
            if isinstance(found := _site_maps(backend, call, query, height=len(pixels)), str):
                left_out[found][site] = None
            else:
                sites[site] = found
        maps.append(ImageMaps(dataset.val.name(index), pixels, sites))
    if not any(image.sites for image in maps):
        raise AttentionError(f"{settings.attention.title} has no maps: {next(iter(left_out))}.")
    return maps, {reason: some_of(sites) for reason, sites in left_out.items()}


def _site_maps(backend: Runner, call: Call, query: tuple[int, int] | None, height: int) -> SiteMaps | str:
    """One site's maps, or a clause that tells the user why it has none."""
    assert backend.context is not None
    try:
        (rows, columns), prefix = backend.context.grid, backend.context.prefix_tokens
    except AttentionError:
        return "its tokens are not the image's grid of patches, as in attention pooling"
    if (weights := attention_weights(backend, call)) is None:
        return NO_WEIGHTS
    place = query or (None if prefix else (rows // 2, columns // 2))
    if place and not (0 <= place[0] < rows and 0 <= place[1] < columns):
        raise ConfigError(
            f"--query {place[0]} {place[1]} is outside the {rows} x {columns} patches. Count from 0."
        )
    token, every_row = prefix + place[0] * columns + place[1] if place else 0, weights.new_ones(())
    shown = weights[0, :, token, prefix:].unflatten(-1, (rows, columns))
    patches = mean_distance(weights[..., prefix:, prefix:], backend.context.positions, every_row)
    distance, entropy = patches * height / rows, mean_entropy(weights, every_row)
    return SiteMaps(shown.numpy(force=True), place, distance.numpy(force=True), entropy.numpy(force=True))


@dataclass(frozen=True)
class _Files:
    """The user's image files, as a split with no labels."""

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
        except UnreadableImageError as error:
            raise DataError(f"Cannot read {self.files[index]}: {error}. Leave it out.") from None

    def fingerprint(self) -> str:
        return ""
