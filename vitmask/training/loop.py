"""The training loop of `vitmask train`. On Lightning, it comes to this:

    for step in range(start + 1, schedule.steps + 1):
        for batch in the step's accumulated batches:
            ViTClassifier.training_step, then backward        module.py
        ViTClassifier.on_before_optimizer_step and optimizer_step
        the user's callbacks
        RunCallback.after_step                                log, save, stop, probe
        if schedule.validates_at(step):
            ViTClassifier.validation_step for each batch
            RunCallback.on_validation_end                     log, keep the best checkpoint

A resumed run enters just after `after_step`, so the validation of its first step is still to come.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from vitmask.data.batches import FILLER
from vitmask.distributed.ranks import Ranks
from vitmask.distributed.signals import StopSignals
from vitmask.errors import Interrupted
from vitmask.numerics.nan_trace import non_finite_weights
from vitmask.recording.diagnosis import non_finite_error
from vitmask.recording.recorder import Recorder
from vitmask.recording.replay import Replay
from vitmask.runs.logs import Row
from vitmask.training._compat import EpochLoop, FitLoop, epoch_sums, restore_epoch_sums
from vitmask.training.checkpoints import Checkpoints, State, callback_state, restore_callbacks
from vitmask.training.datamodule import ImageDataModule
from vitmask.training.loggers import RunLogger
from vitmask.training.module import StepResult, ViTClassifier
from vitmask.training.monitors import GradientMonitor, UnreadableMonitor
from vitmask.training.schedule import Schedule


@dataclass(eq=False)
class RunCallback(Checkpoint):
    """All that a run does between its optimiser steps. Every rank makes the same calls at the same steps.

    As a Checkpoint, it is called after the user's callbacks, and so sees all that they did.
    """

    module: ViTClassifier
    data: ImageDataModule
    schedule: Schedule
    ranks: Ranks
    signals: StopSignals
    recorder: Recorder
    logger: RunLogger
    checkpoints: Checkpoints | None  # None under fast_dev_run
    gradients: GradientMonitor
    unreadable: UnreadableMonitor
    probe_images: int
    resumed: State  # the checkpoint's "callbacks", "logged" and "stop_requested"
    update_bar: Callable[[int, str], None] = lambda step, note: None
    stop_requested: bool = False
    probed_step: int | None = None
    latest: Row = field(default_factory=dict)  # the last value of every metric
    rows: list[Row] = field(default_factory=list)  # not yet logged, since their steps' results are unread
    unread: list[tuple[Row, StepResult]] = field(default_factory=list)

    @property
    def trainer(self) -> Trainer:
        return self.module.trainer

    def after_step(self) -> None:
        """What follows each optimiser step, once the user's callbacks have logged."""
        step, schedule, speed = self.trainer.global_step, self.schedule, self.recorder.speed
        self.rows.append({"step": step, **self.logger.take()})
        self.unread.append((self.rows[-1], self.module.step_result))
        signum = self._agree_on_stopping()
        saves = bool(signum) or self.trainer.should_stop or schedule.saves_at(step)
        if reads := saves or schedule.probes_at(step) or step % schedule.read_every == 0:
            self._read_results()  # which raises if a step went wrong, so that only good states are saved
        if saves:
            self._save()
        if signum:
            raise Interrupted(signum)
        if schedule.probes_at(step):
            self._probe()
        if reads and (speed.is_due(step) or self.validates()):
            self.recorder.log_speed(step, (step - speed.first_step) * self.data.settings.batch_size)
        self.update_bar(step, self._progress())
        speed.start_waiting()

    def validates(self) -> bool:
        """Whether a validation follows the step that has just ended."""
        return self.trainer.should_stop or self.schedule.validates_at(self.trainer.global_step)

    # Lightning's hooks, in the order of a run.

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit" and self.resumed.get("callbacks") is not None:
            restore_callbacks(trainer, self.resumed["callbacks"])

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.stop_requested = self.resumed.get("stop_requested", False)
        if by_rank := self.resumed.get("logged"):
            self.latest, metrics, sums = by_rank[self.ranks.rank % len(by_rank)]
            trainer.callback_metrics.update(
                {name: value.to(pl_module.device) for name, value in metrics.items()}
            )
            restore_epoch_sums(trainer, sums)
        self._agree_on_stopping()
        if trainer.global_step:  # under from_run, so that this run can resume without its parent
            self._save()
        if self.schedule.probes_at(trainer.global_step):
            self._probe()
        self.recorder.speed.restart(trainer.global_step)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._take_logged_between_steps()

    def on_before_backward(self, *hook: Any) -> None:
        self.ranks.watchdog.advance()

    def on_train_batch_end(self, *hook: Any) -> None:
        self.recorder.speed.start_waiting()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.update_bar(trainer.global_step, "validating")

    def on_validation_batch_end(self, *hook: Any) -> None:
        (signum,) = self.ranks.largest(self.signals.received)
        if signum:
            raise Interrupted(signum)  # saved just before, and resuming repeats the validation

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.sanity_checking:
            return
        step, scores, total = trainer.global_step, self.module.scores, f"{self.schedule.steps:,}"
        if not math.isfinite(scores["val/loss"]):
            replays = validation_replays(self.module, self.data, self.ranks.hardware.dtype)
            raise self.recorder.diagnose("validation loss", step, replays, self.ranks.gather)
        self.rows.append({"step": step, **self.logger.take(), **scores})
        self._log_rows()
        self.ranks.say(f"step {step:>{len(total)},}/{total}  {self._progress(scores)}")
        if self.ranks.is_main and self.checkpoints:
            self.checkpoints.keep_if_best(self.latest)
        self._agree_on_stopping()
        self.recorder.speed.restart(step)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._agree_on_stopping()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # A callback may have ended the run at a step at which nothing was due.
        self._take_logged_between_steps()
        self._read_results()
        self._save()
        if self.schedule.probe_every:
            self._probe()

    def _agree_on_stopping(self) -> int:
        """Stop every rank at the step at which one has a signal or `should_stop`. Returns the signal or 0."""
        trainer = self.trainer
        wishes = self.signals.received, self.stop_requested or trainer.should_stop
        signum, requested = self.ranks.largest(*wishes)
        self.stop_requested = bool(requested)
        trainer.should_stop = self.stop_requested and trainer.global_step >= self.schedule.min_steps
        return signum

    def _read_results(self) -> None:
        """Wait for the device, and log the steps since the last reading. Raises if one was not finite."""
        unread, self.unread = self.unread, []
        if not unread:
            self._log_rows()
            return
        own_losses, numbers = _on_host([result for _, result in unread])
        by_rank = self.ranks.gather((own_losses, self.unreadable.news()))
        for index, (row, result) in enumerate(unread):
            row |= _mean_over_ranks([losses[index] for losses, _ in by_rank])
            loss, (norm, scale) = row["train/loss"], numbers[index, :2].tolist()
            row |= {"train/lr": result.lr, "train/grad_norm": norm}
            row |= {"train/loss_scale": scale} if self.trainer.scaler else {}
            # While the loss is scaled up, an overflow is the scaler finding its level, and it skips the step.
            if not math.isfinite(loss) or (not math.isfinite(norm) and scale <= 1):
                step, what = row["step"], "gradient" if math.isfinite(loss) else "loss"
                self.recorder.log([earlier for earlier in self.rows if earlier["step"] <= step])
                raise self.recorder.diagnose(what, step, self._replays(step), self.ranks.gather)
        self._log_rows()
        self.unreadable.note({name: reason for _, news in by_rank for name, reason in news.items()})
        if self.ranks.is_main:
            self.gradients.note(numbers[:, 2:].numpy())

    def _take_logged_between_steps(self) -> None:
        """Give a row of its own to what was logged outside any step or validation, as at an epoch's end."""
        if logged := self.logger.take():
            self.rows.append({"step": self.trainer.global_step, **logged})

    def _log_rows(self) -> None:
        rows, self.rows = self.rows, []
        self.recorder.log(rows)
        for row in rows:
            self.latest |= row

    def _save(self) -> None:
        step = self.trainer.global_step
        if origin := non_finite_weights(self.module.model):
            raise non_finite_error("model", step, origin)
        if self.checkpoints is None or step == self.checkpoints.saved_step:
            return
        with self.ranks.watchdog.saving():
            callbacks = callback_state(self.trainer)  # on every rank, since a callback may gather its state
            metrics = {name: value.cpu() for name, value in self.trainer.callback_metrics.items()}
            logged = self.ranks.gather((self.latest, metrics, epoch_sums(self.trainer)))
            self.checkpoints.save(
                self.module,
                callbacks=callbacks,
                logged=logged,
                stop_requested=self.stop_requested,
                unreadable=self.unreadable.known,
            )
            self.ranks.barrier()  # no rank may exit, and have the others killed, before the file is whole

    def _probe(self) -> None:
        step = self.trainer.global_step
        if self.ranks.is_main and step != self.probed_step:
            self.probed_step, batch = step, self.data.training.first_images(step, self.probe_images)
            if not (batch.labels == FILLER).any():  # else no image could be read, which the next step reports
                replay = self.module.replay(self.data.on_device(batch), self.ranks.hardware.dtype)
                self.recorder.probe(step, replay)

    def _replays(self, step: int) -> Iterator[Replay]:
        """This rank's passes of a step, each with its own dropout. The weights have stood still since."""
        batches = self.data.training
        self.module.set_progress(step - 1, self.schedule.steps)
        for part in range(batches.accumulate):
            batch = self.data.on_device(batches[(step - 1) * batches.accumulate + part])
            self.module.seed_dropout(step - 1, part)
            yield replace(self.module.replay(batch, self.ranks.hardware.dtype), repeats_dropout=True)

    def _progress(self, scores: Row | None = None) -> str:
        """The loss, a validation's scores and the speed, for the terminal."""
        parts = [f"loss {self.latest['train/loss']:.4f}"] if "train/loss" in self.latest else []
        if scores:
            parts += [f"val loss {scores['val/loss']:.4f}", f"top-1 {scores['val/top1']:.2f}%"]
            parts += [f"EMA top-1 {scores['val/ema_top1']:.2f}%"] if "val/ema_top1" in scores else []
        if speed := self.recorder.speed.images_per_second:
            parts.append(f"{speed:,.{0 if speed > 100 else 1}f} images/s")
        return "  ".join(parts)


def _on_host(results: list[StepResult]) -> tuple[list[Row], torch.Tensor]:
    """Each step's losses by name, and a row of its other numbers, in one copy from the device."""
    joined = torch.cat([result.numbers for result in results]).cpu()
    losses, others = [], []
    for result, numbers in zip(results, joined.split([len(each.numbers) for each in results]), strict=True):
        count = len(result.loss_names)
        losses.append(dict(zip(result.loss_names, numbers[:count].tolist(), strict=True)))
        others.append(numbers[count:])
    return losses, torch.stack(others)


def _mean_over_ranks(by_rank: list[Row]) -> Row:
    """Each loss's mean. A rank that lacks one counts as zero."""
    return {name: fmean(other.get(name, 0.0) for other in by_rank) for losses in by_rank for name in losses}


def validation_replays(module: ViTClassifier, data: ImageDataModule, dtype: torch.dtype) -> Iterator[Replay]:
    """This rank's validation passes, which have no backward pass."""
    for number in range(len(data.validation)):
        replay = module.replay(data.on_device(data.validation[number]), dtype)
        yield replace(replay, forward=torch.no_grad()(module.forward))


class StepLoop(EpochLoop):
    """Lightning's loop over an epoch, counted in optimiser steps.

    It adds what no public hook gives: a call once a step's logging is done, validation by our schedule, and
    a resume that repeats the validation of its step, also with another accumulation.
    """

    def __init__(
        self, trainer: Trainer, after_step: Callable[[], None], validates: Callable[[], bool]
    ) -> None:
        super().__init__(trainer, trainer.min_steps, trainer.max_steps)
        self.after_step, self.validates, self.resumes = after_step, validates, False

    @property
    def step_has_ended(self) -> bool:
        return self.batch_progress.current.ready % self.trainer.accumulate_grad_batches == 0

    @property
    def done(self) -> bool:
        return not self.resumes and self.step_has_ended and super().done

    def reset(self) -> None:
        if not self.resumes:
            super().reset()

    def advance(self, data_fetcher: Any) -> None:
        if self.resumes:  # the step is done already, and Lightning goes on to its validation
            self.resumes = False
            return
        super().advance(data_fetcher)
        if self.step_has_ended:
            self.after_step()

    def should_validate(self) -> bool:
        return self.trainer.enable_validation and self.step_has_ended and self.validates()


class ResumableFitLoop(FitLoop):
    """Lightning's loop over epochs, starting as if the optimiser step `start` had just ended."""

    epoch_loop: StepLoop

    def __init__(self, steps: StepLoop, start: int, epoch_steps: int) -> None:
        trainer = steps.trainer
        super().__init__(trainer, trainer.min_epochs, trainer.max_epochs)
        self.epoch_loop, steps.resumes = steps, start > 0
        steps.set_logger_step(max(start, 1))  # like ours, the first is 1
        if start:
            epoch = (start - 1) // epoch_steps
            self.epoch_progress.increment_by(epoch)
            self.epoch_progress.increment_ready()
            self.epoch_progress.increment_started()
            batches, updates = (
                steps.batch_progress,
                steps.automatic_optimization.optim_progress.optimizer.step,
            )
            for progress, per_step in ((batches, trainer.accumulate_grad_batches), (updates, 1)):
                progress.total.increment_by(start * per_step)
                progress.current.increment_by((start - epoch * epoch_steps) * per_step)

    @property
    def is_resuming(self) -> bool:
        return self.epoch_loop.resumes

    restarted_mid_epoch = is_resuming  # so that the epoch's start is not announced again

    @property
    def done(self) -> bool:
        return not self.is_resuming and super().done
