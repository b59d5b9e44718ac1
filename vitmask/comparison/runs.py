"""`Run`: a run as a comparison sees it, and finding the runs under some folders."""

import os
from collections.abc import Hashable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from vitmask.errors import RunError
from vitmask.runs.commands import key_of
from vitmask.runs.directory import Record, RunDirectory, relocated_config
from vitmask.runs.logs import Row
from vitmask.runs.resuming import recipe_of
from vitmask.runs.upgrade import align_fingerprints
from vitmask.settings import backend_title
from vitmask.settings.keys import flatten

_DTYPES = {"32": "float32", "bf16-mixed": "bf16", "16-mixed": "fp16"}


class Omission(NamedTuple):
    """A run that has no part in an outcome, and why."""

    path: Path
    kind: Literal["failed", "unfinished", "unpaired", "duplicate", "unreadable", "evaluation"]
    reason: str


class Tuning(NamedTuple):
    """A run's value of the setting that `--best-of` chooses."""

    key: str
    value: Any


@dataclass(frozen=True, eq=False)
class Run:
    """The record and logs of a run of the trainer, of a watched loop, or of an evaluation."""

    path: Path
    record: Record
    steps: np.ndarray
    losses: np.ndarray  # at those steps; NaN where it was not finite
    validations: list[Row]
    probes: list[Row]
    speed: list[Row]
    tuning: Tuning | None = None
    steps_go_back: bool = False  # as in a loop that counted them anew in each epoch

    @property
    def config(self) -> dict[str, Any]:
        return self.record["config"]

    @property
    def seed(self) -> int:
        return self.config["seed"]

    @property
    def title(self) -> str:
        """The name of its backend, with the options."""
        return backend_title(self.config["attention"])

    @property
    def dtype(self) -> str:
        return _DTYPES[self.record["precision"]]

    @property
    def is_control(self) -> bool:
        return self.config["attention"]["name"] == "control"

    @property
    def is_watched(self) -> bool:
        """Whether it is someone's own loop, which `watch` recorded."""
        return self.record["kind"] == "watch"

    @property
    def is_evaluation(self) -> bool:
        return self.record["kind"] == "eval"

    @property
    def has_nothing_to_probe(self) -> bool:
        """Whether its model has no attention, or none that is plain softmax attention."""
        return self.record["attention"]["sites"] == []

    @property
    def attention_dropout(self) -> set[float]:
        """The rates of attention dropout that its sites use. It is empty without any."""
        return {site["dropout_p"] for row in self.probes[:1] for site in row["sites"].values()} - {0}

    @property
    def stopped_early(self) -> bool:
        return self.has_ended and self.last_step < (self.record["steps"] or 0)

    @property
    def has_early_stopping(self) -> bool:
        """Whether its scores may end it, and the clock may not."""
        has_callback = any(str(value).endswith("EarlyStopping") for value in self.callbacks().values())
        return has_callback and not self.config["trainer"]["max_time"]

    @property
    def started(self) -> bool:
        """False for a sweep's job that failed before it reached a device."""
        return self.record["devices"] is not None

    @property
    def failed(self) -> bool:
        return self.record["status"] == "failed"

    @property
    def diverged(self) -> bool:
        return self.record["non_finite"] is not None

    @property
    def has_ended(self) -> bool:
        return self.record["status"] == "finished"

    @property
    def finished(self) -> bool:
        """Whether it ran to its end and has a final top-1."""
        return self.has_ended and self.has("val/top1")

    @property
    def last_step(self) -> int:
        if self.has_ended:  # a watched loop has no plan: its `steps` are those done
            return self.record["last_step"] or self.record["steps"] or 0
        return int(self.steps[-1]) if len(self.steps) else 0

    @property
    def is_cut_short(self) -> bool:
        """Whether metrics.jsonl has lost the last validation, of which run.json has a copy."""
        logged = self.validations[-1]["step"] if self.validations else -1
        has_result = self.has_ended and "val/top1" in self.record["result"]
        validated = self.record["validated_step"]
        return has_result and logged < (self.last_step if validated is None else validated)

    @property
    def final(self) -> Row:
        """The scores of its last validation."""
        if self.is_cut_short:
            return self.record["result"]
        return self.validations[-1] if self.validations else {}

    def has(self, metric: str) -> bool:
        return self.final.get(metric) is not None

    def losses_at(self, steps: np.ndarray) -> np.ndarray:
        return self.losses[np.searchsorted(self.steps, steps)]

    def overrides(self) -> dict[str, str]:
        """The keys that its command sets, with their values as they were typed."""
        command = [] if self.is_watched else self.record["command"]
        return {key_of(part): part.partition("=")[2] for part in command}

    def dropout_draws(self) -> list[Any] | None:
        """What decides the masks of a dropout or drop path in `model`, besides the seed. None without one."""
        if self.is_watched or not any("drop" in key and rate for key, rate in self.config["model"].items()):
            return None
        devices, trainer = self.record["devices"], self.config["trainer"]
        ranks = devices["per_node"] * devices["nodes"]
        return [devices["type"], ranks, trainer["accumulate_grad_batches"], trainer["compile"]]

    def callbacks(self) -> dict[str, Any]:
        """The keys of its `callbacks` section, with paths into its own directory made relative."""
        if self.is_watched:  # all of whose config is in its setting
            return {}
        return flatten({"callbacks": relocated_config(self.record, ".").get("callbacks", {})})

    def setting(self) -> dict[str, Any]:
        """The config keys that decide the result, apart from attention and the seed."""
        config = {key: value for key, value in self.config.items() if key not in ("seed", "attention")}
        return flatten(config) if self.is_watched else recipe_of(config)  # any key of a loop's may count

    def inputs(self) -> dict[str, Hashable | None]:
        """What else decides the result, and is the same for every seed. None where that was not recorded."""
        data = self.record["data"]["fingerprint"]
        return {
            "training data": data.get("train"),
            "validation data": data.get("val"),
            "weights file": self.record["weights_digest"],
            "model code": self.record["model_source"],
            "first step": self.record["first_step"],
        }

    def omission(self) -> Omission:
        """Why a run that did not finish is left out."""
        if self.failed or not self.started:
            return Omission(self.path, "failed", self.record["error"] or "It never started.")
        if (status := self.record["status"]) == "finished":
            return Omission(self.path, "unfinished", "It has no validation with a val/top1.")
        planned = f" of {steps:,}" if (steps := self.record["steps"]) else ""
        return Omission(
            self.path, "unfinished", f"Its status is {status}, after {self.last_step:,}{planned} steps."
        )


def load_runs(folders: list[Path]) -> tuple[list[Run], list[Omission]]:
    """The runs in and under the folders, and those left out. Evaluations count where nothing was trained."""
    runs, omissions = [], []
    found = {path.resolve(): path for folder in folders for path in _run_directories(folder)}
    for path in found.values():
        directory = RunDirectory(path)
        try:
            runs.append(_load(directory))
        except RunError as error:
            omissions.append(Omission(path, "unreadable", str(error)))
    align_fingerprints([run.record for run in runs])
    if not (trained := [run for run in runs if not run.is_evaluation]):
        return runs, omissions
    reason = "It is not a training run. Compare evaluations on their own."
    return trained, omissions + [
        Omission(run.path, "evaluation", reason) for run in runs if run.is_evaluation
    ]


def _run_directories(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise RunError(f"There is no folder {folder}. Give the directories of runs or sweeps.")
    found, visited = [], set()
    for parent, children, files in os.walk(folder, followlinks=True):
        real, is_run = Path(parent).resolve(), bool({"run.json", "metrics.jsonl"} & set(files))
        children[:] = [] if is_run or real in visited else sorted(c for c in children if c[0] != ".")
        visited.add(real)
        if is_run:
            found.append(Path(parent))
    if not found:
        raise RunError(f"There is no run.json in or under {folder}. Give the directories of runs or sweeps.")
    return found


def _load(directory: RunDirectory) -> Run:
    record, logged = directory.read(), directory.metrics.read()
    by_step: dict[int, Row] = {}
    for row in logged:
        by_step.setdefault(row["step"], {}).update(row)
    rows = [by_step[step] for step in sorted(by_step)]
    training = [row for row in rows if "train/loss" in row]
    steps = np.array([row["step"] for row in training], dtype=np.int64)
    losses = np.array([row["train/loss"] for row in training], dtype=np.float64)
    validations = [row for row in rows if "val/top1" in row]
    go_back = any(b < a for a, b in pairwise(row["step"] for row in logged if "train/loss" in row))
    probes, speed = directory.probes.read(), directory.speed.read()
    return Run(directory.path, record, steps, losses, validations, probes, speed, steps_go_back=go_back)
