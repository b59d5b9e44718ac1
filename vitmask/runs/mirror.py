"""Keep W&B in step with a run directory, from a process of its own so that no outage can reach training."""

import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from vitmask.runs.directory import RunDirectory
from vitmask.runs.wandb_access import sync_command
from vitmask.terminal import say, warn

PATIENCE = 120  # seconds that W&B gets to finish after the run has
_USUAL_SECONDS = 5  # all that it gets after a stop signal, since a scheduler's allowance is short


class Mirror:
    """The process that copies a run to W&B, as the run sees it."""

    def __init__(self, run: RunDirectory) -> None:
        self.run = run
        self.errors = run.path / "wandb" / "mirror.log"
        self.errors.parent.mkdir(exist_ok=True)
        with self.errors.open("ab") as errors:
            self.process = subprocess.Popen(
                # -P keeps a wandb/ folder in the working directory from being imported as the library.
                [sys.executable, "-P", "-m", "vitmask.runs.wandb_process", run.path],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
                start_new_session=True,  # it must outlive a Ctrl-C for long enough to report it
            )
        self.relay = threading.Thread(target=self._relay, daemon=True)
        self.relay.start()

    def close(self, exit_code: int, is_stopping: Callable[[], bool] = lambda: False) -> None:
        """Wait for W&B to finish. After a stop signal, leave it to finish by itself."""
        assert self.process.stdin is not None
        with suppress(OSError), self.process.stdin as orders:
            print(exit_code, file=orders)
        deadline = time.monotonic() + PATIENCE
        self.relay.join(_USUAL_SECONDS)
        if self.relay.is_alive() and not is_stopping():
            say(f"Waiting for W&B, for up to {PATIENCE} s. The run directory is complete, so Ctrl-C is safe.")
        while self.relay.is_alive() and not is_stopping() and time.monotonic() < deadline:
            self.relay.join(0.1)
        if self.relay.is_alive() and is_stopping():
            say("W&B has not finished, and goes on in the background.")
            return
        self.process.kill()
        self.relay.join()

    def _relay(self) -> None:
        """Passes on what the process says, and tells the user at once if it fails."""
        assert self.process.stdout is not None
        with self.process.stdout as lines:
            for line in lines:
                say(line.rstrip())
        if self.process.wait():
            files = self.errors.with_name("latest-run")
            remedy = f" To upload what it has: {sync_command(files.resolve())}" if files.exists() else ""
            warn(f"W&B did not get the whole run; see {self.errors}. The run directory is complete.{remedy}")
