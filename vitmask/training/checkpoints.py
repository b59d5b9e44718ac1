"""Checkpoints: saving them, and starting from one, to resume a run or under `from_run`.

With the seed, a checkpoint holds all that a run needs to go on. Every file is whole or absent, whenever the
process dies.
"""

import io
import math
import shutil
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.utilities import move_data_to_device

from vitmask.atomic import atomic_write
from vitmask.distributed.ranks import Ranks
from vitmask.errors import ConfigError, RunError
from vitmask.models.checkpoint import CHECKPOINT_FORMAT, DamagedWeightsError, read_checkpoint
from vitmask.models.weights import Weights, from_checkpoint, read_weights
from vitmask.recording.recorder import Recorder
from vitmask.runs.directory import RunDirectory
from vitmask.runs.logs import Row
from vitmask.settings import CheckpointSettings, OptimSettings, Settings
from vitmask.terminal import warn
from vitmask.training.groups import groups_of_format_1
from vitmask.training.module import ViTClassifier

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
        groups = module.groups.state_dict()  # on every rank, since it may regroup
        if not self.recorder.writes:
            return
        about = self.about | {"progress": [step, self.recorder.record["steps"]]}
        state = {"format": CHECKPOINT_FORMAT, "step": step, "global_step": step, "vitmask": about}
        state |= {"state_dict": module.model.state_dict(), "optimizer": module.optimizer.state_dict()}
        state |= {"groups": groups, "switches": module.switched()}
        if ema := module.ema:
            state |= {"state_dict_ema": ema.module.state_dict(), "ema_steps": ema.steps}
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
        keys = ("callbacks", "logged", "stop_requested", "unreadable") if self.is_resume else ()
        return {key: self.state[key] for key in keys}

    def restore(self, module: ViTClassifier, scaler: torch.GradScaler | None, ranks: Ranks) -> None:
        """Load the average and the scaler, and hand the module what was frozen and its optimiser's state.

        What the checkpoint lacks, or what does not fit the settings under `from_run`, starts afresh.
        """
        state, self.state, own = self.state, {}, module.model.state_dict()
        stored = state.get("state_dict", {})
        resized = {key for key in stored.keys() & own.keys() if stored[key].shape != own[key].shape}
        if module.ema is not None:
            average = {
                key: each for key, each in state.get("state_dict_ema", {}).items() if key not in resized
            }
            module.ema.module.load_state_dict(own | average)
            module.ema.steps = state["ema_steps"] if average else 0
        if scaler is not None and "scaler" in state:
            scaler.load_state_dict(state["scaler"])
        if not state:
            return
        now = self.settings.plain()
        before = self.parent or now
        freezes_alike = before["model"]["freeze"] == now["model"]["freeze"]
        if freezes_alike and (self.is_resume or before["callbacks"].keys() & now["callbacks"].keys()):
            module.resumed["switches"] = state["switches"]
        # Checkpoints with no "groups" are from when layer decay did nothing for such a model.
        is_mended = not (self.is_resume or state["groups"] or hasattr(module.model, "group_matcher"))
        fits = freezes_alike and not (is_mended and now["optim"]["layer_decay"])
        if fits and (groups := _kept_groups(module, state, before["optim"], now["optim"], resized)):
            module.resumed |= {"groups": groups, "optimizer": state["optimizer"]}
        else:
            ranks.warn("The optimiser differs from the one that was saved, so it starts with no momentum.")


def _kept_groups(module: ViTClassifier, state: State, before: State, now: State, resized: set[str]) -> Any:
    """The state's groups, with its optimiser changed to the settings of `now`. None if it cannot be."""
    changed = {key for key in {*before, *now} - _NOT_IN_THE_OPTIMISER if before.get(key) != now.get(key)}
    if changed - _CAN_CHANGE_MIDWAY or ("weight_decay" in changed and not before["weight_decay"]):
        return None
    saved, groups = state["optimizer"], state["groups"]
    groups = groups or groups_of_format_1(
        module.model, OptimSettings.parse(before), saved, state["state_dict"]
    )
    if groups is None or not changed <= now.keys():
        return None
    for group, names in zip(saved["param_groups"], groups["names"], strict=True):
        group |= {key: now[key] for key in changed if group.get(key)}  # what took no weight decay takes none
        for number in (n for n, name in zip(group["params"], names, strict=True) if name in resized):
            saved["state"].pop(number, None)
    return groups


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
