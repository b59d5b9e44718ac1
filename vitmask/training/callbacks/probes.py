"""`Prober`: runs the probes, and writes probes.jsonl."""

import time

import torch

from vitmask.data.pipeline.batches import FILLER
from vitmask.numerics.probes import TOKENS, probe
from vitmask.runs.logs import Log
from vitmask.training.datamodule import ImageDataModule
from vitmask.training.loggers import UserLoggers
from vitmask.training.metrics import training_loss
from vitmask.training.module import ViTClassifier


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
        self.images = -(-TOKENS // tokens)
        self.seconds = 0.0
        self._last_step: int | None = None

    def run(self, step: int) -> None:
        if step == self._last_step:
            return
        started, self._last_step = time.perf_counter(), step
        module, batch = self.module, self.data.training.first_images(step, self.images)
        if (batch.labels == FILLER).any():
            return  # no image could be read, which the next step reports
        images, labels = self.data.on_device(batch)
        sites = probe(
            module.model,
            lambda: module(images),
            self.dtype,
            loss=lambda logits: training_loss(logits, labels, module.label_smoothing),
            compiler=module.compiler,
        )
        rows = [{"step": step, "sites": sites}]
        self.log.append(rows)
        self.loggers.send(rows)
        self.seconds += time.perf_counter() - started
