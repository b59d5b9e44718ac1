"""`RunCallback`: everything that a run does between its optimiser steps, in one place and in order."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from vitmask.distributed.ranks import Ranks
from vitmask.distributed.signals import StopSignals
from vitmask.errors import Interrupted, NonFiniteError
from vitmask.numerics.nan_trace import non_finite_weights
from vitmask.training.callbacks.checkpoints import CheckpointFiles
from vitmask.training.callbacks.metrics import MetricsWriter
from vitmask.training.callbacks.probes import Prober
from vitmask.training.callbacks.progress import step_note, validation_line
from vitmask.training.callbacks.speed import STEPS_PER_ROW, Speedometer
from vitmask.training.module import ViTClassifier
from vitmask.training.schedule import Schedule
from vitmask.training.state import State, callback_state, restore_callbacks, training_state


@dataclass(eq=False)
class RunCallback(Checkpoint):
    """As a Checkpoint, Lightning calls it after the user's callbacks, so it sees all that they did."""

    module: ViTClassifier
    schedule: Schedule
    ranks: Ranks
    signals: StopSignals
    metrics: MetricsWriter
    read_every: int  # steps between the host's waits for the device
    checkpoints: CheckpointFiles | None  # None under fast_dev_run
    prober: Prober
    speed: Speedometer
    about: dict[str, Any]  # for every checkpoint
    resumed: State  # the checkpoint's "callbacks" and "stop_requested"
    saved_step: int | None  # that of last.ckpt
    update_bar: Callable[[int, str], None] = lambda step, note: None
    validated_step: int | None = None
    stop_requested: bool = False

    @property
    def trainer(self) -> Trainer:
        return self.module.trainer

    def after_step(self) -> None:
        """Called after each optimiser step, once the other callbacks have logged."""
        step, schedule = self.trainer.global_step, self.schedule
        signum = self._agree_on_stopping()
        saves = bool(signum) or self.trainer.should_stop or schedule.saves_at(step)
        self.metrics.end_step(step)
        if reads := saves or schedule.probes_at(step) or step % self.read_every == 0:
            self.metrics.flush()  # which raises if a step went wrong, so that only good states are saved
        if saves:
            self._save()
        if signum:
            raise Interrupted(signum)
        if self.ranks.is_main:
            if schedule.probes_at(step):
                self.prober.run(step)
            if reads and (step - self.speed.first_step >= STEPS_PER_ROW or self.validates()):
                self.speed.write_row(step)
            self.update_bar(step, step_note(self.metrics.latest, self.speed.images_per_second))
            self.speed.start_waiting()

    def validates(self) -> bool:
        """Whether a validation follows the step that has just ended."""
        return self.trainer.should_stop or self.schedule.validates_at(self.trainer.global_step)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit" and self.resumed.get("callbacks") is not None:
            restore_callbacks(trainer, self.resumed["callbacks"])

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        step = trainer.global_step
        self.stop_requested = self.resumed.get("stop_requested", False)
        self._agree_on_stopping()
        if step:  # under from_run, so that this run can resume without the one that it started from
            self._save()
        if self.ranks.is_main and self.schedule.probes_at(step):
            self.prober.run(step)
        self.speed.restart(step)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.metrics.between_steps(trainer.global_step)

    def on_before_backward(self, *hook: Any) -> None:
        self.ranks.watchdog.advance()

    def on_train_batch_end(self, *hook: Any) -> None:
        self.speed.start_waiting()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.update_bar(trainer.global_step, "validating")

    def on_validation_batch_end(self, *hook: Any) -> None:
        (signum,) = self.ranks.largest(self.signals.received)
        if signum:
            raise Interrupted(signum)  # saved just before, and resuming repeats the validation

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.sanity_checking:
            return
        self.validated_step = step = trainer.global_step
        self.metrics.end_validation(step)
        self.ranks.say(
            validation_line(self.metrics.latest, self.schedule.steps, self.speed.images_per_second)
        )
        if self.ranks.is_main and self.checkpoints:
            self.checkpoints.keep_if_best(self.metrics.latest)
        self._agree_on_stopping()
        self.speed.restart(step)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._agree_on_stopping()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """A callback may have ended the run at a step at which nothing was due."""
        self.metrics.between_steps(trainer.global_step)
        self.metrics.flush()
        self._save()
        if self.ranks.is_main and self.schedule.probe_every:
            self.prober.run(trainer.global_step)

    def _agree_on_stopping(self) -> int:
        """A signal or a callback's `should_stop` may reach one rank only, and all must stop at the same step.

        Returns the signal, or 0.
        """
        trainer = self.trainer
        signum, requested = self.ranks.largest(
            self.signals.received, self.stop_requested or trainer.should_stop
        )
        self.stop_requested = bool(requested)
        trainer.should_stop = self.stop_requested and trainer.global_step >= self.schedule.min_steps
        return signum

    def _save(self) -> None:
        step = self.trainer.global_step
        if origin := non_finite_weights(self.module.model):
            raise NonFiniteError(f"Step {step} went wrong. {origin.explanation}", step, origin.module)
        if self.checkpoints is None or step == self.saved_step:
            return
        callbacks = callback_state(self.trainer)  # on every rank, since a callback may gather its state
        with self.ranks.watchdog.saving():
            if self.ranks.is_main:
                state = training_state(self.trainer, self.module) | {"vitmask": self.about}
                state |= {"callbacks": callbacks, "stop_requested": self.stop_requested}
                self.checkpoints.save(state | {"unreadable": self.metrics.unreadable.known})
            self.saved_step = step
            self.ranks.barrier()  # no rank may exit, and have the others killed, before the file is whole
