"""A compact list of one split's images, cached outside the data folder.

The cache file is a line of JSON, then one record per image, then all the names. It is mapped into memory,
so every rank and loader worker on a node shares one copy.
"""

import hashlib
import json
import os
from array import array
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from vitmask.atomic import atomic_write
from vitmask.locking import lock
from vitmask.terminal import warn

_VERSION = 2
_NAMES_KEPT = 5  # of the files that are passed over
_RECORD = np.dtype(
    [("name_end", "<i8"), ("label", "<i4"), ("archive", "<i4"), ("offset", "<i8"), ("size", "<u4")]
)


@dataclass(frozen=True)
class Index:
    classes: list[str]  # those that `label` refers to; "" is for images that the layout does not label
    archives: list[str]
    records: np.ndarray
    names: np.ndarray
    passed_over: int  # the files that are not images
    first_passed_over: list[str]

    def name(self, index: int) -> str:
        ends = self.records["name_end"]
        return os.fsdecode(self.names[ends[index - 1] if index else 0 : ends[index]].tobytes())


class IndexBuilder:
    def __init__(self) -> None:
        self.stamps: dict[str, list[int] | None] = {}
        self._classes: dict[str, int] = {}
        self._archives: dict[str, int] = {}
        self._names = bytearray()
        self._numbers = array("q")
        self._passed_over = 0
        self._first_passed_over: list[str] = []

    def watch(self, path: str | Path) -> None:
        """Call before reading a folder or archive: the index is stale once it changes."""
        self.stamps[str(path)] = _stamp(path)

    def add(
        self, name: str, class_name: str, archive: str | None = None, offset: int = 0, size: int = 0
    ) -> None:
        self._names += os.fsencode(name)
        label = self._classes.setdefault(class_name, len(self._classes))
        container = -1 if archive is None else self._archives.setdefault(archive, len(self._archives))
        self._numbers.extend((len(self._names), label, container, offset, size))

    def pass_over(self, name: str) -> None:
        self._passed_over += 1
        if self._passed_over <= _NAMES_KEPT:
            self._first_passed_over.append(name)

    def finish(self) -> Index:
        columns = np.frombuffer(self._numbers, np.int64).reshape(-1, len(_RECORD.descr)).T
        records = np.rec.fromarrays(list(columns), dtype=_RECORD).view(_RECORD, np.ndarray)
        names, passed_over = (
            np.frombuffer(self._names, np.uint8),
            (self._passed_over, self._first_passed_over),
        )
        return Index(list(self._classes), list(self._archives), records, names, *passed_over)


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "vitmask"
    return Path(os.environ.get("VITMASK_CACHE") or default)


def cached_index(sources: Iterable[Path], scan: Callable[[IndexBuilder], None]) -> Index:
    """The index that `scan` builds from `sources`, from the cache if nothing it watched has changed."""
    key = hashlib.sha256(b"\0".join(map(bytes, sources))).hexdigest()[:24]
    path = cache_folder() / f"{key}.index"
    if (index := _load(path)) is not None:
        return index
    builder = IndexBuilder()
    try:
        held = lock(path.with_suffix(".lock"), wait=True)
    except OSError as error:
        _warn_not_cached(error)
        scan(builder)
        return builder.finish()
    with held:
        if (index := _load(path)) is not None:  # another rank was first
            return index
        scan(builder)
        index = builder.finish()
        try:
            _save(path, index, builder.stamps)
        except OSError as error:
            _warn_not_cached(error)
        return _load(path) or index


def _warn_not_cached(error: OSError) -> None:
    warn(f"Cannot keep the index in {cache_folder()}: {error.strerror}. Set VITMASK_CACHE to a folder.")


def _stamp(path: str | Path) -> list[int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return [status.st_mtime_ns, status.st_ctime_ns, status.st_size]


def _save(path: Path, index: Index, stamps: dict[str, Any]) -> None:
    header = {"version": _VERSION, "classes": index.classes, "archives": index.archives, "stamps": stamps}
    header |= {"count": len(index.records), "name_bytes": len(index.names)}
    header["passed_over"] = index.passed_over, index.first_passed_over
    with atomic_write(path) as file:
        file.write(json.dumps(header).encode() + b"\n")
        file.write(index.records.data)
        file.write(index.names.data)


def _load(path: Path) -> Index | None:
    """None if the file is missing, damaged or stale."""
    with suppress(OSError, ValueError, KeyError, TypeError), path.open("rb") as file:
        header = json.loads(line := file.readline())
        fresh = all(_stamp(watched) == stamp for watched, stamp in header["stamps"].items())
        content = np.asarray(np.memmap(file, np.uint8, "r"))[len(line) :]
        boundary = header["count"] * _RECORD.itemsize
        if header["version"] == _VERSION and fresh and len(content) == boundary + header["name_bytes"]:
            records, names = content[:boundary].view(_RECORD), content[boundary:]
            return Index(header["classes"], header["archives"], records, names, *header["passed_over"])
    return None
