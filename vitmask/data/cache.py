"""The cache folder, which holds what is slow to find out about a data set."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock

from vitmask.terminal import warn


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "vitmask"
    return Path(os.environ.get("VITMASK_CACHE") or default).expanduser()


def cache_file(keys: Iterable[str | Path], suffix: str) -> Path:
    return cache_folder() / (hashlib.sha256(b"\0".join(map(os.fsencode, keys))).hexdigest()[:24] + suffix)


@contextmanager
def one_writer(path: Path) -> Iterator[bool]:
    """A block in which one rank makes a cache file, while the others wait. It says if that can be written.

    A cache that fails costs only time, so an OSError ends the block with a warning.
    """
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(path.with_suffix(".lock")))
        except OSError as error:
            _warn_of(error, path)
            yield False
            return
        try:
            yield True
        except OSError as error:
            _warn_of(error, path)


def stamp_of(path: str | Path) -> list[int] | None:
    """What changes with any edit to a file, or to a folder's list of files. No program can set a ctime."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return [status.st_mtime_ns, status.st_ctime_ns, status.st_size]


def _warn_of(error: OSError, path: Path) -> None:
    warn(f"Cannot keep the index in {path.parent}: {error.strerror}. Set VITMASK_CACHE to a folder.")
