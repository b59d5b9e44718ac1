"""A callback that makes one rank misbehave on cue. Runs load it by path."""

import os
import signal
import time
from pathlib import Path

import lightning


def mishap(action, *, step=0, rank=0):
    """The overrides that make `rank` do `action` as it starts each step from `step` on."""
    arguments = {"_target_": f"{__file__}:Mishap", "action": action, "step": step, "rank": rank}
    return [f"callbacks.mishap.{key}={value}" for key, value in arguments.items()]


class Mishap(lightning.Callback):
    def __init__(self, action, step, rank):
        self.action, self.step, self.rank = action, step, rank

    def on_train_batch_start(self, trainer, *rest):
        if trainer.global_rank != self.rank or trainer.global_step < self.step:
            return
        (Path(trainer.default_root_dir) / f"mishap-{trainer.global_step}").touch()
        if self.action == "raise":
            raise ZeroDivisionError("the real error")
        if self.action == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep({"dawdle": 1.5, "hang": 600}[self.action])
