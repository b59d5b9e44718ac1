"""Run vitmask as a user does, and read what it leaves."""

import json
import multiprocessing
import os
import shutil
import signal
import socket
import time
from contextlib import suppress
from pathlib import Path
from unittest import mock

import psutil
import torch

from vitmask.cli.main import main

ROOT = Path(__file__).parents[1]
QUICK = [
    "logger=none",
    "trainer.accelerator=cpu",
    "data.batch_size=12",
    "model.depth=2",
    "trainer.max_steps=4",
    "trainer.limit_val_batches=5",
]


def with_defaults(defaults, overrides):
    given = {str(override).partition("=")[0] for override in overrides}
    return [
        *(default for default in defaults if default.partition("=")[0] not in given),
        *map(str, overrides),
    ]


def train_command(directory, *overrides):
    where = "hydra.sweep.dir" if "-m" in overrides else "hydra.run.dir"
    return ["train", *with_defaults(QUICK, overrides), f"{where}={directory}"]


def train(directory, *overrides, expect=0):
    assert main(train_command(directory, *overrides)) == expect
    return directory


def custom(file, function):
    return ["attention=custom", f"attention.fn={ROOT / file}:{function}"]


def record(directory):
    return json.loads((directory / "run.json").read_text())


def rows(directory, key="step", file="metrics.jsonl"):
    def refuse(constant):
        raise AssertionError(f"{constant} is not strict JSON")

    parsed = [json.loads(line, parse_constant=refuse) for line in (directory / file).read_text().splitlines()]
    return [row for row in parsed if key in row]


def losses(directory):
    return [row["train/loss"] for row in rows(directory, "train/loss")]


def checkpoint(directory):
    return torch.load(directory / "checkpoints" / "last.ckpt", weights_only=True)


def assert_same_run(ours, theirs):
    assert (ours / "metrics.jsonl").read_text() == (theirs / "metrics.jsonl").read_text()
    saved, expected = checkpoint(ours), checkpoint(theirs)
    for key in {"state_dict", "state_dict_ema"} & {*saved, *expected}:
        torch.testing.assert_close(saved[key], expected[key], rtol=0, atol=0)


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def _as_own_group(arguments, prepare):
    os.setsid()
    prepare()
    raise SystemExit(main(arguments))


class Background:
    """A command in a process group of its own. It is forked, which saves the imports, and then prepared."""

    def __init__(self, arguments, prepare=lambda: None):
        import vitmask.training.train  # noqa: F401

        self.process = multiprocessing.get_context("fork").Process(
            target=_as_own_group, args=(arguments, prepare)
        )
        self.process.start()
        self.pid, self.family = self.process.pid, []

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        with suppress(ProcessLookupError):
            self.signal_group(signal.SIGKILL)
        self.process.join()

    def signal_group(self, signum):
        os.killpg(self.pid, signum)

    def wait_for_step(self, directory, step):
        def reached():
            assert self.process.exitcode is None
            log = directory / "metrics.jsonl"
            return log.exists() and log.read_text().count("train/loss") >= step

        wait_until(reached)
        self.family = psutil.Process(self.pid).children(recursive=True)

    def exit_code(self):
        """It also waits for everything that the command had started."""
        wait_until(lambda: self.process.exitcode is not None)
        wait_until(lambda: not any(map(_alive, self.family)), seconds=60)
        return self.process.exitcode


def srun_tasks(count):
    """For each task of `srun -n COUNT` on this machine, what it adds to the environment."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        step = {
            "MASTER_PORT": probe.getsockname()[1],
            "SLURM_NODELIST": "127.0.0.1",
            "SLURM_STEP_NUM_NODES": 1,
        }
    step |= {"SLURM_NTASKS": count, "SLURM_STEP_NUM_TASKS": count}
    tasks = [step | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank} for rank in range(count)]
    return [{name: str(value) for name, value in task.items()} for task in tasks]


def _alive(process):
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def own(key, name, /, **arguments):
    """The overrides that put something from extensions.py under `key`."""
    target = f"{key}._target_={ROOT / 'tests' / 'training' / 'extensions.py'}:{name}"
    return [target, *(f"{key}.{argument}={value}" for argument, value in arguments.items())]


def interrupted(directory, step, *overrides):
    """A run that SIGTERM has stopped after exactly that step."""
    with mock.patch.dict(os.environ, INTERRUPT_AT=str(step)):
        train(directory, *overrides, *own("callbacks.interrupt", "Interrupt"), expect=143)
    assert checkpoint(directory)["step"] == step
    return directory


def moved(run, target):
    """The run in another directory, as if it had been trained there."""
    shutil.copytree(run, target)
    (target / "run.json").write_text((run / "run.json").read_text().replace(str(run), str(target)))
    return target


def resumed(directory, *overrides):
    assert main(["resume", str(directory), *overrides]) == 0
    return directory
