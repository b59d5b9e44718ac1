"""Keep OpenMP's threads from spinning while other programs need the cores.

A thread that has done its part of an operation spins until the next. That is fastest on idle cores. On busy
ones it burns the turn of the thread that it waits for, and a step takes several times as long as on one
thread. Fewer threads would change the order of sums, so we keep them and change only how they wait.
OMP_WAIT_POLICY=PASSIVE would do that too, but costs a small model a third of its speed on idle cores.
"""

import math
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import psutil
import torch

_SECONDS_BETWEEN_LOOKS = 0.25
_TOLERATED_CORES = 0.3


@contextmanager
def spinning_only_on_idle_cores() -> Iterator[None]:
    """A block in which a thread follows the machine's load, and stops the spinning while it is high."""
    threads = torch.get_num_threads()
    if sys.platform != "linux" or threads == 1 or os.environ.keys() & {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"}:
        yield
        return
    done = threading.Event()

    def follow_load() -> None:
        while not done.is_set():
            if _is_crowded(threads, done):
                with _no_spinning(threads):
                    while _is_crowded(threads, done):
                        pass

    follower = threading.Thread(target=follow_load, daemon=True)
    follower.start()
    try:
        yield
    finally:
        done.set()
        follower.join()


def _is_crowded(threads: int, done: threading.Event) -> bool:
    """Whether, over the next moment, other processes leave fewer of our cores free than we have threads."""
    started, used = time.monotonic(), time.process_time()
    psutil.cpu_percent(percpu=True)
    if done.wait(_SECONDS_BETWEEN_LOOKS):
        return False
    cores = os.sched_getaffinity(0)
    busy = sum(load for core, load in enumerate(psutil.cpu_percent(percpu=True)) if core in cores) / 100
    others = busy - (time.process_time() - used) / (time.monotonic() - started)
    return others + threads > len(cores) + _TOLERATED_CORES


@contextmanager
def _no_spinning(threads: int) -> Iterator[None]:
    """A block in which OpenMP's threads sleep between operations.

    GNU OpenMP reads its variables only once, but hardly spins while it has more threads than CPUs. So it
    gets some that sleep: each Python thread that runs a parallel operation gets a team of its own.
    """
    released = threading.Event()

    def hold_a_team() -> None:
        torch.ones(2**16).add_(1)
        released.wait()

    with ExitStack() as stack:
        for _ in range(math.ceil(((os.cpu_count() or 1) + 1 - threads) / (threads - 1))):
            (holder := threading.Thread(target=hold_a_team, daemon=True)).start()
            stack.callback(holder.join)
        stack.callback(released.set)
        yield
