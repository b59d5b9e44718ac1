"""A data set of image files or tars, read in place. Whatever would mislabel it is refused."""

import hashlib
import os
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from vitmask.data import layouts
from vitmask.data.classes import IMAGENET_OUTPUTS, MAX_CLASSES, are_indices, in_label_order
from vitmask.data.dataset import Dataset, chosen_labels, spread
from vitmask.data.decoding import Decoder, UnreadableImageError
from vitmask.data.index import Index
from vitmask.data.layouts import ANNOTATIONS, DEVKIT, SOLUTION, Layout, Location
from vitmask.data.root import Root
from vitmask.data.survey import SURVEY, Place, decoder_for, survey_files
from vitmask.data.tables import Images, classes_by_split
from vitmask.data.webdataset import read_manifest, require_all_shards
from vitmask.errors import DataError
from vitmask.settings import DataSettings
from vitmask.terminal import some_of, warn

_NO_CLASS_FOLDER = "images"  # as in Tiny ImageNet's val and test
_ALWAYS_TOLERATED = 3  # lost training images, as for unreadable ones


class _UnlabelledError(DataError):
    """A split's images have no classes, as Kaggle's test images have none."""


@dataclass(frozen=True)
class FileSplit:
    """A split whose images are files, or members of tar archives."""

    index: Index
    base: str
    prefix: str  # from the root to `base`
    labels: np.ndarray
    decode: Decoder
    survey: np.ndarray = field(default_factory=lambda: np.empty(0, SURVEY))  # empty until it is opened

    @property
    def digests(self) -> np.ndarray:
        return self.survey["digest"]

    def name(self, index: int) -> str:
        return os.path.normpath(f"{self.prefix}/{self.index.name(index)}")

    def place(self, index: int) -> Place:
        _, _, archive, offset, size = self.index.records[index].item()
        if archive < 0:
            return Place(f"{self.base}/{self.index.name(index)}")
        return Place(self.index.archives[archive], offset, size)

    def content(self, index: int) -> bytes:
        """The bytes of the image's file."""
        return self.place(index).read()

    def pixels(self, index: int, seed: int = 0) -> np.ndarray:
        return self.decode(self.content(index))

    def fingerprint(self) -> str:
        digest = hashlib.sha256(self.index.names.data)
        digest.update(self.labels.data)
        for index in spread(len(self.labels)):
            with suppress(UnreadableImageError):
                digest.update(self.content(index))
        digest.update(self._departures().encode())
        return digest.hexdigest()[:16]

    def _departures(self) -> str:
        """How its pixels depart from the values in its files. For plain images, no setting matters."""
        turns = self.decode.upright and self.survey["turned"].any()
        composites = not self.decode.legacy and self.survey["transparent"].any()
        is_deep = not self.decode.legacy and not np.isnan(self.survey["peak"]).all()
        return (
            "turned" * bool(turns) + "composited" * bool(composites) + f"{self.decode.white_level}" * is_deep
        )


@dataclass(frozen=True)
class _Scanned:
    """A split whose labels still refer to its own list of classes."""

    location: Location
    index: Index
    classes: list[str]
    labels: np.ndarray
    label_file: Path | None = None


def open_files(data: DataSettings, *, need_train: bool = True) -> Dataset:
    """The data set in `data.root`, with its images surveyed. Without a validation split, `val` is `train`.

    Without `need_train`, it may have no training split. It has one if that can be read and is not ImageNet's,
    for the white level and the copies to be those of a training run.
    """
    dataset = list_files(data, need_train=need_train)
    is_published = data.name == "imagenet" and dataset.is_imagenet
    is_too_large = is_published or (dataset.is_imagenet and len(dataset.classes) == IMAGENET_OUTPUTS)
    if dataset.train is None and not is_too_large:
        with suppress(DataError):
            dataset = list_files(data, quiet=True)
    chosen = chosen_labels(dataset, data)

    def surveyed(split: Any, name: str) -> FileSplit:
        survey = survey_files(
            f"{split.base} {name}", split.place, np.isin(split.labels, chosen), data.max_pixels
        )
        if manifest := read_manifest(Path(split.base)):
            manifest.require_undamaged(split.index, survey["digest"])
        return replace(split, survey=survey)

    splits = [surveyed(dataset.train, "train")] if dataset.train else []
    splits += [] if dataset.val is dataset.train else [surveyed(dataset.val, data.val_split or "val")]
    decode = decoder_for(data, (split.survey for split in splits), upright=not is_published)
    splits = [replace(split, decode=decode) for split in splits]
    return replace(dataset, train=dataset.train and splits[0], val=splits[-1], white_level=decode.white_level)


def list_files(data: DataSettings, *, need_train: bool = True, quiet: bool = False) -> Dataset:
    """The same with no image read: its classes, and each image's name, label and place."""
    root = Root(data)
    train_location = root.locate("train")
    val, val_name = (None, "") if data.val_fraction else _validation(root, train_location, quiet)
    if is_unsplit := val is None and train_location is None:
        train_location = root.whole()
    if train_location is None and need_train:
        raise root.missing("train")
    train = (
        _scan(root, train_location, "train", quiet) if train_location and (need_train or not val) else None
    )
    val = val or train
    assert val is not None

    classes = _classes(train_location, train, val)
    if unknown := sorted(
        set(val.classes) - set(train.classes if train and not data.legacy_reading else classes)
    ):
        raise DataError(
            f"The validation split has classes that the training split lacks: {some_of(unknown)}. "
            f"Give both the same class names, or remove those from {val.label_file or val.location.base}."
        )
    if train and need_train and len(train.classes) == 1 and not data.legacy_reading:
        raise DataError(
            f"All the training images in {train.location.base} are of one class, {train.classes[0]}, so any "
            "model would score 100%. Sort them into a folder for each class, or add a CSV of file and label."
        )
    if train and not quiet and (empty := sorted(set(train.location.class_folders()) - set(train.classes))):
        warn(f"These training classes have no images, but keep their labels: {some_of(empty)}.")

    def labelled(scanned: _Scanned) -> FileSplit:
        position = {name: label for label, name in enumerate(classes)}
        labels = np.array([position[name] for name in scanned.classes], np.int32)[scanned.labels]
        prefix = os.path.relpath(base := scanned.location.base, data.root)
        return FileSplit(scanned.index, str(base), prefix, labels, Decoder(data.max_pixels))

    scanned = [split for split in (train, val) if split]
    layout = " and ".join(dict.fromkeys(split.location.layout for split in scanned))
    if is_unnamed_test := val_name == "test" and not data.val_split:
        layout += ", validating on test, as there is no val"
    elif data.val_split:
        layout += f", validating on {val_name}"
    if label_files := dict.fromkeys(split.label_file.name for split in scanned if split.label_file):
        layout += f", labels from {' and '.join(label_files)}"
    elif data.label_column:
        raise DataError(
            f"data.label_column would be ignored: no label file in {root.path} gives the classes."
        )
    val_split = labelled(val)
    return Dataset(
        str(data.root),
        layout,
        classes,
        val_split if train is val else labelled(train) if train else None,
        val_split,
        indexed_heads=_indexed_heads(classes, train or val),
        is_unsplit=is_unsplit,
        is_unnamed_test=is_unnamed_test,
    )


def _validation(root: Root, train: Location | None, quiet: bool) -> tuple[_Scanned | None, str]:
    """The split to validate on, and its name: that of `data.val_split`, `val`, or a `test` with labels."""
    if location := root.locate(name := root.data.val_split or "val"):
        return _scan(root, location, name, quiet), name
    if root.data.val_split:
        raise root.missing(name)
    if location := root.locate("test"):
        folders, known = location.class_folders(), train.class_folders() if train else []
        if not (known and len(folders) == 1 and folders[0] not in known):  # such as test/unknown/
            with suppress(_UnlabelledError) if train or root.listed else nullcontext():
                return _scan(root, location, "test", quiet), "test"
    return None, ""


def _indexed_heads(classes: list[str], split: _Scanned) -> set[int]:
    """The sizes of head that shards' labels index: their own, and ImageNet's if they have wide gaps."""
    if split.location.layout is not Layout.SHARDS or not are_indices(classes):
        return set()
    is_sparse = len(classes) > max(100, 2 * len(split.classes))
    return {len(classes), IMAGENET_OUTPUTS} if is_sparse else {len(classes)}


def _scan(root: Root, location: Location, split: str, quiet: bool) -> _Scanned:
    """A split's images, labelled by their class folders or shards, or else by a label file."""
    data, title = root.data, "training" if split == "train" else "validation"
    if location.layout is Layout.SHARDS and location.manifest is None:
        require_all_shards(location.sources, may_count_from_one=data.legacy_reading)
    index = location.index()
    if location.listed:  # its rows say which images there must be
        numbers = sorted(location.listed.classes)
        names = [location.listed.classes[number] for number in numbers]
        return _with_names(location, index.only(numbers), names, location.listed.files[0])

    labels, more = index.records["label"], index.passed_over - len(index.first_passed_over)
    tolerated = max(_ALWAYS_TOLERATED, data.max_unreadable * len(labels)) if split == "train" else 0
    if index.lost > tolerated and not data.legacy_reading:
        raise DataError(
            f"{index.lost:,} {title} image(s) in {location.base} are broken links, or in a format that "
            f"vitmask cannot read, such as {', '.join(index.first_passed_over[: index.lost])}. Mend the "
            "links, convert the files to JPEG or PNG, or remove them."
        )
    if index.passed_over and not quiet:
        warn(
            f"Passed over {index.passed_over:,} file(s) in {location.base} that are not images in a format "
            f"that vitmask reads: {', '.join(index.first_passed_over)}{f' and {more:,} more' * bool(more)}."
        )
    if not len(labels):
        error = _UnlabelledError if split == "test" else DataError
        raise error(f"The {title} split is empty: {location.base} has no images. Check data.root.")
    if manifest := location.manifest:
        return _Scanned(location, index, [manifest.classes[int(name)] for name in index.classes], labels)
    is_flat = index.classes == [_NO_CLASS_FOLDER]
    no_class = _NO_CLASS_FOLDER if is_flat or (location.base / ANNOTATIONS).is_file() else ""
    names = ["" if name == no_class else name for name in index.classes]
    if all(names):
        return _Scanned(location, index, index.classes, labels)
    return _from_label_file(root, location, index, [names[label] for label in labels], split)


def _from_label_file(root: Root, location: Location, index: Index, names: list[str], split: str) -> _Scanned:
    """A split in which the images whose class in `names` is "" get theirs from a label file."""
    data, images = root.data, Images(map(index.name, range(len(names))))
    column, is_legacy = data.label_column, data.legacy_reading
    table = None if split == "train" else layouts.find_labels(root.path, location.base, split, images, column)
    loose = [images.paths[number] for number, name in enumerate(names) if not name]
    if table is None:
        files = (
            "" if split == "train" else f", {SOLUTION} (Kaggle), {DEVKIT}.tar.gz (official) or {ANNOTATIONS}"
        )
        useless = "".join(f" {path.name} labels none of them." for path in layouts.tables_in(root.path)[:3])
        raise (DataError if any(names) else _UnlabelledError)(
            f"{len(loose):,} images in {location.base} have no label, because they are in no class folder "
            f"({some_of(loose, 2)}).{useless} Sort them into class folders, or put a {split}.csv of file and "
            f"label{files} in {root.path}."
        )
    for classes in classes_by_split(table, images, column, allow_absent=is_legacy).values():
        for number, name in classes.items():
            names[number] = names[number] or (name.split()[0] if is_legacy else name)
    if unlisted := [images.paths[number] for number, name in enumerate(names) if not name]:
        raise DataError(
            f"{table.path} has no label for {some_of(unlisted)}. Add their rows, or remove the images."
        )
    return _with_names(location, index, names, table.path)


def _with_names(location: Location, index: Index, names: list[str], label_file: Path) -> _Scanned:
    classes, labels = np.unique(names, return_inverse=True)
    return _Scanned(location, index, classes.tolist(), labels, label_file)


def _classes(train_location: Location | None, train: _Scanned | None, val: _Scanned) -> list[str]:
    """The classes in label order. Training decides, so that one missing from validation shifts nothing."""
    if manifest := val.location.manifest:
        return manifest.classes
    decisive = train or val
    if decisive.location.layout is Layout.SHARDS:  # their indices are the labels already
        if (highest := max(map(int, decisive.classes))) > MAX_CLASSES:
            raise DataError(
                f"The shards hold the class {highest}. A .cls member is an index, counted from 0."
            )
        return [str(label) for label in range(highest + 1)]
    if train_location and train_location.listed:
        return in_label_order(train_location.listed.classes.values())
    if train_location is not None:
        return in_label_order(train_location.class_folders() or train_location.index().classes)
    folders = set(val.location.class_folders()) - {_NO_CLASS_FOLDER}
    return in_label_order([*val.classes, *folders])
