"""`Speedometer`: a run's throughput, its peak memory, and the time that it spends waiting for data."""

import re
import resource
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

from vitmask.runs.logs import Row
from vitmask.terminal import warn

STEPS_PER_ROW = 10
_NOTABLE_SHARE, _NOTABLE_SECONDS = 0.2, 1.0  # of waiting for data


class Speedometer:
    """Makes the rows of speed.jsonl. Each covers the steps since the last row or `restart`.

    A loop that knows when it waits for a batch calls `start_waiting` and `stop_waiting`. If it also sets
    `advice`, which gets the share of the time and says what would help, a starved run is warned once.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.images_per_second: float | None = None  # in the last row
        self.advice: Callable[[float], str] | None = None
        self._last_batch: float | None = None  # when it arrived
        self._steady_seconds = self._steady_waited = 0.0
        self.restart(0)

    def restart(self, step: int) -> None:
        """Leave out the time so far: the loader is about to start, or got ahead during a validation."""
        self._last_batch = None
        self._start_row(step)

    def start_waiting(self) -> None:
        self._idle_since = time.perf_counter()

    def stop_waiting(self) -> None:
        now = time.perf_counter()
        self._waited += now - self._idle_since
        if self._last_batch is not None:  # the first batch also waits for the workers to start
            self._steady_seconds += now - self._last_batch
            self._steady_waited += now - self._idle_since
        self._last_batch = now

    def is_due(self, step: int) -> bool:
        return step - self.first_step >= STEPS_PER_ROW

    def row(self, step: int, images: int) -> Row:
        """The row for `images` since `first_step`. The device must have caught up with the host."""
        seconds = time.perf_counter() - self._started
        self.images_per_second = images / seconds
        row = {"step": step, "speed/images_per_second": self.images_per_second}
        if self._last_batch is not None:
            row["speed/data_wait_share"] = self._waited / seconds
        if self.is_due(step):
            self._warn_if_starved()
        self._start_row(step)
        return row | {"speed/peak_memory_mb": _peak_bytes(self.device) / 1e6}

    def _start_row(self, step: int) -> None:
        self._started = self._idle_since = time.perf_counter()
        self.first_step, self._waited = step, 0.0

    def _warn_if_starved(self) -> None:
        if self.advice is None or self._steady_waited < _NOTABLE_SECONDS:
            return
        if (share := self._steady_waited / self._steady_seconds) > _NOTABLE_SHARE:
            warn(f"The run waits for data {share:.0%} of the time. {self.advice(share)}")
            self.advice = None
        self._steady_seconds = self._steady_waited = 0.0


def _peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    # On Linux, getrusage would report the peak of whichever process started this one, if it was larger.
    status = Path("/proc/self/status")
    if status.exists() and (peak := re.search(rb"VmHWM:\s*(\d+) kB", status.read_bytes())):
        return int(peak[1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
