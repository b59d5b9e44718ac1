"""The layouts that ImageNet comes in: where a split's images lie, and the files that label them."""

import csv
import io
import re
import tarfile
import zlib
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from vitmask.data.index import Index, Scanner, cached_index, class_of, visible_entries
from vitmask.data.webdataset import Manifest, read_manifest, require_all_shards, scan_shards
from vitmask.errors import DataError
from vitmask.terminal import some_of

SOLUTION, DEVKIT, ANNOTATIONS = "LOC_val_solution.csv", "ILSVRC2012_devkit_t12", "val_annotations.txt"
_META, _TRUTH = "meta.mat", "ILSVRC2012_validation_ground_truth.txt"
_SPELLINGS = {"train": ("train", "training"), "val": ("val", "validation", "valid")}
_KAGGLE = ("ILSVRC", "Data", "CLS-LOC")


class Layout(StrEnum):
    FOLDERS = "class folders"
    KAGGLE = "Kaggle tree"
    OFFICIAL = "official tars"
    SHARDS = "WebDataset shards"


@dataclass(frozen=True)
class Location:
    """Where one split lies."""

    layout: Layout
    sources: list[Path]  # one folder, one official tar, or the shards
    manifest: Manifest | None = None  # if `vitmask pack` wrote the shards

    @property
    def base(self) -> Path:
        """What the images' names are relative to."""
        return self.sources[0].parent if self.layout is Layout.SHARDS else self.sources[0]

    def index(self) -> Index:
        if self.layout is Layout.SHARDS and self.manifest is None:
            require_all_shards(self.sources)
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


def find_splits(
    root: Path, val_split: str | None, *, need_train: bool
) -> tuple[Location | None, Location, str | None]:
    """The training split, the validation split, and the latter's name if it is not the usual one."""
    train, val = locate(root, "train"), locate(root, val_split or "val")
    if need_train and train is None:
        raise _missing_split(root, "train")
    if val:
        return train, val, val_split
    # Among other folders, and with no training split, `test` may be the name of a class.
    if not val_split and (train or len(_folders_in(root)) <= 1) and (test := locate(root, "test")):
        return train, test, "test"
    if train or val_split or parquet_files(root):
        raise _missing_split(root, val_split or "val")
    return None, Location(Layout.FOLDERS, [root]), None  # the root is the split itself


def find_training_split(root: Path) -> Location:
    """The training split. Class folders with no splits above them are one."""
    if train := locate(root, "train"):
        return train
    if locate(root, "val") or locate(root, "test") or parquet_files(root):
        raise _missing_split(root, "train")
    return Location(Layout.FOLDERS, [root])


def locate(root: Path, split: str) -> Location | None:
    """Where `root` holds the split of that name, in any layout that can be read in place."""
    if manifest := read_manifest(root):
        shards = manifest.shards_of(split, root)
        return Location(Layout.SHARDS, shards, manifest) if shards else None
    names = (*_spellings(split), f"ilsvrc2012_img_{split}")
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


def _missing_split(root: Path, split: str) -> DataError:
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
        + " With only training images, set data.val_fraction=0.1."
    )


def _folders_in(parent: Path) -> dict[str, Path]:
    """The visible subfolders, by their names in lower case."""
    return {entry.name.lower(): Path(entry.path) for entry in visible_entries(parent) if entry.is_dir()}


def parquet_files(root: Path) -> list[Path]:
    return sorted(path for depth in range(3) for path in root.glob("*/" * depth + "[!.]*.parquet"))


def names_split(file_name: str, split: str) -> bool:
    """Whether one of the words in a file's name is a spelling of the split."""
    return not set(re.findall("[a-z]+", file_name.lower())).isdisjoint(_spellings(split))


def _spellings(split: str) -> tuple[str, ...]:
    return _SPELLINGS.get(split, (split.lower().rstrip("/"),))


def find_labels(root: Path, images: Path) -> tuple[Path, dict[str, str]] | None:
    """The label file of a flat validation split, and the class that it gives to each image's stem.

    It may lie anywhere from the images up to the root, and on up to the top of a Kaggle tree.
    """
    readers = {SOLUTION: _read_table, ANNOTATIONS: _read_table}
    readers |= {DEVKIT + suffix: _read_devkit for suffix in ("", ".tar.gz", ".tar")}
    for folder in (images, *images.parents):
        for name, read in readers.items():
            if (folder / name).exists():
                return folder / name, read(folder / name)
        if folder != images and not folder.parent.is_relative_to(root) and folder.name not in _KAGGLE:
            break
    return None


def _read_table(path: Path) -> dict[str, str]:
    """Kaggle's table, which has a header, or Tiny ImageNet's, which has none."""
    columns, has_header = ["imageid", "predictionstring"], path.name == SOLUTION
    form = (
        "the header ImageId,PredictionString on top" if has_header else "an image and its class on each row"
    )
    remedy = f"Download it again, or save it as UTF-8 CSV with {form}."
    try:
        lines = path.read_text("utf-8-sig").strip().splitlines()
        delimiter = csv.Sniffer().sniff("".join(lines[:1]), ",;\t").delimiter
        table = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        rows = [[cell.strip() for cell in row] for row in table if "".join(row).strip()]
    except (UnicodeError, csv.Error) as error:
        raise DataError(f"Cannot read {path}: {error}. {remedy}") from None
    header = [cell.lower() for cell in rows.pop(0)] if rows and has_header else columns
    if not set(columns) <= set(header):
        raise DataError(f"{path} starts with {lines[0][:80]!r}. {remedy}")
    labels: dict[str, str] = {}
    for row in rows:
        image, prediction = map(dict(zip(header, row, strict=False)).get, columns)
        if not image or not prediction:
            raise DataError(f"{path} lacks the image or class in {delimiter.join(row)[:80]!r}. {remedy}")
        name, label = Path(image).stem, prediction.split()[0]  # Kaggle's class is followed by a box
        if labels.setdefault(name, label) != label:
            raise DataError(f"{path} gives {name} two classes, {labels[name]} and {label}. Remove one row.")
    return labels


def _read_devkit(path: Path) -> dict[str, str]:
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
        return {f"ILSVRC2012_val_{number:08d}": wnids[int(id)] for number, id in enumerate(ids, start=1)}
    except (OSError, EOFError, LookupError, ValueError, tarfile.TarError, zlib.error, MatReadError) as error:
        raise DataError(
            f"Cannot read data/{_META} and data/{_TRUTH} from {path} ({error!r:.200}). Download the devkit "
            "again."
        ) from None
