"""The private names of torch that vitmask/data/_compat.py uses."""

import multiprocessing

from torch.utils.data import DataLoader

from vitmask.data._compat import stop_workers


def test_shutdown_workers_ends_a_loaders_processes():
    before = set(multiprocessing.active_children())
    batches = iter(DataLoader(range(3), num_workers=1, persistent_workers=True))
    (worker,) = set(multiprocessing.active_children()) - before
    stop_workers(batches)
    assert not worker.is_alive()
