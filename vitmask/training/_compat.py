"""The private names of libraries that training uses. tests/training/test_compat.py tests each."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.loops import _FitLoop, _TrainingEpochLoop
from lightning.pytorch.trainer.connectors.logger_connector.result import _Metadata, _ResultMetric, _Sync
from lightning.pytorch.utilities import move_data_to_device
from timm.optim import muon
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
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


def epoch_sums(trainer: Trainer) -> dict[str, Any]:
    """What `self.log(on_epoch=True)` has added up so far in this epoch, as plain values on the CPU."""
    return {
        key: {
            "arguments": vars(metric.meta) | {"reduce_fx": metric.meta.reduce_fx.__name__, "_sync": None},
            "sync": {"_should": metric.meta.sync.should, "rank_zero_only": metric.meta.sync.rank_zero_only},
            "state": move_data_to_device(dict(_summing(metric).metric_state), "cpu"),
        }
        for key, metric in trainer.fit_loop.epoch_loop._results.items()
        if metric.meta.on_epoch and not metric.has_reset
    }


def restore_epoch_sums(trainer: Trainer, sums: dict[str, Any]) -> None:
    module = trainer.lightning_module
    trainer._logger_connector._first_loop_iter = False  # or the next `log` would start its sum anew
    for key, saved in sums.items():
        meta = _Metadata(**saved["arguments"])
        meta.sync = _Sync(trainer.strategy.reduce, **saved["sync"])
        metric: Any = _ResultMetric(meta, is_tensor=meta.metric_attribute is None)
        if not metric.is_tensor:  # one of torchmetrics, which the module holds unless its callback has gone
            if (own := dict(module.named_modules()).get(meta.metric_attribute)) is None:
                continue
            metric.value = own
        vars(_summing(metric)).update(move_data_to_device(saved["state"], module.device))
        metric._update_count = _summing(metric)._update_count = 1
        trainer.fit_loop.epoch_loop._results[key] = metric


def _summing(metric: Any) -> Any:
    return metric if metric.is_tensor else metric.value


def remove_hooks(ddp: DistributedDataParallel) -> None:
    """Stop it from averaging gradients now, and not only when it is collected."""
    ddp._remove_autograd_hooks()


def norms_of(tensors: list[Tensor]) -> Tensor:
    """Each tensor's norm, in one launch. A public `foreach` norm would replace this."""
    return torch.stack(torch._foreach_norm(tensors))


def skip_fused_steps(optimizer: Optimizer, skip: Tensor) -> None:
    """Make a fused optimiser skip its steps while `skip` is true, without reading it from the device.

    This is how GradScaler does it. A public argument of `step` would replace it.
    """
    vars(optimizer)["found_inf"] = skip.float()


@contextmanager
def muon_in_float32() -> Iterator[None]:
    """A block in which timm's Muon orthogonalises in float32. An argument for its dtype would replace it."""
    in_bf16 = muon.zeropower_via_newtonschulz
    vars(muon)["zeropower_via_newtonschulz"] = partial(in_bf16, dtype=torch.float32)
    try:
        yield
    finally:
        vars(muon)["zeropower_via_newtonschulz"] = in_bf16
