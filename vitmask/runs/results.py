"""`write_results`: write the files of a comparison or of `vitmask maps`, and keep those that they replace."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import filelock

from vitmask.atomic import atomic_write
from vitmask.errors import RunError
from vitmask.terminal import say


@contextmanager
def reserved(folder: Path) -> Iterator[None]:
    """A block in which no other command writes its results to the folder, if that holds a sweep's runs."""
    with ExitStack() as stack:
        with suppress(OSError):  # `write_results` says what is wrong
            if any(folder.glob("*/run.json")):
                stack.enter_context(_lock(folder))
        yield


def write_results(folder: Path, files: Mapping[str, bytes], patterns: Iterable[str] = ()) -> None:
    """Write `files` by name. Unless the folder has just those already, what it has moves to earlier/N.

    Args:
        patterns: Globs of other files that would be stale beside these.
    """
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with _lock(folder):
            found = {path for pattern in (*files, *patterns) for path in folder.glob(pattern)}
            if any(files.get(path.name) != path.read_bytes() for path in found):
                numbered = (folder / "earlier" / str(number) for number in itertools.count(1))
                (kept := next(path for path in numbered if not path.exists())).mkdir(parents=True)
                for path in found:
                    path.rename(kept / path.name)
                say(f"The earlier files are now in {kept}")
            for name, content in files.items():
                with atomic_write(folder / name) as file:
                    file.write(content)
    except OSError as error:
        raise RunError(f"Cannot write to {folder}: {error.strerror}. Choose another with --out.") from None


def _lock(folder: Path) -> filelock.BaseFileLock:
    return filelock.FileLock(folder / ".results.lock", is_singleton=True)  # which lets blocks nest
