"""Lightning's hooks fire for each accumulated batch. Ours fire for each optimiser step."""

from typing import Any

from lightning import Callback

from vitmask.training.module import ViTModule


class StepCallback(Callback):
    def __init__(self, module: ViTModule) -> None:
        self.module = module
        self._seen = module.step

    def on_train_batch_end(self, *hook: Any) -> None:
        if self.module.step != self._seen:
            self._seen = self.module.step
            self.on_step_end(self.module.step)

    def on_step_end(self, step: int) -> None:
        raise NotImplementedError
