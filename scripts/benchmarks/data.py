"""The loader's speed against timm's, the cost of indexing ImageNet, and the files that these run on."""

import itertools
import multiprocessing
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import torch
from PIL import Image
from timm.data import ImageDataset, create_transform
from timm.data.loader import fast_collate

from benchmarks.measuring import Work, describe_machine, in_turns, scratch_folder, vitmask
from vitmask.training import ImageDataModule

_POLICY, _BATCH = "rand-m9-mstd0.5-inc1", 50
_IMAGENET, _WORKERS = {"train": 1_281_167, "val": 50_000}, 8
_inherited: list[ImageDataModule] = []  # by forked workers, as by a loader's


def loader(rounds: int = 15, images: Path | None = None) -> dict[str, float]:
    """Images per second of one core's time, from a file to a uint8 batch."""
    torch.set_num_threads(1)
    with scratch_folder() as scratch:
        files, source = photo_files(images, scratch)
        count = -(-min(len(files), 1000) // _BATCH) * _BATCH
        root, packed = link_dataset(files, scratch / "original", count), scratch / "packed"
        vitmask("pack", root, packed, "--short-side", 256)
        contests = {
            "original": (_our_epoch(root, None), _timms_epoch(root, None)),
            "randaugment": (_our_epoch(root, _POLICY), _timms_epoch(root, _POLICY)),
            "on_device": (_our_epoch(root, _POLICY, on_device=True), _timms_epoch(root, _POLICY)),
            "packed": (_our_epoch(packed, None), _timms_epoch(root, None)),
        }
        print(f"{describe_machine('cpu')}\n{source}; crop to 224 px and flip; medians of {rounds} rounds")
        print(f"\n{'images per second':20}{'vitmask':>14}{'timm':>14}{'speed':>8}")
        ratios = {}
        for name, (own, peer) in contests.items():
            ours, timms = in_turns({"ours": own, "timm": peer}, rounds, time.process_time).values()
            ratios[name] = ours.speed_over(timms)
            print(f"{name:20}{ours.rate(count):>14}{timms.rate(count):>14}{ratios[name]:7.2f}x")
    print("\ntimm always reads the original files. on_device counts only the host's part of RandAugment.")
    return ratios


def _our_epoch(root: Path, policy: str | None, on_device: bool = False) -> Work:
    augment = {"min_crop_area": 0.08, "flip": 0.5, "rand_augment": policy, "on_device": on_device}
    data = ImageDataModule(root, 224, _BATCH, augment=augment, workers=0, interpolation="bicubic")
    with mock.patch("vitmask.training.datamodule._SHARE_FOR_IMAGES", 0):  # ImageNet does not fit in memory
        data.setup("fit")
    batches = data.train_dataloader()
    return lambda: list(batches)


def _timms_epoch(root: Path, policy: str | None) -> Work:
    """An epoch as timm's train script sets it up, which also leaves normalising to the device."""
    transform = create_transform(
        224,
        True,
        color_jitter=None,  # type: ignore[arg-type]
        auto_augment=policy,
        interpolation="bicubic",
        use_prefetcher=True,
    )
    dataset = ImageDataset(str(root / "train"), transform=transform)
    starts = range(0, len(dataset), _BATCH)
    return lambda: [fast_collate([dataset[start + i] for i in range(_BATCH)]) for start in starts]


def index(rounds: int = 5) -> dict[str, float]:
    """The time and memory that the index takes, on a tree of empty files with ImageNet's counts."""
    print(f"{describe_machine('cpu')}\n{sum(_IMAGENET.values()):,} files, with the tree in the page cache\n")
    with scratch_folder() as scratch:
        _link_empty_imagenet(root := scratch / "imagenet")
        started = time.perf_counter()
        _inherited.append(ImageDataModule(root))
        first = time.perf_counter() - started
        later = in_turns({"open": lambda: ImageDataModule(root)}, rounds)["open"].median
        shared = sum(path.stat().st_size for path in (scratch / "cache").rglob("*"))
        shared += sum(split.labels.nbytes for split in _inherited[0].dataset.splits().values())
        with multiprocessing.get_context("fork").Pool(_WORKERS) as pool:
            private = sum(pool.map(_memory_to_read_the_index, range(_WORKERS), chunksize=1))
    print(f"First start {first:.1f} s; later starts {later:.2f} s")
    print(f"Index {shared / 1e6:.0f} MB; {_WORKERS} workers reading them add {private / 1e6:.1f} MB")
    return {"later_start": first / later}


def _link_empty_imagenet(root: Path) -> None:
    for (split, count), label in itertools.product(_IMAGENET.items(), range(1000)):
        (folder := root / split / f"n{label:08}").mkdir(parents=True)
        (first := folder / f"{folder.name}_{label}.JPEG").write_bytes(b"\xff\xd8")
        for number in range(label + 1000, count, 1000):
            (folder / f"{folder.name}_{number}.JPEG").hardlink_to(first)  # spares a million inodes


def _memory_to_read_the_index(worker: int) -> int:
    split, before = _inherited[0].dataset.splits()["train"], psutil.Process().memory_full_info().uss
    for number in range(len(split.labels)):
        split.name(number), split.labels[number]
    return psutil.Process().memory_full_info().uss - before


def photo_files(folder: Path | None, scratch: Path) -> tuple[list[Path], str]:
    """The JPEGs of a folder, or generated ones, and a description of them."""
    if folder is None:
        return [_generate_photo(scratch, number) for number in range(100)], "100 generated 500x375 JPEGs"
    files = sorted(path for path in folder.glob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
    files = [path.resolve() for path in files if not path.name.startswith(".")]
    if not files:
        sys.exit(f"There are no JPEGs in {folder}. --images takes a flat folder of them.")
    return files, f"{len(files):,} JPEGs from {folder}"


def link_dataset(files: list[Path], root: Path, count: int) -> Path:
    """Class folders with `count` training images, which repeat the files if they must."""
    for number, file in zip(range(count), itertools.cycle(files)):
        link = root / "train" / f"class{number % 4}" / f"{number}.jpg"
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(file)
    (folder := root / "val" / "class0").mkdir(parents=True)
    (folder / "0.jpg").write_bytes(files[0].read_bytes() + b"\0")  # or training would leave out its copies
    return root


def _generate_photo(folder: Path, number: int) -> Path:
    """Noise with a photograph's falling spectrum, so that it compresses and decodes much like one."""
    height, width, rng = 375, 500, np.random.default_rng(number)
    frequency = np.hypot(np.fft.fftfreq(height)[:, None], np.fft.rfftfreq(width)) + 1 / width
    planes = np.fft.irfft2(np.fft.rfft2(rng.standard_normal((4, height, width))) / frequency)
    pixels = 128 + 50 * (planes[0] + 0.3 * planes[1:]) / planes[0].std()
    path = folder / f"generated{number}.jpg"
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8).transpose(1, 2, 0)).save(path, quality=92)
    return path
