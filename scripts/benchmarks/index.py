"""The time and memory that the index takes, on a tree of empty files with ImageNet's names and counts."""

import multiprocessing
import time
from pathlib import Path

import psutil

from benchmarks.measuring import describe_machine, in_turns, scratch_folder
from vitmask.data.sources.classes import imagenet_classes
from vitmask.data.sources.dataset import Dataset
from vitmask.data.sources.files import open_files
from vitmask.data.sources.index import cache_folder

_IMAGES = {"train": 1_281_167, "val": 50_000}
_WORKERS = 8
_shared: list[Dataset] = []  # what forked workers inherit, as a loader's do


def generate(root: Path) -> None:
    classes = imagenet_classes()
    for split, count in _IMAGES.items():
        for label, name in enumerate(classes):
            (folder := root / split / name).mkdir(parents=True)
            (first := folder / f"{name}_{label}.JPEG").touch()
            for number in range(label + len(classes), count, len(classes)):
                (folder / f"{name}_{number}.JPEG").hardlink_to(first)  # spares a million inodes


def memory_to_read_everything(worker: int) -> int:
    split, before = _shared[0].splits()["train"], psutil.Process().memory_full_info().uss
    for index in range(len(split.labels)):
        split.name(index), split.labels[index]
    return psutil.Process().memory_full_info().uss - before


def run(rounds: int = 5) -> dict[str, float]:
    print(f"{describe_machine('cpu')}\n{sum(_IMAGES.values()):,} files, with the tree in the page cache\n")
    with scratch_folder() as scratch:
        generate(root := scratch / "imagenet")
        started = time.perf_counter()
        _shared.append(open_files(root, max_pixels=1))
        first = time.perf_counter() - started
        later = in_turns({"open": lambda: open_files(root, max_pixels=1)}, rounds)["open"].median
        shared = sum(path.stat().st_size for path in cache_folder().iterdir())
        shared += sum(split.labels.nbytes for split in _shared[0].splits().values())
        with multiprocessing.get_context("fork").Pool(_WORKERS) as pool:
            private = sum(pool.map(memory_to_read_everything, range(_WORKERS), chunksize=1))
    print(f"First start {first:.1f} s; later starts {later:.2f} s")
    print(f"Index {shared / 1e6:.0f} MB; {_WORKERS} workers reading them add {private / 1e6:.1f} MB")
    return {"later_start": first / later}
