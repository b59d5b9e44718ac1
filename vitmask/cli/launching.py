"""Run one job: here, as a rank that torchrun or srun started, or in fresh processes of its own."""

import importlib
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from vitmask.cli.supervisor import supervise
from vitmask.errors import Interrupted, RunError
from vitmask.failures import FailedElsewhere
from vitmask.processes import StopSignals
from vitmask.runs.directory import RunDirectory
from vitmask.settings import Settings
from vitmask.training.hardware import Hardware, Seat, find_hardware, find_launcher, require_even_split
from vitmask.training.ranks import Ranks

_TASKS = {"train": ("vitmask.training.job", "train"), "eval": ("vitmask.training.evaluation", "evaluate")}


@dataclass(frozen=True)
class Job:
    kind: str
    settings: Settings
    path: Path
    command: list[str]
    hardware: Hardware

    def task(self) -> Callable[..., None]:
        module, function = _TASKS[self.kind]
        return getattr(importlib.import_module(module), function)

    def __call__(self, seat: Seat, signals: StopSignals) -> None:
        task = self.task()
        torch.set_float32_matmul_precision("high" if self.settings.trainer.tf32 else "highest")
        torch.backends.cudnn.allow_tf32 = (
            self.settings.trainer.tf32
        )  # on by default, for the patch convolution
        with Ranks(self.hardware, seat).joined() as ranks:
            task(self.settings, self.path, self.command, ranks, signals)


def launch(kind: str, settings: Settings, path: Path, command: list[str], *, isolate: bool = False) -> None:
    """With `isolate`, even a single rank gets its own process, so that nothing passes between jobs."""
    launcher = find_launcher()
    hardware = find_hardware(settings.trainer, launcher)
    if kind == "train":
        require_even_split(settings, hardware)
    trainer = settings.trainer.model_copy(update={"precision": hardware.precision})
    job = Job(kind, settings.model_copy(update={"trainer": trainer}), path, command, hardware)
    with StopSignals() as signals:
        if launcher or (hardware.world == 1 and not isolate):
            job(launcher.seat if launcher else Seat(), signals)
            return
        if (method := start_method()) == "fork":
            job.task()  # imported once, for every rank and job
        run = RunDirectory(path)
        before = _stamp(run)
        try:
            supervise(job, hardware.world, signals, method)
        except (FailedElsewhere, Interrupted) as ending:
            if _stamp(run) != before:  # otherwise the job was refused, and the record is another run's
                _record_ending(run, ending)
            raise


def start_method() -> str:
    """Forking saves each rank the imports, but is not safe once CUDA may have started."""
    return "fork" if sys.platform == "linux" and not torch.cuda.device_count() else "spawn"


def _stamp(run: RunDirectory) -> int | None:
    return run.record_file.stat().st_mtime_ns if run.record_file.exists() else None


def _record_ending(run: RunDirectory, ending: FailedElsewhere | Interrupted) -> None:
    """Rank 0 may have been killed before it could, or have seen only a closed connection."""
    with suppress(RunError, OSError), run.locked():
        status = run.read()["status"]
        if isinstance(ending, FailedElsewhere) and status != "finished":
            run.update(status="failed", error=ending.failure.message, non_finite=ending.failure.non_finite)
        elif status == "running":
            run.update(status="interrupted")
