"""A DataLoader whose workers each build whole batches, and leave stopping to the trainer."""

import os
import sys
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from torch.utils.data import DataLoader, Dataset

from vitmask.data.batches import Batch
from vitmask.processes import exit_with_parent, stop_signals_blocked


class BatchLoader(DataLoader[Batch]):
    """Yields `build(number)` for each of `numbers`, which is iterated afresh on every pass."""

    def __init__(
        self, build: Callable[[int], Batch], numbers: Iterable[int], workers: int, pin: bool
    ) -> None:
        super().__init__(
            _Built(build),
            batch_size=None,
            sampler=numbers,
            collate_fn=_unchanged,
            num_workers=workers,
            pin_memory=pin,
            persistent_workers=workers > 0,
            worker_init_fn=partial(_start_worker, os.getpid()),
            # Forked workers share the index. Python 3.14's default would give each a copy.
            multiprocessing_context="fork" if workers and sys.platform == "linux" else None,
        )

    def __iter__(self) -> Any:
        # A scheduler signals the whole group, and a worker that died of it would take the step with it.
        with stop_signals_blocked():
            return super().__iter__()


class _Built(Dataset[Batch]):
    def __init__(self, build: Callable[[int], Batch]) -> None:
        self.build = build

    def __getitem__(self, number: int) -> Batch:
        return self.build(number)


def _unchanged(batch: Any) -> Any:
    return batch


def _start_worker(parent: int, worker: int) -> None:
    exit_with_parent(parent)
