"""This package's use of Triton's inner workings. tests/attention/test_triton.py has a test for it."""

from collections.abc import Callable
from typing import Any

from triton.runtime import driver


def starter(compiled: Any, grid: tuple[int, int, int], *last: Any) -> Callable[..., None]:
    """`compiled[grid]` on the current device, with its `last` arguments, and no costly profiler hooks."""
    run, function, metadata, (x, y, z) = compiled.run, compiled.function, compiled.packed_metadata, grid
    stream_of, device = driver.active.get_current_stream, driver.active.get_current_device()

    def start(*first: Any) -> None:
        run(x, y, z, stream_of(device), function, metadata, None, None, None, *first, *last)

    return start
