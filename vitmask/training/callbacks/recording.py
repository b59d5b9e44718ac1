"""Bring results back from the devices, stop on a bad one, and write metrics.jsonl."""

import math
from statistics import fmean
from typing import Any

import torch

from vitmask.runs.directory import RunDirectory
from vitmask.runs.logs import Row
from vitmask.training.callbacks.base import StepCallback
from vitmask.training.callbacks.watches import GradientWatch, UnreadableWatch
from vitmask.training.classifier import scores_from
from vitmask.training.datamodule import ImageData
from vitmask.training.diagnosis import failed_step, failed_validation
from vitmask.training.module import ViTModule
from vitmask.training.ranks import Ranks

_STEPS_BETWEEN_GPU_READS = 20


class Recorder(StepCallback):
    def __init__(
        self, module: ViTModule, data: ImageData, ranks: Ranks, run: RunDirectory, unused: list[str]
    ) -> None:
        super().__init__(module)
        self.data, self.ranks, self.run = data, ranks, run
        default = _STEPS_BETWEEN_GPU_READS if ranks.device.type == "cuda" else 1
        self.every = module.settings.trainer.log_every_n_steps or default
        self.gradients = GradientWatch(list(module.trainable), unused, module.plan.steps)
        self.unreadable = UnreadableWatch(module, len(data.training.batches.split.labels), ranks, run)
        self.latest: Row = {}

    def on_step_end(self, step: int) -> None:
        if step % self.every == 0 or self.module.plan.saves_at(step) or self.module.plan.probes_at(step):
            self.flush()

    def flush(self) -> None:
        """Every rank calls this at the same step."""
        results, self.module.results = self.module.results, []
        if not results:
            return
        numbers = torch.stack([result.numbers for result in results]).cpu()
        everyone = self.ranks.gather((numbers[:, 0].tolist(), self.unreadable.news()))
        losses = [fmean(by_rank) for by_rank in zip(*(losses for losses, _ in everyone), strict=True)]
        rows: list[Row] = []
        for result, loss, (norm, scale) in zip(results, losses, numbers[:, 1:3].tolist(), strict=True):
            rows.append(
                {"step": result.step, "train/loss": loss, "train/lr": result.lr, "train/grad_norm": norm}
            )
            if self.module.scaler is not None:
                rows[-1]["train/loss_scale"] = scale
            # While the loss is scaled up, an overflow is the scaler finding its level, and it skips the step.
            if not math.isfinite(loss) or (not math.isfinite(norm) and scale <= 1):
                self._write(rows)
                what = "gradient" if math.isfinite(loss) else "loss"
                raise failed_step(self.module, self.data.training, self.ranks, result.step, what)
        self._write(rows)
        self.unreadable.note([news for _, news in everyone])
        if self.ranks.is_main:
            self.gradients.note(numbers[:, 3:].numpy())

    def on_validation_end(self, *hook: Any) -> None:
        row: Row = {"step": self.module.step}
        for prefix, sums in self.module.validation_sums.items():
            row |= scores_from(self.ranks.gather(sums.tolist()), prefix)
        if not math.isfinite(row["val/loss"]):
            raise failed_validation(
                self.module.classifier, self.data.validation, self.ranks, self.module.step
            )
        self._write([row])

    def _write(self, rows: list[Row]) -> None:
        self.latest |= rows[-1]
        if self.ranks.is_main:
            self.run.metrics.append(rows)
