"""`Prober`: runs the probes, and writes probes.jsonl."""

import time

import torch

from vitmask.numerics.probes import probe
from vitmask.runs.logs import Log
from vitmask.training.datamodule import ImageDataModule
from vitmask.training.loggers import UserLoggers
from vitmask.training.module import ViTClassifier

_TOKENS = 128  # per probe: enough for a steady error, and few enough to cost little in float64


class Prober:
    """For the main rank. `tokens` is the length of one image's sequence."""

    def __init__(
        self,
        module: ViTClassifier,
        data: ImageDataModule,
        dtype: torch.dtype,
        tokens: int,
        log: Log,
        loggers: UserLoggers,
    ) -> None:
        self.module, self.data, self.dtype, self.log, self.loggers = module, data, dtype, log, loggers
        self.images = -(-_TOKENS // tokens)
        self.seconds = 0.0
        self._last_step: int | None = None

    def run(self, step: int) -> None:
        if step == self._last_step:
            return
        started, self._last_step = time.perf_counter(), step
        images, _ = self.data.on_device(self.data.training.first_images(step, self.images))
        rows = [{"step": step, "sites": probe(self.module.model, lambda: self.module(images), self.dtype)}]
        self.log.append(rows)
        self.loggers.send(rows)
        self.seconds += time.perf_counter() - started
