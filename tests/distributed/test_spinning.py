"""A process that has used several OpenMP threads cannot fork safely, so these start their own."""

import os
import subprocess
import sys

import pytest

from tests.commands import assert_same_run, train_command

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs GNU OpenMP")]

# The load comes and goes all the time.
CHANGING_LOAD = """
import itertools, sys
from vitmask.cli.main import main
from vitmask.distributed import spinning

loads = itertools.cycle([True, True, False])
spinning._is_crowded = lambda threads, done: not done.wait(0.05) and next(loads)
sys.exit(main(sys.argv[1:]))
"""
SEES_A_BUSY_CORE = """
import os, subprocess, sys, threading
from vitmask.distributed.spinning import _is_crowded

cores = len(os.sched_getaffinity(0))
with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
    looks = [_is_crowded(cores, threading.Event()) for _ in range(3)]
    busy.kill()
assert any(looks)
"""


def test_how_threads_wait_changes_no_bit(tmp_path):
    for name, variables in {"changing": {}, "fixed": {"OMP_WAIT_POLICY": "passive"}}.items():
        command = train_command(tmp_path / name, "data.batch_size=120", "trainer.max_steps=10")
        environment = os.environ | {"OMP_NUM_THREADS": "2"} | variables
        subprocess.run([sys.executable, "-c", CHANGING_LOAD, *command], env=environment, check=True)
    assert_same_run(tmp_path / "changing", tmp_path / "fixed")


def test_a_busy_core_is_noticed():
    assert subprocess.run([sys.executable, "-c", SEES_A_BUSY_CORE]).returncode == 0
