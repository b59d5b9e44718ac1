"""JPEGs for the benchmarks, and a data set made of links to them."""

import itertools
import sys
from pathlib import Path

import numpy as np
from PIL import Image

_CLASSES = 4


def photo_files(folder: Path | None, scratch: Path) -> tuple[list[Path], str]:
    """The files, and what they are."""
    if folder is None:
        return [_generate(scratch, number) for number in range(100)], "100 generated 500x375 JPEGs"
    files = sorted(path for path in folder.glob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
    files = [path.resolve() for path in files if not path.name.startswith(".")]
    if not files:
        sys.exit(f"There are no JPEGs in {folder}. --images takes a flat folder of them.")
    return files, f"{len(files):,} JPEGs from {folder}"


def link_dataset(files: list[Path], root: Path, count: int) -> Path:
    """Class folders with `count` training images, which repeat the files if they must."""
    for split, size in {"train": count, "val": 1}.items():
        for number, file in zip(range(size), itertools.cycle(files)):
            link = root / split / f"class{number % _CLASSES}" / f"{number}.jpg"
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(file)
    return root


def _generate(folder: Path, number: int) -> Path:
    """Noise with a photograph's falling spectrum, so that it compresses and decodes much like one."""
    height, width, rng = 375, 500, np.random.default_rng(number)
    frequency = np.hypot(np.fft.fftfreq(height)[:, None], np.fft.rfftfreq(width)) + 1 / width
    planes = np.fft.irfft2(np.fft.rfft2(rng.standard_normal((4, height, width))) / frequency)
    pixels = 128 + 50 * (planes[0] + 0.3 * planes[1:]) / planes[0].std()
    path = folder / f"generated{number}.jpg"
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8).transpose(1, 2, 0)).save(path, quality=92)
    return path
