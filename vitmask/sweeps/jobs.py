"""One job of a sweep: the name of its directory, and running it so that a failure is recorded."""

import hashlib
import os
import re
from collections.abc import Callable, Iterable, Mapping, Set
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vitmask.errors import RunError
from vitmask.failures import FailedElsewhere, Failure
from vitmask.redaction import without_secrets
from vitmask.runs.commands import key_of
from vitmask.runs.directory import RunDirectory
from vitmask.settings import Settings, backend_title
from vitmask.settings.attention import addresses_in, title_options
from vitmask.terminal import report, say

_MAX_NAME = 120


@dataclass(frozen=True)
class Job:
    """A composed config, with the directory and the environment in which it is to be trained."""

    number: int
    path: Path
    config: dict[str, Any]  # as yet unchecked, so that a wrong value fails only this job
    train: Callable[[Settings, Path], None]
    cwd: str = field(default_factory=os.getcwd)
    environment: dict[str, str] = field(default_factory=lambda: dict(os.environ))

    @property
    def directory(self) -> RunDirectory:
        return RunDirectory(Path(self.cwd, self.path))

    def run(self) -> float | None:
        """Train, and return the final top-1 for a sweeper. A failure is printed, and then raised."""
        say(f"\nJob {self.number}: {self.path.name}", "bold")
        try:
            self.train(_in_group(Settings.parse(self.config), self.directory.path.parent.name), self.path)
        except Exception as error:
            failure = Failure.of(error)
            report(failure.message, failure.traceback)
            self._record_failure(failure)
            raise FailedElsewhere(failure) from None
        return self.top1()

    def top1(self) -> float | None:
        """None without a validation, and on a launcher's other ranks, which may not see the directory."""
        run = self.directory
        return run.read()["result"].get("val/top1") if run.record_file.exists() else None

    def _record_failure(self, failure: Failure) -> None:
        """Give the comparison a row for a job that failed before it had a run.json."""
        run, backend = self.directory, backend_title(self.config["attention"])
        with suppress(RunError, OSError), run.locked():
            if not run.record_file.exists() and not run.metrics.path.exists():
                stub = {"kind": "train", "backend": backend, "config": self.config}
                run.write({"status": "failed", "error": failure.message} | stub)


def job_name(attention: Mapping[str, Any], seed: object, overrides: Iterable[str], swept: Set[str]) -> str:
    """A job's directory: its backend and seed, then its overrides of any other key in `swept`.

    It depends on nothing else, so that a sweep that is run again finds its earlier jobs.
    """
    keys = swept - {"seed", "attention", *_said_by_title(attention)}
    parts = [override.lstrip("+") for override in overrides if key_of(override) in keys]
    if "attention.fn" in keys - set(map(key_of, parts)) and attention.get("fn"):
        parts.append(f"attention.fn={attention['fn']}")
    parts.insert(0, f"{backend_title(attention)}-seed{seed}")
    name, shown = "_".join(parts), "_".join(without_secrets({"parts": parts})["parts"])
    safe = re.sub(r"[^\w.+=-]+", "-", shown)[:_MAX_NAME]
    # A hash keeps names apart once they have lost characters.
    return name if safe == name else f"{safe}-{hashlib.sha256(os.fsencode(name)).hexdigest()[:6]}"


def _said_by_title(attention: Mapping[str, Any]) -> set[str]:
    """The keys whose values the title tells. It omits an option that is off, and shortens an address."""
    if attention.get("label"):
        return set()
    off = {key for key, value in attention.items() if value in (None, False)}
    return {
        f"attention.{key}" for key in off | (title_options(attention).keys() - addresses_in(attention).keys())
    }


def _in_group(settings: Settings, name: str) -> Settings:
    """The settings with the sweep's name as the W&B group, unless the user has named one."""
    if settings.logger.group or (settings.logger.target and not settings.logger.mirrors_to_wandb):
        return settings
    logger = settings.logger.model_copy(update={"group": os.environ.get("WANDB_RUN_GROUP") or name})
    return settings.model_copy(update={"logger": logger})
