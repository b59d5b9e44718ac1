"""Append-only files of strict JSON, one row to a line, in order of `step`."""

import json
import math
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from vitmask.errors import RunError

Row = dict[str, Any]


def strict(value: Any) -> Any:
    """JSON has no NaN or infinity; they become null."""
    if isinstance(value, dict):
        return {key: strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def scalars_of(row: Row) -> Row:
    """A row as a logger takes it. A probe's row becomes each site's figures, and the extremes over them."""
    if "sites" not in row:
        return {key: value for key, value in row.items() if value is not None}
    scalars = {"step": row["step"]}
    for name in ("output_error", "gradient_error", "budget_used", "max_score", "entropy"):
        values = {site: found[name] for site, found in row["sites"].items() if found[name] is not None}
        scalars |= {f"probe_{name}/{site}": value for site, value in values.items()}
        if values:
            scalars[f"probe/{name}"] = min(values.values()) if name == "entropy" else max(values.values())
    return scalars


class Log:
    """One such file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._read_up_to = self._lines_read = 0

    def append(self, rows: Iterable[Row]) -> None:
        with self.path.open("a") as file:
            file.write("".join(json.dumps(strict(row), allow_nan=False) + "\n" for row in rows))

    def sync(self) -> None:
        if self.path.exists():
            with self.path.open("ab") as file:
                os.fsync(file.fileno())

    def read(self) -> list[Row]:
        """Every row. A torn last line, which a killed or live run can leave, is passed over."""
        return Log(self.path).read_new(ended=True)

    def read_new(self, *, ended: bool = False) -> list[Row]:
        """The whole lines added since the last call. With `ended`, the last line needs no newline."""
        if not self.path.exists():
            return []
        with self.path.open("rb") as file:
            file.seek(self._read_up_to)
            content = file.read()
        content = content.rstrip() if ended else content[: content.rfind(b"\n") + 1]
        self._read_up_to += len(content)
        lines, rows = content.decode("utf-8-sig", errors="replace").splitlines(), []
        for number, line in enumerate(lines, start=1):
            if (row := _parsed(line)) is not None:
                rows.append(row)
            elif line.strip() and number < len(lines):
                raise self._damage_at(self._lines_read + number)
        self._lines_read += len(lines)
        return rows

    def length_up_to(self, keep: Callable[[Row], bool]) -> int:
        """In bytes, with the last row that `keep` accepts. Raises if a line before that one is damaged."""
        length = position = damaged = 0
        lines = self.path.read_bytes().splitlines(keepends=True) if self.path.exists() else []
        for number, line in enumerate(lines, start=1):
            position += len(line)
            if not (text := line.decode("utf-8-sig", errors="replace").strip()):
                continue
            if (row := _parsed(text)) is None or not keep(row):  # before a kept row, its step is wrong
                damaged = damaged or number
            elif damaged:
                raise self._damage_at(damaged)
            else:
                length = position
        return length

    def cut(self, length: int) -> None:
        if not self.path.exists():
            return
        with self.path.open("rb+") as file:
            file.truncate(length)
            file.seek(max(0, length - 1))
            if file.read() not in (b"", b"\n"):  # as some editors leave it
                file.write(b"\n")

    def rewind(self, keep: Callable[[Row], bool]) -> None:
        """Drop all that follows the last row that `keep` accepts."""
        self.cut(self.length_up_to(keep))

    def _damage_at(self, line: int) -> RunError:
        return RunError(f"Line {line} of {self.path} is damaged. Remove or restore it.")


def _parsed(line: str) -> Row | None:
    try:
        row = json.loads(line)
    except ValueError:
        return None
    return row if isinstance(row, dict) and isinstance(row.get("step"), int) else None
