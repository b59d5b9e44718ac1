"""A loader whose workers each build whole batches, and leave stopping to the trainer."""

import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch.utils.data import DataLoader

from vitmask.data._compat import stop_workers
from vitmask.data.pipeline.batches import Batch
from vitmask.distributed.signals import exit_with_parent, stop_signals_blocked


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
            collate_fn=_unchanged,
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


def _unchanged(batch: Any) -> Any:
    return batch


def _start_worker(parent: int, worker: int) -> None:
    exit_with_parent(parent)
