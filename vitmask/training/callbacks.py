"""`Watch`: `vitmask.watch` as a callback, for a LightningModule of your own."""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from lightning import Callback, LightningModule, Trainer
from torch import Tensor

from vitmask.errors import ConfigError
from vitmask.recording.watch import WatchedRun, watch
from vitmask.terminal import some_of


class Watch(Callback):
    """Probes the module's attention while it trains, and writes a run that `vitmask compare` reads.

    It records the loss that `training_step` returns, and after each validation all that was logged under a
    name that starts with `val/` or `val_`.

    Args:
        directory: Where the run is written.
        accuracy: The name under which you log top-1 as a fraction, if you log no `val/top1` in percent.
        **options: Those of `vitmask.watch`, such as `name` and `seed`.
    """

    def __init__(
        self, directory: str | os.PathLike[str], *, accuracy: str | None = None, **options: Any
    ) -> None:
        self.directory, self.accuracy, self.options = directory, accuracy, options
        self.run: WatchedRun | None = None
        self._losses: list[Tensor] = []
        self._step, self._stack = 0, ExitStack()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._step = trainer.global_step
        options: dict[str, Any] = {"resume": self._step > 0} | self.options
        self.run = watch(pl_module, self.directory, **options)
        self.run.step = self._step
        # `training_step` may call the module itself, or the network that it holds.
        by_size = sorted(pl_module.children(), key=lambda child: -sum(p.numel() for p in child.parameters()))
        self._stack.enter_context(self.run.recording(*by_size[:1], pl_module))

    def on_before_optimizer_step(self, trainer: Trainer, *hook: Any) -> None:
        if self.run is not None:
            self.run.before_optimizer_step(may_overflow=trainer.scaler is not None)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *batch: Any
    ) -> None:
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if isinstance(loss, Tensor):
            self._losses.append(loss.detach() * trainer.accumulate_grad_batches)  # Lightning has divided it
        if self.run is not None and trainer.global_step != self._step:
            losses, self._losses, self._step = self._losses, [], trainer.global_step
            self.run.log({"train/loss": sum(losses) / len(losses)} if losses else {}, self._step)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.run is None or trainer.sanity_checking:
            return
        logged = {name: value for name, value in trainer.callback_metrics.items() if value.numel() == 1}
        scores = {f"val/{name[4:]}": value for name, value in logged.items() if name[:4] in ("val/", "val_")}
        if self.accuracy is not None:
            if self.accuracy not in logged:
                raise ConfigError(f"Nothing logs accuracy={self.accuracy!r}. Choose from: {some_of(logged)}.")
            if (share := float(logged[self.accuracy])) > 1:
                raise ConfigError(
                    f"accuracy={self.accuracy!r} is {share:g}, and must be a fraction. Log a percentage as "
                    "val/top1, and leave `accuracy` out."
                )
            scores["val/top1"] = 100 * logged[self.accuracy]
        self.run.log(scores, trainer.global_step)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.run = None
        self._stack.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.run = None
        self._stack.__exit__(type(exception), exception, exception.__traceback__)
