"""`Recorder`: the one writer of a run directory, for `vitmask train`, `vitmask eval` and `watch`."""

import platform
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import torch

from vitmask.errors import Interrupted, NonFiniteError
from vitmask.failures import Failure
from vitmask.numerics.nan_trace import Origin
from vitmask.numerics.probes import Measurement
from vitmask.recording.diagnosis import non_finite_error
from vitmask.recording.replay import Replay
from vitmask.recording.speed import Speedometer, device_name
from vitmask.runs.directory import Record, RunDirectory
from vitmask.runs.logs import Log, Row
from vitmask.runs.mirror import Mirror

MIN_PROBE_INTERVAL = 50  # in steps, unless the user sets one
_PACKAGES = ("vitmask", "torch", "torchvision", "timm", "lightning", "pillow")


class Recorder:
    """Keeps a run's record and status, and writes its metrics, probes and speed.

    Every rank has one. Only rank 0's touches the files, and only from `running` on.

    Attributes:
        record: The content of run.json.
        loggers: Hears of all rows as they are written.
    """

    def __init__(
        self, files: RunDirectory, record: Record, device: torch.device, rank: int, world: int, nodes: int = 1
    ) -> None:
        self.files, self.rank, self.world, self.writes = files, rank, world, rank == 0
        self.record = _new_record(device, world // nodes, nodes) | record
        self.speed = Speedometer(device)
        self.loggers: Callable[[list[Row]], None] = lambda rows: None

    def go_on_from(self, earlier: Record, *keys: str) -> None:
        """Take over the identity and the first pass of the run that this one resumes, and its `keys`."""
        self.record |= {key: earlier[key] for key in ("id", "created", "start", *keys)}

    @contextmanager
    def running(
        self,
        describe: Callable[[BaseException], Failure] = Failure.of,
        *,
        wandb: bool = False,
        is_stopping: Callable[[], bool] = lambda: False,
    ) -> Iterator[None]:
        """A block during which the run's status is `running`. However it ends, run.json says how.

        Args:
            describe: Puts an error that ends the run into words.
            wandb: Whether to mirror the run to W&B.
            is_stopping: Whether a stop signal has come, after which nothing waits for W&B.
        """
        if not self.writes:
            yield
            return
        self.update()
        mirror, started = Mirror(self.files) if wandb else None, time.perf_counter()
        status, exit_code = "finished", 0
        try:
            yield
        except (Interrupted, KeyboardInterrupt) as stop:
            status, exit_code = "interrupted", getattr(stop, "exit_code", 130)
            raise
        except SystemExit as stop:
            # A loop of one's own may end so. The trainer finishes only by returning.
            if stop.code or not self._is_own_loop:
                status, exit_code = "interrupted", 1
            raise
        except BaseException as error:
            status, exit_code, failure = "failed", 1, describe(error)
            if not self.record.get("non_finite"):  # an earlier NaN stays the cause
                self.record |= {"error": failure.message, "non_finite": failure.non_finite}
            raise
        finally:
            try:
                with suppress(*([OSError] if exit_code else [])):  # a full disk must not hide the first error
                    self.update(status=status, seconds=time.perf_counter() - started)
            finally:
                if mirror is not None:
                    mirror.close(exit_code, lambda: status == "interrupted" or is_stopping())

    def update(self, **changes: Any) -> None:
        """Change the record, and write run.json."""
        self.record |= changes
        if self.writes:
            self.files.write(self.record)

    def log(self, rows: list[Row]) -> None:
        """Add rows to metrics.jsonl. The latest `val/` scores are the run's result."""
        self._append(self.files.metrics, rows)
        self._note_result(rows)

    def rewind(self, step: int) -> None:
        """Drop all that was logged from `step` on, and the result that came of it."""
        for log in (self.files.metrics, self.files.probes, self.files.speed):
            log.rewind(lambda row: row["step"] < step)
        self.record |= {"result": {}, "validated_step": None}
        self._note_result(self.files.metrics.read())

    def log_speed(self, step: int, images: int) -> None:
        """Add a row to speed.jsonl, for the `images` that all ranks took since the last one."""
        if self.writes:
            self._append(self.files.speed, [self.speed.row(step, images)])

    def note_start(self, replay: Replay) -> None:
        """Record the run's first pass, by which a comparison checks that two runs began alike."""
        first = replay.first_pass()._asdict()
        self.record["data"]["classes"] = self.record["data"].get("classes") or first["classes"]
        self.record["start"] = {key: value for key, value in first.items() if key != "classes"}

    def probe(self, step: int, replay: Replay, **about: Any) -> dict[str, Measurement]:
        """Measure each attention site against float64, and add a row to probes.jsonl, with `about` in it."""
        started = time.perf_counter()
        sites = replay.probe()
        self._append(self.files.probes, [{"step": step, "sites": sites, **about}])
        self.record["probe_seconds"] += time.perf_counter() - started
        return sites

    def diagnose(
        self,
        what: str,
        step: int,
        replays: Iterable[Replay],
        gather: Callable[[Origin | None], list[Origin | None]],
    ) -> NonFiniteError:
        """Trace a NaN to its layer, record it, and return the error to raise. Every rank calls it.

        Args:
            what: The figure that was not finite, such as "loss".
            step: The step at which it was not.
            replays: This rank's passes behind that figure.
            gather: Takes what this rank found, and returns what any rank did.
        """
        try:
            own = next(filter(None, (replay.trace() for replay in replays)), None)
        except Exception as problem:  # which must not hide the NaN
            own = Origin("untraced", {"error": Failure.of(problem).message})
        if own and self.world > 1:
            own = own._replace(rank=self.rank)
        origin = next(filter(None, gather(own)), Origin("not_repeated", {}))
        error = non_finite_error(what, step, origin, own_loop=self._is_own_loop)
        self.update(error=str(error), non_finite=Failure.of(error).non_finite)
        return error

    @property
    def _is_own_loop(self) -> bool:
        return self.record["kind"] == "watch"

    def _note_result(self, rows: list[Row]) -> None:
        for row in rows:
            self.record["result"] |= {key: value for key, value in row.items() if key.startswith("val/")}
            if "val/top1" in row:
                self.record["validated_step"] = row["step"]

    def _append(self, log: Log, rows: list[Row]) -> None:
        if self.writes and rows:
            log.append(rows)
            self.loggers(rows)


def _new_record(device: torch.device, per_node: int, nodes: int) -> Record:
    """The keys of run.json that every kind of run has."""
    on_gpu = device.type == "cuda"
    versions = {"python": platform.python_version(), "cuda": torch.version.cuda if on_gpu else None}
    for package in _PACKAGES:
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    return {
        "status": "running",
        "id": uuid.uuid4().hex[:12],
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "versions": versions,
        "devices": {
            "type": device.type,
            "name": device_name(device),
            "per_node": per_node,
            "nodes": nodes,
            "threads": torch.get_num_threads(),
        },
        "data": {},
        "result": {},
        "probe_seconds": 0.0,
    }
