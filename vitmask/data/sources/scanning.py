"""Walk folders and tar archives, and add each image to an index."""

import os
import re
import tarfile
import unicodedata
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import IO

from vitmask.data.sources.decoding import holds_image, is_image_name
from vitmask.data.sources.index import IndexBuilder
from vitmask.data.sources.manifest import Contents, contents_of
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
# What operating systems and the known layouts keep among the images.
_EXPECTED = re.compile(r"(?i:thumbs\.db|desktop\.ini)|Icon\r|.*_boxes\.txt|val_annotations\.txt|LOC_.*\.csv")
_NEVER_IMAGES = (".txt", ".json", ".xml", ".csv", ".cls")  # there may be a million, so they are not opened
_MAX_TAR_PADDING = 4 << 20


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
            elif not entry.name.endswith(".tar"):
                _add_file(builder, entry, entry.name, "")
            elif (stem := entry.name.removesuffix(".tar")) not in unpacked:
                with _archive(builder, Path(entry.path)) as (archive, members):
                    for member in members:
                        name = f"{entry.name}/{member.name}"
                        if _keeps(builder, name, partial(archive.extractfile, member)):
                            builder.add(name, class_name(stem), entry.path, member.offset_data, member.size)
            update(done + 1)


def _scan_class(builder: IndexBuilder, path: str, prefix: str, label: str, above: tuple[str, ...]) -> None:
    if (real := os.path.realpath(path)) in above:  # a link back to a parent
        return
    builder.watch(path)
    for entry in visible_entries(path):
        if entry.is_dir():
            _scan_class(builder, entry.path, f"{prefix}/{entry.name}", label, (*above, real))
        else:
            _add_file(builder, entry, f"{prefix}/{entry.name}", label)


def _add_file(builder: IndexBuilder, entry: os.DirEntry[str], name: str, label: str) -> None:
    # Opening a pipe would wait for ever.
    if _keeps(builder, name, lambda: open(entry.path, "rb") if entry.is_file() else None):  # noqa: SIM115
        builder.add(name, label)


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
                    for image in _files_in(inner):
                        name, offset = f"{label}/{image.name}", member.offset_data + image.offset_data
                        if _keeps(builder, name, partial(inner.extractfile, image)):
                            builder.add(name, label, str(path), offset, image.size)
            elif _keeps(builder, member.name, partial(archive.extractfile, member)):
                builder.add(member.name, "", str(path), member.offset_data, member.size)
            update(member.offset_data >> 20)


def scan_shards(builder: IndexBuilder, shards: list[Path], packed: Mapping[str, Contents]) -> None:
    """`packed` has what a shard of that name must hold, if `vitmask pack` wrote it."""
    with progress("Indexing shards", len(shards)) as update:
        for done, shard in enumerate(shards):
            samples = list(_samples_in(builder, shard))
            found = contents_of([(image.name, image.size, label) for image, label in samples])
            if (expected := packed.get(shard.name, found)) != found:
                raise DataError(
                    f"The {found['images']:,} images in {shard} are not the {expected['images']:,} that were "
                    "packed into it. Copy it again, or pack again."
                )
            for image, label in samples:
                name = f"{shard.name}/{image.name}"
                builder.add(name, str(label), str(shard), image.offset_data, image.size)
            update(done + 1)


def _samples_in(builder: IndexBuilder, shard: Path) -> Iterator[tuple[tarfile.TarInfo, int]]:
    """WebDataset: the members that share a name up to the first dot are one sample."""
    samples: dict[str, list[tarfile.TarInfo]] = {}
    with _archive(builder, shard) as (archive, members):
        for member in members:
            folder, _, base = member.name.rpartition("/")
            samples.setdefault(f"{folder}/{base.partition('.')[0]}", []).append(member)
        for parts in samples.values():
            images = [part for part in parts if is_image_name(part.name)] or [
                part for part in parts if _is_image(part.name, partial(archive.extractfile, part))
            ]
            for other in images[1:] if images else [max(parts, key=lambda part: part.size)]:
                builder.pass_over(f"{shard.name}/{other.name}")
            if not images:
                continue
            file = next((archive.extractfile(p) for p in parts if p.name.lower().endswith(".cls")), None)
            if not (label := file.read(32).decode(errors="replace").strip() if file else "").isdecimal():
                raise DataError(
                    f"{images[0].name} in {shard} has no class. Each image needs a .cls member of the same "
                    "name that holds a class index from 0 up."
                )
            yield images[0], int(label)


def _keeps(builder: IndexBuilder, name: str, open_file: Callable[[], IO[bytes] | None]) -> bool:
    """Whether the file is an image. If not, it is counted as passed over."""
    if not (is_image := _is_image(name, open_file)) and not _EXPECTED.fullmatch(name.rpartition("/")[2]):
        builder.pass_over(name)
    return is_image


def _is_image(name: str, open_file: Callable[[], IO[bytes] | None]) -> bool:
    """By its extension, so that a damaged image is reported when it is read, or else by its content."""
    if is_image_name(name):
        return True
    if not name.lower().endswith(_NEVER_IMAGES):
        with suppress(OSError), open_file() or nullcontext() as file:
            return file is not None and holds_image(file)
    return False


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
    # tarfile stops quietly at a cut or a damaged header, but a whole archive ends in a few blocks of zeros.
    archive.fileobj.seek(archive.offset)
    rest = archive.fileobj.read(_MAX_TAR_PADDING)
    if not tarfile.BLOCKSIZE <= rest.count(0) == len(rest) < _MAX_TAR_PADDING:
        raise tarfile.ReadError(f"its list of files breaks off at byte {archive.offset:,}")
