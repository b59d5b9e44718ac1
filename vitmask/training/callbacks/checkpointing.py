"""Save on schedule and on a stop signal."""

from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from vitmask.atomic import atomic_write
from vitmask.errors import Interrupted, NonFiniteError
from vitmask.models.weights import CHECKPOINT_FORMAT
from vitmask.numerics.origin import non_finite_weights
from vitmask.processes import StopSignals
from vitmask.training.callbacks.base import StepCallback
from vitmask.training.callbacks.recording import Recorder


class Checkpointer(StepCallback):
    def __init__(self, recorder: Recorder, signals: StopSignals, about: dict[str, Any]) -> None:
        super().__init__(recorder.module)
        self.recorder, self.ranks, self.run = recorder, recorder.ranks, recorder.run
        self.signals, self.about = signals, about

    def on_step_end(self, step: int) -> None:
        # A signal may reach one rank only, and all must stop at the same step.
        signum = self.ranks.largest(self.signals.received)
        if signum or self.module.plan.saves_at(step):
            self.save()
        if signum:
            raise Interrupted(signum)

    def on_validation_batch_end(self, *hook: Any) -> None:
        if signum := self.ranks.largest(self.signals.received):
            raise Interrupted(signum)  # saved just before, and resuming repeats the validation

    def save(self) -> None:
        self.recorder.flush()  # which raises if a step went wrong, so that only good states are saved
        step = self.module.step
        if origin := non_finite_weights(self.module.classifier.network):
            raise NonFiniteError(f"Step {step} went wrong. {origin.explanation}", step, origin.module)
        if self.ranks.is_main:
            for log in (self.run.metrics, self.run.probes):
                log.sync()  # a checkpoint must never be ahead of its rows
            state = self.module.progress_state() | {"format": CHECKPOINT_FORMAT, "vitmask": self.about}
            state["global_step"] = step  # Lightning's name for it
            self.run.checkpoint.parent.mkdir(exist_ok=True)
            with atomic_write(self.run.checkpoint) as file:
                torch.save(_on_cpu(state), file)
        self.ranks.largest(0)  # no rank may exit, and have the others killed, before the file is whole


def _on_cpu(state: Any) -> Any:
    """So that a checkpoint opens on a machine with no GPU."""
    return tree_map_only(torch.Tensor, torch.Tensor.cpu, state)
