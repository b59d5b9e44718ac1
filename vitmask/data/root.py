"""`Root`: the splits under `data.root`, be they folders, tars, shards, or the rows of label files."""

import posixpath
from collections import defaultdict
from collections.abc import Container
from dataclasses import replace
from pathlib import Path

from vitmask.data import layouts
from vitmask.data.decoding import is_image_name
from vitmask.data.index import visible_entries
from vitmask.data.layouts import Layout, Listed, Location
from vitmask.data.split_names import WHOLE, split_called, split_named_in
from vitmask.data.tables import Images, Table, classes_by_split, is_label_header, is_same_grouping, read_table
from vitmask.data.webdataset import read_manifest
from vitmask.errors import DataError
from vitmask.settings import DataSettings
from vitmask.terminal import some_of


class Root:
    """A data set's folder. One that only wraps another, as an unpacked archive may, is looked through."""

    def __init__(self, data: DataSettings) -> None:
        assert data.root is not None
        self.data, self.path = data, Path(data.root)
        while not self._has_splits() and (inner := self._wrapped(self.path)):
            self.path = inner
        self.listed = self._read_tables()
        self._train_is_class = not self.listed and _train_is_class(self.path)

    def locate(self, split: str) -> Location | None:
        if listed := self.listed.get(split_called(split) or split):
            return listed
        location = None if self._train_is_class else layouts.locate(self.path, split)
        if location is None or location.layout is not Layout.FOLDERS:
            return location
        # The one folder in val/ may be a class, where that in train/ cannot.
        train = None if split == "train" else self.locate("train")
        while (inner := self._wrapped(location.base)) and not (train and inner.name in train.class_folders()):
            location = replace(location, sources=[inner])
        return location

    def whole(self) -> Location:
        """All the images of a root that has no splits."""
        if found := self.listed.get(WHOLE) or layouts.locate_in_pack(self.path, WHOLE):
            return found
        if self.locate("val") or self.locate("test") or layouts.parquet_files(self.path):
            raise self.missing("train")
        folders = _folders(self.path)
        splits = [folder for folder in folders if split_named_in(folder.name)]
        if len(splits) < len(folders):  # a class may be called bullet_train, but then it holds images
            splits = [folder for folder in splits if _folders(folder)]
        splits += [inner for folder in folders[:8] for inner in _folders(folder) if split_called(inner.name)]
        if splits:
            names = some_of(str(split.relative_to(self.path)) for split in splits)
            raise DataError(
                f"{self.path} has no train/, but {names} look like splits, not classes. Arrange or "
                "link them as train/<class>/ and val/<class>/."
            )
        return Location(Layout.FOLDERS, [self.path])

    def other_splits(self, known: Container[str]) -> list[str]:
        """The names of what else may be a split: `test`, and any other folder beside `train`."""
        train, manifest = self.locate("train"), read_manifest(self.path)
        names = ["test", *(name.rpartition("-")[0] for name in (manifest.shards if manifest else ()))]
        if train and not train.listed and train.layout is not Layout.KAGGLE:
            names += [folder.name for folder in _folders(self.path) if not folder.name.startswith("ILSVRC")]
        splits = dict.fromkeys(split_called(name) or name.lower() for name in names)
        return [split for split in splits if split not in known and self.locate(split)]

    def missing(self, split: str) -> DataError:
        if layouts.parquet_files(self.path):
            return DataError(
                f"{self.path} holds parquet files, which cannot be read in shuffled order. "
                "Convert them once with `vitmask pack SRC DST`, and set data.root to DST."
            )
        found = some_of(entry.name for entry in visible_entries(self.path)) or "nothing"
        return DataError(
            f"Found no {split} split in {self.path}, which holds {found}. Point data.root at the folder that "
            f"has {split}/<class>/ folders, Kaggle's ILSVRC folder, ILSVRC2012_img_{split}.tar, or shards "
            f"named like imagenet1k-{split}-0000.tar."
        )

    def _has_splits(self) -> bool:
        return any(
            layouts.locate(self.path, split)
            for split in ("train", "val", "test", self.data.val_split)
            if split
        )

    def _wrapped(self, folder: Path) -> Path | None:
        """The one folder in `folder`, if no data lies beside it and it has folders or label files."""
        entries = visible_entries(folder)
        inner = [Path(entry.path) for entry in entries if entry.is_dir()]
        has_data = any(is_image_name(e.name) or e.name.endswith(".tar") for e in entries if not e.is_dir())
        if self.data.legacy_reading or len(inner) != 1 or has_data or layouts.tables_in(folder):
            return None
        is_loop = folder.resolve().is_relative_to(inner[0].resolve())
        return inner[0] if not is_loop and (_folders(inner[0]) or layouts.tables_in(inner[0])) else None

    def _read_tables(self) -> dict[str, Location]:
        """The splits that label files make of the images, where no class folders label the training ones."""
        decisive = layouts.locate(self.path, "train") or layouts.locate(self.path, "val")
        if (decisive and not _is_flat(decisive)) or read_manifest(self.path):
            return {}
        folders = _folders(self.path)
        folders = [folder for folder in folders if len(folders) == 1 or split_named_in(folder.name)]
        if not (files := [file for folder in (self.path, *folders) for file in layouts.tables_in(folder)]):
            return {}
        everything = Location(Layout.TABLE, [self.path])
        index = everything.index()
        images = Images(map(index.name, range(len(index.records))))
        named = (read_table(f, images, split_named_in(str(f.relative_to(self.path)))) for f in files)
        tables = [table for table in named if table]
        column = self.data.label_column
        if not decisive and not column and any(_repeats_folders(table, images) for table in tables):
            return {}

        found: dict[str, Listed] = defaultdict(lambda: Listed([], {}))
        for table in (table for table in tables if table.has_labels(column, table.splits[0])):
            for split, classes in classes_by_split(table, images, column).items():
                own = found[split or WHOLE]
                if any(own.classes.get(number, name) != name for number, name in classes.items()):
                    raise DataError(f"{own.files[0]} and {table.path} disagree on classes. Move one away.")
                own.files.append(table.path)
                own.classes.update(classes)
        if found:
            _require_all_listed(tables, images, {number for own in found.values() for number in own.classes})
        if WHOLE in found and len(found) > 1:  # what no split claims is for training
            rest, claimed = found.pop(WHOLE), {number for own in found.values() for number in own.classes}
            classes = {number: name for number, name in rest.classes.items() if number not in claimed}
            found.setdefault("train", Listed(rest.files, classes))
        return {split: replace(everything, listed=listed) for split, listed in found.items()}


def _folders(parent: Path) -> list[Path]:
    return [Path(entry.path) for entry in visible_entries(parent) if entry.is_dir()]


def _is_flat(location: Location) -> bool:
    if location.layout is not Layout.FOLDERS:
        return False
    folders = _folders(location.base)
    return not folders or (len(folders) == 1 and not _folders(folders[0]))


def _train_is_class(root: Path) -> bool:
    """Whether `train` holds pictures of trains, as it does among CIFAR-100's class folders."""

    def is_class(folder: Path) -> bool:
        entries = visible_entries(folder)
        return any(is_image_name(e.name) for e in entries) and not any(e.is_dir() for e in entries)

    folders = _folders(root)
    splits = [folder for folder in folders if split_called(folder.name)]
    others = [folder for folder in folders if not split_named_in(folder.name)]
    is_alone = [split_called(folder.name) for folder in splits] == ["train"]
    return is_alone and is_class(splits[0]) and any(map(is_class, others))


def _repeats_folders(table: Table, images: Images) -> bool:
    """Whether the table only describes class folders. Raises if it is unclear which of the two to follow."""
    named = (images.named(cell) for cell in table.files)
    folders = [
        images.paths[found[0]].rpartition("/")[0].partition("/")[0] if found else "" for found in named
    ]
    if len({folder for folder in set(folders) if folder and not split_named_in(folder)}) < 2:
        return False
    if any(is_same_grouping(folders, cells) for cells in table.others.values()):
        return True
    if not any(map(is_label_header, table.others)):
        raise DataError(
            f"Cannot tell whether the folders or {table.path} give the classes. Beside the files it has "
            f"{some_of(table.others, 12) or 'no column'}. Name one with data.label_column=NAME, or "
            "move it away."
        )
    return False


def _require_all_listed(tables: list[Table], images: Images, labelled: set[int]) -> None:
    """Raise if an image that no table lists lies among labelled ones, as when a table is cut short."""
    folders = {posixpath.dirname(images.paths[number]) for number in labelled}
    others = {n for n, path in enumerate(images.paths) if posixpath.dirname(path) in folders} - labelled
    for table in tables if others else ():
        others -= {number for cell in table.files for number in images.named(cell)}
    if others:
        raise DataError(
            f"{' and '.join(str(table.path) for table in tables)} has no label for "
            f"{some_of(images.paths[number] for number in sorted(others))}. Add their rows, or remove "
            "the images."
        )
