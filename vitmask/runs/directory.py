"""`RunDirectory`: the files of one run. docs/runs.md describes their format."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import filelock

from vitmask.atomic import atomic_write
from vitmask.errors import RunError
from vitmask.redaction import redacted
from vitmask.runs.logs import Log, Row, strict
from vitmask.runs.upgrade import FORMAT, upgrade, with_defaults
from vitmask.settings import ModelSettings
from vitmask.settings.keys import map_strings

Record = dict[str, Any]  # the content of run.json

# A run fills in its record as it goes. What it has not got to, or has no use for, reads as this.
_NOT_RECORDED: Record = {
    "kind": "train",
    "created": "",
    "command": [],
    "job": 1,
    "backend_version": None,
    "directory": None,
    "cwd": "",
    "versions": {},
    "devices": None,
    "precision": None,
    "compiled": False,
    "data": {"classes": None, "largest_class": None, "fingerprint": {}},
    "attention": {
        "sites": None,
        "unreached": [],
        "kernel": "",
        "fingerprint": None,
        "source": None,
        "renamed_options": [],
    },
    "model_source": None,
    "parameters": None,
    "flops": None,
    "optimizer": None,
    "weights_digest": None,
    "start": None,
    "steps": None,
    "first_step": 0,
    "step_offset": 0,
    "last_step": None,
    "validated_step": None,
    "result": {},
    "best": None,
    "error": None,
    "non_finite": None,
    "probe_error": None,
    "probe_seconds": 0.0,
}


class RunDirectory:
    """A run's record, logs and checkpoints. What is read has today's format, whichever release wrote it."""

    def __init__(self, path: Path) -> None:
        self.path = path = Path(os.path.expanduser(path))
        self.record_file = path / "run.json"
        self.checkpoint = path / "checkpoints" / "last.ckpt"
        self.best_checkpoint = path / "checkpoints" / "best.ckpt"
        self.predictions = path / "predictions.csv"
        # Three files, so that metrics.jsonl is the same bits from run to run, with or without probes.
        self.metrics = Log(path / "metrics.jsonl")
        self.probes = Log(path / "probes.jsonl", self._upgraded_probes)
        self.speed = Log(path / "speed.jsonl")

    @classmethod
    def holding(cls, weights: Path) -> "RunDirectory":
        """The run that a directory is, or that a checkpoint lies in. It may not exist."""
        is_in_run = weights.is_file() and weights.absolute().parent.name == "checkpoints"
        return cls(weights.absolute().parents[1] if is_in_run else weights)

    @classmethod
    def with_checkpoint(cls, path: Path) -> tuple["RunDirectory", Path]:
        """From a run's directory, that run and its last checkpoint. From a checkpoint, its run and itself."""
        path = Path(os.path.expanduser(path))
        run = cls(path.absolute().parents[1] if path.is_file() else path)
        run.refuse_if_watched("Load the weights that the loop saved with model.weights=FILE.")
        if run.read()["kind"] == "eval" or not (path.is_file() or run.checkpoint.exists()):
            raise RunError(f"{run.path} has no checkpoint. Give a training run that has saved one.")
        return run, path if path.is_file() else run.checkpoint

    def checkpoints(self) -> list[Path]:
        """The checkpoints that exist: last.ckpt, best.ckpt and each step-N.ckpt."""
        files = [self.checkpoint, self.best_checkpoint, *self.checkpoint.parent.glob("step-????????.ckpt")]
        return [file for file in files if file.exists()]

    def read(self) -> Record:
        """The run's record, without any secret that an earlier release stored. Reading changes no file."""
        return redacted(self._upgraded())

    def write(self, record: Record) -> None:
        """Replace the record, less its secrets. A directory of an earlier format becomes one of today's."""
        # The probes go first: a row can be upgraded twice, so a crash in between does no harm.
        if self.record_file.exists() and self._as_stored()["format"] < FORMAT:
            self.probes.store_upgraded()
        stamp = {"format": FORMAT, "updated": datetime.now(UTC).isoformat(timespec="seconds")}
        with atomic_write(self.record_file) as file:
            file.write(json.dumps(strict(stamp | redacted(record) | stamp), indent=2).encode() + b"\n")

    def update(self, **changes: Any) -> None:
        """Change some keys of the record."""
        self.write(self.read() | changes)

    def refuse_if_watched(self, remedy: str) -> None:
        if self.read()["kind"] == "watch":
            raise RunError(
                f"{self.path} is what `watch` recorded of your own loop, and has no checkpoint. {remedy}"
            )

    def config_for(self, directory: Path | str) -> dict[str, Any]:
        """The run's config, with every path into its own directory leading into `directory` instead."""
        return relocated_config(self._upgraded(), directory)

    def rows(self) -> list[Row]:
        """The rows of all three logs."""
        return [row for log in (self.metrics, self.probes, self.speed) for row in log.read()]

    def rewind(self, step: int) -> None:
        """Drop what was logged after the checkpoint at `step`. Its validation and probe will run again."""
        kept: dict[Log, Callable[[Row], bool]] = {
            self.metrics: lambda row: row["step"] < step or (row["step"] == step and "train/loss" in row),
            self.probes: lambda row: row["step"] < step,
            self.speed: lambda row: row["step"] <= step,
        }
        lengths = {log: log.length_up_to(keep) if step else 0 for log, keep in kept.items()}
        for log, length in lengths.items():  # only now, so that damage in one leaves all as they were
            log.cut(length)

    def missing_steps(self, first: int, last: int) -> list[int]:
        """The steps after `first` and up to `last` that metrics.jsonl has no loss for."""
        logged = {row["step"] for row in self.metrics.read() if "train/loss" in row}
        return [step for step in range(first + 1, last + 1) if step not in logged]

    @contextmanager
    def locked(self) -> Iterator[None]:
        """A block during which no other run can use this directory."""
        try:
            held = filelock.FileLock(self.path / ".lock", thread_local=False).acquire(blocking=False)
        except filelock.Timeout:
            raise RunError(
                f"{self.path} is in use by a live run. Stop that run, or choose another hydra.run.dir."
            ) from None
        except OSError as error:
            raise RunError(
                f"Cannot write to {self.path}: {error.strerror}. Set hydra.run.dir elsewhere."
            ) from None
        with held:
            try:
                yield
            finally:
                if not self.record_file.exists():  # a run that never started leaves nothing behind
                    (self.path / ".lock").unlink(missing_ok=True)
                    self.remove_if_empty()

    def remove_if_empty(self) -> None:
        with suppress(OSError):
            self.path.rmdir()

    def _as_stored(self) -> Record:
        try:
            record = read_versioned(self.record_file, FORMAT)
        except (FileNotFoundError, NotADirectoryError):
            raise RunError(f"{self.path} has no run.json. Give the directory that a run printed.") from None
        if record is None or "status" not in record or not isinstance(record.get("config"), dict):
            raise RunError(f"{self.record_file} is damaged, or is not vitmask's. Restore it from a copy.")
        return record

    def _upgraded(self) -> Record:
        return with_defaults(upgrade(self._as_stored())[0], _NOT_RECORDED)

    def _upgraded_probes(self, rows: list[Row]) -> list[Row]:
        return upgrade(self._as_stored(), rows)[1]


def read_versioned(path: Path, newest: int) -> dict[str, Any] | None:
    """A JSON file with a `format` number, or None if it is damaged. One above `newest` is refused."""
    try:
        content = json.loads(path.read_bytes())
        is_newer = content["format"] > newest
    except (ValueError, KeyError, TypeError):
        return None
    if is_newer:
        raise RunError(
            f"{path} has format {content['format']}, and this vitmask reads {newest}. Upgrade vitmask."
        )
    return content


def model_title(record: Record) -> str:
    """The model's name in reports."""
    return ModelSettings.parse(record["model"]).title


def relocated_config(record: Record, new: Path | str) -> dict[str, Any]:
    """A record's config, in which a callback's or logger's path into the run's directory leads into `new`."""
    config, old = record["config"], record["directory"]

    def move(key: str, text: str) -> str:
        is_inside = old and key != "_target_" and f"{text}/".startswith(f"{old}/")
        return f"{new}{text.removeprefix(old)}" if is_inside else text

    sections = {key: config[key] for key in ("callbacks", "logger", "trainer") if key in config}
    return config | map_strings(sections, move)
