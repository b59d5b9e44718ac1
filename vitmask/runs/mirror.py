"""Keep W&B in step with a run directory, from a process of its own so that no outage can reach training."""

import subprocess
import sys
import threading
from contextlib import suppress

from vitmask.runs.directory import RunDirectory
from vitmask.terminal import say, warn

PATIENCE = 120  # seconds that W&B gets to finish after the run has


class Mirror:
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

    def close(self, exit_code: int) -> None:
        assert self.process.stdin is not None
        with suppress(OSError), self.process.stdin as orders:
            print(exit_code, file=orders)
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(PATIENCE)
        if self.process.poll() != 0:
            self.process.kill()
            self.process.wait()
            warn(f"W&B did not get the whole run; see {self.errors}. The run directory is complete.")
        self.relay.join(1)

    def _relay(self) -> None:
        assert self.process.stdout is not None
        with self.process.stdout as lines:
            for line in lines:
                say(line.rstrip())
