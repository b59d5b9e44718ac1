"""Stop signals: how vitmask's processes hear of one, and how they avoid outliving each other."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from vitmask.errors import Interrupted

# Schedulers send the user signals ahead of a time limit.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)


class StopSignals:
    """A handler for the stop signals.

    It raises `Interrupted` at once until `defer()`. After that it only takes note, unless Ctrl-C repeats.
    """

    def __init__(self) -> None:
        self.received = 0
        self._deferring = self._had_ctrl_c = False
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> "StopSignals":
        self._previous = {signum: signal.signal(signum, self._handle) for signum in STOP_SIGNALS}
        return self

    def __exit__(self, *exception: object) -> None:
        for signum, handler in self._previous.items():
            signal.signal(signum, handler or signal.SIG_DFL)
        if self.received == signal.SIGUSR2 and callable(self._previous[signal.SIGUSR2]):
            signal.raise_signal(signal.SIGUSR2)  # submitit's handler requeues the job, now that it is saved

    def defer(self) -> None:
        self._deferring = True

    def _handle(self, signum: int, frame: object) -> None:
        first, insists = not self.received, self._had_ctrl_c and signum == signal.SIGINT
        self.received = self.received or signum
        self._had_ctrl_c |= signum == signal.SIGINT
        if insists or (first and not self._deferring):
            raise Interrupted(signum)


@contextmanager
def stop_signals_blocked() -> Iterator[None]:
    """Processes that start in this block are deaf to the stop signals from their first instruction."""
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def exit_with_parent(parent: int) -> None:
    """End this process soon after `parent` does, even if that was killed."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
