"""The progress bar, and a line for each validation."""

from collections.abc import Callable
from typing import Any

from vitmask.terminal import say
from vitmask.training.callbacks.base import StepCallback
from vitmask.training.callbacks.recording import Recorder
from vitmask.training.callbacks.speed import Speedometer


class Display(StepCallback):
    def __init__(
        self, recorder: Recorder, speed: Speedometer, update_bar: Callable[[int, str], None]
    ) -> None:
        super().__init__(recorder.module)
        self.latest, self.speed, self.update_bar = recorder.latest, speed, update_bar

    def on_step_end(self, step: int) -> None:
        self.update_bar(step, f"{self._loss()}{self._speed()}")

    def on_validation_start(self, *hook: Any) -> None:
        self.update_bar(self.module.step, "validating")

    def on_validation_end(self, *hook: Any) -> None:
        total, row = f"{self.module.plan.steps:,}", self.latest
        averaged = f"  EMA top-1 {row['val/ema_top1']:.2f}%" if "val/ema_top1" in row else ""
        scores = f"val loss {row['val/loss']:.4f}  top-1 {row['val/top1']:.2f}%{averaged}"
        place = f"step {self.module.step:>{len(total)},}/{total}"
        say(f"{place}  {self._loss()}{scores}  {self._speed()}".rstrip())

    def _loss(self) -> str:
        return f"loss {self.latest['train/loss']:.4f}  " if "train/loss" in self.latest else ""

    def _speed(self) -> str:
        speed = self.speed.images_per_second
        return f"{speed:,.{0 if speed > 100 else 1}f} images/s" if speed else ""
