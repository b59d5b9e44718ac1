"""`CheckpointFiles`: last.ckpt, best.ckpt and the latest few by step."""

import shutil
from pathlib import Path
from typing import Any

import torch

from vitmask.atomic import atomic_write
from vitmask.errors import ConfigError
from vitmask.runs.directory import RunDirectory
from vitmask.runs.logs import Row
from vitmask.settings import CheckpointSettings


class CheckpointFiles:
    """For the main rank. Every file is whole or absent, whenever the process dies."""

    def __init__(self, run: RunDirectory, settings: CheckpointSettings) -> None:
        self.run, self.settings, self.folder = run, settings, run.checkpoint.parent

    def save(self, state: dict[str, Any]) -> None:
        for log in (self.run.metrics, self.run.probes):
            log.sync()  # a checkpoint must never be ahead of its rows
        self.folder.mkdir(exist_ok=True)
        with atomic_write(self.run.checkpoint) as file:
            torch.save(state, file)
        if keep := self.settings.keep_last:
            self._copy_last_to(self.folder / f"step-{state['step']:08d}.ckpt")
            for old in sorted(self.folder.glob("step-????????.ckpt"))[:-keep]:
                old.unlink()

    def keep_if_best(self, latest: Row) -> None:
        """After a validation, whose weights last.ckpt holds."""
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
        best, value = self.run.read().get("best") or {}, latest[monitor]
        is_first = (best.get("monitor"), best.get("mode")) != (monitor, mode) or best["value"] is None
        if is_first or (value < best["value"] if mode == "min" else value > best["value"]):
            self._copy_last_to(self.run.best_checkpoint)
            self.run.update(best={"monitor": monitor, "mode": mode, "value": value, "step": latest["step"]})

    def _copy_last_to(self, path: Path) -> None:
        with self.run.checkpoint.open("rb") as last, atomic_write(path) as copy:
            shutil.copyfileobj(last, copy)
