"""Run each step in a process of its own, since one CUDA error ruins a process and a kernel can hang."""

import faulthandler
import json
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

STATUSES = ("skipped", "pass", "warn", "FAIL", "TIMEOUT", "CRASH")  # from best to worst
_PROCESSES = multiprocessing.get_context("forkserver")
_LOG_END = 10_000


@dataclass(frozen=True)
class Row:
    """One line of the table, and the figures behind it."""

    status: str
    detail: str
    figures: dict[str, Any] = field(default_factory=dict)
    name: str = ""  # by default, the step's


@dataclass(frozen=True)
class Step:
    """Work that yields rows, for a process of its own."""

    name: str
    work: Callable[[], Iterable[Row]]
    weight: int = 1  # its share of the time
    skip: str | None = None  # why it cannot run here
    is_reported: bool = True


@dataclass(frozen=True)
class Result:
    """What a step yielded, with a last row if it ended early."""

    step: str
    rows: list[Row]
    seconds: float = 0
    log: str = ""

    def __post_init__(self) -> None:
        self.rows[:] = [replace(row, name=row.name or self.step) for row in self.rows]

    @property
    def status(self) -> str:
        return worst(row.status for row in self.rows)


def worst(statuses: Iterable[str]) -> str:
    return max(statuses, key=STATUSES.index, default="pass")


def in_brief(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def run_steps(steps: Sequence[Step], jobs: int, deadline: float) -> Iterator[Result]:
    """A result for every step, by the deadline of `time.monotonic`.

    A step that outlasts its share of the time is stopped, and gets a second turn in what the others leave.
    What it has compiled by then is in Triton's cache.
    """
    yield from (Result(step.name, [Row("skipped", step.skip)]) for step in steps if step.skip)
    stopped: dict[str, Result] = {}
    try:
        for result in _one_turn([step for step in steps if not step.skip], jobs, deadline):
            if result.status == "TIMEOUT":
                stopped[result.step] = result
            else:
                yield result
    except KeyboardInterrupt:
        yield from stopped.values()
        raise
    for result in _one_turn([step for step in steps if step.name in stopped], jobs, deadline):
        first = stopped[result.step]
        yield first if result.status == "TIMEOUT" and result.seconds < first.seconds else result


def _one_turn(steps: Sequence[Step], jobs: int, deadline: float) -> Iterator[Result]:
    waiting, running = list(steps), list[_Running]()
    with tempfile.TemporaryDirectory(prefix="vitmask-gpu-") as scratch:
        try:
            while waiting or running:
                while waiting and len(running) < jobs:
                    step, left = waiting.pop(0), deadline - time.monotonic()
                    if left <= 0:
                        yield Result(step.name, [Row("TIMEOUT", "No time was left.")])
                        continue
                    share = 2 * jobs * step.weight  # generous, since most steps end early
                    limit = left * share / (share + sum(other.weight for other in waiting))
                    running.append(_Running(step, limit, Path(scratch, str(len(waiting)))))
                if running:
                    soonest = min(job.ends for job in running) - time.monotonic()
                    wait([job.process.sentinel for job in running], max(0, soonest))
                for job in [job for job in running if job.is_over()]:
                    running.remove(job)
                    yield job.result()
        finally:
            for job in running:
                job.kill()


class _Running:
    """A step's process, with the files that take its rows and its output."""

    def __init__(self, step: Step, limit: float, stem: Path) -> None:
        self.step, self.limit, self.started = step, limit, time.monotonic()
        self.ends = self.started + limit
        self.rows, self.log = stem.with_suffix(".jsonl"), stem.with_suffix(".log")
        self.rows.touch()
        self.log.touch()
        self.process = _PROCESSES.Process(target=_in_child, args=(step, limit, self.rows, self.log))
        self.process.start()

    def is_over(self) -> bool:
        return not self.process.is_alive() or time.monotonic() >= self.ends

    def kill(self) -> None:
        """End the process and all that it started. One that is stuck in the driver may not die."""
        assert self.process.pid is not None
        self.process.kill()
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.join(2)

    def result(self) -> Result:
        code = self.process.exitcode
        self.kill()
        lines = self.rows.read_text().split("\n")[:-1]  # a last line without its end is not whole
        rows = [Row(**json.loads(line)) for line in lines]
        if code is None:
            rows.append(Row("TIMEOUT", f"Stopped after {self.limit:.0f} s. The log shows where."))
        elif code:
            rows.append(Row("CRASH", signal.strsignal(-code) or "" if code < 0 else f"Exit code {code}"))
        log = self.log.read_text(errors="replace")
        if len(log) > 2 * _LOG_END:  # a stack dump has the innermost call first, and a traceback last
            log = f"{log[:_LOG_END]}\n[...]\n{log[-_LOG_END:]}"
        return Result(self.step.name, rows, round(time.monotonic() - self.started, 1), log)


def _in_child(step: Step, limit: float, rows: Path, log: Path) -> None:
    os.setsid()
    with log.open("a") as output, rows.open("a", buffering=1) as file:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
        faulthandler.enable(2)
        faulthandler.dump_traceback_later(0.9 * limit, file=2)
        try:
            for row in step.work():
                file.write(json.dumps(asdict(row)) + "\n")
        except Exception as error:
            traceback.print_exc()
            file.write(json.dumps(asdict(Row("FAIL", in_brief(error)))) + "\n")
        sys.stdout.flush()
