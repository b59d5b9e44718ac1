"""The layouts that data sets come in: where a split's images lie, and the files that label them."""

import io
import re
import tarfile
import zlib
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from vitmask.data.index import Index, Scanner, cached_index, class_of, visible_entries
from vitmask.data.split_names import names_split, spellings
from vitmask.data.tables import Images, Table, read_table
from vitmask.data.webdataset import Manifest, read_manifest, scan_shards
from vitmask.errors import DataError

SOLUTION, DEVKIT, ANNOTATIONS = "LOC_val_solution.csv", "ILSVRC2012_devkit_t12", "val_annotations.txt"
_META, _TRUTH = "meta.mat", "ILSVRC2012_validation_ground_truth.txt"
_KAGGLE = ("ILSVRC", "Data", "CLS-LOC")


class Layout(StrEnum):
    FOLDERS = "class folders"
    KAGGLE = "Kaggle tree"
    OFFICIAL = "official tars"
    SHARDS = "WebDataset shards"
    TABLE = "image files"


class Listed(NamedTuple):
    """The images of a folder that label files assign to one split."""

    files: list[Path]
    classes: dict[int, str]  # by the image's number in the folder's index


@dataclass(frozen=True)
class Location:
    """Where one split lies."""

    layout: Layout
    sources: list[Path]  # one folder, one official tar, or the shards
    manifest: Manifest | None = None  # if `vitmask pack` wrote the shards
    listed: Listed | None = None  # if label files choose its images

    @property
    def base(self) -> Path:
        """What the images' names are relative to."""
        return self.sources[0].parent if self.layout is Layout.SHARDS else self.sources[0]

    def index(self) -> Index:
        return cached_index(self.sources, self._scan)

    def class_folders(self) -> list[str]:
        """The classes that have a folder or a tar of their own, empty ones included. It needs no index."""
        is_folder = self.layout in (Layout.FOLDERS, Layout.KAGGLE)
        return list(filter(None, map(class_of, visible_entries(self.base)))) if is_folder else []

    def _scan(self) -> Index:
        scanner = Scanner()
        if self.layout is Layout.SHARDS:
            scan_shards(scanner, self.sources, self.manifest)
        elif self.layout is Layout.OFFICIAL:
            scanner.official_tar(self.base)
        else:
            scanner.class_folders(self.base)
        return scanner.finish()


def locate(root: Path, split: str) -> Location | None:
    """Where `root` holds the split of that name, in any layout that can be read in place."""
    if read_manifest(root):
        return locate_in_pack(root, split)
    names = (*spellings(split), f"ilsvrc2012_img_{split}")
    # The root may be anywhere along Kaggle's path.
    for parent in (root.joinpath(*_KAGGLE[depth:]) for depth in range(len(_KAGGLE), -1, -1)):
        folders = _folders_in(parent) if parent.is_dir() else {}
        if folder := next((folders[name] for name in names if name in folders), None):
            tars = sorted(folder.glob("[!.]*.tar"))
            if tars and not any(re.fullmatch(r"n\d{8}", tar.stem) for tar in tars):  # those hold a class each
                return Location(Layout.SHARDS, tars)
            return Location(Layout.KAGGLE if parent.name == _KAGGLE[-1] else Layout.FOLDERS, [folder])
    if (official := root / f"ILSVRC2012_img_{split}.tar").is_file():
        return Location(Layout.OFFICIAL, [official])
    shards = [path for path in sorted(root.glob("[!.]*.tar")) if names_split(path.name, split)]
    return Location(Layout.SHARDS, shards) if shards else None


def locate_in_pack(root: Path, split: str) -> Location | None:
    manifest = read_manifest(root)
    shards = manifest and manifest.shards_of(split, root)
    return Location(Layout.SHARDS, shards, manifest) if shards else None


def _folders_in(parent: Path) -> dict[str, Path]:
    """The visible subfolders, by their names in lower case."""
    return {entry.name.lower(): Path(entry.path) for entry in visible_entries(parent) if entry.is_dir()}


def parquet_files(root: Path) -> list[Path]:
    return sorted(path for depth in range(3) for path in root.glob("*/" * depth + "[!.]*.parquet"))


def tables_in(folder: Path) -> list[Path]:
    """The files in a folder that may be the user's label files."""
    found = (entry for entry in visible_entries(folder) if entry.name.lower().endswith((".csv", ".tsv")))
    return [Path(entry.path) for entry in found if entry.is_file() and not entry.name.startswith("LOC_")]


def find_labels(root: Path, base: Path, split: str, images: Images, column: str | None) -> Table | None:
    """The label file of a flat validation split in `base`.

    It may lie anywhere from the images up to the root, and on up to the top of a Kaggle tree.
    """
    for folder in (base, *base.parents):
        for name in (SOLUTION, ANNOTATIONS, DEVKIT, f"{DEVKIT}.tar.gz", f"{DEVKIT}.tar"):
            if (path := folder / name).exists():
                table = _read_devkit(path) if name.startswith(DEVKIT) else read_table(path, images)
                if table and name == ANNOTATIONS:  # it has no header, and a box after the class
                    return replace(table, others=dict(list(table.others.items())[:1]))
                if table and split != "test":
                    return table
        for path in tables_in(folder) if folder.is_dir() else ():
            is_its_own = folder == base or names_split(path.name, split)
            if is_its_own and (table := read_table(path, images)) and table.has_labels(column, split):
                return table
        if folder != base and not folder.parent.is_relative_to(root) and folder.name not in _KAGGLE:
            break
    return None


def _read_devkit(path: Path) -> Table:
    """The official labels. They number the classes in an order of their own, which meta.mat explains."""
    from scipy.io import loadmat
    from scipy.io.matlab import MatReadError

    try:
        if path.is_dir():
            files = {name: (path / "data" / name).read_bytes() for name in (_META, _TRUTH)}
        else:
            with tarfile.open(path) as archive:
                wanted = (member for member in archive if Path(member.name).name in (_META, _TRUTH))
                files = {Path(m.name).name: file.read() for m in wanted if (file := archive.extractfile(m))}
        synsets = loadmat(io.BytesIO(files[_META]), squeeze_me=True)["synsets"].reshape(-1)
        wnids = {int(synset["ILSVRC2012_ID"]): str(synset["WNID"]) for synset in synsets}
        ids = files[_TRUTH].decode("utf-8-sig").split()
        stems = [f"ILSVRC2012_val_{number + 1:08d}" for number in range(len(ids))]
        return Table(path, stems, [None] * len(ids), {"class": [wnids[int(id)] for id in ids]})
    except (OSError, EOFError, LookupError, ValueError, tarfile.TarError, zlib.error, MatReadError) as error:
        raise DataError(
            f"Cannot read data/{_META} and data/{_TRUTH} from {path} ({error!r:.200}). Download the devkit "
            "again."
        ) from None
