"""Checkpoints: saving them, and starting from one, to resume a run or under `from_run`.

With the seed, a checkpoint holds all that a run needs to go on. Every file is whole or absent, whenever the
process dies.
"""

import copy
import io
import itertools
import math
import shutil
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.utilities import move_data_to_device
from torch import nn
from torch.optim import Optimizer

from vitmask.atomic import atomic_write
from vitmask.distributed.ranks import Ranks
from vitmask.errors import ConfigError, RunError
from vitmask.models.checkpoint import CHECKPOINT_FORMAT, DamagedWeightsError, read_checkpoint
from vitmask.models.weights import Weights, from_checkpoint, read_weights
from vitmask.recording.recorder import Recorder
from vitmask.runs.directory import RunDirectory
from vitmask.runs.logs import Row
from vitmask.settings import CheckpointSettings, Settings
from vitmask.terminal import warn
from vitmask.training.module import ViTClassifier
from vitmask.training.optimizer import build_optimizer

State = dict[str, Any]  # a checkpoint's content

_NOT_IN_THE_OPTIMISER = {"lr", "min_lr", "warmup_epochs", "warmup_steps", "clip_norm", "ema_decay"}
_CAN_CHANGE_MIDWAY = {"weight_decay", "betas", "eps"}


@dataclass
class Checkpoints:
    """Writes last.ckpt, and copies it to best.ckpt and to the latest few by step."""

    recorder: Recorder
    settings: CheckpointSettings
    about: dict[str, Any]  # what makes the weights usable with no other file
    saved_step: int | None  # that of last.ckpt

    def save(self, module: ViTClassifier, **loop_state: Any) -> None:
        run, scaler = self.recorder.files, module.trainer.scaler
        self.saved_step = step = module.global_step
        if not self.recorder.writes:
            return
        about = self.about | {"progress": [step, self.recorder.record["steps"]]}
        state = {"format": CHECKPOINT_FORMAT, "step": step, "global_step": step, "vitmask": about}
        state |= {"state_dict": module.model.state_dict(), "optimizer": module.optimizer.state_dict()}
        state |= {"state_dict_ema": module.ema.module.state_dict()} if module.ema else {}
        state |= {"scaler": scaler.state_dict()} if scaler else {}
        for log in (run.metrics, run.probes):
            log.sync()  # a checkpoint must never be ahead of its rows
        (folder := run.checkpoint.parent).mkdir(exist_ok=True)
        with atomic_write(run.checkpoint) as file:
            torch.save(move_data_to_device(state, "cpu") | loop_state, file)  # so it opens with no GPU
        if keep := self.settings.keep_last:
            _copy(run.checkpoint, folder / f"step-{step:08d}.ckpt")
            for old in sorted(folder.glob("step-????????.ckpt"))[:-keep]:
                old.unlink()

    def keep_if_best(self, latest: Row) -> None:
        """Copy last.ckpt to best.ckpt if the validation that has just scored it is the best so far."""
        if (monitor := self.settings.monitor) is None:
            return
        if monitor not in latest:
            raise ConfigError(
                f"Nothing logs checkpoint.monitor={monitor}. The run has {', '.join(sorted(latest))}. "
                "Resume it with one of those."
            )
        mode = self.settings.mode
        if mode == "auto":
            mode = "min" if "loss" in monitor or "error" in monitor else "max"
        best, value, run = self.recorder.record.get("best") or {}, latest[monitor], self.recorder.files
        is_first = (best.get("monitor"), best.get("mode")) != (monitor, mode) or best["value"] is None
        is_better = is_first or (value < best["value"] if mode == "min" else value > best["value"])
        if is_better and math.isfinite(value):
            _copy(run.checkpoint, run.best_checkpoint)
            best = {"monitor": monitor, "mode": mode, "value": value, "step": latest["step"]}
            self.recorder.update(best=best)


@dataclass
class Start:
    """Where training starts: at step 0, at the run's own checkpoint, or at that of the run in `from_run`.

    The weights and the state are handed over once, so that their memory is freed.
    """

    settings: Settings  # for building the model
    step: int = 0
    weights: Weights | None = None
    state: State = field(default_factory=dict)
    parent: dict[str, Any] | None = None  # the config of the run in `from_run`, if it starts from there

    @property
    def is_resume(self) -> bool:
        return self.step > 0 and self.parent is None

    @property
    def has_same_data(self) -> bool:
        return self.step > 0 and (
            self.parent is None or self.parent["data"]["root"] == self.settings.data.root
        )

    @property
    def is_new_control(self) -> bool:
        was_control = self.parent is not None and self.parent["attention"]["name"] == "control"
        return self.settings.attention.name == "control" and not self.is_resume and not was_control

    def summary(self) -> str:
        if self.parent is not None:
            return f"; going on after step {self.step:,} of {self.settings.from_run}"
        return f"; resuming after step {self.step:,}" if self.step else ""

    def require_fit(self, steps: int, *, has_new_head: bool) -> None:
        if self.parent is not None and steps <= self.step:
            raise ConfigError(
                f"{self.settings.from_run} has done {self.step:,} steps, and this run would end at "
                f"{steps:,}. Raise trainer.max_steps or trainer.max_epochs, which count from that run's "
                "start."
            )
        if self.parent is not None and has_new_head:
            raise ConfigError(
                f"{self.settings.from_run} was trained on other classes. To fine-tune it, use model.weights "
                "in place of from_run."
            )

    def take_weights(self) -> Weights | None:
        weights, self.weights = self.weights, None
        return weights

    def loop_state(self) -> State:
        """What `RunCallback` saved of its own. Under `from_run` it starts afresh."""
        keys = ("callbacks", "stop_requested", "unreadable") if self.is_resume else ()
        return {key: self.state[key] for key in keys}

    def restore(self, module: ViTClassifier, scaler: torch.GradScaler | None, ranks: Ranks) -> None:
        """Load the optimiser, the averaged weights and the scaler. The model has its weights already.

        What the checkpoint lacks, or what does not fit the settings under `from_run`, starts afresh.
        """
        state, self.state = self.state, {}
        if module.ema is not None:
            module.ema.module.load_state_dict(module.model.state_dict() | state.get("state_dict_ema", {}))
        if scaler is not None and "scaler" in state:
            scaler.load_state_dict(state["scaler"])
        if state and not self._restore_optimizer(module, state):
            ranks.warn("The optimiser differs from the one that was saved, so it starts with no momentum.")

    def _restore_optimizer(self, module: ViTClassifier, state: State) -> bool:
        """Load its state, with the new settings and room for fresh parameters. False if that cannot fit."""
        now = self.settings.optim.plain()
        before = now if self.parent is None else self.parent["optim"]
        changed = {key for key in {*before, *now} - _NOT_IN_THE_OPTIMISER if before.get(key) != now.get(key)}
        fresh = {
            weight for name, weight in module.model.named_parameters() if name not in state["state_dict"]
        }
        saved, optimizer = state["optimizer"]["param_groups"], module.optimizer

        def fits(optimizer: Optimizer) -> bool:
            sizes = [sum(weight not in fresh for weight in own["params"]) for own in optimizer.param_groups]
            return sizes == [len(group["params"]) for group in saved]

        if not fits(optimizer) and "undecayed" in saved[0]:
            optimizer = build_optimizer(_sparing(module.model, saved[0]["undecayed"]), self.settings.optim)
        trains_others = (
            self.parent is not None and self.parent["model"]["freeze"] != self.settings.model.freeze
        )
        if changed - _CAN_CHANGE_MIDWAY or trains_others or not fits(optimizer):
            return False
        module.optimizer, unused_ids = optimizer, itertools.count(-1, -1)
        for old, new in zip(saved, optimizer.param_groups, strict=True):
            ids = iter(old["params"])
            old["params"] = [next(unused_ids if weight in fresh else ids) for weight in new["params"]]
            old |= {key: new[key] for key in changed & new.keys()}  # a state brings its settings back too
        module.optimizer.load_state_dict(state["optimizer"])
        return True


def _sparing(model: nn.Module, names: list[str]) -> nn.Module:
    """A view of the model in which these parameters too take no weight decay."""
    view, spared = copy.copy(model), {*getattr(model, "no_weight_decay", set)(), *names}
    vars(view)["no_weight_decay"] = lambda: spared
    return view


def find_start(settings: Settings, run: RunDirectory, ranks: Ranks) -> Start:
    """Find where training starts. The main rank reads any checkpoint, and sends it to the others."""
    found = ranks.from_main(_find_checkpoint(settings, run) if ranks.is_main else None)
    if found is None:
        source = settings.model.weights
        return Start(
            settings, weights=read_weights(source, use_ema=settings.model.use_ema) if source else None
        )
    file, state, parent = found
    # The checkpoint is all it takes, even if the first weights have gone.
    as_saved = settings.model.model_copy(update={"follow_weights": True, "new_head": False})
    weights = from_checkpoint(state, str(file))
    return Start(settings.model_copy(update={"model": as_saved}), state["step"], weights, state, parent)


def _find_checkpoint(settings: Settings, run: RunDirectory) -> tuple[Path, State, Any] | None:
    if run.checkpoints():
        return run.checkpoint, _latest_whole_checkpoint(run), None
    if any("val/loss" in row for row in run.metrics.read()) and not settings.trainer.fast_dev_run:
        raise RunError(  # one is saved before each validation
            f"{run.checkpoint} is missing, and starting again would erase the run's logs. Restore it from a "
            "copy, or start again in another hydra.run.dir."
        )
    if settings.from_run is None:
        return None
    parent, file = RunDirectory.with_checkpoint(Path(settings.from_run))
    return file, read_checkpoint(file), parent.read()["config"]


def _latest_whole_checkpoint(run: RunDirectory) -> dict[str, Any]:
    """The content of last.ckpt. If that is damaged or gone, the latest whole copy takes its place first."""
    with suppress(DamagedWeightsError):
        return read_checkpoint(run.checkpoint)
    steps = {}
    for file in set(run.checkpoints()) - {run.checkpoint}:
        with suppress(DamagedWeightsError):
            steps[file] = read_checkpoint(file)["step"]
    trouble = f"{run.checkpoint} is {'damaged' if run.checkpoint.exists() else 'missing'}"
    if not steps:
        raise RunError(
            f"{trouble}, and the run has no whole checkpoint to go back to. Restore it from a copy, or start "
            "again in another hydra.run.dir. checkpoint.keep_last keeps earlier ones."
        )
    latest = max(steps, key=steps.__getitem__)
    warn(f"{trouble}, so the run goes on from {latest.name}, which is from step {steps[latest]:,}.")
    if run.checkpoint.exists():
        run.checkpoint.replace(run.checkpoint.with_suffix(".damaged"))
    _copy(latest, run.checkpoint)
    if (best := run.read()["best"]) and best["step"] > steps[latest]:  # so best.ckpt is damaged too
        run.update(best=None)
    return read_checkpoint(run.checkpoint)


def _copy(source: Path, target: Path) -> None:
    with source.open("rb") as original, atomic_write(target) as file:
        shutil.copyfileobj(original, file)


def callback_state(trainer: Any) -> torch.Tensor | None:
    """The callbacks' states and what they add to a checkpoint, pickled into a tensor of bytes.

    So they may hold anything, and the checkpoint still opens with `weights_only=True`.
    """
    given = _lightning_checkpoint(trainer)
    checkpoint = given | {
        "callbacks": {c.state_key: own for c in trainer.callbacks if (own := c.state_dict())}
    }
    for callback in trainer.callbacks:
        callback.on_save_checkpoint(trainer, trainer.lightning_module, checkpoint)
    added = {key: value for key, value in checkpoint.items() if value is not given.get(key)}
    if added == {"callbacks": {}}:
        return None
    torch.save(added, buffer := io.BytesIO())
    return torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8).clone()


def restore_callbacks(trainer: Any, pickled: torch.Tensor) -> None:
    """Give the callbacks their states. It unpickles, so it is for a resume, which trusts the run."""
    added = torch.load(io.BytesIO(pickled.numpy().tobytes()), map_location="cpu", weights_only=False)
    checkpoint = _lightning_checkpoint(trainer) | added
    for callback in trainer.callbacks:
        callback.on_load_checkpoint(trainer, trainer.lightning_module, checkpoint)
        if callback.state_key in checkpoint["callbacks"]:
            callback.load_state_dict(checkpoint["callbacks"][callback.state_key])


def _lightning_checkpoint(trainer: Trainer) -> State:
    module = trainer.lightning_module
    return {
        "epoch": trainer.current_epoch,
        "global_step": trainer.global_step,
        "state_dict": module.state_dict(),
    }
