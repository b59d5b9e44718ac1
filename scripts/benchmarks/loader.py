"""Images per second on one core, from file to a uint8 batch, against timm's pipeline."""

import contextlib
import io
import itertools
import time
from pathlib import Path

import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD, ImageDataset, create_transform
from timm.data.loader import fast_collate

from benchmarks.measuring import Timing, Work, describe_machine, scratch_folder
from benchmarks.photos import link_dataset, photo_files
from vitmask.data.pipeline.batches import Batches
from vitmask.data.pipeline.order import Order
from vitmask.data.pipeline.preprocessing import Preprocessing
from vitmask.data.pipeline.transforms import Transform
from vitmask.data.shards import pack
from vitmask.data.sources.files import open_files
from vitmask.settings import AugmentSettings, DataSettings

_POLICY = "rand-m9-mstd0.5-inc1"
_MAX_PIXELS = DataSettings.parse({}).max_pixels
_BATCH = 50


def ours(root: Path, policy: str | None, on_device: bool = False) -> Work:
    dataset = open_files(root, max_pixels=_MAX_PIXELS)
    assert dataset.train is not None
    preprocessing = Preprocessing((224, 224), IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD, "bicubic", 0.875)
    augment = AugmentSettings.parse(
        {"min_crop_area": 0.08, "flip": 0.5, "rand_augment": policy, "on_device": on_device}
    )
    batches = Batches(dataset.train, Transform(preprocessing, augment, None), range(len(dataset.classes)))
    count, steps = len(dataset.train.labels), itertools.count()
    order = Order(seed=0, images=count, batch_size=_BATCH)
    return lambda: [batches.for_training(order, next(steps), range(_BATCH)) for _ in range(count // _BATCH)]


def timm(root: Path, policy: str | None) -> Work:
    """As timm's train script sets it up: it too leaves normalising to the device."""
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


def _cpu_times(contestants: dict[str, Work], rounds: int) -> dict[str, Timing]:
    """In turns, and in CPU time: the question is what a core gives, whatever else the machine is doing."""
    seconds: dict[str, list[float]] = {name: [] for name in contestants}
    for number in range(rounds + 1):
        for name in list(contestants)[:: -1 if number % 2 else 1]:
            started = time.process_time()
            contestants[name]()
            seconds[name].append(time.process_time() - started)
    return {name: Timing(values[1:]) for name, values in seconds.items()}  # the first round warms up


def run(rounds: int = 15, images: Path | None = None) -> dict[str, float]:
    torch.set_num_threads(1)
    with scratch_folder() as scratch:
        files, source = photo_files(images, scratch)
        count = -(-min(len(files), 1000) // _BATCH) * _BATCH
        root, packed = link_dataset(files, scratch / "original", count), scratch / "packed"
        with contextlib.redirect_stdout(io.StringIO()):
            pack(root, packed, short_side=256, shard_size=1250, workers=1, max_pixels=_MAX_PIXELS)
        contests = {
            "original": (ours(root, None), timm(root, None)),
            "randaugment": (ours(root, _POLICY), timm(root, _POLICY)),
            "on_device": (ours(root, _POLICY, on_device=True), timm(root, _POLICY)),
            "packed": (ours(packed, None), timm(root, None)),
        }
        print(
            f"{describe_machine('cpu')}\n{source}; random crop to 224 px and flip; medians of {rounds} rounds"
        )
        print(f"\n{'images per second':20}{'vitmask':>14}{'timm':>14}{'speed':>8}")
        ratios = {}
        for name, (own, peer) in contests.items():
            times = _cpu_times({"ours": own, "timm": peer}, rounds)
            ratios[name] = times["ours"].speed_over(times["timm"])
            print(
                f"{name:20}{times['ours'].rate(count):>14}{times['timm'].rate(count):>14}{ratios[name]:7.2f}x"
            )
    print(
        "\ntimm reads the original files in every row. on_device counts only the host's part of RandAugment."
    )
    return ratios
