"""A run's logs: append-only files of strict JSON, one row to a line, in order of `step`."""

import json
import math
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from vitmask.atomic import atomic_write
from vitmask.errors import RunError

Row = dict[str, Any]


def strict(value: Any) -> Any:
    """The value with null in place of each NaN and infinity, which JSON does not have."""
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
    """One .jsonl file. The rows that are read from it pass through `upgrade`."""

    def __init__(self, path: Path, upgrade: Callable[[list[Row]], list[Row]] = list) -> None:
        self.path, self._upgrade = path, upgrade
        self._read_up_to = self._lines_read = 0

    def append(self, rows: Iterable[Row]) -> None:
        with self.path.open("ab") as file:
            file.write(b"".join(map(_line, rows)))

    def sync(self) -> None:
        """Wait until what was appended is on the disk."""
        if self.path.exists():
            with self.path.open("ab") as file:
                os.fsync(file.fileno())

    def read(self) -> list[Row]:
        """Every row. A torn last line, which a killed or live run can leave, is passed over."""
        return Log(self.path, self._upgrade).read_new(ended=True)

    def read_new(self, *, ended: bool = False) -> list[Row]:
        """The whole lines added since the last call. With `ended`, the last line needs no newline."""
        if not self.path.exists():
            return []
        with self.path.open("rb") as file:
            file.seek(self._read_up_to)
            content = file.read()
        content = content.rstrip() if ended else content[: content.rfind(b"\n") + 1]
        self._read_up_to += len(content)
        lines, rows = content.splitlines(), []
        for number, line in enumerate(lines, start=1):
            if (row := _parsed(line)) is not None:
                rows.append(row)
            elif line.strip() and number < len(lines):
                raise self._damage_at(self._lines_read + number)
        self._lines_read += len(lines)
        return self._upgrade(rows) if rows else []

    def store_upgraded(self) -> None:
        """Rewrite the file with its rows as they are read. Damaged lines stay, for the user to mend."""
        if not self.path.exists():
            return
        lines = [(line, _parsed(line)) for line in self._lines()]
        upgraded = iter(self._upgrade([row for _, row in lines if row]))
        with atomic_write(self.path) as file:
            file.writelines(_line(next(upgraded)) if row else line for line, row in lines)

    def length_up_to(self, keep: Callable[[Row], bool]) -> int:
        """The bytes up to the end of the last row that `keep` accepts. Raises at damage before that row."""
        length = position = damaged = 0
        for number, line in enumerate(self._lines(), start=1):
            position += len(line)
            if not line.strip():
                continue
            if (row := _parsed(line)) is None or not keep(row):  # before a kept row, its step is wrong
                damaged = damaged or number
            elif damaged:
                raise self._damage_at(damaged)
            else:
                length = position
        return length

    def cut(self, length: int) -> None:
        """Drop all but the first `length` bytes."""
        if not self.path.exists():
            return
        with self.path.open("rb+") as file:
            file.truncate(length)
            file.seek(max(0, length - 1))
            if file.read() not in (b"", b"\n"):  # some editors drop the last newline
                file.write(b"\n")

    def rewind(self, keep: Callable[[Row], bool]) -> None:
        """Drop all that follows the last row that `keep` accepts."""
        self.cut(self.length_up_to(keep))

    def _lines(self) -> list[bytes]:
        return self.path.read_bytes().splitlines(keepends=True) if self.path.exists() else []

    def _damage_at(self, line: int) -> RunError:
        return RunError(f"Line {line} of {self.path} is damaged. Remove or restore it.")


def _line(row: Row) -> bytes:
    return json.dumps(strict(row), allow_nan=False).encode() + b"\n"


def _parsed(line: bytes) -> Row | None:
    try:
        row = json.loads(line.decode("utf-8-sig"))
    except ValueError:
        return None
    return row if isinstance(row, dict) and isinstance(row.get("step"), int) else None
