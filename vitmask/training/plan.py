"""What happens at which step. A step number counts the optimiser steps done."""

import math
from dataclasses import dataclass

from vitmask.settings import Settings

_MIN_INTERVAL = 50


@dataclass(frozen=True)
class Plan:
    steps: int
    warmup: int
    lr: float
    min_lr: float
    validate_every: int
    checkpoint_every: int | None
    probe_every: int | None

    @classmethod
    def of(cls, settings: Settings, training_images: int) -> "Plan":
        optim, trainer, epoch = settings.optim, settings.trainer, training_images / settings.data.batch_size
        steps = trainer.max_steps or max(1, round(trainer.max_epochs * epoch))
        probe_every = settings.probes.every_n_steps or max(_MIN_INTERVAL, steps // 100)
        return cls(
            steps=steps,
            warmup=round(optim.warmup_epochs * epoch) if optim.warmup_steps is None else optim.warmup_steps,
            lr=optim.lr,
            min_lr=optim.min_lr,
            validate_every=trainer.val_check_interval or max(_MIN_INTERVAL, round(epoch)),
            checkpoint_every=settings.checkpoint.every_n_steps,
            probe_every=probe_every if settings.probes.enabled else None,
        )

    def lr_after(self, step: int) -> float:
        """A linear warm-up, then a cosine."""
        if step < self.warmup:
            return self.lr * (step + 1) / self.warmup
        progress = (step - self.warmup) / max(1, self.steps - self.warmup)
        return self.min_lr + (self.lr - self.min_lr) * (1 + math.cos(math.pi * progress)) / 2

    def next_validation(self, step: int) -> int:
        return min(self.steps, (step // self.validate_every + 1) * self.validate_every)

    def validates_at(self, step: int) -> bool:
        return step > 0 and self.next_validation(step - 1) == step

    def saves_at(self, step: int) -> bool:
        return self.validates_at(step) or bool(self.checkpoint_every and step % self.checkpoint_every == 0)

    def probes_at(self, step: int) -> bool:
        return self.probe_every is not None and (step % self.probe_every == 0 or step == self.steps)
