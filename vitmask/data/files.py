"""A data set of image files or tars, read in place. Whatever would mislabel it is refused."""

import hashlib
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from vitmask.data import layouts
from vitmask.data.classes import IMAGENET_OUTPUTS, MAX_CLASSES, are_indices, in_label_order
from vitmask.data.dataset import Dataset, spread
from vitmask.data.decoding import UnreadableImageError, decode
from vitmask.data.index import Index
from vitmask.data.layouts import ANNOTATIONS, DEVKIT, SOLUTION, Layout, Location
from vitmask.errors import DataError
from vitmask.terminal import some_of, warn

_NO_CLASS_FOLDER = "images"  # as in Tiny ImageNet's val and test


@dataclass(frozen=True)
class FileSplit:
    """A split whose images are files, or members of tar archives."""

    index: Index
    base: str
    prefix: str  # from the root to `base`
    labels: np.ndarray
    max_pixels: int

    def name(self, index: int) -> str:
        return os.path.normpath(f"{self.prefix}/{self.index.name(index)}")

    def content(self, index: int) -> bytes:
        """The bytes of the image's file."""
        _, _, archive, offset, size = self.index.records[index].item()
        path = f"{self.base}/{self.index.name(index)}" if archive < 0 else self.index.archives[archive]
        try:
            with open(path, "rb", buffering=0) as file:
                return file.readall() if archive < 0 else os.pread(file.fileno(), size, offset)
        except OSError as error:
            raise UnreadableImageError(error.strerror) from None

    def pixels(self, index: int, seed: int = 0) -> np.ndarray:
        return decode(self.content(index), self.max_pixels)

    def fingerprint(self) -> str:
        """A digest of every name and label, and of some files' bytes: reading all would take hours."""
        digest = hashlib.sha256(self.index.names.data)
        digest.update(self.labels.data)
        for index in spread(len(self.labels)):
            with suppress(UnreadableImageError):
                digest.update(self.content(index))
        return digest.hexdigest()[:16]


@dataclass(frozen=True)
class _Scanned:
    """A split whose labels still refer to its own list of classes."""

    location: Location
    index: Index
    classes: list[str]
    labels: np.ndarray
    label_file: Path | None = None


def open_files(
    root: Path,
    *,
    max_pixels: int,
    need_train: bool = True,
    need_val: bool = True,
    val_split: str | None = None,
) -> Dataset:
    """The data set in the folder `root`, in whichever layout it has.

    Args:
        max_pixels: A larger image counts as unreadable.
        need_train: Without it, the training split only lends its class names, and `root` may be the split.
        need_val: Without it, the training split stands for both, and `root` may be that split.
        val_split: The split to validate on. By default `val`, or else `test`.
    """
    if need_val:
        train_location, val_location, val_name = layouts.find_splits(root, val_split, need_train=need_train)
        val = _scan(root, val_location, "validation")
        train = _scan(root, train_location, "training") if need_train and train_location else None
    else:
        train_location, val_name = layouts.find_training_split(root), None
        train = val = _scan(root, train_location, "training")

    classes = _classes(train_location, train, val)
    known = train.classes if train and train.location.layout is Layout.SHARDS else classes
    if unknown := sorted(set(val.classes) - set(known)):
        raise DataError(
            f"The validation split has classes that the training split lacks: {some_of(unknown)}. "
            f"Give both the same class names, or remove those from {val.label_file or val.location.base}."
        )
    if train and (empty := sorted(set(train.location.class_folders()) - set(train.classes))):
        warn(f"These training classes have no images, but keep their labels: {some_of(empty)}.")

    def labelled(scanned: _Scanned) -> FileSplit:
        position = {name: label for label, name in enumerate(classes)}
        labels = np.array([position[name] for name in scanned.classes], np.int32)[scanned.labels]
        base = scanned.location.base
        return FileSplit(scanned.index, str(base), os.path.relpath(base, root), labels, max_pixels)

    layout = " and ".join(dict.fromkeys(split.location.layout for split in (train, val) if split))
    if val_name:
        layout += f", validating on {val_name}" + ("" if val_split else ", as there is no val")
    layout += f", validation labels from {val.label_file.name}" if val.label_file else ""
    splits = labelled(train) if train else None, labelled(val)
    return Dataset(str(root), layout, classes, *splits, indexed_heads=_indexed_heads(classes, train or val))


def _indexed_heads(classes: list[str], split: _Scanned) -> set[int]:
    """The sizes of head that shards' labels index: their own, and ImageNet's if they have wide gaps."""
    if split.location.layout is not Layout.SHARDS or not are_indices(classes):
        return set()
    is_sparse = len(classes) > max(100, 2 * len(split.classes))
    return {len(classes), IMAGENET_OUTPUTS} if is_sparse else {len(classes)}


def _scan(root: Path, location: Location, title: str) -> _Scanned:
    """A split's images, labelled by their class folders or shards, or else by a label file."""
    index = location.index()
    if index.passed_over:
        more = index.passed_over - len(index.first_passed_over)
        warn(
            f"Passed over {index.passed_over:,} file(s) in {location.base} that are not images in a format "
            f"that vitmask reads: {', '.join(index.first_passed_over)}{f' and {more:,} more' * bool(more)}. "
            "Convert any photographs among them to JPEG or PNG."
        )
    if not len(labels := index.records["label"]):
        raise DataError(f"The {title} split is empty: {location.base} has no images. Check data.root.")
    if manifest := location.manifest:
        return _Scanned(location, index, [manifest.classes[int(name)] for name in index.classes], labels)
    is_flat = index.classes == [_NO_CLASS_FOLDER]
    no_class = _NO_CLASS_FOLDER if is_flat or (location.base / ANNOTATIONS).is_file() else ""
    unlabelled = [label for label, name in enumerate(index.classes) if name in ("", no_class)]
    if not unlabelled:
        return _Scanned(location, index, index.classes, labels)

    loose = {i: index.name(i) for i in np.flatnonzero(np.isin(labels, unlabelled)).tolist()}
    found = layouts.find_labels(root, location.base) if title == "validation" else None
    if found is None:
        files = f", or put {SOLUTION} (Kaggle), {DEVKIT}.tar.gz (official) or {ANNOTATIONS} in {root}"
        raise DataError(
            f"{len(loose):,} {title} images in {location.base} have no label, because they are in no class "
            f"folder ({some_of(loose.values(), 2)}). Sort them into class folders"
            f"{files if title == 'validation' else ''}."
        )
    label_file, class_of = found
    if unlisted := [name for name in loose.values() if Path(name).stem not in class_of]:
        raise DataError(
            f"{label_file} has no label for {some_of(unlisted)}. Add their rows, or remove the images."
        )
    if absent := sorted(class_of.keys() - {Path(index.name(i)).stem for i in range(len(labels))}):
        warn(f"{location.base} lacks {len(absent):,} images that {label_file} lists: {some_of(absent, 3)}.")
    names = [
        class_of[Path(loose[i]).stem] if i in loose else index.classes[label]
        for i, label in enumerate(labels)
    ]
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
    if train_location is not None:
        return in_label_order(train_location.class_folders() or train_location.index().classes)
    folders = set(val.location.class_folders()) - {_NO_CLASS_FOLDER}
    return in_label_order([*val.classes, *folders])
