"""WebDataset shards: list their samples, and make sure that none is missing or changed."""

import hashlib
import json
import re
import tarfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypedDict

import numpy as np

from vitmask.data.decoding import is_image_name
from vitmask.data.index import Index, Scanner, files_in, is_image
from vitmask.data.split_names import spellings
from vitmask.errors import DataError
from vitmask.terminal import progress, some_of

PACK_FORMAT = 1
MANIFEST = "vitmask-pack.json"
INCOMPLETE = "INCOMPLETE"  # a pack has this file from before its first shard until after its manifest
_NUMBERED = re.compile(r"(.*?)(?<!\d)(\d{1,6})(?:([-_]of[-_](\d{1,6}))(?:-\w+)?)?")


class Contents(TypedDict):
    """What one shard holds."""

    images: int
    listing: str  # a digest of each image's name, size and label


def contents_of(images: list[tuple[str, int, int]]) -> Contents:
    return {"images": len(images), "listing": hashlib.sha256(json.dumps(images).encode()).hexdigest()[:16]}


def checksum_of(digests: np.ndarray) -> str:
    return hashlib.sha256(digests.astype("<u8").tobytes()).hexdigest()[:16]


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """vitmask-pack.json: the classes and shards that `vitmask pack` wrote to a folder."""

    format: int = PACK_FORMAT
    classes: list[str]
    short_side: int | None
    shards: dict[str, int]  # each one's size in bytes
    contents: dict[str, Contents]
    checksums: dict[str, str]  # of each shard's images

    def shards_of(self, split: str, folder: Path) -> list[Path]:
        """The split's shards, which must all be there."""
        shards = [folder / name for name in self.shards if name.rpartition("-")[0] in spellings(split)]
        for shard in shards:
            if not shard.is_file() or shard.stat().st_size != self.shards[shard.name]:
                raise DataError(f"{shard} is missing or has changed size. Copy it again, or pack again.")
        return shards

    def require_undamaged(self, index: Index, digests: np.ndarray) -> None:
        """Raise if a shard whose images were all read holds other bytes than were packed."""
        starts = np.flatnonzero(np.diff(index.records["archive"])) + 1
        for shard, own in zip(index.archives, np.split(digests, starts), strict=True):
            if own.all() and self.checksums.get(Path(shard).name) not in (None, checksum_of(own)):
                raise DataError(
                    f"An image in {shard} has changed since it was packed. Copy it, or pack again."
                )


def read_manifest(folder: Path) -> Manifest | None:
    """The folder's manifest, or None if `vitmask pack` did not make the folder."""
    if (folder / INCOMPLETE).exists():
        raise DataError(f"{folder} is an incomplete pack: `vitmask pack` did not finish. Run it again.")
    if not (folder / MANIFEST).exists():
        return None
    try:
        return upgrade_manifest(json.loads((folder / MANIFEST).read_bytes()), folder)
    except (ValueError, KeyError, TypeError):
        raise DataError(f"{folder / MANIFEST} is damaged. Copy it again, or pack again.") from None


def upgrade_manifest(stored: dict[str, Any], folder: Path) -> Manifest:
    """The manifest of any release, in today's form."""
    if stored["format"] > PACK_FORMAT:
        raise DataError(
            f"{folder} has pack format {stored['format']}, and this vitmask reads up to {PACK_FORMAT}. "
            "Upgrade vitmask."
        )
    return Manifest(
        classes=list(stored["classes"]),
        short_side=stored["short_side"],
        shards=dict(stored["shards"]),
        contents=dict(stored.get("contents", {})),  # the first release wrote format 1 without it
        checksums=dict(stored.get("checksums", {})),  # and both releases without this
    )


def scan_shards(scanner: Scanner, shards: list[Path], manifest: Manifest | None) -> None:
    """Add the shards' images to an index. A pack's must be those that its manifest lists."""
    with progress("Indexing shards", len(shards)) as update:
        for done, shard in enumerate(shards):
            samples = list(_samples_in(scanner, shard))
            found = contents_of([(image.name, image.size, label) for image, label in samples])
            if manifest and (expected := manifest.contents.get(shard.name, found)) != found:
                raise DataError(
                    f"The {found['images']:,} images in {shard} are not the {expected['images']:,} that were "
                    "packed into it. Copy it again, or pack again."
                )
            for image, label in samples:
                name = f"{shard.name}/{image.name}"
                scanner.add(name, str(label), str(shard), image.offset_data, image.size)
            update(done + 1)


def _samples_in(scanner: Scanner, shard: Path) -> Iterator[tuple[tarfile.TarInfo, int]]:
    """Each sample's image and label. A sample is the members that share a name up to the first dot."""
    samples: dict[str, list[tarfile.TarInfo]] = {}
    with scanner.open_tar(shard) as archive:
        for member in files_in(archive):
            folder, _, base = member.name.rpartition("/")
            samples.setdefault(f"{folder}/{base.partition('.')[0]}", []).append(member)
        for parts in samples.values():
            images = [part for part in parts if is_image_name(part.name)] or [
                part for part in parts if is_image(part.name, partial(archive.extractfile, part))
            ]
            for other in images[1:] if images else [max(parts, key=lambda part: part.size)]:
                scanner.pass_over(f"{shard.name}/{other.name}")
            if not images:
                continue
            file = next((archive.extractfile(p) for p in parts if p.name.lower().endswith(".cls")), None)
            if not (label := file.read(32).decode(errors="replace").strip() if file else "").isdecimal():
                raise DataError(
                    f"{images[0].name} in {shard} has no class. Each image needs a .cls member of the same "
                    "name that holds a class index from 0 up."
                )
            yield images[0], int(label)


def require_all_shards(shards: list[Path], *, may_count_from_one: bool) -> None:
    """Refuses shards that are fewer than their numbers say, or than the _info.json that timm's come with."""
    info, present = shards[0].with_name("_info.json"), {shard.name for shard in shards}
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):  # none, or another program's
        for split in json.loads(info.read_bytes())["splits"].values():
            may_count_from_one |= present == (listed := set(split["filenames"]))
            if present & listed and (missing := sorted(listed - present)):
                raise DataError(
                    f"{info.parent} lacks {some_of(missing, 3)}. Download or copy what is missing. To use "
                    f"only the shards that are there, remove {info.name}."
                )
    require_whole_series(shards, may_count_from_one=may_count_from_one)


def require_whole_series(files: Iterable[Path], *, may_count_from_one: bool = False) -> None:
    """Refuses numbered files with a gap, or fewer than a name such as train-00000-of-00294 promises."""
    series = defaultdict[tuple[Path, str, str, str], list[str]](list)
    for file in files:
        if match := _NUMBERED.fullmatch(file.stem):
            series[file.parent, match[1], f"{match[3] or ''}{file.suffix}", match[4] or ""].append(match[2])
    for (folder, prefix, suffix, total), written in series.items():
        numbers = set(map(int, written))
        if min(numbers) > 1 and not total and not any(number.startswith("0") for number in written):
            continue  # such as a year, or an image size
        counts_from_one = int(total) in numbers if total else may_count_from_one and min(numbers) == 1
        expected = range(counts_from_one, int(total) + counts_from_one if total else max(numbers))
        width = min(map(len, written))
        if missing := [f"{prefix}{n:0{width}d}{suffix}" for n in expected if n not in numbers]:
            raise DataError(
                f"{folder} lacks {some_of(missing, 3)}. Download or copy what is missing. To use only the "
                "files that are there, number them from 0 without a gap"
                + (f" and without {suffix.partition('.')[0]}." if total else ".")
            )
