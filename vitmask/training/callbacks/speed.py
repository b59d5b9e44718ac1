"""Measure throughput, time spent waiting for data and peak memory, and write speed.jsonl."""

import re
import resource
import sys
import time
from pathlib import Path
from typing import Any

import torch

from vitmask.training.callbacks.base import StepCallback
from vitmask.training.callbacks.recording import Recorder

_STEPS_PER_ROW = 10


class Speedometer(StepCallback):
    """A row covers the steps since the last one, without validation. It follows the recorder's reads."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder.module)
        self.run, self.device = recorder.run, recorder.ranks.device
        self.images_per_second: float | None = None
        self._restart()

    def on_train_epoch_start(self, *hook: Any) -> None:
        self._restart()

    def on_train_batch_start(self, *hook: Any) -> None:
        self._waited += time.perf_counter() - self._idle_since

    def on_train_batch_end(self, *hook: Any) -> None:
        super().on_train_batch_end(*hook)
        self._idle_since = time.perf_counter()

    def on_step_end(self, step: int) -> None:
        steps, device_has_caught_up = step - self._first_step, not self.module.results
        if device_has_caught_up and (steps >= _STEPS_PER_ROW or self.module.plan.validates_at(step)):
            seconds = time.perf_counter() - self._started
            self.images_per_second = steps * self.module.settings.data.batch_size / seconds
            row = {"step": step, "speed/images_per_second": self.images_per_second}
            row |= {
                "speed/data_wait_share": self._waited / seconds,
                "speed/peak_memory_mb": self._peak_bytes() / 1e6,
            }
            self.run.speed.append([row])
            self._restart()

    def _restart(self) -> None:
        self._started = self._idle_since = time.perf_counter()
        self._first_step, self._waited = self.module.step, 0.0

    def _peak_bytes(self) -> int:
        if self.device.type == "cuda":
            return torch.cuda.max_memory_allocated(self.device)
        # On Linux, getrusage would report the peak of whichever process started this one, if it was larger.
        status = Path("/proc/self/status")
        if status.exists() and (peak := re.search(rb"VmHWM:\s*(\d+) kB", status.read_bytes())):
            return int(peak[1]) * 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
