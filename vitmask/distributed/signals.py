"""Stop signals: how vitmask's processes hear of one, and how they avoid outliving each other."""

import os
import signal
import threading
import time
from collections.abc import Iterator, Set
from contextlib import contextmanager
from typing import Any

from vitmask.errors import Interrupted

_WARNINGS = (signal.SIGUSR1, signal.SIGUSR2)  # schedulers send these ahead of a time limit
STOP_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, *_WARNINGS)
SECONDS_FOR_A_LATE_WARNING = 90.0


class StopSignals:
    """A handler for the stop signals.

    It raises `Interrupted` at once until `defer()`. After that it only takes note, unless Ctrl-C repeats.
    """

    def __init__(self) -> None:
        self.received = 0  # the first
        self.is_deferring = False
        self._heard: set[int] = set()
        self._previous: dict[int, Any] = {}
        self._scheduler: dict[int, Any] = {}  # submitit's handlers, until one has been called

    def __enter__(self) -> "StopSignals":
        for signum in STOP_SIGNALS:
            if signum != signal.SIGHUP or signal.getsignal(signum) != signal.SIG_IGN:  # as under nohup
                self._previous[signum] = signal.signal(signum, self._handle)
        self._scheduler = {
            signum: handler
            for signum in (signal.SIGTERM, *_WARNINGS)
            if callable(handler := self._previous[signum])
            and not isinstance(getattr(handler, "__self__", None), StopSignals)
        }
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self.requeue(error.signum if isinstance(error, Interrupted) else 0, wait=True)
        finally:
            for signum, handler in self._previous.items():
                signal.signal(signum, handler or signal.SIG_DFL)

    @property
    def can_requeue(self) -> bool:
        return any(signum in self._scheduler for signum in _WARNINGS)

    def defer(self) -> None:
        self.is_deferring = True

    def requeue(self, stopped_by: int, *, wait: bool, unhandled: Set[int] = frozenset()) -> None:
        """Now that the run is saved, pass a scheduler's warning on to submitit, whose handler requeues it.

        Args:
            stopped_by: The signal that ended the run, which may have reached only another rank. Or 0.
            wait: On preemption SIGTERM comes first, and submitit ignores it. Then wait for the warning.
            unhandled: Signals that a thread collects while Python, stuck in a collective, runs no handler.
        """
        if not self.can_requeue:
            return
        self.defer()
        self._heard.add(stopped_by)
        if wait and stopped_by == signal.SIGTERM and stopped_by in self._scheduler:
            deadline = time.monotonic() + SECONDS_FOR_A_LATE_WARNING
            while (self._heard | unhandled).isdisjoint(_WARNINGS) and time.monotonic() < deadline:
                time.sleep(0.05)
        handlers, self._scheduler = self._scheduler, {}
        for signum in (self._heard | unhandled) & handlers.keys() & set(_WARNINGS):
            handlers[signum](signum, None)

    def _handle(self, signum: int, frame: object) -> None:
        first, insists = not self.received, signum == signal.SIGINT and signum in self._heard
        self.received = self.received or signum
        self._heard.add(signum)
        if insists or (first and not self.is_deferring):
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
