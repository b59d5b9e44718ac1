"""Run one job: here, as a rank that torchrun or srun started, or in fresh processes of its own."""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Literal

import torch

from vitmask.cli.compose import instantiate
from vitmask.distributed.allocator import keep_freed_memory
from vitmask.distributed.cluster import RankAddress, find_launcher
from vitmask.distributed.devices import Hardware, find_hardware, require_even_split
from vitmask.distributed.processes import run_ranks
from vitmask.distributed.ranks import Ranks
from vitmask.distributed.signals import StopSignals
from vitmask.distributed.spinning import spinning_only_on_idle_cores
from vitmask.errors import Interrupted, RunError
from vitmask.failures import FailedElsewhere
from vitmask.runs.directory import RunDirectory
from vitmask.settings import Settings
from vitmask.training.job import Job
from vitmask.training.startup import import_task


def launch(
    kind: Literal["train", "eval"],
    settings: Settings,
    path: Path,
    command: list[str],
    *,
    isolate: bool = False,
    number: int = 1,
) -> None:
    """Train or evaluate, into the run directory `path`.

    With `isolate`, even a single rank gets its own process, so that nothing passes between a sweep's jobs.
    `number` is its place among them.
    """
    launcher = find_launcher()
    hardware = find_hardware(settings.trainer, launcher)
    if kind == "train":
        require_even_split(settings.data.batch_size, hardware.world, settings.trainer.accumulate_grad_batches)
    trainer = settings.trainer.model_copy(update={"precision": hardware.precision})
    job = Job(kind, settings.model_copy(update={"trainer": trainer}), path, command, instantiate, number)
    with StopSignals() as signals:
        if launcher:
            _run_rank(job, hardware, launcher.address, signals)
        elif hardware.world == 1 and not isolate:
            _run_rank(job, hardware, RankAddress(), signals)
        else:
            _start_ranks(job, hardware, signals)


def start_method() -> str:
    """How processes are started. Forking saves each the imports, but is unsafe once CUDA may have started."""
    return "fork" if sys.platform == "linux" and not torch.cuda.device_count() else "spawn"


def _start_ranks(job: Job, hardware: Hardware, signals: StopSignals) -> None:
    if (method := start_method()) == "fork":
        _import_task(job)  # once, for every rank and job
    run = RunDirectory(job.path)
    before = _last_written(run)
    try:
        run_ranks(partial(_run_rank, job, hardware), hardware.world, signals, method)
    except (FailedElsewhere, Interrupted) as ending:
        if _last_written(run) != before:  # otherwise the job was refused, and the record is another run's
            with suppress(RunError, OSError), run.locked():
                _record_ending(run, ending)
        raise


def _run_rank(job: Job, hardware: Hardware, address: RankAddress, signals: StopSignals) -> None:
    task, tf32 = _import_task(job), job.settings.trainer.tf32
    torch.set_float32_matmul_precision("high" if tf32 else "highest")
    torch.backends.cudnn.allow_tf32 = tf32  # on by default, for the patch convolution
    ranks, run = Ranks(hardware, address), RunDirectory(job.path)
    before = _last_written(run)
    if not hardware.gpus:
        keep_freed_memory()

    def before_giving_up(signum: int) -> None:
        if ranks.is_main and _last_written(run) != before:
            with suppress(RunError, OSError):
                _record_ending(run, Interrupted(signum))
        signals.requeue(signum, wait=True)

    try:
        with (
            ranks.watchdog.watching(signals, before_giving_up),
            ranks.joined(),
            spinning_only_on_idle_cores(),
        ):
            task(job, ranks, signals)
    except Interrupted as stop:
        if signals.is_deferring or signals.can_requeue:
            with ranks.main_leaves_first():
                signals.requeue(stop.signum, wait=ranks.is_main)
        raise


def _import_task(job: Job) -> Callable[[Job, Ranks, StopSignals], None]:
    """The function that each rank runs. Importing it loads Lightning, so mistakes are refused before."""
    return import_task("train").train if job.kind == "train" else import_task("evaluate").evaluate


def _last_written(run: RunDirectory) -> int | None:
    return run.record_file.stat().st_mtime_ns if run.record_file.exists() else None


def _record_ending(run: RunDirectory, ending: FailedElsewhere | Interrupted) -> None:
    """Write the status that rank 0 could not: it hung, was killed, or saw only a closed connection."""
    status = run.read()["status"]
    if isinstance(ending, FailedElsewhere) and status != "finished":
        run.update(status="failed", error=ending.failure.message, non_finite=ending.failure.non_finite)
    elif status == "running" or (status == "failed" and not run.read().get("non_finite")):
        run.update(status="interrupted", error=None)  # rank 0 fails if another gives up waiting before it
