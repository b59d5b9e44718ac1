"""File contents to RGB pixels. As in ImageNet's usual readers, EXIF rotation and alpha are ignored."""

import io
import warnings
from contextlib import suppress

import numpy as np
import simplejpeg
from PIL import Image, UnidentifiedImageError

from vitmask.data.sources.dataset import UnreadableImageError

_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM")
EXTENSIONS = {"jpg", "jpeg", "jpe", "jfif", "png", "webp", "bmp", "gif", "tif", "tiff", "ppm", "pgm"}


def is_image_name(name: str) -> bool:
    return name.rpartition(".")[2].lower() in EXTENSIONS


def decode(content: bytes, max_pixels: int) -> np.ndarray:
    """(H, W, 3) uint8. The content decides the format, since ImageNet has a PNG named .JPEG."""
    # The same pixels as Pillow gives, sooner. Pillow takes whatever this objects to.
    with suppress(ValueError, KeyError):
        if content.startswith(b"\xff\xd8"):
            height, width, colours, _ = simplejpeg.decode_jpeg_header(content)
            _require_within(max_pixels, height, width)
            if colours in ("YCbCr", "Gray"):
                return simplejpeg.decode_jpeg(content, strict=True)
    try:
        return _decode_with_pillow(content, max_pixels)
    except UnreadableImageError:
        raise
    except UnidentifiedImageError:
        raise UnreadableImageError("it is not an image" if content else "the file is empty") from None
    except Exception as error:  # Pillow's decoders raise many kinds
        raise UnreadableImageError(str(error)) from None


def _decode_with_pillow(content: bytes, max_pixels: int) -> np.ndarray:
    with warnings.catch_warnings(action="ignore"):  # about broken EXIF and palette transparency
        pillow_limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None  # ours applies instead
        try:
            image = Image.open(io.BytesIO(content), formats=_FORMATS)
        finally:
            Image.MAX_IMAGE_PIXELS = pillow_limit
        _require_within(max_pixels, image.height, image.width)
        if image.mode.startswith("I"):  # 16-bit grey, which convert() would clip to white
            grey = (np.asarray(image) >> 8).clip(0, 255).astype(np.uint8)
            return grey[:, :, None].repeat(3, axis=2)
        return np.array(image.convert("RGB"))


def _require_within(max_pixels: int, height: int, width: int) -> None:
    if height * width > max_pixels:
        raise UnreadableImageError(f"its {width}x{height} pixels are more than data.max_pixels={max_pixels}")
