"""One run's files. docs/runs.md describes their format."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from vitmask.atomic import atomic_write
from vitmask.errors import RunError
from vitmask.locking import LockHeldError, lock
from vitmask.runs.logs import Log, Row, strict
from vitmask.settings import ModelSettings
from vitmask.settings.keys import map_strings

FORMAT = 1
Record = dict[str, Any]


def model_title(record: Record) -> str:
    return ModelSettings.parse(record["model"]).title


def relocated(config: dict[str, Any], old: str | None, new: Path | str) -> dict[str, Any]:
    """A callback's or logger's path into the directory `old`, as the same path into `new`."""

    def move(key: str, text: str) -> str:
        is_inside = old and key != "_target_" and f"{text}/".startswith(f"{old}/")
        return f"{new}{text[len(old or '') :]}" if is_inside else text

    sections = {key: config[key] for key in ("callbacks", "logger", "trainer") if key in config}
    return config | map_strings(sections, move)


class RunDirectory:
    """The paths of a run's files, and reading and writing its record, run.json."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.record_file = path / "run.json"
        self.checkpoint = path / "checkpoints" / "last.ckpt"
        self.best_checkpoint = path / "checkpoints" / "best.ckpt"
        self.predictions = path / "predictions.csv"
        # Three files, so that metrics.jsonl is the same bits from run to run, with or without probes.
        self.metrics = Log(path / "metrics.jsonl")
        self.probes = Log(path / "probes.jsonl")
        self.speed = Log(path / "speed.jsonl")

    @classmethod
    def with_checkpoint(cls, path: Path) -> tuple["RunDirectory", Path]:
        """From a run's directory, that run and its last checkpoint. From a checkpoint, its run and itself."""
        run = cls(path.absolute().parents[1] if path.is_file() else path)
        run.refuse_if_watched("Load the weights that the loop saved with model.weights=FILE.")
        if run.read().get("kind") == "eval" or not (path.is_file() or run.checkpoint.exists()):
            raise RunError(f"{run.path} has no checkpoint. Give a training run that has saved one.")
        return run, path if path.is_file() else run.checkpoint

    def checkpoints(self) -> list[Path]:
        """last.ckpt, and the copies of it and of earlier ones."""
        files = [self.checkpoint, self.best_checkpoint, *self.checkpoint.parent.glob("step-????????.ckpt")]
        return [file for file in files if file.exists()]

    def read(self) -> Record:
        try:
            record = json.loads(self.record_file.read_bytes())
            version, _, _ = int(record["format"]), record["status"], record["config"]
        except (FileNotFoundError, NotADirectoryError):
            raise RunError(f"{self.path} has no run.json. Give the directory that a run printed.") from None
        except (ValueError, KeyError, TypeError):
            raise RunError(
                f"{self.record_file} is damaged, or is not vitmask's. Restore it from a copy."
            ) from None
        if version > FORMAT:
            raise RunError(
                f"{self.path} has run format {version}, and this vitmask reads {FORMAT}. Upgrade vitmask."
            )
        return record

    def refuse_if_watched(self, remedy: str) -> None:
        if self.read().get("kind") == "watch":
            raise RunError(
                f"{self.path} is what `watch` recorded of your own loop, and has no checkpoint. {remedy}"
            )

    def write(self, record: Record) -> None:
        record = {"format": FORMAT, **record, "updated": datetime.now(UTC).isoformat(timespec="seconds")}
        with atomic_write(self.record_file) as file:
            file.write(json.dumps(strict(record), indent=2).encode() + b"\n")

    def update(self, **changes: Any) -> None:
        self.write(self.read() | changes)

    def config_for(self, directory: Path | str) -> dict[str, Any]:
        """The run's config, with every path into its own directory leading into `directory` instead."""
        record = self.read()
        return relocated(record["config"], record.get("directory"), directory)

    def rows(self) -> list[Row]:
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
        """Those after `first` and up to `last` that metrics.jsonl has no loss for."""
        logged = {row["step"] for row in self.metrics.read() if "train/loss" in row}
        return [step for step in range(first + 1, last + 1) if step not in logged]

    @contextmanager
    def locked(self) -> Iterator[None]:
        """A block during which no other run can use this directory."""
        try:
            held = lock(self.path / ".lock", wait=False)
        except LockHeldError:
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
                if not self.record_file.exists():  # it never started, so it leaves nothing behind
                    (self.path / ".lock").unlink(missing_ok=True)
                    self.remove_if_empty()

    def remove_if_empty(self) -> None:
        with suppress(OSError):
            self.path.rmdir()
