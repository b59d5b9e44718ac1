"""The private names of Lightning and torch that training uses. tests/training/test_compat.py tests each."""

from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.loops import _FitLoop, _TrainingEpochLoop
from torch import Tensor
from torch.optim import Optimizer

FitLoop = _FitLoop


class EpochLoop(_TrainingEpochLoop):
    """Lightning's loop over one epoch's batches, with public names for what a subclass has to change."""

    def should_validate(self) -> bool:
        """Whether a validation follows this batch."""
        raise NotImplementedError

    def set_logger_step(self, step: int) -> None:
        """Set the step under which loggers get the next `self.log`."""
        self._batches_that_stepped = step

    def _should_check_val_fx(self, data_fetcher: Any) -> bool:
        return self.should_validate()

    def _broadcast_sigterm_tensor(self) -> None:
        """Lightning's makes the host wait for the device on every batch."""


def leave_signals_alone(trainer: Trainer) -> None:
    """Lightning's own SIGTERM handler exits 0 without saving. A Trainer flag for it would replace this."""
    vars(trainer._signal_connector)["register_signal_handlers"] = lambda: None


def norms_of(tensors: list[Tensor]) -> Tensor:
    """Each tensor's norm, in one launch. A public `foreach` norm would replace this."""
    return torch.stack(torch._foreach_norm(tensors))


def skip_fused_steps(optimizer: Optimizer, skip: Tensor) -> None:
    """Make a fused optimiser skip its steps while `skip` is true, without reading it from the device.

    This is how GradScaler does it. A public argument of `step` would replace it.
    """
    vars(optimizer)["found_inf"] = skip.float()
