"""File locks, which the system releases however their holder ends."""

import fcntl
from pathlib import Path
from typing import TextIO

from vitmask.terminal import warn


class LockHeldError(Exception):
    """Another process holds the lock."""


def lock(path: Path, *, wait: bool) -> TextIO:
    """The file, created if need be, and locked until it is closed. Without `wait`, raises LockHeldError."""
    path.parent.mkdir(parents=True, exist_ok=True)
    file = path.open("a")
    try:
        fcntl.lockf(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        file.close()
        raise LockHeldError from None
    except OSError:
        if not wait:  # those who wait only risk repeating each other's work
            warn(f"This file system has no locks, so nothing keeps a second process out of {path.parent}.")
    return file
