"""`sweep.parallel`: run a sweep's jobs side by side, each in its own process, on its own GPUs or cores."""

import multiprocessing
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from vitmask.cli.sweep_progress import SweepProgress
from vitmask.distributed.signals import STOP_SIGNALS, StopSignals, exit_with_parent, stop_signals_blocked
from vitmask.distributed.slots import Slot
from vitmask.errors import Interrupted, VitmaskError
from vitmask.settings import TrainerSettings
from vitmask.terminal import send_output_to

_SECONDS_BETWEEN_UPDATES = 0.5


@dataclass(frozen=True)
class WaitingJob:
    """A job that Hydra has composed, with the folder and the environment that Hydra gave it."""

    path: Path
    trainer: TrainerSettings
    run: Callable[[], object]  # prints its own failure, and then raises a VitmaskError
    cwd: str = field(default_factory=os.getcwd)
    environment: dict[str, str] = field(default_factory=lambda: dict(os.environ))


def run_side_by_side(jobs: list[WaitingJob], slots: list[Slot], logs: Path) -> list[str]:
    """Returns a line for each job that failed. A stop signal stops the running jobs, and starts no more."""
    context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    waiting, free, failures = list(jobs), list(slots), []
    running: dict[Any, tuple[Path, Slot]] = {}
    logs.mkdir(parents=True, exist_ok=True)
    with StopSignals() as signals, SweepProgress(len(jobs), logs) as progress:
        signals.defer()
        stopped_by = forwarded = 0
        try:
            while running or (waiting and not stopped_by):
                while waiting and free and not stopped_by:
                    job, slot = waiting.pop(0), free.pop(0)
                    log = progress.start(path := Path(job.cwd, job.path))
                    process = context.Process(target=_run, args=(job, slot, log.absolute(), os.getpid()))
                    with stop_signals_blocked():
                        process.start()
                    running[process] = path, slot
                wait([process.sentinel for process in running], _SECONDS_BETWEEN_UPDATES)
                for process in [process for process in running if process.exitcode is not None]:
                    path, slot = running.pop(process)
                    free.append(slot)
                    if process.exitcode - 128 in STOP_SIGNALS:
                        stopped_by = stopped_by or process.exitcode - 128
                    if failure := progress.end(path, process.exitcode):
                        failures.append(failure)
                progress.update()
                if (stopped_by := signals.received or stopped_by) and not forwarded:
                    forwarded = stopped_by
                    for process in running:
                        process.terminate()
        finally:
            for process in running:
                process.kill()
        if stopped_by:
            raise Interrupted(stopped_by)
    return failures


def _run(job: WaitingJob, slot: Slot, log: Path, parent: int) -> None:
    exit_with_parent(parent)
    code = 1
    with suppress(VitmaskError):
        try:
            send_output_to(log)
            os.chdir(job.cwd)
            os.environ.update(job.environment)
            slot.enter()
            StopSignals().__enter__()  # for the rest of the process
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
            job.run()
            code = 0
        except Interrupted as stop:
            code = stop.exit_code
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    sys.stdout.flush()
    os._exit(code)
