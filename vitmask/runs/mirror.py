"""The W&B mirror: a process that copies a run directory's rows to W&B, so that no outage can reach training.

`Mirror` starts this module as that process, and tells it the run's exit code through its standard input.
"""

import gc
import importlib
import os
import select
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from vitmask.distributed.signals import STOP_SIGNALS
from vitmask.runs.directory import Record, RunDirectory, model_title
from vitmask.runs.logs import Row, scalars_of
from vitmask.runs.wandb_access import project_name, start_run, sync_command
from vitmask.terminal import say, warn

PATIENCE = 120  # seconds that W&B gets to finish after the run has
_USUAL_SECONDS = 5  # all that it gets after a stop signal, since a scheduler's allowance is short
_POLL_SECONDS = 1.0


class Mirror:
    """A run's handle on the process that copies it to W&B."""

    def __init__(self, run: RunDirectory) -> None:
        self.errors = run.path / "wandb" / "mirror.log"
        self.errors.parent.mkdir(exist_ok=True)
        with self.errors.open("ab") as errors:
            self.process = subprocess.Popen(
                # -P keeps a wandb/ folder in the working directory from being imported as the library.
                [sys.executable, "-P", "-m", __name__, run.path],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
                start_new_session=True,  # it must outlive a Ctrl-C for long enough to report it
            )
        self.relay = threading.Thread(target=self._relay, daemon=True)
        self.relay.start()

    def close(self, exit_code: int, is_stopping: Callable[[], bool] = lambda: False) -> None:
        """Wait for W&B to finish. After a stop signal, leave it to finish by itself."""
        assert self.process.stdin is not None
        with suppress(OSError), self.process.stdin as orders:
            print(exit_code, file=orders)
        deadline = time.monotonic() + PATIENCE
        self.relay.join(_USUAL_SECONDS)
        if self.relay.is_alive() and not is_stopping():
            say(f"Waiting for W&B, for up to {PATIENCE} s. The run directory is complete, so Ctrl-C is safe.")
        while self.relay.is_alive() and not is_stopping() and time.monotonic() < deadline:
            self.relay.join(0.1)
        if self.relay.is_alive() and is_stopping():
            say("W&B has not finished, and goes on in the background.")
            return
        self.process.kill()
        self.relay.join()

    def _relay(self) -> None:
        """Print what the process says, and warn at once if it fails."""
        assert self.process.stdout is not None
        with self.process.stdout as lines:
            for line in lines:
                say(line.rstrip())
        if self.process.wait():
            files = self.errors.with_name("latest-run")
            remedy = f" To upload what it has: {sync_command(files.resolve())}" if files.exists() else ""
            warn(f"W&B did not get the whole run; see {self.errors}. The run directory is complete.{remedy}")


def _follow(run: RunDirectory, parent: int) -> None:
    """Send the logs' rows as they come, until the exit code arrives or the run's process dies."""
    # An offline run cannot be continued, so the new one replays the logs and takes its place.
    for folder in list(run.path.glob("wandb/offline-run-*")):
        shutil.rmtree(folder, ignore_errors=True)
    board = start_run(run.path, _tell, **_identity(run.read()))
    board.define_metric("*", step_metric="step")
    already_sent = board.step  # after an online resume; steps that are run again have the same values
    pending: dict[int, Row] = defaultdict(dict)
    newest, exit_code = 0, None
    while exit_code is None:
        exit_code = _exit_code(parent)
        for log in (run.metrics, run.probes, run.speed):
            for row in log.read_new():
                pending[row["step"]] |= scalars_of(row)
                newest = row["step"] if log is run.metrics else newest
        # The newest step waits, since its validation or probe may be to come: now, or in an online resume.
        is_complete = exit_code == 0 or (exit_code is not None and board.offline)
        for step in sorted(step for step in pending if step < newest or is_complete):
            row = pending.pop(step)
            if step >= already_sent:
                board.log(row, step=step, commit=True)
    signal.alarm(PATIENCE)  # nobody may be left to end this process
    board.summary.update({key: run.read()[key] for key in ("status", "error")})
    board.finish(exit_code=exit_code)


def _identity(record: Record) -> dict[str, Any]:
    """The run's names in W&B: from the config, or else from W&B's own variables, or else our defaults."""
    config, env = record["config"], os.environ
    usual_group = f"{model_title(record)}-{config['data']['name']}"
    return {
        "id": record["id"],
        "name": env.get("WANDB_NAME") or f"{record['backend']}-seed{config['seed']}",
        "group": config["logger"]["group"] or env.get("WANDB_RUN_GROUP") or usual_group,
        "job_type": env.get("WANDB_JOB_TYPE") or record["backend"][:64],
        "project": project_name(config["logger"]["project"]),
        "entity": config["logger"]["entity"],
        "config": {**config, "backend": record["backend"]},
        "allow_val_change": True,
    }


def _exit_code(parent: int) -> int | None:
    if select.select([sys.stdin], [], [], _POLL_SECONDS)[0]:
        return int(sys.stdin.readline() or 1)
    return None if os.getppid() == parent else 1


def _tell(text: str) -> None:
    with suppress(OSError):
        os.write(1, os.fsencode(text + "\n"))


if __name__ == "__main__":
    for signum in STOP_SIGNALS:
        signal.signal(signum, signal.SIG_IGN)
    gc.disable()  # collecting while W&B is imported, and again at the exit, is a fifth of this process's work
    importlib.import_module("wandb")
    gc.freeze()
    gc.enable()
    directory, parent = RunDirectory(Path(sys.argv[1])), os.getppid()
    with FileLock(directory.path / "wandb" / ".lock"):  # a killed run's mirror may still be finishing
        _follow(directory, parent)
