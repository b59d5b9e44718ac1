"""`Speedometer`: measures throughput, time spent waiting for data and peak memory, and writes speed.jsonl."""

import re
import resource
import sys
import time
from pathlib import Path

import torch

from vitmask.runs.logs import Log
from vitmask.training.loggers import UserLoggers

STEPS_PER_ROW = 10


class Speedometer:
    """A row covers the steps since the last one, without validation."""

    def __init__(self, batch_size: int, device: torch.device, log: Log, loggers: UserLoggers) -> None:
        self.batch_size, self.device, self.log, self.loggers = batch_size, device, log, loggers
        self.images_per_second: float | None = None
        self.restart(0)

    def restart(self, step: int) -> None:
        self._started = self._idle_since = time.perf_counter()
        self.first_step, self._waited = step, 0.0

    def start_waiting(self) -> None:
        self._idle_since = time.perf_counter()

    def stop_waiting(self) -> None:
        self._waited += time.perf_counter() - self._idle_since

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
        self.restart(step)

    def _peak_bytes(self) -> int:
        if self.device.type == "cuda":
            return torch.cuda.max_memory_allocated(self.device)
        # On Linux, getrusage would report the peak of whichever process started this one, if it was larger.
        status = Path("/proc/self/status")
        if status.exists() and (peak := re.search(rb"VmHWM:\s*(\d+) kB", status.read_bytes())):
            return int(peak[1]) * 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
