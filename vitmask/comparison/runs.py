"""Find runs and read them into arrays."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vitmask.errors import RunError
from vitmask.runs.directory import Record, RunDirectory, relocated_config
from vitmask.runs.logs import Row
from vitmask.runs.resuming import recipe_of
from vitmask.settings import backend_title
from vitmask.settings.keys import flatten


@dataclass(frozen=True)
class Omission:
    """A run that has no part in an outcome, and why."""

    path: Path
    kind: str  # failed, unfinished, unpaired, duplicate, unreadable or evaluation
    reason: str


class Tuning(NamedTuple):
    """A run's value of the setting that `--best-of` chooses."""

    key: str
    value: Any


@dataclass(frozen=True, eq=False)
class Run:
    """A training run's record and logs."""

    path: Path
    record: Record
    steps: np.ndarray
    losses: np.ndarray  # at those steps; NaN where it was not finite
    validations: list[Row]
    probes: list[Row]
    speed: list[Row]
    tuning: Tuning | None = None

    @property
    def seed(self) -> int:
        return self.record["config"]["seed"]

    @property
    def attention(self) -> dict[str, Any]:
        return self.record["config"]["attention"]

    @property
    def title(self) -> str:
        return backend_title(self.attention)

    @property
    def is_control(self) -> bool:
        return self.attention["name"] == "control"

    @property
    def is_watched(self) -> bool:
        """Whether it is someone's own loop, which `watch` recorded."""
        return self.record.get("kind") == "watch"

    @property
    def started(self) -> bool:
        return self.record["devices"] is not None

    @property
    def failed(self) -> bool:
        return self.record["status"] == "failed"

    @property
    def diverged(self) -> bool:
        return bool(self.record.get("non_finite"))

    @property
    def has_attention_dropout(self) -> bool:
        return any(site.get("dropout_p") for row in self.probes[:1] for site in row["sites"].values())

    @property
    def finished(self) -> bool:
        return self.record["status"] == "finished" and self.has("val/top1")

    @property
    def last_step(self) -> int:
        if self.record["status"] == "finished":
            return self.record.get("last_step") or self.record["steps"]
        return int(self.steps[-1]) if len(self.steps) else 0

    @property
    def stopped_early(self) -> bool:
        return self.finished and self.last_step < self.record["steps"]

    @property
    def is_cut_short(self) -> bool:
        """Whether metrics.jsonl has lost the last validation, of which run.json has a copy."""
        logged = self.validations[-1]["step"] if self.validations else -1
        has_result = self.record["status"] == "finished" and "val/top1" in self.record.get("result", {})
        return has_result and logged < (self.record["validated_step"] or self.last_step)

    @property
    def lacks_last_probe(self) -> bool:
        """A finished run is probed at its last step, when its scores are largest."""
        return self.finished and bool(self.probes) and self.probes[-1]["step"] < self.last_step

    @property
    def final(self) -> Row:
        """The scores of its last validation."""
        return (
            self.record["result"] if self.is_cut_short else self.validations[-1] if self.validations else {}
        )

    def has(self, metric: str) -> bool:
        return self.final.get(metric) is not None

    def losses_at(self, steps: np.ndarray) -> np.ndarray:
        return self.losses[np.searchsorted(self.steps, steps)]

    def callbacks(self) -> dict[str, Any]:
        config = relocated_config(self.record, ".")
        return flatten(config.get("callbacks", {}), "callbacks.")

    def setting(self) -> dict[str, Any]:
        """All that decides the result, apart from attention and the seed."""
        recipe = recipe_of(self.record["config"]) | {
            "data fingerprint": "/".join(self.record["data"].get("fingerprint", {}).values()),
            "first step": self.record.get("first_step", 0),
            "model code": self.record.get("model_source"),
        }
        return {
            key: value for key, value in recipe.items() if key != "seed" and not key.startswith("attention.")
        }

    def omission(self) -> Omission:
        """For a run that did not finish."""
        if self.failed or not self.started:
            return Omission(self.path, "failed", self.record.get("error", "It never started."))
        if self.record["status"] == "finished":
            return Omission(self.path, "unfinished", "It has no validation with a val/top1.")
        planned = f" of {steps:,}" if (steps := self.record.get("steps")) else ""
        reached = f"{self.last_step:,}{planned} steps"
        return Omission(self.path, "unfinished", f"Its status is {self.record['status']}, after {reached}.")


def load_runs(folders: list[Path]) -> tuple[list[Run], list[Omission]]:
    runs, omissions = [], []
    for path in _run_directories(folders):
        directory = RunDirectory(path)
        try:
            record = directory.read()
            if record.get("kind") == "eval":
                omissions.append(Omission(path, "evaluation", "It is not a training run."))
            else:
                runs.append(_load(directory, record))
        except RunError as error:
            omissions.append(Omission(path, "unreadable", str(error)))
    return runs, omissions


def _run_directories(folders: list[Path]) -> list[Path]:
    found: dict[Path, Path] = {}
    for folder in folders:
        if not folder.is_dir():
            raise RunError(f"There is no folder {folder}. Give the directories of runs or sweeps.")
        inside: dict[Path, Path] = {}
        visited = set()
        for parent, children, files in os.walk(folder, followlinks=True):
            real, is_run = Path(parent).resolve(), bool({"run.json", "metrics.jsonl"} & set(files))
            children[:] = [] if is_run or real in visited else sorted(c for c in children if c[0] != ".")
            visited.add(real)
            inside |= {real: Path(parent)} if is_run else {}
        if not inside:
            raise RunError(
                f"There is no run.json in or under {folder}. Give the directories of runs or sweeps."
            )
        found |= inside
    return list(found.values())


def _load(directory: RunDirectory, record: Record) -> Run:
    by_step: dict[int, Row] = {}
    for row in directory.metrics.read():
        by_step.setdefault(row["step"], {}).update(row)
    rows = [by_step[step] for step in sorted(by_step)]
    training = [row for row in rows if "train/loss" in row]
    steps = np.array([row["step"] for row in training], dtype=np.int64)
    losses = np.array([row["train/loss"] for row in training], dtype=np.float64)
    validations = [row for row in rows if "val/top1" in row]
    return Run(
        directory.path, record, steps, losses, validations, directory.probes.read(), directory.speed.read()
    )
