"""Build any slice of any step's batch, in any process, with the same result."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vitmask.data.pipeline.edits import Edits
from vitmask.data.pipeline.mixing import Blend, Mix, partner_of
from vitmask.data.pipeline.order import Order, derive_seed
from vitmask.data.pipeline.transforms import Transform
from vitmask.data.sources.dataset import Split, UnreadableImageError

FILLER = -1  # the label of a place in a batch that holds no image
_REPLACEMENT_TRIES = 64


class Batch(NamedTuple):
    """n images, followed by any mixing partners that belong to another slice."""

    pixels: Tensor  # uint8: (n, H, W, 3), or patches (n, N, P * P * 3) padded with zeros
    labels: Tensor  # (n,), outputs of the classifier
    coordinates: Tensor | None = None  # (n, N, 2): each patch's row and column
    valid: Tensor | None = None  # (n, N): False on padding
    mix: Mix | None = None
    unreadable: dict[str, str] | None = None  # name: reason
    edits: Edits | None = None  # still to be made to the pixels, before mixing


@dataclass(frozen=True)
class Batches:
    """A maker of batches from one split. `outputs` gives the classifier's output for each class."""

    split: Split
    transform: Transform
    outputs: Sequence[int]

    def for_evaluation(self, indices: Sequence[int]) -> Batch:
        """With no index, or an unreadable image, a filler stands in, so that ranks stay in step."""
        unreadable: dict[str, str] = {}
        loaded = [self._read(index, index, unreadable) for index in indices] or [_filler()]
        images = [self.transform.for_evaluation(image) for image, _ in loaded]
        return self._collate(images, [label for _, label in loaded], unreadable)

    def for_training(self, order: Order, step: int, slots: range) -> Batch:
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
        images, edits = zip(*(self.transform.augment_crop(*crop) for crop in crops), strict=True)
        batch = self._collate(images, labels, unreadable)._replace(edits=Edits.of(edits))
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
            coordinates[place, :count, 0], coordinates[place, :count, 1] = np.divmod(
                np.arange(count), columns
            )
            valid[place, :count] = True
        pixels, *layout = map(torch.from_numpy, (patches, coordinates, valid))
        return Batch(pixels, torch.tensor(labels), layout[0], layout[1], unreadable=unreadable)


def _filler() -> tuple[np.ndarray, int]:
    return np.zeros((1, 1, 3), np.uint8), FILLER
