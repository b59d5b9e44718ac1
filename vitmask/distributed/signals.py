"""Graceful stopping: the handler for Ctrl-C and a scheduler's signals, and the deadline for obeying them."""

import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from vitmask.errors import Interrupted
from vitmask.terminal import duration, report, warn

_WARNINGS = (signal.SIGUSR1, signal.SIGUSR2)  # schedulers send these ahead of a time limit
STOP_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, *_WARNINGS)
SECONDS_FOR_A_LATE_WARNING = 90.0
SECONDS_WITHOUT_PROGRESS = 40.0


class StopSignals:
    """A context manager that handles the stop signals.

    A signal raises `Interrupted` at once until `defer()`. After that it is only noted in `received`, for the
    training loop to act on at the end of the step. A second Ctrl-C always raises.
    """

    def __init__(self) -> None:
        self.received = 0  # the first
        self.is_deferring = False
        self._had_ctrl_c = False
        self._arrived: list[int] = []
        self._previous: dict[int, Any] = {}
        self._scheduler: dict[int, Any] = {}  # submitit's handlers, until one has been called

    def __enter__(self) -> "StopSignals":
        self._pipe = os.pipe()
        for end in self._pipe:
            os.set_blocking(end, False)
        self._previous_wakeup = signal.set_wakeup_fd(self._pipe[1], warn_on_full_buffer=False)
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
            signal.set_wakeup_fd(self._previous_wakeup)
            for end in self._pipe:
                os.close(end)

    def defer(self) -> None:
        self.is_deferring = True

    def arrived(self) -> list[int]:
        """Every stop signal so far, even while a collective blocks the main thread and so the handler."""
        with suppress(BlockingIOError):
            self._arrived += [signum for signum in os.read(self._pipe[0], 4096) if signum in STOP_SIGNALS]
        return self._arrived

    @property
    def can_requeue(self) -> bool:
        return any(signum in self._scheduler for signum in _WARNINGS)

    def requeue(self, stopped_by: int, *, wait: bool) -> None:
        """Pass a scheduler's warning on to submitit, whose handler requeues the job. Save the run first.

        Args:
            stopped_by: The signal that ended the run, which may have reached only another rank. Or 0.
            wait: On preemption SIGTERM comes first, and submitit ignores it. Then wait for the warning.
        """
        if not self.can_requeue:
            return
        self.defer()
        if wait and stopped_by == signal.SIGTERM and stopped_by in self._scheduler:
            deadline = time.monotonic() + SECONDS_FOR_A_LATE_WARNING
            while set(_WARNINGS).isdisjoint(self.arrived()) and time.monotonic() < deadline:
                time.sleep(0.05)
        handlers, self._scheduler = self._scheduler, {}
        for signum in {stopped_by, *self.arrived()} & handlers.keys() & set(_WARNINGS):
            handlers[signum](signum, None)

    def _handle(self, signum: int, frame: object) -> None:
        is_first, insists = not self.received, signum == signal.SIGINT and self._had_ctrl_c
        self.received = self.received or signum
        self._had_ctrl_c |= signum == signal.SIGINT
        if insists or (is_first and not self.is_deferring):
            raise Interrupted(signum)


class Watchdog:
    """A thread that ends a rank which makes no progress after a stop signal, as when another rank hangs.

    It allows three times the longest recent step if that is more than usual, and any time for a save.
    """

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self._last_progress = time.monotonic()
        self._recent_gaps = deque([0.0], maxlen=16)
        self._is_saving = False

    def advance(self) -> None:
        """Note that the job has made progress."""
        now = time.monotonic()
        self._recent_gaps.append(now - self._last_progress)
        self._last_progress = now

    @contextmanager
    def saving(self) -> Iterator[None]:
        """A block that is never cut off."""
        self._is_saving = True
        try:
            yield
        finally:
            self.advance()
            self._is_saving = False

    @contextmanager
    def watching(self, signals: StopSignals, before_exit: Callable[[int], None]) -> Iterator[None]:
        """A block under the deadline. Once that passes, `before_exit(signum)` runs and the process ends."""
        done = threading.Event()
        thread = threading.Thread(target=self._watch, args=(signals, before_exit, done), daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def _watch(self, signals: StopSignals, before_exit: Callable[[int], None], done: threading.Event) -> None:
        while not signals.arrived():
            if done.wait(0.25):
                return
        signum, since, warns = signals.arrived()[0], time.monotonic(), self.rank == 0
        while not done.wait(0.1):
            stalled = 0.0 if self._is_saving else time.monotonic() - max(since, self._last_progress)
            patience = max(SECONDS_WITHOUT_PROGRESS, 3 * max(self._recent_gaps))
            if warns and stalled > SECONDS_WITHOUT_PROGRESS / 4:
                warns = False
                warn(f"Stopping, but waiting for the step to end, for up to {duration(patience - stalled)}.")
            if stalled > patience:
                try:
                    report(
                        f"Rank {self.rank} gave up waiting for the step to end after {duration(stalled)}, so "
                        "it is not saved. `vitmask resume` goes on from the last checkpoint, which is whole."
                    )
                    before_exit(signum)
                    # The others are giving up too, and a launcher may kill them as soon as one has exited.
                    time.sleep(SECONDS_WITHOUT_PROGRESS / 20)
                finally:
                    os._exit(128 + signum)


@contextmanager
def stop_signals_blocked() -> Iterator[None]:
    """A block in which new processes start deaf to the stop signals, from their first instruction."""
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
