"""The index of a split: the list of its images, made by walking folders and tars, and cached.

The cache file is a line of JSON, then one record per image, then all the names. It is mapped into memory,
so every rank and loader worker on a node shares one copy.
"""

import json
import os
import re
import tarfile
import unicodedata
from array import array
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np

from vitmask.atomic import atomic_write
from vitmask.data.cache import cache_file, one_writer, stamp_of
from vitmask.data.decoding import holds_image, is_image_name
from vitmask.errors import DataError
from vitmask.terminal import progress

_VERSION = 4
_RECORD = np.dtype(
    [("name_end", "<i8"), ("label", "<i4"), ("archive", "<i4"), ("offset", "<i8"), ("size", "<u4")]
)
_HIDDEN = re.compile(r"\..+|__MACOSX|__pycache__|@eaDir|\$RECYCLE\.BIN|System Volume Information|lost\+found")
# What operating systems and the known layouts keep among the images.
_EXPECTED = re.compile(r"(?i:thumbs\.db|desktop\.ini)|Icon\r|.*_boxes\.txt|val_annotations\.txt|LOC_.*\.csv")
_NEVER_IMAGES = (".txt", ".json", ".xml", ".csv", ".cls")  # there may be a million, so they are not opened
_OTHER_IMAGES = re.compile(r".*\.(hei[cf]|hif|jxl|psd|exr|tga|dcm|dng|cr[23]|nef|arw|orf|raf|rw2)", re.I)
_MAX_TAR_PADDING = 4 << 20


@dataclass(frozen=True)
class Index:
    """Each image's name, its class and, if it is in a tar, where its bytes lie."""

    records: np.ndarray
    names: np.ndarray  # the bytes of all names, end to end
    classes: list[str]  # those that a record's `label` refers to; "" is for images in no class folder
    archives: list[str]  # those that a record's `archive` refers to; -1 is for a plain file
    passed_over: int  # the files that are not images
    first_passed_over: list[str]
    lost: int  # those of them that were meant to be: broken links, and images in other formats
    stamps: dict[str, list[int] | None]  # of each folder and tar that was walked, and each file passed over

    def name(self, index: int) -> str:
        ends = self.records["name_end"]
        return os.fsdecode(self.names[ends[index - 1] if index else 0 : ends[index]].tobytes())

    def only(self, indices: list[int]) -> "Index":
        """The index of some of its images."""
        names, records = [os.fsencode(self.name(index)) for index in indices], self.records[indices]
        records["name_end"] = np.cumsum(list(map(len, names)))
        return replace(self, records=records, names=np.frombuffer(b"".join(names), np.uint8))


class Scanner:
    """Builds an Index from the folders and tars that it is told to walk."""

    def __init__(self) -> None:
        self._numbers, self._names = array("q"), bytearray()
        self._classes: dict[str, int] = {}
        self._archives: dict[str, int] = {}
        self._passed_over, self._first_passed_over, self._lost = 0, list[str](), 0
        self._stamps: dict[str, list[int] | None] = {}

    def class_folders(self, folder: Path) -> None:
        """Add the images at any depth under `folder/<class>/`, in `folder/<class>.tar`, or loose in it."""
        entries = self._entries(folder)
        unpacked = {entry.name for entry in entries if entry.is_dir()}
        with progress("Indexing", len(entries)) as update:
            for done, entry in enumerate(entries, start=1):
                if (label := class_of(entry)) is None or entry.is_dir():
                    self._add_tree(entry, entry.name, label or "")
                elif entry.name.removesuffix(".tar") not in unpacked:
                    with self.open_tar(entry.path) as archive:
                        for member in files_in(archive):
                            self._add_member(archive, member, f"{entry.name}/", label, entry.path)
                update(done)

    def official_tar(self, path: Path) -> None:
        """Add a tar of class tars, as ImageNet's for training, or of loose images, as for validation."""
        with self.open_tar(path) as archive, progress("Indexing, MB", path.stat().st_size >> 20) as update:
            for member in files_in(archive):
                if member.name.endswith(".tar"):
                    label = Path(member.name).stem
                    with tarfile.open(fileobj=archive.extractfile(member), mode="r:") as inner:
                        for image in files_in(inner):
                            self._add_member(inner, image, f"{label}/", label, str(path), member.offset_data)
                else:
                    self._add_member(archive, member, "", "", str(path))
                update(member.offset_data >> 20)

    @contextmanager
    def open_tar(self, path: str | Path) -> Iterator[tarfile.TarFile]:
        self._stamps[str(path)] = stamp_of(path)
        try:
            with tarfile.open(path, "r:") as archive:
                yield archive
        except (tarfile.TarError, OSError) as error:
            raise DataError(
                f"{path} is not a whole, uncompressed tar ({error}). Download or copy it again, or "
                "decompress it."
            ) from None

    def add(self, name: str, label: str, archive: str | None = None, offset: int = 0, size: int = 0) -> None:
        self._names += os.fsencode(name)
        class_number = self._classes.setdefault(label, len(self._classes))
        archive_number = -1 if archive is None else self._archives.setdefault(archive, len(self._archives))
        self._numbers.extend((len(self._names), class_number, archive_number, offset, size))

    def pass_over(self, name: str, *, is_broken_link: bool = False) -> None:
        """Count a file that is no image, unless it is one that belongs among images."""
        if not _EXPECTED.fullmatch(name.rpartition("/")[2]):
            is_lost = is_broken_link or bool(_OTHER_IMAGES.fullmatch(name))
            self._passed_over += 1
            self._first_passed_over.insert(self._lost if is_lost else self._passed_over, name)
            del self._first_passed_over[5:]
            self._lost += is_lost

    def finish(self) -> Index:
        columns = np.frombuffer(self._numbers, np.int64).reshape(-1, len(_RECORD.descr)).T
        records = np.rec.fromarrays(list(columns), dtype=_RECORD).view(_RECORD, np.ndarray)
        lists = list(self._classes), list(self._archives), self._passed_over, self._first_passed_over
        return Index(records, np.frombuffer(self._names, np.uint8), *lists, self._lost, self._stamps)

    def _entries(self, folder: str | Path) -> list[os.DirEntry[str]]:
        self._stamps[str(folder)] = stamp_of(folder)
        return visible_entries(folder)

    def _add_tree(self, entry: os.DirEntry[str], name: str, label: str, above: tuple[str, ...] = ()) -> None:
        if entry.is_dir():
            if (real := os.path.realpath(entry)) not in above:  # or it is a link back to a parent
                for child in self._entries(entry.path):
                    self._add_tree(child, f"{name}/{child.name}", label, (*above, real))
        # Opening a pipe would wait for ever.
        elif is_image(name, lambda: open(entry, "rb") if entry.is_file() else None):  # noqa: SIM115
            self.add(name, label)
        elif name.lower().endswith(_NEVER_IMAGES):
            self.pass_over(name)
        else:  # it may yet be filled or mended, which its folder does not show
            stamp = self._stamps[entry.path] = stamp_of(entry.path)
            self.pass_over(name, is_broken_link=stamp is None)

    def _add_member(
        self,
        tar: tarfile.TarFile,
        member: tarfile.TarInfo,
        prefix: str,
        label: str,
        path: str,
        start: int = 0,
    ) -> None:
        """Add a member of `tar`, which begins at byte `start` of the file `path`."""
        if is_image(name := prefix + member.name, partial(tar.extractfile, member)):
            self.add(name, label, path, start + member.offset_data, member.size)
        else:
            self.pass_over(name)


def visible_entries(folder: str | Path) -> list[os.DirEntry[str]]:
    """A folder's entries by name, without hidden and system files."""
    try:
        with os.scandir(folder) as entries:
            return sorted((e for e in entries if not _HIDDEN.fullmatch(e.name)), key=lambda entry: entry.name)
    except OSError as error:
        raise DataError(f"Cannot list {folder}: {error.strerror}. Check its permissions.") from None


def files_in(archive: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
    """A tar's visible files. Raises at the end if it was cut short or damaged."""
    for member in archive:
        if member.isfile() and not any(map(_HIDDEN.fullmatch, member.name.split("/"))):
            yield member
    # tarfile stops quietly at a cut or a damaged header, but a whole archive ends in a few blocks of zeros.
    archive.fileobj.seek(archive.offset)
    rest = archive.fileobj.read(_MAX_TAR_PADDING)
    if not tarfile.BLOCKSIZE <= rest.count(0) == len(rest) < _MAX_TAR_PADDING:
        raise tarfile.ReadError(f"its list of files breaks off at byte {archive.offset:,}")


def class_of(entry: os.DirEntry[str]) -> str | None:
    """The class that a folder or a tar stands for. None for any other file."""
    if not entry.is_dir() and not entry.name.endswith(".tar"):
        return None
    name = entry.name if entry.is_dir() else entry.name.removesuffix(".tar")
    return unicodedata.normalize("NFC", name)  # macOS spells accents in another way


def is_image(name: str, open_file: Callable[[], IO[bytes] | None]) -> bool:
    """Decided by its extension, so that a damaged image is reported when it is read, or else by content."""
    if is_image_name(name):
        return True
    if not name.lower().endswith(_NEVER_IMAGES):
        with suppress(OSError), open_file() or nullcontext() as file:
            return file is not None and holds_image(file)
    return False


def cached_index(sources: Iterable[Path], scan: Callable[[], Index]) -> Index:
    """The index that `scan` makes of `sources`, from the cache if nothing that it walked has changed."""
    if index := _load(path := cache_file(sources, ".index")):
        return index
    with one_writer(path) as may_write:
        if may_write and not (index := _load(path)):
            _save(path, index := scan())
    return _load(path) or index or scan()


def _save(path: Path, index: Index) -> None:
    fields = {key: value for key, value in vars(index).items() if not isinstance(value, np.ndarray)}
    header = [_VERSION, index.records.nbytes, index.names.nbytes, fields]
    with atomic_write(path) as file:
        file.writelines([json.dumps(header).encode() + b"\n", index.records.data, index.names.data])


def _load(path: Path) -> Index | None:
    """The cached index, or None if the file is missing, damaged or stale."""
    with suppress(OSError, ValueError, KeyError, TypeError), path.open("rb") as file:
        version, record_bytes, name_bytes, fields = json.loads(header := file.readline())
        content = np.asarray(np.memmap(file, np.uint8, "r"))[len(header) :]
        is_whole = version == _VERSION and len(content) == record_bytes + name_bytes
        if is_whole and all(stamp_of(walked) == stamp for walked, stamp in fields["stamps"].items()):
            return Index(content[:record_bytes].view(_RECORD), content[record_bytes:], **fields)
    return None
