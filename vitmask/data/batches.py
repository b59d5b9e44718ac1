"""Batches: which images a step takes, how a worker collates them, and how the device normalises them.

Everything random derives from the seed and the step, so any process builds any slice of any batch alike.
"""

import hashlib
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vitmask.data.dataset import Split
from vitmask.data.decoding import UnreadableImageError
from vitmask.data.device_augment import Edits
from vitmask.data.mixup import Blend, Mix, partner_of
from vitmask.data.transforms import Transform

FILLER = -1  # the label of a place in a batch that holds no image
_REPLACEMENT_TRIES = 64


def derive_seed(*keys: object) -> int:
    """An independent 63-bit seed for each tuple of keys, such as (seed, "dropout", step)."""
    return int.from_bytes(hashlib.blake2b(repr(keys).encode(), digest_size=8).digest()) >> 1


class Order:
    """An endless run of shuffled passes over the images, cut into batches. No image is ever dropped."""

    def __init__(self, images: int, batch_size: int, seed: int, repeats: int = 1) -> None:
        self.images, self.batch_size, self.seed, self.repeats = images, batch_size, seed, repeats
        self._last_pass: tuple[int, np.ndarray] = -1, np.empty(0)

    def at(self, step: int) -> np.ndarray:
        """The indices of the step's images."""
        positions = np.arange(step * self.batch_size, (step + 1) * self.batch_size) // self.repeats
        passes, places = np.divmod(positions, self.images)
        indices = np.concatenate([self._pass(int(n))[places[passes == n]] for n in np.unique(passes)])
        if self.repeats > 1:  # neighbours are mixed, and should not be copies of one image
            indices = indices[self._shuffled(self.batch_size, "slots", step)]
        return indices

    def _pass(self, number: int) -> np.ndarray:
        if self._last_pass[0] != number:
            self._last_pass = number, self._shuffled(self.images, "pass", number)
        return self._last_pass[1]

    def _shuffled(self, count: int, *keys: object) -> np.ndarray:
        # NumPy keeps RandomState's stream fixed across releases, so a run resumes after an upgrade.
        indices = np.arange(count, dtype=np.int32)
        np.random.RandomState(derive_seed(self.seed, *keys) % 2**32).shuffle(indices)
        return indices


class Batch(NamedTuple):
    """What a loader gives: n images, followed by any mixing partners that belong to another slice."""

    pixels: Tensor  # uint8: (n, H, W, 3), or patches (n, N, P * P * 3) padded with zeros
    labels: Tensor  # (n,), outputs of the classifier
    coordinates: Tensor | None = None  # (n, N, 2): each patch's row and column
    valid: Tensor | None = None  # (n, N): False on padding
    mix: Mix | None = None
    unreadable: dict[str, str] | None = None  # name: reason
    edits: Edits | None = None  # still to be made to the pixels, before mixing
    step: int | None = None  # that it trains, which decides its size under `augment.sizes`


@dataclass(frozen=True)
class Batches:
    """A maker of batches from one split. `outputs` gives the classifier's output for each class."""

    split: Split
    transform: Transform
    outputs: Sequence[int]

    def for_evaluation(self, indices: Sequence[int]) -> Batch:
        """The images at `indices`. A filler stands for an unreadable one or none, to keep ranks in step."""
        unreadable: dict[str, str] = {}
        loaded = [self._read(index, index, unreadable) for index in indices] or [_filler()]
        images = [self.transform.for_evaluation(image) for image, _ in loaded]
        return self._collate(images, [label for _, label in loaded], unreadable)

    def for_training(self, order: Order, step: int, slots: range) -> Batch:
        """The augmented images in those `slots` of a step's whole batch."""
        blend = Blend.draw(self.transform.augment, derive_seed(order.seed, "mix", step))
        partners = [partner_of(slot, order.batch_size) for slot in slots] if blend else []
        needed = {slot: place for place, slot in enumerate(dict.fromkeys([*slots, *partners]))}
        indices, unreadable = order.at(step).tolist(), dict[str, str]()
        crops, labels = [], []
        for slot in needed:
            seed = derive_seed(order.seed, "augment", step, slot)
            image, label = self._read_or_replace(indices[slot], seed, order.seed, unreadable)
            crops.append((self.transform.crop(image, rng := random.Random(seed)), rng))
            labels.append(label)
        # A loop of its own is faster, since decoding pushes Python's own data out of the CPU's caches.
        with _global_generators_kept() if self.transform.rand_augment else nullcontext():
            images, listed = zip(*(self.transform.augment_crop(*crop) for crop in crops), strict=True)
        batch, edits = self._collate(images, labels, unreadable)._replace(step=step), Edits.of(listed)
        if edits is None or self.transform.augment.on_device:
            batch = batch._replace(edits=edits)
        else:
            batch = batch._replace(pixels=edits.apply(batch.pixels))
        if blend is None:
            return batch
        places = [needed[partner] for partner in partners]
        if batch.coordinates is None or batch.valid is None:
            return batch._replace(mix=blend.of_pixels(places, *images[0].shape[:2]))
        mix = blend.of_patches(places, self._grids(images))
        return batch._replace(
            mix=mix, coordinates=batch.coordinates[: len(slots)], valid=batch.valid[: len(slots)]
        )

    def _read(self, index: int, seed: int, unreadable: dict[str, str]) -> tuple[np.ndarray, int]:
        try:
            return self.split.pixels(index, seed), self.outputs[self.split.labels[index]]
        except UnreadableImageError as error:
            unreadable[self.split.name(index)] = str(error)
            return _filler()

    def _read_or_replace(
        self, index: int, seed: int, run_seed: int, unreadable: dict[str, str]
    ) -> tuple[np.ndarray, int]:
        image, label = self._read(index, seed, unreadable)
        if label == FILLER:
            rng, count = random.Random(derive_seed(run_seed, "replace", index)), len(self.split.labels)
            for substitute in rng.sample(range(count), min(count, _REPLACEMENT_TRIES)):
                image, label = self._read(substitute, seed, unreadable)
                if label != FILLER:
                    break
        return image, label

    def _grids(self, images: Sequence[np.ndarray]) -> list[tuple[int, int]]:
        assert self.transform.patching is not None
        size = self.transform.patching.size
        return [(image.shape[0] // size, image.shape[1] // size) for image in images]

    def _collate(self, images: Sequence[np.ndarray], labels: list[int], unreadable: dict[str, str]) -> Batch:
        if self.transform.patching is None:
            return Batch(torch.from_numpy(np.stack(images)), torch.tensor(labels), unreadable=unreadable)
        size, grids = self.transform.patching.size, self._grids(images)
        shape = len(images), max(rows * columns for rows, columns in grids)
        patches = np.zeros((*shape, size * size * 3), images[0].dtype)
        coordinates, valid = np.zeros((*shape, 2), np.int64), np.zeros(shape, bool)
        for place, (image, (rows, columns)) in enumerate(zip(images, grids, strict=True)):
            count = rows * columns
            patches[place, :count] = image.reshape(rows, size, columns, -1).swapaxes(1, 2).reshape(count, -1)
            coordinates[place, :count] = np.indices((rows, columns)).reshape(2, count).T
            valid[place, :count] = True
        pixels, *layout = map(torch.from_numpy, (patches, coordinates, valid))
        return Batch(pixels, torch.tensor(labels), layout[0], layout[1], unreadable=unreadable)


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
    """The last stage, on the device: edits, mixes and normalises a Batch into a model's (images, labels)."""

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


@contextmanager
def _global_generators_kept() -> Iterator[None]:
    """RandAugment seeds Python's and NumPy's, which without workers are also those of the user's loop."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def _filler() -> tuple[np.ndarray, int]:
    return np.zeros((1, 1, 3), np.uint8), FILLER
