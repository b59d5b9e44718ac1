"""What a run imports. It takes a process of its own, since the tests have imported everything."""

import subprocess
import sys

from tests.commands import ROOT

PROGRAM = """
import sys
from vitmask.training.startup import import_task

import_task("train")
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


def test_a_run_loads_no_library_that_it_does_not_call_and_a_callback_gets_all_of_torchmetrics():
    result = subprocess.run([sys.executable, "-c", PROGRAM], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
