"""Where training starts: at step 0, at the run's own checkpoint, or at that of the run in `from_run`."""

import itertools
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from vitmask.distributed.ranks import Ranks
from vitmask.errors import ConfigError, RunError
from vitmask.models.weights import Weights, from_checkpoint, read_tensors, read_weights
from vitmask.runs.directory import RunDirectory
from vitmask.settings import Settings
from vitmask.training.callbacks.checkpoints import latest_whole_checkpoint
from vitmask.training.state import State

_NOT_INHERITED = ("callbacks", "stop_requested", "unreadable")
_NOT_IN_THE_OPTIMISER = {"lr", "min_lr", "warmup_epochs", "warmup_steps", "clip_norm", "ema_decay"}
_CAN_CHANGE_MIDWAY = {"weight_decay", "betas", "eps"}


@dataclass
class Start:
    """The first step, weights and state. The last two are handed over once, so that their memory is freed."""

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

    def take_state(self, model: nn.Module, optimizer: Optimizer, ranks: Ranks) -> State:
        """Of a saved state, only what fits the new settings and `optimizer`."""
        state, self.state = self.state, {}
        if not state:
            return state
        now = self.settings.optim.plain()
        before = now if self.parent is None else self.parent["optim"]
        changed = {key for key in {*before, *now} - _NOT_IN_THE_OPTIMISER if before.get(key) != now.get(key)}
        fresh = {parameter for name, parameter in model.named_parameters() if name not in state["state_dict"]}
        if changed - _CAN_CHANGE_MIDWAY or not _fit(state["optimizer"], optimizer, fresh, changed):
            ranks.warn("The optimiser differs from the one that was saved, so it starts with no momentum.")
            del state["optimizer"]
        return {
            key: value for key, value in state.items() if self.parent is None or key not in _NOT_INHERITED
        }


def _fit(saved: dict[str, Any], optimizer: Optimizer, fresh: set[Any], changed: set[str]) -> bool:
    """Give a saved state the `changed` settings, and room for `fresh` parameters. False if it cannot fit."""
    groups, unused_ids = saved["param_groups"], itertools.count(-1, -1)
    sizes = [sum(parameter not in fresh for parameter in group["params"]) for group in optimizer.param_groups]
    if sizes != [len(group["params"]) for group in groups]:
        return False
    for old, new in zip(groups, optimizer.param_groups, strict=True):
        ids = iter(old["params"])
        old["params"] = [next(unused_ids if parameter in fresh else ids) for parameter in new["params"]]
        old |= {key: new[key] for key in changed & new.keys()}  # loading a state brings its settings back too
    return True


def find_start(settings: Settings, run: RunDirectory, ranks: Ranks) -> Start:
    """Only the main rank needs the files of a checkpoint: it sends the content to the others."""
    found = ranks.from_main(_read_checkpoint(settings, run) if ranks.is_main else None)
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


def _read_checkpoint(settings: Settings, run: RunDirectory) -> tuple[Path, State, Any] | None:
    if run.checkpoints():
        return run.checkpoint, latest_whole_checkpoint(run), None
    if any("val/loss" in row for row in run.metrics.read()) and not settings.trainer.fast_dev_run:
        raise RunError(  # one is saved before each validation
            f"{run.checkpoint} is missing, and starting again would erase the run's logs. Restore it from a "
            "copy, or start again in another hydra.run.dir."
        )
    if settings.from_run is None:
        return None
    parent, file = RunDirectory.with_checkpoint(Path(settings.from_run))
    return file, read_tensors(file), parent.read()["config"]
