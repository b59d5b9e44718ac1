"""This package's uses of torch's private names. tests/data/test_compat.py has a test for each."""

from typing import Any


def stop_workers(batches: Any) -> None:
    """End the worker processes behind a DataLoader's iterator. A public `close()` would replace this."""
    batches._shutdown_workers()
