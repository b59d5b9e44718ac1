"""Walk folders and tar archives, and add each image to an index."""

import os
import tarfile
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from vitmask.data.sources.decoding import is_image_name
from vitmask.data.sources.index import IndexBuilder
from vitmask.errors import DataError
from vitmask.terminal import progress

_SYSTEM_FOLDERS = {
    "__MACOSX",
    "__pycache__",
    "@eaDir",
    "$RECYCLE.BIN",
    "System Volume Information",
    "lost+found",
}


def is_hidden(name: str) -> bool:
    return (name.startswith(".") and name != ".") or name in _SYSTEM_FOLDERS


def visible_entries(folder: str | Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return sorted(
                (entry for entry in entries if not is_hidden(entry.name)), key=lambda entry: entry.name
            )
    except OSError as error:
        raise DataError(f"Cannot list {folder}: {error.strerror}. Check its permissions.") from None


def class_name(folder_name: str) -> str:
    return unicodedata.normalize("NFC", folder_name)  # macOS spells accents in another way


def scan_folder(builder: IndexBuilder, folder: Path) -> None:
    """Images at any depth under `folder/<class>/`, or in `folder/<class>.tar`. Loose ones get no class."""
    builder.watch(folder)
    entries = visible_entries(folder)
    unpacked = {entry.name for entry in entries if entry.is_dir()}
    with progress("Indexing", len(entries)) as update:
        for done, entry in enumerate(entries):
            if entry.name in unpacked:
                _scan_class(builder, entry.path, entry.name, class_name(entry.name), ())
            elif is_image_name(entry.name):
                builder.add(entry.name, "")
            elif entry.name.endswith(".tar") and (stem := entry.name.removesuffix(".tar")) not in unpacked:
                with _archive(builder, Path(entry.path)) as (_, members):
                    for member in filter(_is_image, members):
                        name = f"{entry.name}/{member.name}"
                        builder.add(name, class_name(stem), entry.path, member.offset_data, member.size)
            update(done + 1)


def _scan_class(builder: IndexBuilder, path: str, prefix: str, label: str, above: tuple[str, ...]) -> None:
    if (real := os.path.realpath(path)) in above:  # a link back to a parent
        return
    builder.watch(path)
    for entry in visible_entries(path):
        if entry.is_dir():
            _scan_class(builder, entry.path, f"{prefix}/{entry.name}", label, (*above, real))
        elif is_image_name(entry.name):
            builder.add(f"{prefix}/{entry.name}", label)


def scan_official_tar(builder: IndexBuilder, path: Path) -> None:
    """A tar of class tars, as for training, or of unlabelled images, as for validation."""
    with (
        _archive(builder, path) as (archive, members),
        progress("Indexing, MB", path.stat().st_size >> 20) as update,
    ):
        for member in members:
            if member.name.endswith(".tar"):
                label = Path(member.name).stem
                with tarfile.open(fileobj=archive.extractfile(member), mode="r:") as inner:
                    for image in filter(_is_image, _files_in(inner)):
                        offset = member.offset_data + image.offset_data
                        builder.add(f"{label}/{image.name}", label, str(path), offset, image.size)
            elif _is_image(member):
                builder.add(member.name, "", str(path), member.offset_data, member.size)
            update(member.offset_data >> 20)


def scan_shards(builder: IndexBuilder, shards: list[Path]) -> None:
    """WebDataset: the members that share a name up to the first dot are one sample."""
    with progress("Indexing shards", len(shards)) as update:
        for done, shard in enumerate(shards):
            images: dict[str, tarfile.TarInfo] = {}
            labels: dict[str, str] = {}
            with _archive(builder, shard) as (archive, members):
                for member in members:
                    folder, _, base = member.name.rpartition("/")
                    key = f"{folder}/{base.partition('.')[0]}"
                    if _is_image(member):
                        images.setdefault(key, member)
                    elif base.lower().endswith(".cls"):
                        labels[key] = _read_label(archive.extractfile(member))
            for key, image in images.items():
                if not labels.get(key, "").isdecimal():
                    raise DataError(
                        f"{image.name} in {shard} has no class. Each image needs a .cls member of the same "
                        "name that holds a class index from 0 up."
                    )
                name = f"{shard.name}/{image.name}"
                builder.add(name, str(int(labels[key])), str(shard), image.offset_data, image.size)
            update(done + 1)


def _read_label(file: IO[bytes] | None) -> str:
    return file.read(32).decode(errors="replace").strip() if file else ""


def _is_image(member: tarfile.TarInfo) -> bool:
    return is_image_name(member.name)


@contextmanager
def _archive(
    builder: IndexBuilder, path: Path
) -> Iterator[tuple[tarfile.TarFile, Iterator[tarfile.TarInfo]]]:
    builder.watch(path)
    try:
        with tarfile.open(path, "r:") as archive:
            yield archive, _files_in(archive)
    except (tarfile.TarError, OSError) as error:
        raise DataError(
            f"{path} is not a whole, uncompressed tar ({error}). Download or copy it again, or decompress it."
        ) from None


def _files_in(archive: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
    for member in archive:
        if member.isfile() and not any(map(is_hidden, member.name.split("/"))):
            yield member
    # tarfile stops quietly at a cut between members, but a whole archive ends in a block of zeros.
    archive.fileobj.seek(archive.offset)
    if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise tarfile.ReadError("it ends early")
