"""One run's files. docs/runs.md describes their format."""

import fcntl
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from vitmask.atomic import atomic_write
from vitmask.errors import RunError
from vitmask.runs.logs import Log, strict
from vitmask.terminal import warn

FORMAT = 1
Record = dict[str, Any]


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.record_file = path / "run.json"
        self.checkpoint = path / "checkpoints" / "last.ckpt"
        self.predictions = path / "predictions.csv"
        # Three files, so that metrics.jsonl is the same bits from run to run, with or without probes.
        self.metrics = Log(path / "metrics.jsonl")
        self.probes = Log(path / "probes.jsonl")
        self.speed = Log(path / "speed.jsonl")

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

    def write(self, record: Record) -> None:
        record = {"format": FORMAT, **record, "updated": datetime.now(UTC).isoformat(timespec="seconds")}
        with atomic_write(self.record_file) as file:
            file.write(json.dumps(strict(record), indent=2).encode() + b"\n")

    def update(self, **changes: Any) -> None:
        self.write(self.read() | changes)

    def rewind(self, step: int) -> None:
        """Drop what was logged after the checkpoint at `step`. Its validation and probe will run again."""
        self.metrics.rewind(lambda row: row["step"] < step or (row["step"] == step and "train/loss" in row))
        self.probes.rewind(lambda row: row["step"] < step)
        self.speed.rewind(lambda row: row["step"] <= step)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other runs out. The system releases the lock however this process ends."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = (self.path / ".lock").open("a")
        except OSError as error:
            raise RunError(
                f"Cannot write to {self.path}: {error.strerror}. Set hydra.run.dir elsewhere."
            ) from None
        with lock:
            try:
                fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                raise RunError(
                    f"{self.path} is in use by a live run. Stop that run, or choose another hydra.run.dir."
                ) from None
            except OSError:
                warn(f"This file system has no locks, so nothing keeps a second run out of {self.path}.")
            try:
                yield
            finally:
                if not self.record_file.exists():  # it never started, so it leaves nothing behind
                    (self.path / ".lock").unlink(missing_ok=True)
                    self.remove_if_empty()

    def remove_if_empty(self) -> None:
        with suppress(OSError):
            self.path.rmdir()
