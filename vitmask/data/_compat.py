"""This package's uses of torch's and Pillow's private names. tests/data/test_compat.py tests each."""

import io
import re
import sys
from typing import Any

import numpy as np
from PIL import Image

_OTHER_BYTE = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


def stop_workers(batches: Any) -> None:
    """End the worker processes behind a DataLoader's iterator. A public `close()` would replace this."""
    batches._shutdown_workers()


def has_sixteen_bit_colour(image: Any) -> bool:
    """Whether Pillow would keep only the high byte of each value of a PNG or TIFF that is not loaded yet."""
    is_unloaded = image.format in ("PNG", "TIFF") and image.tile
    return bool(is_unloaded and re.fullmatch("(RGB[AX]?|LA);16[BLN]", _raw_mode(image.tile[0])))


def all_sixteen_bits(image: Any, content: bytes) -> np.ndarray:
    """Such an image as (H, W, C) uint16. A mode for 16-bit colour in Pillow would replace this."""
    mode = _raw_mode(image.tile[0])
    if mode == "LA;16B":  # its four bytes fit a pixel as they are
        return _unpacked_as("RGBA", image).view(">u2")
    low = _unpacked_as(mode[:-1] + _OTHER_BYTE[mode[-1]], Image.open(io.BytesIO(content)))
    return np.asarray(image).astype(np.uint16) << 8 | low


def _raw_mode(tile: Any) -> str:
    return tile.args if isinstance(tile.args, str) else tile.args[0]


def _unpacked_as(mode: str, image: Any) -> np.ndarray:
    image.tile = [
        tile._replace(args=mode if isinstance(tile.args, str) else (mode, *tile.args[1:]))
        for tile in image.tile
    ]
    return np.array(image)
