"""This package's use of Triton's inner workings. tests/attention/test_triton.py has a test for it."""

from collections.abc import Callable
from typing import Any

from triton.runtime import driver


def starter(compiled: Any, grid: tuple[int, int, int]) -> Callable[..., None]:
    """`compiled[grid]` for the current device, without the profiler's costly hooks."""
    run, function, metadata, (x, y, z) = compiled.run, compiled.function, compiled.packed_metadata, grid
    stream_of, device = driver.active.get_current_stream, driver.active.get_current_device()
    return lambda *arguments: run(
        x, y, z, stream_of(device), function, metadata, None, None, None, *arguments
    )
