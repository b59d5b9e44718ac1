"""Run the probes, and write probes.jsonl."""

import time

from lightning.pytorch.utilities import move_data_to_device

from vitmask.numerics.probes import probe
from vitmask.runs.directory import RunDirectory
from vitmask.training.callbacks.base import StepCallback
from vitmask.training.datamodule import TrainingShare
from vitmask.training.module import ViTModule
from vitmask.training.ranks import Ranks

_TOKENS = 128  # per probe: enough for a steady error, and few enough to cost little in float64


class Prober(StepCallback):
    def __init__(
        self, module: ViTModule, share: TrainingShare, ranks: Ranks, run: RunDirectory, tokens: int
    ) -> None:
        super().__init__(module)
        self.share, self.ranks, self.run = share, ranks, run
        self.images = -(-_TOKENS // tokens)
        self.seconds = 0.0

    def on_step_end(self, step: int) -> None:
        if not self.module.plan.probes_at(step):
            return
        started, classifier = time.perf_counter(), self.module.classifier
        batch = move_data_to_device(self.share.first_images(step, self.images), self.ranks.device)
        sites = probe(classifier.network, lambda: classifier(batch), self.ranks.hardware.dtype)
        self.run.probes.append([{"step": step, "sites": sites}])
        self.seconds += time.perf_counter() - started
