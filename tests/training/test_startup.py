"""What a run imports, and its allocator. Each takes a process of its own, in which nothing has run yet."""

import os
import platform
import subprocess
import sys

import pytest

from tests.commands import ROOT, train_command

PROGRAM = """
import sys
from vitmask.cli.main import main

assert main(sys.argv[1:]) == 0
loaded = {"matplotlib", "scipy", "transformers", "wandb"} & sys.modules.keys()
assert not loaded, loaded

import torch
from lightning.pytorch.core.module import Metric
from torchmetrics.classification import BinaryAccuracy
import torchmetrics

accuracy = BinaryAccuracy()
assert isinstance(accuracy, Metric) and torchmetrics.MeanMetric
assert accuracy(torch.tensor([0, 1]), torch.tensor([1, 1])) == 0.5
assert type(accuracy.plot()[0]).__name__ == "Figure"
assert torchmetrics.utilities.plot.plot_curve and "wandb" not in sys.modules
"""


def test_a_run_loads_no_library_that_it_does_not_call_and_a_callback_gets_all_of_torchmetrics(tmp_path):
    command = [sys.executable, "-c", PROGRAM, *train_command(tmp_path, "trainer.max_steps=1")]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


ALLOCATIONS = """
import resource
from vitmask.distributed.allocator import keep_freed_memory

def faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    [b"x" * 2**22 for _ in range(20)]
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

faults()
usual = faults()
keep_freed_memory()
faults()
assert faults() < usual / 10, usual
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it tunes glibc")
def test_memory_that_a_step_frees_is_not_faulted_in_again():
    plain = {name: value for name, value in os.environ.items() if not name.startswith("MALLOC_")}
    subprocess.run([sys.executable, "-c", ALLOCATIONS], cwd=ROOT, env=plain, check=True)
