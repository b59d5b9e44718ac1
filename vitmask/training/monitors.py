"""Monitors of troubles that matter only when they add up: idle gradients and unreadable images."""

import numpy as np
from torch.nn import Parameter

from vitmask.errors import DataError
from vitmask.numerics.gradients import EXPLANATIONS
from vitmask.recording.recorder import Recorder
from vitmask.terminal import some_of, warn
from vitmask.training.datamodule import warn_unreadable

_IDLE_STEPS = 10
_MIN_IDLE_STEPS = 3  # below a zero-initialised head, the first step's gradients are rightly zero
_ALWAYS_TOLERATED = 3


class GradientMonitor:
    """Warns once about each trainable parameter whose gradient stays zero or missing."""

    def __init__(self, parameters: dict[str, Parameter], unused: list[str], steps: int) -> None:
        self.parameters, self.names, self.unused = parameters, list(parameters), set(unused)
        self.patience = max(_MIN_IDLE_STEPS, min(_IDLE_STEPS, steps))
        self.idle_for = np.zeros(len(parameters), int)
        self.reported: set[str] = set()

    def note(self, norms: np.ndarray) -> None:
        """Take in the norms of some steps' gradients, of shape (steps, parameters)."""
        for of_step in norms:
            self.idle_for = np.where(of_step == 0, self.idle_for + 1, 0)
        idle = [self.names[i] for i in np.flatnonzero(self.idle_for >= self.patience)]
        idle = [name for name in idle if name not in self.reported and self.parameters[name].requires_grad]
        self.reported.update(idle)
        for kind, wording in (("missing", "no gradient"), ("zero", "a zero gradient")):
            if names := [name for name in idle if (name in self.unused) == (kind == "missing")]:
                warn(
                    f"{self.patience} steps in a row gave {wording} to {some_of(names)}. {EXPLANATIONS[kind]}"
                )


class UnreadableMonitor:
    """Reports each replaced training image by name, and stops the run when there are too many."""

    def __init__(self, known: dict[str, str], images: int, share: float, recorder: Recorder) -> None:
        self.known, self.images, self.share, self.recorder = known, images, share, recorder
        self.found: dict[str, str] = {}  # on this rank, since the ranks last compared notes

    def news(self) -> dict[str, str]:
        news = {name: reason for name, reason in self.found.items() if name not in self.known}
        self.found.clear()
        return news

    def note(self, news: dict[str, str]) -> None:
        """Take in all ranks' `news`."""
        if not news:
            return
        self.known |= news
        self.recorder.update(unreadable=self.known)
        if self.recorder.writes:
            warn_unreadable(news)
        if len(self.known) > max(self.share * self.images, _ALWAYS_TOLERATED if self.share else 0):
            raise DataError(
                f"{len(self.known):,} of {self.images:,} training images are unreadable, which is past "
                f"data.max_unreadable={self.share}. {self.recorder.files.record_file} names them. "
                "Resume with a higher limit, or restore them and go on in a new run with from_run."
            )
