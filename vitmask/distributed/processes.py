"""Start a job's ranks as child processes, and see that they end together and leave nothing behind.

torch's own launchers do not serve. When a rank is killed they can blame another one, for its closed
connection, and the elastic one kills ranks that are still saving or recording an error.
"""

import gc
import math
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from vitmask.distributed.cluster import RankAddress
from vitmask.distributed.signals import STOP_SIGNALS, StopSignals, exit_with_parent, stop_signals_blocked
from vitmask.errors import Interrupted
from vitmask.failures import FailedElsewhere, Failure

RankWork = Callable[[RankAddress, StopSignals], None]
GRACE_SECONDS = 10.0  # for the other ranks to notice an ending, and for rank 0 to record it


def run_ranks(work: RankWork, world: int, signals: StopSignals, start_method: str) -> None:
    """Run `work` on `world` new ranks of this machine. Raises the job's first failure, or `Interrupted`."""
    signals.defer()
    with tempfile.TemporaryDirectory(prefix="vitmask-") as folder, ExitStack() as cleanup:
        ranks = []
        for rank in range(world):
            address = RankAddress(rank, rank, Path(folder, "store"))  # a file needs no free port
            ranks.append(Child(partial(_as_rank, work, address, world), f"Rank {rank}", start_method))
            cleanup.callback(ranks[-1].kill)
        endings = _wait_for_endings(ranks, signals)
    # A rank that crashes or stops makes the others fail on a closed connection, so it is the cause.
    cause = max(endings, key=lambda ending: (ending.crashed, ending.signum, ending.failure is not None))
    if cause.failure:
        raise FailedElsewhere(cause.failure)
    if signum := signals.received or cause.signum:
        raise Interrupted(signum)


@dataclass(frozen=True)
class Ending:
    """How a child process ended. The default is success."""

    signum: int = 0  # the stop signal that it obeyed
    failure: Failure | None = None
    crashed: bool = False  # it died without a word, and `failure` says how


class Child:
    """A process that runs `work(signals)`, reports how that ended, and does not outlive this one."""

    def __init__(self, work: Callable[[StopSignals], object], name: str, start_method: str) -> None:
        context: Any = multiprocessing.get_context(start_method)
        self.name = name
        self._ending: Ending | None = None
        self._report, sender = context.Pipe(duplex=False)
        self.process = context.Process(target=_run_child, args=(work, os.getpid(), sender))
        with stop_signals_blocked(), sender:
            self.process.start()

    def poll(self) -> Ending | None:
        """How it ended, or None while it runs."""
        code = self.process.exitcode
        if self._ending is None and self._report.poll():  # even while it runs: a long report fills the pipe
            with suppress(EOFError):
                self._ending = self._report.recv()
        return None if code is None else self._ending or self._unreported_ending(code)

    def stop(self) -> None:
        """Ask it to save and end. If it was suspended, it is woken for that."""
        if self.process.is_alive():
            for signum in (signal.SIGTERM, signal.SIGCONT):
                os.kill(self.process.pid, signum)

    def kill(self) -> None:
        """End it if it still runs, and wait for it and for the loader workers that follow it."""
        self.process.kill()
        self.process.join()
        wait_for_any([self], 2)  # what it has forked holds its sentinel open

    def _unreported_ending(self, code: int) -> Ending:
        if code - 128 in STOP_SIGNALS:  # its watchdog gave up, and has said why
            return Ending(signum=code - 128)
        how = f"was killed by {signal.Signals(-code).name}." if code < 0 else f"exited with code {code}."
        if code == -signal.SIGKILL:
            how += " If nobody killed it, the machine may have run out of memory."
        return Ending(failure=Failure(f"{self.name} {how}"), crashed=True)


def wait_for_any(children: Iterable[Child], seconds: float) -> None:
    """Sleep until one of the children has ended, or for `seconds` at most."""
    wait([child.process.sentinel for child in children], seconds)


def _wait_for_endings(ranks: list[Child], signals: StopSignals) -> list[Ending]:
    """Wait for every rank, or for the grace period after a bad ending. A stop signal is passed on to all."""
    deadline, is_stopping = math.inf, False
    while True:
        endings = {rank: ending for rank in ranks if (ending := rank.poll())}
        if len(endings) == len(ranks) or time.monotonic() > deadline:
            return list(endings.values())
        if any(ending.signum or ending.failure for ending in endings.values()):
            deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
        if signals.received and not is_stopping:
            is_stopping = True
            for rank in ranks:
                rank.stop()
        wait_for_any(set(ranks) - endings.keys(), 0.1)


def _as_rank(work: RankWork, address: RankAddress, world: int, signals: StopSignals) -> None:
    os.environ.update(RANK=str(address.rank), LOCAL_RANK=str(address.rank), WORLD_SIZE=str(world))
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    work(address, signals)


def _run_child(work: Callable[[StopSignals], object], parent: int, report: Connection) -> None:
    gc.freeze()  # a forked parent's garbage may own threads, and freeing it where they do not exist aborts
    exit_with_parent(parent)
    signals = StopSignals().__enter__()  # for the rest of the process, so that a late signal finds a handler
    try:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        work(signals)
        ending = Ending()
    except Interrupted as stop:
        ending = Ending(signum=stop.signum)
    except BaseException as error:
        ending = Ending(failure=Failure.of(error))
    signals.defer()
    report.send(ending)
    for loader_worker in multiprocessing.active_children():
        loader_worker.kill()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()
    os._exit(0)  # tearing down a broken process group can hang
