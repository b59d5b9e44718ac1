"""One rank's loader: its share of every batch, and the worker processes that build those ahead."""

import math
import os
import pickle
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch.utils.data import DataLoader

from vitmask.data._compat import stop_workers
from vitmask.data.batches import Batch, Batches, Order
from vitmask.distributed import resources
from vitmask.distributed.signals import exit_with_parent, stop_signals_blocked
from vitmask.settings.validation import MAX_WORKERS

_MEMORY_FOR_WORKERS = 0.5  # the share that their batches may take, unless data.workers is set
_ROOM_FOR_LABELS = 4 << 20  # in bytes, and for all else in a batch but its pixels
_BATCHES_PER_WORKER = 4  # two that wait, each in shared and then in pinned memory


@dataclass(frozen=True)
class TrainingBatches:
    """One rank's training batches, by number. Number n is part n % accumulate of step n // accumulate."""

    batches: Batches
    order: Order
    rank: int
    world: int
    accumulate: int

    @property
    def size(self) -> int:
        return self.order.batch_size // (self.world * self.accumulate)

    def __getitem__(self, number: int) -> Batch:
        step, part = divmod(number, self.accumulate)
        start = (self.rank * self.accumulate + part) * self.size
        return self.batches.for_training(self.order, step, range(start, start + self.size))

    def first_images(self, step: int, count: int) -> Batch:
        """A step's first images, the same on every rank, and never more than fit in one pass."""
        return self.batches.for_training(self.order, step, range(min(count, self.size)))


@dataclass(frozen=True)
class ValidationBatches:
    """One rank's validation batches. All ranks take as many, and one that runs out gets a filler.

    If `images` is fewer than the split has, they are spread through it: its first are often of one class.
    """

    batches: Batches
    images: int
    rank: int
    world: int
    size: int

    def __len__(self) -> int:
        return -(-self.images // (self.size * self.world))

    def __getitem__(self, number: int) -> Batch:
        return self.batches.for_evaluation(self.indices(number))

    def indices(self, number: int) -> list[int]:
        """Where the images of a batch stand in the split."""
        start = (number * self.world + self.rank) * self.size
        total = len(self.batches.split.labels)
        return [place * total // self.images for place in range(start, min(start + self.size, self.images))]


@dataclass(frozen=True)
class RankResources:
    """One rank's share of its node, within a container's limits. Memory is in bytes."""

    cores: int
    memory: float

    @classmethod
    def measure(cls, ranks_per_node: int) -> "RankResources":
        return cls(resources.cores_of_rank(ranks_per_node), resources.memory_limit() / ranks_per_node)

    def workers_for(self, batch_bytes: int) -> int:
        """A loader worker for each core but one, as far as their batches fit in memory."""
        room = _MEMORY_FOR_WORKERS * self.memory
        return max(1, min(self.cores - 1, int(room / (_BATCHES_PER_WORKER * batch_bytes)), MAX_WORKERS))


class BatchLoader:
    """An iterable of `batches[number]`. It is no DataLoader, so Lightning adds no sampler of its own.

    Args:
        batches: Gives a batch for each number.
        length: The batches of a whole pass.
        numbers: Called as each pass starts, for the numbers to load. By default, all up to `length`.
        workers: Processes that build batches ahead.
        pin: Put batches in pinned memory, for a GPU.
    """

    def __init__(
        self,
        batches: Any,
        length: int,
        numbers: Callable[[], range] | None = None,
        *,
        workers: int,
        pin: bool,
    ) -> None:
        self.length, workers = length, min(workers, length)
        self._batches: Any = None
        self._loader = DataLoader(
            batches,
            batch_size=None,
            sampler=range(length) if numbers is None else _Sampler(numbers),
            collate_fn=partial(_handed_over, workers),
            num_workers=workers,
            pin_memory=pin,
            persistent_workers=workers > 0,
            worker_init_fn=partial(_start_worker, os.getpid()),
            # Forked workers share the index. Python 3.14's default would give each a copy.
            multiprocessing_context="fork" if workers and sys.platform == "linux" else None,
        )

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Batch]:
        # A scheduler signals the whole group, and a worker that died of it would take the step with it.
        with stop_signals_blocked():
            self._batches = iter(self._loader)
        return self

    def __next__(self) -> Batch:
        return next(self._batches)

    def close(self) -> None:
        """End the workers. They are deaf to SIGTERM, so Python would wait for them for ever as it exits."""
        if self._batches is not None and self._loader.num_workers:
            stop_workers(self._batches)


@dataclass(frozen=True)
class _Sampler:
    numbers: Callable[[], range]

    def __iter__(self) -> Iterator[int]:
        return iter(self.numbers())


@dataclass(frozen=True)
class _ByValue:
    """A batch that goes through the worker's pipe, and arrives as itself."""

    batch: Batch

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (pickle.dumps(self.batch),)


def _handed_over(workers: int, batch: Batch) -> Batch | _ByValue:
    """The batch in shared memory, or by value if that is short, as Docker's 64 MB are.

    Left to torch, a batch that does not fit is lost in a background thread, and the run waits for ever.
    """
    if not workers:
        return batch
    free = shutil.disk_usage("/dev/shm").free if sys.platform == "linux" else math.inf
    if free > workers * (batch.pixels.nbytes + _ROOM_FOR_LABELS):  # all may write at once
        with suppress(RuntimeError):
            return batch._replace(pixels=batch.pixels.share_memory_())
    return _ByValue(batch)


def _start_worker(parent: int, worker: int) -> None:
    exit_with_parent(parent)
