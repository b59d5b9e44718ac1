"""`CheckpointFiles`: last.ckpt, best.ckpt and the latest few by step."""

import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from vitmask.atomic import atomic_write
from vitmask.errors import ConfigError, RunError
from vitmask.models.weights import DamagedWeightsError, read_tensors
from vitmask.runs.directory import RunDirectory
from vitmask.runs.logs import Row
from vitmask.settings import CheckpointSettings
from vitmask.terminal import warn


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
            _copy(self.run.checkpoint, self.folder / f"step-{state['step']:08d}.ckpt")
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
            _copy(self.run.checkpoint, self.run.best_checkpoint)
            self.run.update(best={"monitor": monitor, "mode": mode, "value": value, "step": latest["step"]})


def latest_whole_checkpoint(run: RunDirectory) -> dict[str, Any]:
    """The content of last.ckpt. If that is damaged or gone, the latest whole copy takes its place first."""
    with suppress(DamagedWeightsError):
        return read_tensors(run.checkpoint)
    steps = {}
    for file in set(run.checkpoints()) - {run.checkpoint}:
        with suppress(DamagedWeightsError):
            steps[file] = read_tensors(file)["step"]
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
    if (best := run.read().get("best")) and best["step"] > steps[latest]:  # so best.ckpt is damaged too
        run.update(best=None)
    return read_tensors(run.checkpoint)


def _copy(source: Path, target: Path) -> None:
    with source.open("rb") as original, atomic_write(target) as copy:
        shutil.copyfileobj(original, copy)
