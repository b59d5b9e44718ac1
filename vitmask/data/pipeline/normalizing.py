"""The last step of the pipeline, on the device: augment and mix a uint8 batch, and normalise it."""

from typing import NamedTuple

import torch
from torch import Tensor

from vitmask.data.pipeline.batches import Batch
from vitmask.data.pipeline.transforms import Transform


class Patches(NamedTuple):
    """Images of their own shapes, padded to one length."""

    values: Tensor  # (B, N, P * P * 3)
    coordinates: Tensor  # (B, N, 2): each patch's row and column
    valid: Tensor  # (B, N): False on padding


class MixedLabels(NamedTuple):
    """The labels of images that mixup or cutmix has blended with a partner."""

    own: Tensor
    partner: Tensor
    share: Tensor  # the partner's


Images = Tensor | Patches
Labels = Tensor | MixedLabels


class Normalizer:
    """Turns a loader's batch into the (images, labels) that a model takes."""

    def __init__(self, transform: Transform) -> None:
        preprocessing, patching = transform.preprocessing, transform.patching
        # Repeated along a row of pixels, because broadcasting over a last axis of 3 is slow.
        pixels_in_row = patching.size**2 if patching else preprocessing.size[1]
        mean, std = (
            torch.tensor(values).repeat(pixels_in_row) for values in (preprocessing.mean, preprocessing.std)
        )
        white = 1 if preprocessing.prepared else 255
        self.scale, self.shift = 1 / (white * std), -mean / std

    def __call__(self, batch: Batch) -> tuple[Images, Labels]:
        pixels = batch.pixels if batch.edits is None else batch.edits.apply(batch.pixels)
        pixels = pixels.to(torch.float32, copy=True)
        labels: Labels = batch.labels
        if (mix := batch.mix) is not None:
            pixels = mix.apply(pixels)
            labels = MixedLabels(batch.labels[: len(pixels)], batch.labels[mix.partner], mix.share)
        self.scale, self.shift = self.scale.to(pixels.device), self.shift.to(pixels.device)
        pixels.flatten(2).mul_(self.scale).add_(self.shift)
        if batch.coordinates is None or batch.valid is None:
            return pixels.permute(0, 3, 1, 2), labels
        return Patches(pixels, batch.coordinates, batch.valid), labels
