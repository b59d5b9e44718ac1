"""Troubles that matter only when they add up."""

import numpy as np

from vitmask.errors import DataError
from vitmask.numerics.gradients import EXPLANATIONS
from vitmask.runs.directory import RunDirectory
from vitmask.terminal import some_of, warn
from vitmask.training.module import ViTModule
from vitmask.training.ranks import Ranks

_IDLE_STEPS = 10
_MIN_IDLE_STEPS = 3  # below a zero-initialised head, the first step's gradients are rightly zero
_ALWAYS_TOLERATED = 3


class GradientWatch:
    """Warns once about each parameter whose gradient stays zero or missing."""

    def __init__(self, names: list[str], unused: list[str], steps: int) -> None:
        self.names, self.unused = names, set(unused)
        self.patience = max(_MIN_IDLE_STEPS, min(_IDLE_STEPS, steps))
        self.idle_for = np.zeros(len(names), int)
        self.reported: set[str] = set()

    def note(self, norms: np.ndarray) -> None:
        """`norms` is (steps, parameters)."""
        for of_step in norms:
            self.idle_for = np.where(of_step == 0, self.idle_for + 1, 0)
        idle = [self.names[i] for i in np.flatnonzero(self.idle_for >= self.patience)]
        idle = [name for name in idle if name not in self.reported]
        self.reported.update(idle)
        for kind, wording in (("missing", "no gradient"), ("zero", "a zero gradient")):
            if names := [name for name in idle if (name in self.unused) == (kind == "missing")]:
                warn(
                    f"{self.patience} steps in a row gave {wording} to {some_of(names)}. {EXPLANATIONS[kind]}"
                )


class UnreadableWatch:
    """Reports each replaced training image by name, and stops the run when there are too many."""

    def __init__(self, module: ViTModule, images: int, ranks: Ranks, run: RunDirectory) -> None:
        self.module, self.images, self.ranks, self.run = module, images, ranks, run
        self.known = set(module.unreadable)

    def news(self) -> dict[str, str]:
        if len(self.module.unreadable) == len(self.known):
            return {}
        return {name: reason for name, reason in self.module.unreadable.items() if name not in self.known}

    def note(self, by_rank: list[dict[str, str]]) -> None:
        news = {name: reason for found in by_rank for name, reason in found.items()}
        if not news:
            return
        self.module.unreadable |= news
        self.known.update(news)
        if self.ranks.is_main:
            self.run.update(unreadable=self.module.unreadable)
            for name, reason in news.items():
                warn(f"Cannot read the training image {name}: {reason}. Another stands in for it.")
        share = self.module.settings.data.max_unreadable
        if len(self.known) > max(share * self.images, _ALWAYS_TOLERATED if share else 0):
            raise DataError(
                f"{len(self.known):,} of {self.images:,} training images are unreadable, which is past "
                f"data.max_unreadable={share}. {self.run.record_file} names them. "
                "Restore them, or raise the limit."
            )
