"""`MetricsWriter`: brings results back from the devices, stops on a bad one, and writes metrics.jsonl."""

import math
from collections import defaultdict
from statistics import fmean

import torch

from vitmask.distributed.ranks import Ranks
from vitmask.runs.logs import Log, Row
from vitmask.training.callbacks.health import GradientWatch, UnreadableWatch
from vitmask.training.datamodule import ImageDataModule
from vitmask.training.diagnosis import failed_step, failed_validation
from vitmask.training.loggers import RunLogger, UserLoggers
from vitmask.training.module import StepResult, ViTClassifier

# Readers of the log tell a step's row and a validation's by these, so nothing else may log them.
_OUR_KEYS = ("train/loss", "val/loss", "val/top1")


class MetricsWriter:
    """Every rank makes the same calls at the same steps, and the main rank writes."""

    def __init__(
        self,
        module: ViTClassifier,
        data: ImageDataModule,
        ranks: Ranks,
        log: Log,
        logged: RunLogger,
        loggers: UserLoggers,
        gradients: GradientWatch,
        unreadable: UnreadableWatch,
    ) -> None:
        self.module, self.data, self.ranks, self.log = module, data, ranks, log
        self.logged, self.loggers, self.gradients, self.unreadable = logged, loggers, gradients, unreadable
        self.latest: Row = {}
        self.unread: list[StepResult] = []
        self._logged_in_step: dict[int, Row] = defaultdict(dict)
        self._logged_after_step: list[Row] = []
        self._refused: set[str] = set()
        module.step_listener = self.unread.append

    def end_step(self, step: int) -> None:
        self._logged_in_step[step] |= self._take_logged()

    def between_steps(self, step: int) -> None:
        """What was logged outside a step or a validation, as at the end of an epoch, gets its own row."""
        if logged := self._take_logged():
            self._logged_after_step.append({"step": step, **logged})

    def flush(self) -> None:
        """Wait for the device, and write the steps so far. Raises NonFiniteError if one went wrong."""
        results = self.unread.copy()
        self.unread.clear()
        if not results:
            self._write([])
            return
        numbers = torch.stack([result.numbers for result in results]).cpu()
        everyone = self.ranks.gather((numbers[:, 0].tolist(), self.unreadable.news()))
        losses = [fmean(by_rank) for by_rank in zip(*(losses for losses, _ in everyone), strict=True)]
        rows: list[Row] = []
        for result, loss, (norm, scale) in zip(results, losses, numbers[:, 1:3].tolist(), strict=True):
            rows.append(
                {"step": result.step, "train/loss": loss, "train/lr": result.lr, "train/grad_norm": norm}
            )
            if self.module.trainer.scaler is not None:
                rows[-1]["train/loss_scale"] = scale
            # While the loss is scaled up, an overflow is the scaler finding its level, and it skips the step.
            if not math.isfinite(loss) or (not math.isfinite(norm) and scale <= 1):
                self._write(rows)
                what = "gradient" if math.isfinite(loss) else "loss"
                raise failed_step(self.module, self.data, self.ranks, result.step, what)
        self._write(rows)
        self.unreadable.note([news for _, news in everyone])
        if self.ranks.is_main:
            self.gradients.note(numbers[:, 3:].numpy())

    def end_validation(self, step: int) -> None:
        if not math.isfinite(self.module.scores["val/loss"]):
            raise failed_validation(self.module, self.data, self.ranks, step)
        self.end_step(step)
        self._write([{"step": step, **self.module.scores}])

    def _take_logged(self) -> Row:
        logged = self.logged.take()
        for key in set(_OUR_KEYS) & logged.keys() - self._refused:
            self._refused.add(key)
            self.ranks.warn(f"metrics.jsonl keeps vitmask's own {key}. Log yours under another name.")
        return {key: value for key, value in logged.items() if key not in _OUR_KEYS}

    def _write(self, own: list[Row]) -> None:
        rows = [{**row, **self._logged_in_step.pop(row["step"], {}), **row} for row in own]
        rows = sorted([*rows, *self._logged_after_step], key=lambda row: row["step"])
        self._logged_after_step = []
        for row in rows:
            self.latest |= row
        if self.ranks.is_main and rows:
            self.log.append(rows)
            self.loggers.send(own)  # Lightning has given them the rest
