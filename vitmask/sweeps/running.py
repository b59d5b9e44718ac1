"""Running a sweep's jobs on this machine: in turn, or side by side, each on its own GPUs or cores."""

import json
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn, TimeRemainingColumn

from vitmask.distributed.processes import Child, Ending, wait_for_any
from vitmask.distributed.signals import StopSignals
from vitmask.errors import ConfigError, Interrupted, RunError
from vitmask.failures import FailedElsewhere, Failure
from vitmask.runs.commands import for_shell
from vitmask.settings import TrainerSettings
from vitmask.sweeps.jobs import Job
from vitmask.targets import import_and_freeze
from vitmask.terminal import WARNINGS_FILE, duration, printable, say, send_output_to, warn
from vitmask.training.startup import import_task

if TYPE_CHECKING:
    from vitmask.distributed.resources import Slot

_SECONDS_BETWEEN_UPDATES = 0.5
_SECONDS_BETWEEN_LOG_LINES = 30


class JobQueue:
    """Takes a sweep's jobs over all its rounds, and notes which fail. `parallel` is `sweep.parallel`."""

    def __init__(self, directory: Path, parallel: int | Literal["auto"] | None) -> None:
        self.failures: list[str] = []
        self._logs, self._parallel = directory.absolute() / "logs", parallel
        self._waiting: list[Job] = []
        self._slots: list[Slot] | None = None  # chosen once, so that every round has the same threads

    def submit(self, job: Job) -> float | None:
        """Run the job and return its top-1. If jobs may go side by side, keep it for `run_waiting`."""
        if self._parallel != 1:
            self._waiting.append(job)
            return None
        return self._run_here(job)

    def run_waiting(self) -> None:
        """Run the kept jobs side by side. A stop signal stops those that run, and starts no more."""
        jobs, self._waiting = self._waiting, []
        if not jobs:
            return
        _prepare_for_forks(jobs)
        slots = self._slots = self._find_slots(jobs) if self._slots is None else self._slots
        if not slots:
            for job in jobs:
                with _as_composed(job):
                    self._run_here(job)
            return
        say(f"{len(jobs)} jobs, {len(slots)} at a time on {slots[0]} each. Their output: {self._logs}")
        self._logs.mkdir(parents=True, exist_ok=True)
        with (
            StopSignals() as signals,
            _Display(len(jobs)) as display,
            tempfile.TemporaryDirectory() as scratch,
        ):
            signals.defer()
            if stopped_by := self._run_side_by_side(jobs, slots.copy(), signals, display, Path(scratch)):
                raise Interrupted(stopped_by)

    def _run_here(self, job: Job) -> float | None:
        try:
            return job.run()
        except FailedElsewhere as error:
            self.failures.append(f"{job.path}. {_cause(error.failure)}")
            return None

    def _run_side_by_side(
        self, jobs: list[Job], free: "list[Slot]", signals: StopSignals, display: "_Display", scratch: Path
    ) -> int:
        """Returns the signal that stopped the jobs, or 0."""
        stopped_by = 0
        running: list[_JobProcess] = []
        try:
            while running or (jobs and not stopped_by):
                while jobs and free and not stopped_by:
                    running.append(_JobProcess(jobs.pop(0), free.pop(0), self._logs, scratch))
                    display.add(running[-1])
                wait_for_any(running, _SECONDS_BETWEEN_UPDATES)
                signum = signals.received
                for process in running.copy():
                    if ending := process.poll():
                        running.remove(process)
                        free.append(process.slot)
                        display.end(process, ending)
                        signum = signum or ending.signum
                        if ending.failure:
                            self.failures.append(f"{process.job.path}. {_cause(ending.failure)}")
                display.update()
                if signum and not stopped_by:
                    stopped_by = signum
                    for process in running:
                        process.stop()
        finally:
            for process in running:
                process.kill()
        return stopped_by

    def _find_slots(self, jobs: list[Job]) -> "list[Slot]":
        if self._parallel is None:
            return import_and_freeze("vitmask.sweeps.room").safe_slots(jobs)
        from vitmask.distributed.resources import find_slots

        trainers = []
        for job in jobs:
            with suppress(ConfigError):  # that job reports it
                trainers.append(TrainerSettings.parse(job.config["trainer"]))
        wanted = None if self._parallel == "auto" else self._parallel
        slots = find_slots(trainers or [TrainerSettings.parse({})], wanted)
        if wanted and len(slots) < min(wanted, len(trainers)):
            warn(f"This machine has room for {len(slots)} such job(s) at a time, not {wanted}.")
        return slots


def _prepare_for_forks(jobs: list[Job]) -> None:
    """Do once what every job would repeat. The C kernel compiles on a core that the imports leave idle."""
    torch = import_and_freeze("torch")
    kernel = import_and_freeze("vitmask.attention.backends.masked_safe.cpu.launch")
    with ThreadPoolExecutor() as pool:
        if not torch.cuda.device_count() or jobs[0].config["trainer"].get("accelerator") == "cpu":
            pool.submit(kernel.library, "fma")  # if it fails, a job that needs it tries again and says why
        import_task("train")


def _cause(failure: Failure) -> str:
    return failure.message.partition("\n")[0]


class _JobProcess(Child):
    """A job that runs in a process of its own, on its slot, and prints to a log."""

    def __init__(self, job: Job, slot: "Slot", logs: Path, scratch: Path) -> None:
        self.job, self.slot, self.log = job, slot, logs / f"{job.path.name}.log"
        self.started, self.step, self.steps = time.monotonic(), 0, 0
        self._run, self._warnings = job.directory, scratch / str(job.number)
        self._warnings.touch()
        work = partial(_run_job, job, slot, self.log, self._warnings)
        super().__init__(work, "Its process", "fork" if sys.platform == "linux" else "spawn")

    def read_progress(self) -> None:
        """Bring `step` and `steps` up to date from the run directory."""
        with suppress(RunError, OSError):  # it has not begun, or is rewinding its log
            self.steps = self.steps or self._run.read()["steps"] or 0
            self.step = max([self.step, *(row["step"] for row in self._run.metrics.read_new())])

    def warnings(self) -> list[str]:
        """What the job has warned of."""
        return [json.loads(line) for line in self._warnings.read_text().splitlines()]


def _run_job(job: Job, slot: "Slot", log: Path, warnings: Path, signals: StopSignals) -> None:
    send_output_to(log)
    with _as_composed(job):
        os.environ[WARNINGS_FILE] = str(warnings)
        slot.enter()
        job.run()


@contextmanager
def _as_composed(job: Job) -> Iterator[None]:
    """A block with the working directory and the variables that Hydra gave the job."""
    before = dict(os.environ)
    os.environ.update(job.environment)
    try:
        with chdir(job.cwd):
            yield
    finally:
        os.environ.clear()
        os.environ.update(before)


class _Display:
    """A line for each job that ends. A terminal also gets bars, and a log file a line now and then."""

    def __init__(self, jobs: int) -> None:
        self._jobs, self._ended = jobs, 0
        console = Console(markup=False, highlight=False, emoji=False)
        name = TextColumn("{task.description}", markup=False)
        # Jobs are forked from this process, so it must have no thread and no redirected streams.
        self._bars = Progress(
            *(name, BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()),
            console=console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
            disable=not console.is_terminal,
        )
        self._all = self._bars.add_task("All jobs", total=jobs)
        self._running: dict[_JobProcess, TaskID] = {}
        self._warned: set[str] = set()
        self._last_line = time.monotonic()

    def __enter__(self) -> Self:
        self._bars.start()
        return self

    def __exit__(self, *exception: object) -> None:
        with suppress(OSError):  # the terminal may be gone
            self._bars.stop()

    def add(self, process: _JobProcess) -> None:
        self._running[process] = self._bars.add_task(printable(process.job.path.name), total=None)

    def update(self) -> None:
        for process, bar in self._running.items():
            process.read_progress()
            self._bars.update(bar, total=process.steps or None, completed=process.step)
        with suppress(OSError):
            self._bars.refresh()
        is_due = time.monotonic() - self._last_line > _SECONDS_BETWEEN_LOG_LINES
        if self._bars.disable and self._running and is_due:
            states = (f"{each.job.path.name} {each.step:,}/{each.steps:,}" for each in self._running)
            self._say(f"Running: {', '.join(states)}")

    def end(self, process: _JobProcess, ending: Ending) -> None:
        """Say how the job ended, and pass on its warnings that no other job has given."""
        self._ended += 1
        self._bars.remove_task(self._running.pop(process))
        self._bars.advance(self._all)
        for warning in process.warnings():
            if warning not in self._warned:
                self._warned.add(warning)
                self._say(f"Warning: {warning}", "yellow")
        place = f"[{self._ended:>{len(str(self._jobs))}}/{self._jobs}] {process.job.path.name}"
        if ending.failure:
            self._say(f"{place} failed. {_cause(ending.failure)} See {process.log}", "red")
        elif ending.signum:
            where = for_shell("hydra.sweep.dir", process.log.parents[1])
            self._say(f"{place}: stopped. The same command with {where} goes on.")
        else:
            score = "finished" if (top1 := process.job.top1()) is None else f"top-1 {top1:.2f}%"
            self._say(f"{place}: {score} ({duration(time.monotonic() - process.started)})")

    def _say(self, text: str, style: str | None = None) -> None:
        self._last_line = time.monotonic()
        with suppress(OSError):
            self._bars.console.print(printable(text), style=style, soft_wrap=True)
