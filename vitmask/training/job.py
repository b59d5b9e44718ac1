"""`Job`: one training run or evaluation, as the command line hands it to every rank."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from vitmask.data.dataset import Dataset, full_fingerprint
from vitmask.fingerprint import file_digest, fingerprint, is_installed
from vitmask.runs.directory import Record
from vitmask.settings import Settings
from vitmask.settings.attention import own_code
from vitmask.targets import Instantiate, is_address


@dataclass(frozen=True)
class Job:
    """What to run, and where. It can be made and sent to a rank before Lightning has loaded."""

    kind: Literal["train", "eval"]
    settings: Settings
    path: Path  # the run directory
    command: list[str]  # as the user would type it again
    instantiate: Instantiate
    number: int = 1  # its place among the jobs of its sweep

    def record(self, dataset: Dataset, precision: str) -> Record:
        """The part of run.json that says what is about to run, and on which data."""
        splits = dataset.splits().items()
        # `wandb agent` has made the run already, and its sweep reads the result from that one.
        agents_id = os.environ.get("WANDB_RUN_ID") if "WANDB_SWEEP_ID" in os.environ else None
        return ({"id": agents_id} if agents_id else {}) | {
            "kind": self.kind,
            "backend": self.settings.attention.title,
            "command": self.command,
            "job": self.number,
            "directory": str(self.path.absolute()),
            "cwd": os.getcwd(),
            "config": self.settings.plain(),
            "precision": precision,
            "data": {
                "layout": dataset.layout,
                "classes": len(dataset.classes),
                "images": {name: len(split.labels) for name, split in splits},
                "largest_class": float(np.bincount(dataset.val.labels).max() / len(dataset.val.labels)),
                "fingerprint": {name: full_fingerprint(split) for name, split in splits},
                "sampled_fingerprint": {name: split.fingerprint() for name, split in splits},
                "unnamed_test": dataset.is_unnamed_test,
                "copies": dataset.copies,
            },
        }

    def code_fingerprints(self) -> Record:
        """The part of run.json by which a resume and a comparison recognise the user's own code."""
        chosen, model = self.settings.attention, self.settings.model.target
        own, members = own_code(chosen.plain()), chosen.members
        parts = [("fn", member) for member in members] if own.pop("fn", None) else []
        attention = "+".join(
            fingerprint(part, f"attention.{key}") if is_address(part) else part
            for key, part in (*parts, *own.items())
        )
        fn = chosen.fn if len(members) == 1 else None
        is_own_model = model and not is_installed(model, "model._target_")
        return {
            "attention": {"fingerprint": attention or None, "source": fn and file_digest(fn, "attention.fn")},
            "model_source": fingerprint(model, "model._target_") if model and is_own_model else None,
        }
