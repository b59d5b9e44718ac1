"""Start a job's ranks on this machine, and see that they end together and leave nothing behind."""

import multiprocessing
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

import psutil

from vitmask.distributed.devices import RankAddress
from vitmask.distributed.signals import STOP_SIGNALS, StopSignals, exit_with_parent, stop_signals_blocked
from vitmask.errors import Interrupted
from vitmask.failures import FailedElsewhere, Failure
from vitmask.terminal import warn

Work = Callable[[RankAddress, StopSignals], None]
_GRACE_SECONDS = 10  # for the other ranks to notice an ending, and for rank 0 to record it
_SECONDS_TO_STOP = 900  # for ranks so stuck that their own watchdogs cannot run


def supervise(work: Work, world: int, signals: StopSignals, start_method: str) -> None:
    """Raises the job's first failure, or `Interrupted`."""
    context: Any = multiprocessing.get_context(start_method)
    signals.defer()
    ranks: list[BaseProcess] = []
    reports: list[Connection] = []
    with tempfile.TemporaryDirectory(prefix="vitmask-") as folder:
        try:
            for rank in range(world):
                address = RankAddress(rank, rank, f"file://{folder}/rendezvous")  # a file needs no free port
                report, sender = context.Pipe(duplex=False)
                process = context.Process(target=_run_rank, args=(work, address, world, os.getpid(), sender))
                with stop_signals_blocked(), sender:
                    process.start()
                ranks.append(process)
                reports.append(report)
            ending = _watch(ranks, reports, signals)
        finally:
            _kill(ranks)
    if isinstance(ending, Failure):
        raise FailedElsewhere(ending)
    if signum := signals.received or ending:
        raise Interrupted(signum)


def _watch(ranks: list[BaseProcess], reports: list[Connection], signals: StopSignals) -> Failure | int:
    """The first bad ending: a failure or a signal's number. 0 if there was none."""
    endings: dict[int, Failure | int] = {}
    deadline, forwarded = float("inf"), False
    while time.monotonic() < deadline:
        codes = [process.exitcode for process in ranks]
        for rank, report in enumerate(reports):
            if rank not in endings and report.poll():
                with suppress(EOFError):
                    endings[rank] = report.recv()
            if rank not in endings and (code := codes[rank]) is not None:
                # It never got to speak, so what the others say is a consequence.
                endings = {rank: _silent_death(rank, code), **endings}
        if None not in codes:
            break
        if any(endings.values()):
            deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        if signals.received and not forwarded:
            forwarded, deadline = True, min(deadline, time.monotonic() + _SECONDS_TO_STOP)
            _ask_to_stop(ranks)
        wait([process.sentinel for process in ranks if process.exitcode is None], timeout=0.1)
    return next(filter(None, endings.values()), 0)


def _ask_to_stop(ranks: list[BaseProcess]) -> None:
    for rank, process in enumerate(ranks):
        process.terminate()
        with suppress(psutil.Error):
            if (
                process.is_alive()
                and (found := psutil.Process(process.pid)).status() == psutil.STATUS_STOPPED
            ):
                warn(f"Stopping, but waiting for rank {rank}. It was suspended, and is told to continue.")
                found.resume()


def _silent_death(rank: int, code: int) -> Failure | int:
    if code - 128 in STOP_SIGNALS:  # its watchdog gave up, and has said why
        return code - 128
    how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
    hint = " If nobody killed it, the machine may have run out of memory." if code == -signal.SIGKILL else ""
    return Failure(f"Rank {rank} {how}.{hint}")


def _kill(ranks: list[BaseProcess]) -> None:
    """Loader workers go with their ranks. A W&B mirror, in its own session, ends by itself."""
    for process in ranks:
        with suppress(psutil.Error, ProcessLookupError):
            children = psutil.Process(process.pid).children() if process.is_alive() else []
            for child in children:
                if os.getsid(child.pid) == os.getsid(0):
                    child.kill()
        process.kill()
        process.join()


def _run_rank(work: Work, address: RankAddress, world: int, parent: int, report: Connection) -> None:
    exit_with_parent(parent)
    os.environ.update(RANK=str(address.rank), LOCAL_RANK=str(address.rank), WORLD_SIZE=str(world))
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    ending: Failure | int = 0
    signals = StopSignals().__enter__()  # for the rest of the process, so that a late signal finds a handler
    try:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        work(address, signals)
    except Interrupted as stop:
        ending = stop.signum
    except BaseException as error:
        ending = Failure.of(error)
    signals.defer()
    report.send(ending)
    for child in multiprocessing.active_children():
        child.kill()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()
    os._exit(0)  # tearing down a broken process group can hang
