"""This package's uses of Lightning's and torch's private names. tests/test_compat.py has a test for each."""

from collections.abc import Callable
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.loops import _FitLoop, _TrainingEpochLoop
from torch import Tensor
from torch.optim import Optimizer


def norms_of(tensors: list[Tensor]) -> Tensor:
    """Each tensor's norm, in one launch. A public `foreach` norm would replace this."""
    return torch.stack(torch._foreach_norm(tensors))


def skip_fused_steps(optimizer: Optimizer, skip: Tensor) -> None:
    """Make a fused optimiser skip its steps while `skip` is true, without reading it from the device.

    This is how GradScaler does it. A public argument of `step` would replace it.
    """
    vars(optimizer)["found_inf"] = skip.float()


def leave_signals_alone(trainer: Trainer) -> None:
    """Lightning's own SIGTERM handler exits 0 without saving. A Trainer flag for it would replace this."""
    vars(trainer._signal_connector)["register_signal_handlers"] = lambda: None


def drive_by_step(
    trainer: Trainer,
    start: int,
    epoch_steps: int,
    after_step: Callable[[], None],
    validates: Callable[[], bool],
) -> None:
    """Make `fit` go on after `start` optimiser steps, call `after_step` after each, and ask when to validate.

    It goes on as if that step had just ended, so its validation and the end of its epoch are still to come.
    Lightning's own resume skips that validation, and counts in batches, which change with the accumulation.
    A public way to set the progress, and a hook after a step's logging, would replace this.
    """
    fit = _FitFromStep(trainer, trainer.min_epochs, trainer.max_epochs)
    fit.epoch_loop = loop = _EpochByStep(trainer, trainer.min_steps, trainer.max_steps)
    loop.after_step, loop.validates, loop.resuming = after_step, validates, start > 0
    loop._batches_that_stepped = max(start, 1)  # the step that loggers see; like ours, the first is 1
    trainer.fit_loop = fit
    if not start:
        return
    epoch, accumulate = (start - 1) // epoch_steps, trainer.accumulate_grad_batches
    for total_or_current, steps in (("total", start), ("current", start - epoch * epoch_steps)):
        epochs = getattr(fit.epoch_progress, total_or_current)
        epochs.ready = epochs.started = epoch + 1
        epochs.processed = epochs.completed = epoch
        batches = getattr(loop.batch_progress, total_or_current)
        batches.ready = batches.started = batches.processed = batches.completed = steps * accumulate
        updates = getattr(loop.automatic_optimization.optim_progress.optimizer.step, total_or_current)
        updates.ready = updates.completed = steps
    fit._restarting = fit._resuming_from_checkpoint = True


class _EpochByStep(_TrainingEpochLoop):
    after_step: Callable[[], None]
    validates: Callable[[], bool]
    resuming: bool

    @property
    def done(self) -> bool:
        return not self.resuming and not self._should_accumulate() and super().done

    def reset(self) -> None:
        if not self.resuming:
            super().reset()

    def advance(self, data_fetcher: Any) -> None:
        if self.resuming:
            self.resuming = False
            return
        super().advance(data_fetcher)
        if not self._should_accumulate():
            self.after_step()

    def _should_check_val_fx(self, data_fetcher: Any) -> bool:
        return self.trainer.enable_validation and not self._should_accumulate() and self.validates()

    def _broadcast_sigterm_tensor(self) -> None:
        """Lightning's makes the host wait for the device on every batch."""


class _FitFromStep(_FitLoop):
    epoch_loop: _EpochByStep

    @property
    def done(self) -> bool:
        return not self.epoch_loop.resuming and super().done
