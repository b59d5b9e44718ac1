"""`Watchdog`: after a stop signal, it names the ranks that hold the job up, and ends this one in time."""

import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from vitmask.distributed.signals import STOP_SIGNALS
from vitmask.terminal import duration, report, some_of, warn

PATIENCE = 40.0  # seconds without progress, unless steps are slower than that
_MOST_PATIENCE = 600.0  # and while a checkpoint is written


def name_ranks(ranks: list[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {some_of(map(str, ranks))}"


class Watchdog:
    """It works in threads, since Python runs no signal handler while a rank waits inside a collective."""

    def __init__(self, rank: int, world: int) -> None:
        self.rank, self.world = rank, world
        self._milestones, self._last_milestone = 0, time.monotonic()
        self._recent_gaps = deque([0.0], maxlen=16)
        self._is_saving = False
        self._signum = 0  # the first, on any rank
        self.heard: set[int] = set()  # every stop signal that has reached this process
        self._everyone: list[int] = []  # each rank's milestones; -1 if it does not answer
        self._ended = threading.Event()

    def advance(self) -> None:
        """Note a milestone. Every rank passes the same ones, so those with the fewest are the awaited."""
        now = time.monotonic()
        self._recent_gaps.append(now - self._last_milestone)
        self._milestones, self._last_milestone = self._milestones + 1, now

    @contextmanager
    def saving(self) -> Iterator[None]:
        self._is_saving = True
        try:
            yield
        finally:
            self.advance()
            self._is_saving = False

    @contextmanager
    def watching(self, store: Any, before_exit: Callable[[int], None]) -> Iterator[None]:
        """`before_exit` gets the signal if this rank gives up. `store` is None for a lone process."""
        signals, wakeup = os.pipe()
        os.set_blocking(wakeup, False)
        previous = signal.set_wakeup_fd(wakeup)
        threads = [
            threading.Thread(target=self._listen, args=(signals,), daemon=True),
            threading.Thread(target=self._watch, args=(before_exit,), daemon=True),
        ]
        if store is not None:  # in a thread of its own, since the store's host may be the one that is frozen
            threads.append(threading.Thread(target=self._compare_milestones, args=(store,), daemon=True))
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            signal.set_wakeup_fd(previous)
            self._ended.set()
            os.write(wakeup, b"\0")
            for thread in threads:
                thread.join(PATIENCE)
            os.close(wakeup)
            os.close(signals)

    def _listen(self, signals: int) -> None:
        while signum := os.read(signals, 1)[0]:
            if signum in STOP_SIGNALS:
                self._signum = self._signum or signum
                self.heard.add(signum)

    def _watch(self, before_exit: Callable[[int], None]) -> None:
        while not self._signum:
            if self._ended.wait(0.5):
                return
        since, has_warned = time.monotonic(), False
        while not self._ended.wait(0.1):
            stalled = time.monotonic() - max(since, self._last_milestone)
            usual = max(PATIENCE, 3 * max(self._recent_gaps))
            patience = _MOST_PATIENCE if self._is_saving else min(usual, _MOST_PATIENCE)
            if stalled > patience:
                self._give_up(stalled, before_exit)
            if stalled > PATIENCE / 4 and not has_warned and (awaited := self._awaited()):
                has_warned = True
                warn(f"Stopping, but waiting for {awaited}, for up to {duration(patience - stalled)} more.")

    def _give_up(self, stalled: float, before_exit: Callable[[int], None]) -> None:
        try:
            if awaited := self._awaited():
                report(
                    f"Gave up waiting for {awaited} after {duration(stalled)}, so this step is not saved. "
                    "The last checkpoint is whole, and `vitmask resume` goes on from there."
                )
            before_exit(self._signum)
            if self.world > 1:
                time.sleep(PATIENCE / 20)  # the others give up too, and a launcher may kill them when we exit
        finally:
            os._exit(128 + self._signum)

    def _awaited(self) -> str | None:
        """In words. None on all ranks but one, so that it is said once."""
        if not self._everyone:
            return "rank 0, or its node" if self.rank else "the step to end"
        last = [rank for rank, count in enumerate(self._everyone) if count == min(self._everyone)]
        speaker = min(set(range(self.world)) - set(last), default=0)
        return name_ranks(last) if self.rank == speaker else None

    def _compare_milestones(self, store: Any) -> None:
        keys = [f"milestones/{rank}" for rank in range(self.world)]
        with suppress(RuntimeError):  # the store went with its host
            while not self._ended.wait(PATIENCE / 40):
                if self._signum:
                    store.set("signal", str(self._signum))
                if store.check(["signal"]):
                    self._signum = self._signum or int(store.get("signal"))
                    store.set(keys[self.rank], str(self._milestones))
                    self._everyone = [int(store.get(key)) if store.check([key]) else -1 for key in keys]
