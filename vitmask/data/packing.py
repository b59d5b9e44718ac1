"""`vitmask pack`: rewrite a data set in any layout, or Hugging Face's parquet files, as WebDataset shards."""

import io
import json
import math
import multiprocessing
import os
import re
import shlex
import sys
import tarfile
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout
from PIL import Image

from vitmask.atomic import atomic_write
from vitmask.data import layouts
from vitmask.data.classes import as_imagenet
from vitmask.data.decoding import (
    ORIENTATION,
    Decoder,
    UnreadableImageError,
    orientation_of,
    quiet_pillow,
    traits_of,
)
from vitmask.data.files import FileSplit, list_files
from vitmask.data.index import visible_entries
from vitmask.data.root import Root
from vitmask.data.split_names import WHOLE, names_split, split_called
from vitmask.data.survey import digest_of
from vitmask.data.webdataset import (
    INCOMPLETE,
    MANIFEST,
    Contents,
    Manifest,
    checksum_of,
    contents_of,
    require_whole_series,
)
from vitmask.distributed.signals import exit_with_parent, stop_signals_blocked
from vitmask.errors import DataError
from vitmask.settings import DataSettings
from vitmask.terminal import progress, say, some_of, warn

Samples = Callable[[], Iterator[tuple[str, bytes, int]]]  # reads one shard's images: name, content, label
Plan = tuple[list[str], dict[str, list[Samples]]]  # the classes, and each split's shards
Written = tuple[Contents, str, list[str]]  # what a shard holds, its checksum, and its unreadable images
_SHARD_NAME = re.compile(r".+-\d{4,}\.tar(\.partial)?")
_QUALITY = 90

_jobs: list[Callable[[], Written]] = []  # in a worker, which inherits them so that no index is pickled


def pack(
    source: Path,
    target: Path,
    *,
    short_side: int | None,
    shard_size: int,
    workers: int,
    max_pixels: int,
    label_column: str | None = None,
) -> None:
    """Write the data set in `source` to the new folder `target`, as shards of `shard_size` images.

    With `short_side`, larger images are shrunk to it. Otherwise their bytes are unchanged.
    """
    if not source.is_dir():
        raise DataError(f"There is no folder {source}. SRC is the folder that holds train and val.")
    if target.resolve().is_relative_to(source.resolve()):
        raise DataError(f"{target} is inside the data set. Choose a DST outside it.")
    if layouts.locate(source, "train") or not layouts.parquet_files(source):
        data = {"name": "folder", "root": str(source), "max_pixels": max_pixels, "label_column": label_column}
        classes, splits = _plan_files(DataSettings.parse(data), shard_size)
    else:
        classes, splits = _plan_parquet(source)
    shards = {
        f"{'validation' if split == 'val' else split}-{number:04d}.tar": samples
        for split, parts in splits.items()
        for number, samples in enumerate(parts)
    }
    jobs: list[Callable[[], Written]] = [
        partial(_write_shard, target / name, number, samples, short_side, max_pixels)
        for number, (name, samples) in enumerate(shards.items())
    ]
    with _marked_incomplete(target):
        results = _run_in_workers(jobs, workers)
        sizes = {name: (target / name).stat().st_size for name in shards}
        contents = {name: held for name, (held, _, _) in zip(shards, results, strict=True)}
        checksums = {name: checksum for name, (_, checksum, _) in zip(shards, results, strict=True)}
        manifest = Manifest(
            classes=classes, short_side=short_side, shards=sizes, contents=contents, checksums=checksums
        )
        with atomic_write(target / MANIFEST) as file:
            file.write(json.dumps(asdict(manifest), indent=1).encode())
    if unreadable := sorted(name for *_, names in results for name in names):
        warn(
            f"{len(unreadable):,} images cannot be read, and went in as they are: {some_of(unreadable, 20)}."
        )
    images = sum(held["images"] for held in contents.values())
    say(f"Packed {images:,} images into {len(shards):,} shards ({sum(sizes.values()) / 1e6:,.1f} MB).")
    say(f"Train on them with data=imagenet {shlex.quote(f'data.root={target}')}")


def _plan_files(data: DataSettings, shard_size: int) -> Plan:
    """Every split that has labels, under its own name."""
    root = Root(data)
    dataset = list_files(data, need_train=root.locate("train") is not None)
    splits = {"train": dataset.train, "test" if dataset.is_unnamed_test else "val": dataset.val}
    if dataset.val is dataset.train:
        own = split_called(root.path.name) or WHOLE
        splits = {own if dataset.is_unsplit else "train": dataset.train}
    for name in [] if dataset.is_unsplit else root.other_splits(splits):
        try:
            other = list_files(data.model_copy(update={"val_split": name}), need_train=False, quiet=True)
            if other.classes != dataset.classes:
                raise DataError("Its classes are not those of the other splits.")
            splits[name] = other.val
        except DataError as error:
            say(f"Left out {name}: {error}")
    counts = ", ".join(f"{len(split.labels):,} in {name}" for name, split in splits.items() if split)
    say(f"Data: {dataset.title}: {len(dataset.classes):,} classes; images: {counts}")
    parts: dict[str, list[Samples]] = {}
    for name, split in splits.items():
        if split is None:
            continue
        assert isinstance(split, FileSplit)
        count = len(split.labels)
        # Streaming readers shuffle only a little, so a shard must not hold just one class.
        order = np.random.RandomState(0).permutation(count) if name == "train" else np.arange(count)
        parts[name] = [
            partial(_file_rows, split, order[i : i + shard_size]) for i in range(0, count, shard_size)
        ]
    return dataset.classes, parts


def _file_rows(split: FileSplit, indices: np.ndarray) -> Iterator[tuple[str, bytes, int]]:
    for index in indices:
        try:
            content = split.content(index)
        except UnreadableImageError as error:
            raise DataError(f"Cannot read {split.name(index)}: {error}. Restore or remove it.") from None
        yield split.name(index), content, int(split.labels[index])


def _plan_parquet(source: Path) -> Plan:
    """One shard for each parquet file."""
    found = layouts.parquet_files(source)
    splits = {
        split: [file for file in found if names_split(str(file.relative_to(source)), split)]
        for split in ("train", "val", "test")
    }
    if not all(map(_has_labels, splits["test"])):
        splits["test"] = []
    if not (files := [file for own in splits.values() for file in own]):
        splits, files = {WHOLE: found}, found
    if others := [file.name for file in found if file not in files]:
        say(f"Left out {some_of(others)}: they have no labels, or no train, val or test in their names.")
    require_whole_series(files)
    classes = _parquet_classes(files)
    say(f"Data: {source} (parquet): {len(classes):,} classes, {len(files):,} files")
    return classes, {split: [partial(_parquet_rows, file) for file in own] for split, own in splits.items()}


def _has_labels(path: Path) -> bool:
    file = _open_parquet(path)
    labels = file.read(["label"])["label"].to_pylist() if "label" in file.schema_arrow.names else [None]
    return all(isinstance(label, int) and label >= 0 for label in labels)


def _parquet_classes(files: list[Path]) -> list[str]:
    """The class names that the files declare, or else the indices as they stand."""
    highest, declared = 0, dict[tuple[str, ...], Path]()
    for path in files:
        file = _open_parquet(path)
        if not _has_labels(path):
            raise DataError(f"{path} lacks a class index in a column `label`. Leave unlabelled files out.")
        highest = max([highest, *file.read(["label"])["label"].to_pylist()])
        metadata = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", b"{}"))
        feature = metadata.get("info", {}).get("features", {}).get("label", {})
        if names := tuple(map(str, feature.get("names", []))):
            declared.setdefault(names, path)
    if not declared:
        return [str(label) for label in range(highest + 1)]
    (names, first), *others = declared.items()
    if others:
        raise DataError(f"{first} and {others[0][1]} list different classes. Pack one data set at a time.")
    if highest >= len(names):
        raise DataError(
            f"The files hold the label {highest}, but {first} names {len(names):,} classes. Export again."
        )
    counts = Counter(classes := as_imagenet(names))
    return [name if counts[name] == 1 else f"{name} ({label})" for label, name in enumerate(classes)]


def _parquet_rows(path: Path) -> Iterator[tuple[str, bytes, int]]:
    """Each row's file name, content and label."""
    for batch in _open_parquet(path).iter_batches(batch_size=64, columns=["image", "label"]):
        for row in batch.to_pylist():
            image = row["image"] if isinstance(row["image"], dict) else {"bytes": row["image"]}
            yield image.get("path") or "image", image.get("bytes") or b"", row["label"]


def _open_parquet(path: Path) -> Any:
    try:
        import pyarrow.parquet
    except ImportError:
        raise DataError("Reading parquet needs pyarrow, the `parquet` extra: pip install pyarrow") from None
    try:
        file = pyarrow.parquet.ParquetFile(path)
    except (OSError, ValueError) as error:
        raise DataError(f"{path} is not a whole parquet file ({error}). Download it again.") from None
    if "image" not in file.schema_arrow.names:
        raise DataError(f"{path} has the columns {file.schema_arrow.names}. Name them `image` and `label`.")
    return file


@contextmanager
def _marked_incomplete(target: Path) -> Iterator[None]:
    """A block that has `target` to itself. Unless it ends well, the folder stays marked as incomplete."""
    marker = target / INCOMPLETE
    if target.exists() and not marker.exists() and (not target.is_dir() or visible_entries(target)):
        raise DataError(f"{target} is not empty. Choose a new folder for DST, or remove this one.")
    try:
        held = FileLock(target / ".lock").acquire(blocking=False)
    except Timeout:
        raise DataError(f"Another `vitmask pack` is writing to {target}. Wait for it to end.") from None
    with held:
        marker.write_text("vitmask pack did not finish here. Run it again.\n")
        for leftover in target.iterdir():
            if _SHARD_NAME.fullmatch(leftover.name):
                leftover.unlink()
        yield
        marker.unlink()
        (target / ".lock").unlink()


def _run_in_workers(jobs: list[Callable[[], Written]], workers: int) -> list[Written]:
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    not_ours = set(multiprocessing.active_children())
    pool = ProcessPoolExecutor(min(workers, len(jobs)), context, _start_worker, (os.getpid(), jobs))
    try:
        with stop_signals_blocked():
            futures = [pool.submit(_run_job, number) for number in range(len(jobs))]
        with progress("Packing shards", len(jobs)) as update:
            for done, future in enumerate(as_completed(futures), start=1):
                future.result()  # raises at the first failure
                update(done)
    except BrokenProcessPool:
        for worker in set(multiprocessing.active_children()) - not_ours:
            worker.kill()  # they are deaf to the pool's SIGTERM
        raise DataError(
            "A packing process was killed, perhaps for want of memory. Run it again with fewer --workers."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)
    return [future.result() for future in futures]


def _start_worker(parent: int, jobs: list[Callable[[], Written]]) -> None:
    exit_with_parent(parent)
    _jobs[:] = jobs


def _run_job(number: int) -> Written:
    return _jobs[number]()


def _write_shard(
    path: Path, number: int, samples: Samples, short_side: int | None, max_pixels: int
) -> Written:
    images, digests, unreadable = list[tuple[str, int, int]](), [], []
    with atomic_write(path) as file, tarfile.open(fileobj=file, mode="w") as archive:
        for name, content, label in samples():
            try:
                content = content if short_side is None else _shrunk(content, short_side, max_pixels)
            except UnreadableImageError:
                unreadable.append(name)
            # WebDataset splits a name at its first dot, and needs each key once.
            key = f"{number:04d}{len(images):06d}_{re.sub('[^A-Za-z0-9_-]', '_', Path(name).stem)[:80]}"
            for extension, data in (("jpg", content), ("cls", str(label).encode())):
                member = tarfile.TarInfo(f"{key}.{extension}")
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))
            images.append((f"{key}.jpg", len(content), label))
            digests.append(digest_of(content))
    return contents_of(images), checksum_of(np.array(digests, np.uint64)), unreadable


def _shrunk(content: bytes, short_side: int, max_pixels: int) -> bytes:
    """The image at that size, with its orientation and transparency. One of over 8 bits stays as it is."""
    image = Image.fromarray(Decoder(max_pixels, upright=False)(content))
    if min(image.size) <= short_side or not math.isnan((traits := traits_of(content, max_pixels)).peak):
        return content
    exif = Image.Exif()
    with quiet_pillow():
        original = Image.open(io.BytesIO(content))
        image = original.convert("RGBA") if traits.transparent else image
        original.load()  # which turns a TIFF upright, and drops its tag
        exif[ORIENTATION] = orientation_of(original)
    width, height = (round(side * short_side / min(image.size)) for side in image.size)
    options = {"format": "PNG"} if traits.transparent else {"format": "JPEG", "quality": _QUALITY}
    small = image.resize((width, height), Image.Resampling.BICUBIC)
    small.save(buffer := io.BytesIO(), exif=exif if exif[ORIENTATION] != 1 else b"", **options)
    return buffer.getvalue()
