"""`Speedometer`: measures throughput, time spent waiting for data and peak memory, and writes speed.jsonl."""

import re
import resource
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

from vitmask.runs.logs import Log
from vitmask.terminal import warn
from vitmask.training.loggers import UserLoggers

STEPS_PER_ROW = 10
_NOTABLE_SHARE, _NOTABLE_SECONDS = 0.2, 1.0  # of waiting for data


class Speedometer:
    """A row covers the steps since the last one, without validation.

    It warns once if the run waits for data. `advice` gets the share of the time, and says what would help.
    """

    def __init__(
        self,
        batch_size: int,
        device: torch.device,
        log: Log,
        loggers: UserLoggers,
        advice: Callable[[float], str] | None = None,
    ) -> None:
        self.batch_size, self.device, self.log, self.loggers = batch_size, device, log, loggers
        self.images_per_second: float | None = None
        self._advice = advice
        self._steady_seconds = self._steady_waited = self._last_batch = 0.0
        self.restart(0)

    def restart(self, step: int) -> None:
        """Call it when the loader is about to start, or has had time to get ahead."""
        self._is_steady = False
        self._start_row(step)

    def _start_row(self, step: int) -> None:
        self._started = self._idle_since = time.perf_counter()
        self.first_step, self._waited = step, 0.0

    def start_waiting(self) -> None:
        self._idle_since = time.perf_counter()

    def stop_waiting(self) -> None:
        now = time.perf_counter()
        self._waited += now - self._idle_since
        if self._is_steady:  # the first batch also waits for the workers to start
            self._steady_seconds += now - self._last_batch
            self._steady_waited += now - self._idle_since
        self._is_steady, self._last_batch = True, now

    def write_row(self, step: int) -> None:
        """Call it only when the device has caught up with the host."""
        seconds = time.perf_counter() - self._started
        self.images_per_second = (step - self.first_step) * self.batch_size / seconds
        row = {
            "step": step,
            "speed/images_per_second": self.images_per_second,
            "speed/data_wait_share": self._waited / seconds,
            "speed/peak_memory_mb": self._peak_bytes() / 1e6,
        }
        self.log.append([row])
        self.loggers.send([row])
        if step - self.first_step >= STEPS_PER_ROW:
            self._warn_if_starved()
        self._start_row(step)

    def _warn_if_starved(self) -> None:
        if self._advice is None or self._steady_waited < _NOTABLE_SECONDS:
            return
        if (share := self._steady_waited / self._steady_seconds) > _NOTABLE_SHARE:
            warn(f"The run waits for data {share:.0%} of the time. {self._advice(share)}")
            self._advice = None
        self._steady_seconds = self._steady_waited = 0.0

    def _peak_bytes(self) -> int:
        if self.device.type == "cuda":
            return torch.cuda.max_memory_allocated(self.device)
        # On Linux, getrusage would report the peak of whichever process started this one, if it was larger.
        status = Path("/proc/self/status")
        if status.exists() and (peak := re.search(rb"VmHWM:\s*(\d+) kB", status.read_bytes())):
            return int(peak[1]) * 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
