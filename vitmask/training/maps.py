"""Measure attention maps: run a checkpoint on some images, and recover the weights at each site."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import nn

from vitmask.attention.call import Call
from vitmask.attention.context import Grid, Site
from vitmask.attention.tokens import TokenTracker
from vitmask.data.factory import open_images
from vitmask.distributed.cluster import RankAddress
from vitmask.distributed.devices import find_hardware
from vitmask.distributed.ranks import Ranks
from vitmask.errors import AttentionError, ConfigError
from vitmask.models.weights import read_weights
from vitmask.numerics.attention_weights import NO_WEIGHTS, attention_weights, mean_distance, mean_entropy
from vitmask.numerics.capture import Captured, capture_calls
from vitmask.numerics.runner import Runner
from vitmask.runs.maps import ImageMaps, SiteMaps
from vitmask.terminal import say, some_of
from vitmask.training.job import Job
from vitmask.training.setup import load_backend, load_inputs, set_up

_USUAL_IMAGES = 4
_MOST_PREFIX_TOKENS = 8


def measure_maps(
    job: Job, files: list[Path], query: tuple[int, int] | None
) -> tuple[list[ImageMaps], dict[str, str]]:
    """The maps of `files`, or of a few validation images. Also the sites that have none, by the reason."""
    settings = job.settings
    assert settings.model.weights is not None
    weights = read_weights(settings.model.weights, use_ema=settings.model.use_ema)
    if files:
        white_level, attention = weights.preprocessing.get("white_level"), load_backend(settings)
        dataset = open_images(files, weights.outputs or 1, settings.data, white_level)
    else:
        attention, dataset = load_inputs(job, weights.held_out)
    count = len(dataset.val.labels)
    indices = range(0, count, 1 if files else -(-count // _USUAL_IMAGES))
    ranks = Ranks(find_hardware(settings.trainer, None), RankAddress())
    setup = set_up(job, ranks, attention, dataset, weights)
    module, data = setup.module, setup.data
    tracker: TokenTracker | None = None

    maps, left_out = [], defaultdict[str, dict[str, None]](dict)
    for index in indices:
        batch = data.validation.batches.for_evaluation(range(index, index + 1))
        images, _ = data.on_device(data.on_before_batch_transfer(batch, 0))
        pixels, sites = data.transform.for_evaluation(dataset.val.pixels(index, index)), {}
        capture = partial(capture_calls, module.model, partial(module, images), torch.float32)
        tracker = tracker or _tracker(module.model, capture, pixels.shape[:2])
        for site, (backend, call, _) in capture().items():
            if isinstance(found := _site_maps(backend, call, tracker, query, height=len(pixels)), str):
                left_out[found][site] = None
            else:
                sites[site] = found
        maps.append(ImageMaps(dataset.val.name(index), pixels, sites))
    if not any(image.sites for image in maps):
        raise AttentionError(f"{settings.attention.title} has no maps: {next(iter(left_out))}.")
    return maps, {reason: some_of(sites) for reason, sites in left_out.items()}


def _tracker(model: nn.Module, capture: Callable[[], dict[str, Captured]], size: Grid) -> TokenTracker:
    """A tracker for any model, swapped or not. What the model does not state is inferred from its tokens."""
    if not (calls := capture()):
        raise AttentionError("The model computes no plain softmax attention, so it has no maps.")
    site, (_, call, _) = next(iter(calls.items()))
    tracker, tokens, (height, width) = TokenTracker(model, first_site=site), call.key.shape[-2], size
    capture()  # so that it sees the patch embedding
    stated = tracker.latest.grid
    if (
        len(call.key) > 1
        or tracker.latest.positions is not None
        or (stated and tracker.prefix_tokens is not None)
    ):
        return tracker  # nothing is left to infer, or the image is cut into windows
    sides = [side for side in range(1, height + 1) if height % side == width % side == 0]
    for rows, columns in [stated] if stated else [(height // side, width // side) for side in sides]:
        prefix = tokens - rows * columns
        if 0 <= prefix <= _MOST_PREFIX_TOKENS and tracker.prefix_tokens in (None, prefix):
            tracker.supplied_grid, tracker.prefix_tokens = (rows, columns), prefix
            if prefix or not stated:
                say(f"Tokens: taken as {prefix} prefix token(s), then {rows} x {columns} patches row by row")
            break
    return tracker


def _site_maps(
    backend: Runner, call: Call, tracker: TokenTracker, query: tuple[int, int] | None, height: int
) -> SiteMaps | str:
    """One site's maps, or a clause that tells the user why it has none."""
    tokens = call.key.shape[-2]
    is_one_sequence = call.key.ndim == 4 and len(call.key) == 1 and call.query.shape[-2] == tokens
    context = tracker.context(Site("", 0, 1, None, None, None), None, call.key.shape, is_one_sequence)
    try:
        (rows, columns), prefix = context.grid, context.prefix_tokens
    except AttentionError:
        return "its tokens are not the image's grid of patches, as in windows, later stages or pooling"
    if (weights := attention_weights(backend, call)) is None:
        return NO_WEIGHTS
    place = query or (None if prefix else (rows // 2, columns // 2))
    if place and not (0 <= place[0] < rows and 0 <= place[1] < columns):
        raise ConfigError(
            f"--query {place[0]} {place[1]} is outside the {rows} x {columns} patches. Count from 0."
        )
    token, every_row = prefix + place[0] * columns + place[1] if place else 0, weights.new_ones(())
    shown = weights[0, :, token, prefix:].unflatten(-1, (rows, columns))
    patches = mean_distance(weights[..., prefix:, prefix:], context.positions.to(weights.device), every_row)
    distance, entropy = patches * height / rows, mean_entropy(weights, every_row)
    return SiteMaps(shown.numpy(force=True), place, distance.numpy(force=True), entropy.numpy(force=True))
