"""A run's status in run.json and in W&B, from its start to however it ends."""

import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from vitmask.distributed.signals import StopSignals
from vitmask.errors import Interrupted
from vitmask.failures import Failure
from vitmask.runs.directory import Record, RunDirectory
from vitmask.runs.mirror import Mirror
from vitmask.terminal import say


@contextmanager
def running(
    run: RunDirectory,
    record: Record,
    describe: Callable[[BaseException], Failure],
    *,
    wandb: bool,
    signals: StopSignals | None = None,
) -> Iterator[None]:
    """A block during which the run is marked as running. `describe` puts an error that ends it into words."""
    run.write(record)
    mirror = Mirror(run) if wandb else None
    ending: dict[str, Any] = {"status": "finished"}
    exit_code = 0
    try:
        yield
    except Interrupted as stop:
        ending, exit_code = {"status": "interrupted"}, stop.exit_code
        say(
            f"Stopped. To go on: vitmask resume {shlex.quote(str(run.path))}"
            if record["kind"] == "train"
            else "Stopped."
        )
        raise
    except BaseException as error:
        failure = describe(error)
        ending, exit_code = (
            {"status": "failed", "error": failure.message, "non_finite": failure.non_finite},
            1,
        )
        raise
    finally:
        try:
            with suppress(*([OSError] if exit_code else [])):  # a full disk must not hide the first error
                run.update(**ending)
        finally:
            if mirror is not None:
                is_stopped = ending["status"] == "interrupted"
                mirror.close(exit_code, lambda: is_stopped or bool(signals and signals.received))
