"""What a container allows. It shows the host's cores and memory all the same."""

import math
import shutil
from contextlib import suppress
from pathlib import Path

_CGROUP, _SHARED_MEMORY = Path("/sys/fs/cgroup"), Path("/dev/shm")


def core_quota() -> float:
    with suppress(OSError, ValueError):  # no cgroup v2, or "max"
        quota, period = map(int, (_CGROUP / "cpu.max").read_text().split())
        return quota / period
    return math.inf


def memory_limit() -> float:
    with suppress(OSError, ValueError):
        return int((_CGROUP / "memory.max").read_text())
    return math.inf


def shared_memory_limit() -> float:
    """Loader workers hand their batches over there. Docker's default is 64 MB."""
    return shutil.disk_usage(_SHARED_MEMORY).total if _SHARED_MEMORY.is_dir() else math.inf
