"""Run one job: here, as a rank that torchrun or srun started, or in fresh processes of its own."""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Literal

import torch

from vitmask.cli.importing import import_for_good
from vitmask.cli.instantiate import instantiate
from vitmask.distributed.allocator import keep_freed_memory
from vitmask.distributed.devices import Hardware, RankAddress, find_hardware, require_even_split
from vitmask.distributed.ranks import Ranks
from vitmask.distributed.signals import StopSignals
from vitmask.distributed.spinning import spinning_only_on_idle_cores
from vitmask.distributed.supervisor import supervise
from vitmask.errors import Interrupted, RunError
from vitmask.failures import FailedElsewhere
from vitmask.runs.directory import RunDirectory
from vitmask.settings import Settings
from vitmask.training.cluster import find_launcher
from vitmask.training.job import Job

_TASKS = {"train": "train", "eval": "evaluate"}  # each is a function in the module of that name


def launch(
    kind: Literal["train", "eval"],
    settings: Settings,
    path: Path,
    command: list[str],
    *,
    isolate: bool = False,
) -> None:
    """With `isolate`, even a single rank gets its own process, so that nothing passes between jobs."""
    launcher = find_launcher()
    hardware = find_hardware(settings.trainer, launcher)
    if kind == "train":
        require_even_split(settings.data.batch_size, hardware.world, settings.trainer.accumulate_grad_batches)
    trainer = settings.trainer.model_copy(update={"precision": hardware.precision})
    job = Job(kind, settings.model_copy(update={"trainer": trainer}), path, command, instantiate)
    work = partial(_run_rank, job, hardware)
    with StopSignals() as signals:
        if launcher or (hardware.world == 1 and not isolate):
            work(launcher.address if launcher else RankAddress(), signals)
            return
        if (method := start_method()) == "fork":
            _task(job)  # imported once, for every rank and job
        run = RunDirectory(path)
        before = _stamp(run)
        try:
            supervise(work, hardware.world, signals, method)
        except (FailedElsewhere, Interrupted) as ending:
            if _stamp(run) != before:  # otherwise the job was refused, and the record is another run's
                _record_ending(run, ending)
            raise


def _run_rank(job: Job, hardware: Hardware, address: RankAddress, signals: StopSignals) -> None:
    task, tf32 = _task(job), job.settings.trainer.tf32
    torch.set_float32_matmul_precision("high" if tf32 else "highest")
    torch.backends.cudnn.allow_tf32 = tf32  # on by default, for the patch convolution
    keep_freed_memory()
    ranks, run = Ranks(hardware, address), RunDirectory(job.path)
    before = _stamp(run)

    def before_giving_up(signum: int) -> None:
        if ranks.is_main and _stamp(run) != before:
            _record_ending(run, Interrupted(signum))
        signals.requeue(signum, wait=True, unhandled=ranks.watchdog.heard)

    try:
        with ranks.joined(before_giving_up), spinning_only_on_idle_cores():
            task(job, ranks, signals)
    except Interrupted as stop:
        if signals.is_deferring or signals.can_requeue:
            with ranks.main_leaves_first():
                signals.requeue(stop.signum, wait=ranks.is_main)
        raise


def _task(job: Job) -> Callable[[Job, Ranks, StopSignals], None]:
    return getattr(import_for_good(f"vitmask.training.{_TASKS[job.kind]}"), _TASKS[job.kind])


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
