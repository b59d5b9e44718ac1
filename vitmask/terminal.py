"""What vitmask prints. Nothing here reads markup, so paths and names stay as they are."""

import errno
import json
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from itertools import islice
from pathlib import Path
from typing import IO, Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from vitmask.redaction import redacted

WARNINGS_FILE = "VITMASK_WARNINGS_FILE"  # a variable that names a file which also gets each warning, as JSON
_SECONDS_BETWEEN_LOG_LINES = 30


class _Output:
    """A stream that discards its text once its reader has gone, as after `| head` or a closed terminal."""

    def __init__(self, stream: IO[str]) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO):
                raise
            with open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())
        return len(text)


class _Console(Console):
    @property  # type: ignore[misc]
    def file(self) -> Any:
        return _Output(super().file)


_AS_IT_IS: dict[str, Any] = {"markup": False, "highlight": False, "emoji": False}
console, errors = _Console(**_AS_IT_IS), _Console(**_AS_IT_IS, stderr=True)


@contextmanager
def outliving_the_reader() -> Iterator[None]:
    """A block in which a closed pipe or terminal is no error for anyone who prints, such as a callback."""
    output: Any = _Output(sys.stdout)
    error_output: Any = _Output(sys.stderr)
    with redirect_stdout(output), redirect_stderr(error_output):
        yield


def send_output_to(path: Path) -> None:
    """From now on, this process and its children append all that they print to `path`, as plain text."""
    with path.open("ab") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    sys.stdout = sys.stderr = os.fdopen(1, "w", 1, "utf-8", "backslashreplace", closefd=False)
    for existing in (console, errors):  # other modules hold these two
        Console.__init__(existing, **_AS_IT_IS, force_terminal=False, color_system=None)


def say(text: str, style: str | None = None) -> None:
    console.print(printable(text), style=style, soft_wrap=True)


def warn(text: str) -> None:
    errors.print(printable(f"Warning: {text}"), style="yellow", soft_wrap=True)
    if path := os.environ.get(WARNINGS_FILE):
        with suppress(OSError), open(path, "a") as file:
            print(json.dumps(redacted(text)), file=file)


def report(error: str, traceback: str = "") -> None:
    errors.print(printable(traceback), end="", soft_wrap=True)
    errors.print(printable(f"Error: {error}"), style="red", soft_wrap=True)


def printable(text: str) -> str:
    """The text without secrets, and with escapes for what is not valid UTF-8, as a file name may hold."""
    return redacted(text).encode(errors="backslashreplace").decode()


def some_of(names: Iterable[str], limit: int = 5) -> str:
    """A short list of names, such as `a, b, c and 7 more`."""
    remaining = iter(names)
    shown = ", ".join(islice(remaining, limit))
    more = sum(1 for _ in remaining)
    return f"{shown} and {more:,} more" if more else shown


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    minutes = round(seconds / 60)
    return f"{minutes} min" if minutes < 120 else f"{minutes / 60:.1f} h"


@contextmanager
def progress(title: str, total: int, done: int = 0, *, shown: bool = True) -> Iterator[Callable[..., None]]:
    """A progress bar, or in a log file a line now and then. It yields `update(done, note="")`."""
    if not shown:
        yield lambda done, note="": None
        return
    if console.is_terminal:
        title_column, note_column = (
            TextColumn(text, markup=False) for text in (title, "{task.fields[note]}")
        )
        columns = title_column, BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), note_column
        with Progress(*columns, console=console, transient=True, refresh_per_second=4) as bar:
            task = bar.add_task(title, total=total, completed=done, note="")
            yield lambda done, note="": bar.update(task, completed=done, note=note)
        return
    last_line = time.monotonic()

    def update(done: int, note: str = "") -> None:
        nonlocal last_line
        if time.monotonic() - last_line > _SECONDS_BETWEEN_LOG_LINES:
            last_line = time.monotonic()
            say(f"{title} {done:,}/{total:,}  {note}".rstrip())

    yield update
