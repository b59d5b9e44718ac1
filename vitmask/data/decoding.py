"""Decode image files to RGB pixels. As in ImageNet's usual readers, EXIF rotation and alpha are ignored."""

import functools
import io
import re
import warnings
from contextlib import suppress
from typing import IO

import numpy as np
import simplejpeg
from PIL import Image, UnidentifiedImageError

from vitmask.errors import DataError
from vitmask.terminal import warn

_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "BMP", "GIF", "TIFF", "PPM", "JPEG2000")
_EXTENSION = re.compile(r"jpe?g|jpe|jfif|png|webp|avif|bmp|gif|tiff?|p[pg]m|jp2")
_OVERSHOOT = 0.25  # how far resampling may have carried floats past black and white


class UnreadableImageError(DataError):
    """One image cannot be read or decoded. The message is the reason, without the name."""


def is_image_name(name: str) -> bool:
    return bool(_EXTENSION.fullmatch(name.rpartition(".")[2].lower()))


def holds_image(file: IO[bytes]) -> bool:
    """Whether it starts as an image that `decode` reads. Only the header is read."""
    try:
        _open(file)
    except Exception:  # Pillow's decoders raise many kinds
        return False
    return True


def decode(content: bytes, max_pixels: int) -> np.ndarray:
    """A file's pixels, as (H, W, 3) uint8. The content decides the format: ImageNet has a PNG named .JPEG."""
    # The same pixels as Pillow gives, sooner. Pillow takes whatever this objects to.
    with suppress(ValueError, KeyError):
        if content.startswith(b"\xff\xd8"):
            height, width, colours, _ = simplejpeg.decode_jpeg_header(content)
            _require_within(max_pixels, height, width)
            if colours in ("YCbCr", "Gray"):
                return simplejpeg.decode_jpeg(content, strict=True)
    try:
        image = _open(io.BytesIO(content))
        _require_within(max_pixels, image.height, image.width)
        return to_rgb(image)
    except UnidentifiedImageError:
        reason = "it is not an image in a format that vitmask reads" if content else "the file is empty"
        raise UnreadableImageError(reason) from None
    except Exception as error:  # Pillow's decoders raise many kinds
        raise UnreadableImageError(str(error)) from None


def to_rgb(image: Image.Image) -> np.ndarray:
    """A PIL image as (H, W, 3) uint8. It scales 16-bit and float greys, which Pillow would clip."""
    if not image.mode.startswith(("I", "F")):
        with warnings.catch_warnings(action="ignore"):  # about palette transparency
            return np.array(image.convert("RGB"))
    grey = np.asarray(image)
    low, high = grey.min(), grey.max()
    slack = _OVERSHOOT if image.mode == "F" else 0
    whites = (1, 255, 65535) if image.mode == "F" else (255, 65535)
    white = next((white for white in whites if -slack * white <= low <= high <= (1 + slack) * white), None)
    if white is None or low < -slack * high:
        raise UnreadableImageError(f"its values, {low:g} to {high:g}, fit neither 8 nor 16 bits")
    if white > whites[0] and high < white / 16:
        _warn_of_darkness(white)
    scaled = grey // 256 if white == 65535 else (grey * (255 / white)).round()
    return scaled.clip(0, 255).astype(np.uint8)[:, :, None].repeat(3, axis=2)


@functools.cache
def _warn_of_darkness(white: int) -> None:
    warn(
        f"A grey image is read with {white:,} as white, and comes out nearly black. If your images have "
        "another range, such as 10 or 12 bits, save them scaled to 8 or 16."
    )


def _open(file: IO[bytes]) -> Image.Image:
    pillow_limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None  # ours applies instead
    try:
        with warnings.catch_warnings(action="ignore"):  # about broken EXIF
            return Image.open(file, formats=_FORMATS)
    finally:
        Image.MAX_IMAGE_PIXELS = pillow_limit


def _require_within(max_pixels: int, height: int, width: int) -> None:
    if height * width > max_pixels:
        raise UnreadableImageError(f"its {width}x{height} pixels are more than data.max_pixels={max_pixels}")
