"""The process behind `Mirror`: it follows a run's logs until told the exit code, or until the run dies."""

import gc
import importlib
import os
import select
import shutil
import signal
import sys
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

from vitmask.distributed.signals import STOP_SIGNALS
from vitmask.locking import lock
from vitmask.runs.directory import Record, RunDirectory, model_title
from vitmask.runs.logs import Row, scalars_of
from vitmask.runs.mirror import PATIENCE
from vitmask.runs.wandb_access import project_name, start_run

_POLL_SECONDS = 1.0


def mirror(run: RunDirectory, parent: int) -> None:
    record = run.read()
    earlier = list(run.path.glob("wandb/offline-run-*"))
    # An offline run cannot be continued, so the new one replays the logs and takes its place.
    for folder in earlier:
        shutil.rmtree(folder, ignore_errors=True)
    board = start_run(run.path, _tell, **_identity(record))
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
        # A step is sent once the next one shows, since its validation or probe may still be to come.
        will_resume_online = exit_code and not board.offline
        for step in sorted(pending):
            if step < newest or (exit_code is not None and not will_resume_online):
                row = pending.pop(step)
                if step >= already_sent:
                    board.log(row, step=step, commit=True)
    signal.alarm(PATIENCE)  # nobody may be left to end this process
    board.summary.update({key: run.read().get(key) for key in ("status", "error")})
    board.finish(exit_code=exit_code)


def _identity(record: Record) -> dict[str, Any]:
    """The config comes first, then W&B's own variables, and then our defaults."""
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
    with lock(directory.path / "wandb" / ".lock", wait=True):  # a killed run's mirror may still be finishing
        mirror(directory, parent)
