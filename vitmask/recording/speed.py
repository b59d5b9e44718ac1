"""`Speedometer`: a run's throughput, its peak memory, its waiting for data, and the machine's load."""

import multiprocessing
import os
import platform
import re
import resource
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from vitmask.runs.logs import Row
from vitmask.terminal import warn

STEPS_PER_ROW = 10
_NOTABLE_SHARE, _NOTABLE_SECONDS = 0.2, 1.0  # of waiting for data


class Speedometer:
    """Makes the rows of speed.jsonl. Each covers the steps since the last row or `restart`.

    A loop that knows when it waits for a batch calls `start_waiting` and `stop_waiting`. If it also sets
    `advice`, which gets the share of the time and says what would help, if anything, a starved run is warned
    once.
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
        ours, total = self._cpu_seconds
        self._start_row(step)
        if (passed := self._cpu_seconds[1] - total) > 0:  # a sandbox may not count
            row["speed/machine_share"] = min(max((self._cpu_seconds[0] - ours) / passed, 0), 1)
        return row | {"speed/peak_memory_mb": _peak_bytes(self.device) / 1e6}

    def _start_row(self, step: int) -> None:
        self._cpu_seconds = _cpu_seconds()
        self._started = self._idle_since = time.perf_counter()
        self.first_step, self._waited = step, 0.0

    def _warn_if_starved(self) -> None:
        if self.advice is None or self._steady_waited < _NOTABLE_SECONDS:
            return
        share = self._steady_waited / self._steady_seconds
        if share > _NOTABLE_SHARE and (advice := self.advice(share)):
            warn(f"The run waits for data {share:.0%} of the time. {advice}")
            self.advice = None
        self._steady_seconds = self._steady_waited = 0.0


def device_name(device: torch.device) -> str:
    """The model of the GPU or the CPU."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    facts = Path("/proc/cpuinfo")
    found = facts.exists() and re.search(r"model name\s*: (.+)", facts.read_text())
    return found[1].strip() if found else platform.machine()


def _cpu_seconds() -> tuple[float, float]:
    """The time of all the machine's cores so far: what other programs left to this run, and the whole."""
    machine = psutil.cpu_times()._asdict()
    workers = multiprocessing.active_children()  # first, since it moves those that have ended into os.times
    used = sum(os.times()[:4])
    for worker in workers:
        with suppress(psutil.Error):
            used += sum(psutil.Process(worker.pid).cpu_times()[:2])
    total = sum(seconds for kind, seconds in machine.items() if "guest" not in kind)  # `user` has those too
    return used + machine["idle"] + machine.get("iowait", 0), total


def _peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    # On Linux, getrusage would report the peak of whichever process started this one, if it was larger.
    status = Path("/proc/self/status")
    if status.exists() and (peak := re.search(rb"VmHWM:\s*(\d+) kB", status.read_bytes())):
        return int(peak[1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
