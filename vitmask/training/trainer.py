"""The Lightning Trainer of a run, and the user's callbacks for it."""

import logging
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, Trainer
from lightning.pytorch import callbacks as stock
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from vitmask.distributed.ranks import Ranks
from vitmask.errors import ConfigError
from vitmask.settings import TrainerSettings
from vitmask.targets import Instantiate
from vitmask.training._compat import leave_signals_alone
from vitmask.training.ddp import AlreadyLaunched, RepeatableDDP
from vitmask.training.schedule import Schedule

_AS_GIVEN = {
    "accumulate_grad_batches",
    "benchmark",
    "detect_anomaly",
    "deterministic",
    "enable_model_summary",
    "max_time",
    "num_sanity_val_steps",
    "sync_batchnorm",
}
_REFUSED_CALLBACKS = {
    stock.BatchSizeFinder: "the batch size is part of the recipe. Set trainer.accumulate_grad_batches",
    stock.GradientAccumulationScheduler: "accumulation splits data.batch_size, and does not multiply it",
    stock.LearningRateFinder: "it rewinds the loop. Sweep the rate with -m optim.lr=...",
    stock.StochasticWeightAveraging: "it needs to own the learning rate. Set optim.ema_decay",
    stock.WeightAveraging: "the weights that it scores would not be those saved. Set optim.ema_decay",
}
# Lightning's advice on choices that are made on purpose here, by how each message starts.
_EXPECTED_WARNINGS = (
    "GPU available but not used",  # trainer.accelerator=cpu
    r"Found \d+ module\(s\) in eval mode",  # the averaged weights
    "When using `Trainer\\(accumulate_grad_batches != 1\\)` and overriding",  # optimizer_step expects it
    "The `srun` command is available",  # a job may have one task
    r"`isinstance\(treespec, LeafSpec\)` is deprecated",  # Lightning's own use of torch
)
_EXPECTED_NOTICES = (
    "GPU available:",
    "TPU available:",
    "HPU available:",
    "LOCAL_RANK:",
    "💡 Tip:",
    "`Trainer.fit` stopped",
    "You are using a CUDA device",
)


def build_callbacks(configs: Mapping[str, Any], instantiate: Instantiate) -> list[Callback]:
    """The callbacks that the config names. Those that would make the run's record untrue are refused."""
    callbacks = {name: instantiate(config, f"callbacks.{name}") for name, config in configs.items()}
    for name, callback in callbacks.items():
        if not isinstance(callback, Callback):
            raise ConfigError(
                f"callbacks.{name} is a {type(callback).__name__}. Derive it from lightning.Callback, which "
                "is not the class of that name in pytorch_lightning."
            )
        for kind, reason in _REFUSED_CALLBACKS.items():
            if isinstance(callback, kind):
                raise ConfigError(f"callbacks.{name} cannot be honoured: {reason}.")
    return list(callbacks.values())


def build_trainer(
    settings: TrainerSettings,
    schedule: Schedule,
    ranks: Ranks,
    directory: Path,
    *,
    callbacks: list[Callback],
    loggers: list[Logger],
    instantiate: Instantiate,
    has_unused: bool,
    buffers_change: bool,
) -> Trainer:
    """A Trainer that leaves launching and signals to us. `has_unused` is for parameters with no gradient."""
    _silence_expected_messages()
    hardware = ranks.hardware
    if torch.backends.mps.is_available() and settings.accelerator == "auto":
        ranks.say("This Mac's GPU is not used. To try it, add trainer.accelerator=mps.")
    plugins: list[Any] = [AlreadyLaunched(ranks)]
    if hardware.precision != "32":
        # Given only the name, Lightning would run 16-mixed as bf16 on a CPU.
        scaler = torch.GradScaler(ranks.device.type) if hardware.precision == "16-mixed" else None
        plugins.append(MixedPrecision(hardware.precision, ranks.device.type, scaler))  # type: ignore[arg-type]
    has_unused |= settings.strategy == "ddp_find_unused_parameters_true"
    ddp = RepeatableDDP(
        buffers_change=buffers_change, find_unused_parameters=has_unused, gradient_as_bucket_view=True
    )
    profiler = settings.profiler
    try:
        trainer: Any = Trainer(
            accelerator=ranks.device.type,
            devices=list(hardware.gpus) or hardware.per_node,
            num_nodes=hardware.nodes,
            strategy=ddp if ranks.world > 1 else "auto",
            plugins=plugins,
            callbacks=callbacks,
            logger=loggers,
            profiler=instantiate(profiler, "trainer.profiler") if isinstance(profiler, dict) else profiler,
            default_root_dir=directory,
            max_epochs=schedule.epochs,
            max_steps=schedule.steps,
            val_check_interval=schedule.validate_every * settings.accumulate_grad_batches,
            check_val_every_n_epoch=None,
            limit_val_batches=0 if settings.limit_val_batches == 0 else None,
            log_every_n_steps=1,
            inference_mode=False,
            enable_progress_bar=any(isinstance(callback, stock.ProgressBar) for callback in callbacks),
            **settings.model_dump(include=_AS_GIVEN),
        )
    except (MisconfigurationException, RuntimeError, ValueError) as error:
        raise ConfigError(f"Lightning refuses the trainer's settings or callbacks: {error}") from error
    # Only for callbacks to see: the schedule has its limits.
    trainer.fast_dev_run = int(settings.fast_dev_run)
    leave_signals_alone(trainer)
    return trainer


def _silence_expected_messages() -> None:
    for start in _EXPECTED_WARNINGS:
        warnings.filterwarnings("ignore", start, module=r"lightning\.")
    for name in ("utilities.rank_zero", "accelerators.cuda"):
        logging.getLogger(f"lightning.pytorch.{name}").addFilter(_is_news)


def _is_news(record: logging.LogRecord) -> bool:
    return not record.getMessage().startswith(_EXPECTED_NOTICES)
