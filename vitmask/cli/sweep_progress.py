"""One display for jobs that run side by side. Each job's own output goes to a file."""

import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn, TimeRemainingColumn

from vitmask.distributed.signals import STOP_SIGNALS
from vitmask.errors import RunError
from vitmask.runs.directory import Record, RunDirectory
from vitmask.terminal import duration, printable

_SECONDS_BETWEEN_LOG_LINES = 30


@dataclass
class _Running:
    run: RunDirectory
    log: Path
    log_start: int  # earlier attempts wrote up to here
    bar: TaskID
    started: float
    step: int = 0
    steps: int | None = None


class SweepProgress:
    """A line for each job that ends. A terminal also gets bars, and a log file a line now and then."""

    def __init__(self, jobs: int, logs: Path) -> None:
        self.jobs, self.logs, self.ended = jobs, logs, 0
        name = TextColumn("{task.description}", markup=False)
        console = Console(markup=False, highlight=False, emoji=False)
        # Jobs are forked from this process, so it must have no thread and no redirected streams.
        self.bars = Progress(
            *(name, BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()),
            console=console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
            disable=not console.is_terminal,
        )
        self._all = self.bars.add_task("All jobs", total=jobs)
        self._running: dict[Path, _Running] = {}
        self._said: set[str] = set()
        self._last_line = time.monotonic()

    def __enter__(self) -> Self:
        self.bars.start()
        return self

    def __exit__(self, *exception: object) -> None:
        with suppress(OSError):  # the terminal may be gone
            self.bars.stop()

    def start(self, path: Path) -> Path:
        """Returns the file for the job's output."""
        (log := self.logs / f"{path.name}.log").touch()
        bar = self.bars.add_task(printable(path.name), total=None)
        self._running[path] = _Running(RunDirectory(path), log, log.stat().st_size, bar, time.monotonic())
        return log

    def update(self) -> None:
        for job in self._running.values():
            with suppress(RunError, OSError):  # it has not begun, or is rewinding its log
                job.steps = job.steps or job.run.read().get("steps")
                job.step = max([job.step, *(row["step"] for row in job.run.metrics.read_new())])
            self.bars.update(job.bar, total=job.steps, completed=job.step)
        with suppress(OSError):
            self.bars.refresh()
        if (
            self.bars.disable
            and self._running
            and time.monotonic() - self._last_line > _SECONDS_BETWEEN_LOG_LINES
        ):
            states = (f"{path.name} {job.step:,}/{job.steps or 0:,}" for path, job in self._running.items())
            self._say(f"Running: {', '.join(states)}")

    def end(self, path: Path, exit_code: int) -> str | None:
        """Say how the job ended, and pass on what it warned of. Returns a line if it failed."""
        job, failure = self._running.pop(path), None
        self.ended += 1
        self.bars.remove_task(job.bar)
        self.bars.advance(self._all)
        output = job.log.read_bytes()[job.log_start :].decode(errors="replace").splitlines()
        for line in output:
            if line.startswith("Warning:") and line not in self._said:
                self._said.add(line)
                self._say(line, "yellow")
        place = f"[{self.ended:>{len(str(self.jobs))}}/{self.jobs}] {path.name}"
        if exit_code == 0:
            top1 = self._record(job).get("result", {}).get("val/top1")
            score = "finished" if top1 is None else f"top-1 {top1:.2f}%"
            self._say(f"{place}: {score} ({duration(time.monotonic() - job.started)})")
        elif exit_code - 128 in STOP_SIGNALS:
            self._say(f"{place}: stopped. The same command with hydra.sweep.dir={self.logs.parent} goes on.")
        else:
            errors = [line.removeprefix("Error: ") for line in output if line.startswith("Error: ")]
            cause = errors[-1] if errors else f"Its process ended with code {exit_code}."
            self._say(f"{place} failed. {cause} See {job.log}", "red")
            failure = f"{path}. {cause}"
        return failure

    def _record(self, job: _Running) -> Record:
        with suppress(RunError):
            return job.run.read()
        return {}

    def _say(self, text: str, style: str | None = None) -> None:
        self._last_line = time.monotonic()
        with suppress(OSError):
            self.bars.console.print(printable(text), style=style, soft_wrap=True)
