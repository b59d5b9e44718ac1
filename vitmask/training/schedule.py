"""A run's schedule: how long it is, and at which steps it validates, saves and probes.

A step number counts the optimiser steps done.
"""

import math
from dataclasses import dataclass

from vitmask.recording.recorder import MIN_PROBE_INTERVAL
from vitmask.settings import Settings, TrainerSettings

_STEPS_BETWEEN_GPU_READS = 20


@dataclass(frozen=True)
class Schedule:
    """The settings' epochs, shares and intervals, all turned into optimiser steps."""

    steps: int
    epoch_steps: int  # the whole number nearest to one pass over the images
    warmup_steps: int
    min_steps: int  # before which no callback can end the run
    validate_every: int
    validates_by_epoch: bool  # whether that interval starts anew with each epoch
    epochs_between_validations: int
    checkpoint_every: int | None
    probe_every: int | None
    read_every: int  # steps between the host's waits for the device

    @classmethod
    def of(cls, settings: Settings, training_images: int, *, on_gpu: bool = False) -> "Schedule":
        optim, trainer, epoch = settings.optim, settings.trainer, training_images / settings.data.batch_size
        if trainer.limit_train_batches is not None:
            epoch = max(1, _limited(max(1, round(epoch)), trainer.limit_train_batches))
        epoch_steps = max(1, round(epoch))
        steps = int(trainer.fast_dev_run) or trainer.max_steps or max(1, round(trainer.max_epochs * epoch))
        interval = trainer.val_check_interval
        if interval is None:
            by_epoch = trainer.check_val_every_n_epoch or trainer.limit_train_batches
            interval = 1.0 if by_epoch else max(trainer.min_val_interval, epoch_steps)
        probe_every = settings.probes.every_n_steps or max(MIN_PROBE_INTERVAL, steps // 100)
        return cls(
            steps=steps,
            epoch_steps=epoch_steps,
            warmup_steps=round(optim.warmup_epochs * epoch)
            if optim.warmup_steps is None
            else optim.warmup_steps,
            min_steps=max(trainer.min_steps or 0, (trainer.min_epochs or 0) * epoch_steps),
            validate_every=interval if isinstance(interval, int) else max(1, int(epoch_steps * interval)),
            validates_by_epoch=isinstance(interval, float),
            epochs_between_validations=trainer.check_val_every_n_epoch or 1,
            checkpoint_every=settings.checkpoint.every_n_steps,
            probe_every=probe_every if settings.probes.enabled else None,
            read_every=trainer.log_every_n_steps or (_STEPS_BETWEEN_GPU_READS if on_gpu else 1),
        )

    @property
    def epochs(self) -> int:
        return math.ceil(self.steps / self.epoch_steps)

    def validates_at(self, step: int) -> bool:
        epoch, steps_before = divmod(step - 1, self.epoch_steps)
        is_due = (steps_before + 1 if self.validates_by_epoch else step) % self.validate_every == 0
        return step == self.steps or (is_due and (epoch + 1) % self.epochs_between_validations == 0)

    def saves_at(self, step: int) -> bool:
        return self.validates_at(step) or bool(self.checkpoint_every and step % self.checkpoint_every == 0)

    def probes_at(self, step: int) -> bool:
        return self.probe_every is not None and (step % self.probe_every == 0 or step == self.steps)


def validation_images(trainer: TrainerSettings, images: int, batch_size: int) -> int:
    """How many of the validation images are scored. The number of ranks does not change it."""
    limit = int(trainer.fast_dev_run) or trainer.limit_val_batches
    if not limit:
        return images if limit is None else 0
    return min(images, max(1, _limited(math.ceil(images / batch_size), limit)) * batch_size)


def _limited(batches: int, limit: int | float) -> int:
    """As in Lightning, an integer is a count and a float is a share."""
    return min(batches, limit) if isinstance(limit, int) else int(batches * limit)
