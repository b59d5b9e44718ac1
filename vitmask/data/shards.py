"""`vitmask pack`: rewrite a data set as WebDataset shards."""

import io
import multiprocessing
import os
import re
import sys
import tarfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from vitmask.atomic import atomic_write
from vitmask.data.sources import layouts
from vitmask.data.sources.dataset import UnreadableImageError
from vitmask.data.sources.decoding import decode
from vitmask.data.sources.files import FileSplit, open_files
from vitmask.data.sources.manifest import INCOMPLETE, Contents, contents_of, write_manifest
from vitmask.data.sources.parquet import parquet_classes, parquet_rows, parquet_splits
from vitmask.data.sources.scanning import visible_entries
from vitmask.distributed.signals import exit_with_parent, stop_signals_blocked
from vitmask.errors import DataError
from vitmask.locking import LockHeldError, lock
from vitmask.terminal import progress, say, some_of, warn

Samples = Callable[[], Iterator[tuple[str, bytes, int]]]  # name, content, label
Written = tuple[Contents, list[str]]  # what a shard holds, and the names of its unreadable images
_SHARD_NAME = re.compile(r"(train|validation)-\d{4,}\.tar")
_PREFIXES = {"train": "train", "val": "validation"}
_QUALITY = 90


@dataclass(frozen=True)
class _Shard:
    path: Path
    samples: Samples


_shards: list[_Shard] = []  # a worker's view of the job


def pack(
    source: Path, target: Path, *, short_side: int | None, shard_size: int, workers: int, max_pixels: int
) -> None:
    if not source.is_dir():
        raise DataError(f"There is no folder {source}. SRC is the folder that holds train and val.")
    if target.resolve().is_relative_to(source.resolve()):
        raise DataError(f"{target} is inside the data set. Choose a DST outside it.")
    classes, splits = _plan(source, shard_size, max_pixels)
    shards = [
        _Shard(target / f"{_PREFIXES[split]}-{number:04d}.tar", samples)
        for split, parts in splits.items()
        for number, samples in enumerate(parts)
    ]
    with _marked_incomplete(target):
        results = _write_all(
            shards, workers, partial(_write_shard, short_side=short_side, max_pixels=max_pixels)
        )
        contents = {shard.path: held for shard, (held, _) in zip(shards, results, strict=True)}
        write_manifest(target, classes, contents, short_side)
    if unreadable := sorted(name for _, names in results for name in names):
        warn(
            f"{len(unreadable):,} images cannot be read, and went in as they are: {some_of(unreadable, 20)}."
        )
    megabytes = sum(shard.path.stat().st_size for shard in shards) / 1e6
    images = sum(held["images"] for held in contents.values())
    say(f"Packed {images:,} images into {len(shards):,} shards ({megabytes:,.1f} MB).")
    say(f"Train on them with data=imagenet data.root={target}")


def _plan(source: Path, shard_size: int, max_pixels: int) -> tuple[list[str], dict[str, list[Samples]]]:
    has_train = layouts.locate(source, "train") is not None
    if not has_train and layouts.parquet_files(source):
        files = parquet_splits(source)
        classes = parquet_classes([path for paths in files.values() for path in paths])
        say(f"Data: {source} (parquet): {len(classes):,} classes, {sum(map(len, files.values())):,} files")
        return classes, {
            split: [partial(parquet_rows, path) for path in paths] for split, paths in files.items()
        }
    dataset = open_files(source, max_pixels=max_pixels, need_train=has_train)
    say(f"Data: {dataset.summary()}")
    parts: dict[str, list[Samples]] = {}
    for name, split in dataset.splits().items():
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


@contextmanager
def _marked_incomplete(target: Path) -> Iterator[None]:
    marker = target / INCOMPLETE
    if target.exists() and not marker.exists() and (not target.is_dir() or visible_entries(target)):
        raise DataError(f"{target} is not empty. Choose a new folder for DST, or remove this one.")
    try:
        file = lock(marker, wait=False)
    except LockHeldError:
        raise DataError(f"Another `vitmask pack` is writing to {target}. Wait for it to end.") from None
    with file:
        print("vitmask pack did not finish here. Run it again.", file=file, flush=True)
        for leftover in target.iterdir():
            if _SHARD_NAME.fullmatch(leftover.name.removeprefix(".").removesuffix(".partial")):
                leftover.unlink()
        yield
        marker.unlink()


def _write_all(shards: list[_Shard], workers: int, write: Callable[[int], Written]) -> list[Written]:
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    not_ours = set(multiprocessing.active_children())
    pool = ProcessPoolExecutor(min(workers, len(shards)), context, _start_worker, (os.getpid(), shards))
    try:
        with stop_signals_blocked():
            futures = [pool.submit(write, number) for number in range(len(shards))]
        with progress("Packing shards", len(shards)) as update:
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


def _start_worker(parent: int, shards: list[_Shard]) -> None:
    exit_with_parent(parent)
    _shards[:] = shards


def _write_shard(number: int, short_side: int | None, max_pixels: int) -> Written:
    shard, images, unreadable = _shards[number], list[tuple[str, int, int]](), []
    with atomic_write(shard.path) as file, tarfile.open(fileobj=file, mode="w") as archive:
        for name, content, label in shard.samples():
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
    return contents_of(images), unreadable


def _shrunk(content: bytes, short_side: int, max_pixels: int) -> bytes:
    image = Image.fromarray(decode(content, max_pixels))
    if min(image.size) <= short_side:
        return content
    width, height = (round(side * short_side / min(image.size)) for side in image.size)
    buffer = io.BytesIO()
    image.resize((width, height), Image.Resampling.BICUBIC).save(buffer, "JPEG", quality=_QUALITY)
    return buffer.getvalue()
