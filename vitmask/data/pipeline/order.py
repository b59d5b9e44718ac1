"""Which images a step trains on. It depends on the seed and the step, and on nothing else."""

import hashlib

import numpy as np


def derive_seed(*keys: object) -> int:
    """An independent 63-bit seed for each tuple of keys, such as (seed, "dropout", step)."""
    return int.from_bytes(hashlib.blake2b(repr(keys).encode(), digest_size=8).digest()) >> 1


class Order:
    """An endless run of shuffled passes over the images, cut into batches. No image is ever dropped."""

    def __init__(self, images: int, batch_size: int, seed: int, repeats: int = 1) -> None:
        self.images, self.batch_size, self.seed, self.repeats = images, batch_size, seed, repeats
        self._last_pass: tuple[int, np.ndarray] = -1, np.empty(0)

    def at(self, step: int) -> np.ndarray:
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
