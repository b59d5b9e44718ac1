"""Recognise the forms in which people have ImageNet, one split at a time."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from vitmask.data.sources.index import Index, IndexBuilder, cached_index
from vitmask.data.sources.manifest import Contents, read_manifest, require_shards
from vitmask.data.sources.scanning import (
    class_name,
    scan_folder,
    scan_official_tar,
    scan_shards,
    visible_entries,
)
from vitmask.errors import DataError
from vitmask.terminal import some_of

_SPELLINGS = {"train": ("train", "training"), "val": ("val", "validation", "valid")}
_KAGGLE = ("ILSVRC", "Data", "CLS-LOC")
SHARDS = "WebDataset shards"


@dataclass(frozen=True)
class Location:
    """Where one split lies, and how to list its images."""

    layout: str
    base: Path  # what the images' names are relative to
    sources: list[Path]
    scan: Callable[[IndexBuilder], None]

    def index(self) -> Index:
        return cached_index(self.sources, self.scan)

    def class_folders(self) -> list[str] | None:
        """The classes, empty ones included, where a folder lists them without an index."""
        if self.sources != [self.base] or not self.base.is_dir():
            return None
        entries = [
            entry for entry in visible_entries(self.base) if entry.is_dir() or entry.name.endswith(".tar")
        ]
        return [class_name(entry.name if entry.is_dir() else entry.name[:-4]) for entry in entries]


def locate(root: Path, split: str) -> Location | None:
    if (manifest := read_manifest(root)) is not None:
        shards = require_shards(root, manifest, split)
        return _shards(shards, manifest["contents"]) if shards else None
    for depth in range(len(_KAGGLE), -1, -1):  # the root may be anywhere along Kaggle's path
        parent = root.joinpath(*_KAGGLE[depth:])
        if not parent.is_dir():
            continue
        names, folders = (*_spellings(split), f"ilsvrc2012_img_{split}"), folders_in(parent)
        if folder := next((folders[name] for name in names if name in folders), None):
            if shards := _numbered_tars(folder):
                return _shards(shards)
            return in_folder(folder, "Kaggle tree" if parent.name == _KAGGLE[-1] else "class folders")
    if (official := root / f"ILSVRC2012_img_{split}.tar").is_file():
        return Location("official tars", official, [official], partial(scan_official_tar, path=official))
    shards = [path for path in sorted(root.glob("[!.]*.tar")) if names_split(path.name, split)]
    return _shards(shards) if shards else None


def folders_in(parent: Path) -> dict[str, Path]:
    return {entry.name.lower(): Path(entry.path) for entry in visible_entries(parent) if entry.is_dir()}


def in_folder(folder: Path, layout: str = "class folders") -> Location:
    return Location(layout, folder, [folder], partial(scan_folder, folder=folder))


def names_split(file_name: str, split: str) -> bool:
    return not set(re.findall("[a-z]+", file_name.lower())).isdisjoint(_spellings(split))


def parquet_files(root: Path) -> list[Path]:
    return sorted(path for depth in range(3) for path in root.glob("*/" * depth + "[!.]*.parquet"))


def label_folders(root: Path, location: Location) -> list[Path]:
    """Where a label file may lie: from the images up to the root, and on up to the top of a Kaggle tree."""
    folders = [location.base] if location.base.is_dir() else []
    for folder in location.base.parents:
        folders.append(folder)
        if not folder.parent.is_relative_to(root) and folder.name not in _KAGGLE:
            return folders
    return folders


def missing_split(root: Path, split: str) -> DataError:
    if parquet_files(root):
        return DataError(
            f"{root} holds parquet files, which cannot be read in shuffled order. "
            "Convert them once with `vitmask pack SRC DST`, and set data.root to DST."
        )
    found = some_of(entry.name for entry in visible_entries(root)) or "nothing"
    return DataError(
        f"Found no {split} split in {root}, which holds {found}. Point data.root at the folder that has "
        f"{split}/<class>/ folders, Kaggle's ILSVRC folder, ILSVRC2012_img_{split}.tar, or shards named "
        f"like imagenet1k-{split}-0000.tar."
        + ("" if split == "train" else " data.val_split chooses the split to validate on.")
    )


def _spellings(split: str) -> tuple[str, ...]:
    return _SPELLINGS.get(split, (split.lower().rstrip("/"),))


def _numbered_tars(folder: Path) -> list[Path]:
    """Shards in a split's own folder, as opposed to ImageNet's tars of one class each."""
    tars = sorted(folder.glob("[!.]*.tar"))
    return [] if any(re.fullmatch(r"n\d{8}", tar.stem) for tar in tars) else tars


def _shards(shards: list[Path], packed: Mapping[str, Contents] | None = None) -> Location:
    return Location(
        SHARDS, shards[0].parent, shards, partial(scan_shards, shards=shards, packed=packed or {})
    )
