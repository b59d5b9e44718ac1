"""Decode image files to RGB pixels as a viewer shows them: upright, on a background, and in 8 bits."""

import io
import math
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import IO, NamedTuple

import numpy as np
import simplejpeg
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

from vitmask.data._compat import all_sixteen_bits, has_sixteen_bit_colour
from vitmask.errors import DataError

ORIENTATION = ExifTags.Base.Orientation
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "BMP", "GIF", "TIFF", "PPM", "JPEG2000")
_EXTENSION = re.compile(r"jpe?g|jpe|jfif|png|webp|avif|bmp|gif|tiff?|p[pg]m|jp2")
_JPEG = b"\xff\xd8"
_OVERSHOOT = 0.25  # how far resampling may have carried floats past black and white
_ONE_COLOUR = 32  # the levels by which compression may vary it


class UnreadableImageError(DataError):
    """One image cannot be read or decoded. The message is the reason, without the name."""


class Traits(NamedTuple):
    """What sets an image apart from plain 8-bit pixels."""

    turned: bool = False  # it has an EXIF orientation
    transparent: bool = False
    peak: float = math.nan  # its brightest value, if it has more than 8 bits


@dataclass(frozen=True)
class Decoder:
    """The way from a data set's files, or PIL images, to (H, W, 3) uint8."""

    max_pixels: int
    upright: bool = True  # follow the EXIF orientation
    white_level: float | None = None  # of images with more than 8 bits; None: by each one's own values
    legacy: bool = False  # for runs of 0.2, which dropped alpha and scaled each image by itself

    def __call__(self, content: bytes) -> np.ndarray:
        """A file's pixels. The content decides the format: ImageNet has a PNG named .JPEG."""
        # The same pixels as Pillow gives, sooner. Pillow takes whatever this objects to.
        with suppress(ValueError, KeyError):
            if content.startswith(_JPEG):
                height, width, colours, _ = simplejpeg.decode_jpeg_header(content)
                _require_within(self.max_pixels, height, width)
                is_turned = self.upright and traits_of(content, self.max_pixels).turned
                if colours in ("YCbCr", "Gray") and not is_turned:
                    return simplejpeg.decode_jpeg(content, strict=True)
        with _opened(content, self.max_pixels) as image:
            return self.convert(image, content)

    def convert(self, image: Image.Image, content: bytes = b"") -> np.ndarray:
        """A PIL image's pixels. `content` is the file that it was opened from."""
        values = _values(image, b"" if self.legacy else content)
        colours, alpha = _without_alpha(values)
        if values.dtype != np.uint8:
            white = _legacy_white(colours) if self.legacy else self.white_level or white_for(_peak(colours))
            colours = _in_eight_bits(colours, white).repeat(3 // colours.shape[2], axis=2)
            alpha = None if alpha is None else _in_eight_bits(alpha, white if alpha.max() <= white else 65535)
        if alpha is not None and not self.legacy:
            colours = _on_background(colours, alpha)
        if self.upright and (orientation := orientation_of(image)) != 1:
            plain = Image.fromarray(colours)
            plain.getexif()[ORIENTATION] = orientation
            return np.array(ImageOps.exif_transpose(plain))
        return np.ascontiguousarray(colours)


def is_image_name(name: str) -> bool:
    return bool(_EXTENSION.fullmatch(name.rpartition(".")[2].lower()))


def holds_image(file: IO[bytes]) -> bool:
    """Whether it starts as an image that a Decoder reads. Only the header is read."""
    try:
        with quiet_pillow():
            Image.open(file, formats=_FORMATS)
    except Exception:  # Pillow's decoders raise many kinds
        return False
    return True


def traits_of(content: bytes, max_pixels: int) -> Traits:
    """A file's traits. It is decoded only where its header cannot tell. An unreadable one has none."""
    if not content.startswith(_JPEG) or _has_exif(content):
        with suppress(UnreadableImageError), _opened(content, max_pixels) as image:
            return traits_of_image(image, content)
    return Traits()


def traits_of_image(image: Image.Image, content: bytes = b"") -> Traits:
    if image.has_transparency_data or _is_deep_grey(image) or (content and has_sixteen_bit_colour(image)):
        colours, alpha = _without_alpha(_values(image, content))
        peak = math.nan if colours.dtype == np.uint8 else _peak(colours)
        return Traits(orientation_of(image) != 1, alpha is not None and alpha.min() < alpha.max(), peak)
    # Pillow would decode a whole PNG in search of its EXIF.
    lacks_exif = content.startswith(b"\x89PNG") and b"eXIf" not in content and not image.info
    return Traits(turned=not lacks_exif and orientation_of(image) != 1)


def orientation_of(image: Image.Image) -> int:
    """The EXIF orientation, from 1 for upright to 8."""
    with suppress(Exception), warnings.catch_warnings(action="ignore"):  # EXIF is often broken
        if (orientation := image.getexif().get(ORIENTATION, 1)) in range(1, 9):
            return int(orientation)
    return 1


def white_for(peak: float) -> float:
    """The white level that holds that brightest value: 1 for floats, or that of 8, 10, 12... bits."""
    return 1 if peak <= 1 else max(255, 4 ** math.ceil(math.log2(peak + 1) / 2) - 1)


@contextmanager
def quiet_pillow() -> Iterator[None]:
    """A block without Pillow's limit on pixels, since ours applies, or its warnings about broken EXIF.

    Both are global, so threads that decode must start and end inside one such block.
    """
    limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        Image.MAX_IMAGE_PIXELS = limit


@contextmanager
def _opened(content: bytes, max_pixels: int) -> Iterator[ImageFile.ImageFile]:
    try:
        with quiet_pillow():
            image = Image.open(io.BytesIO(content), formats=_FORMATS)
            _require_within(max_pixels, image.height, image.width)
            yield image
    except UnidentifiedImageError:
        reason = "it is not an image in a format that vitmask reads" if content else "the file is empty"
        raise UnreadableImageError(reason) from None
    except Exception as error:  # Pillow's decoders raise many kinds
        raise UnreadableImageError(str(error)) from None


def _require_within(max_pixels: int, height: int, width: int) -> None:
    if height * width > max_pixels:
        raise UnreadableImageError(f"its {width}x{height} pixels are more than data.max_pixels={max_pixels}")


def _has_exif(jpeg: bytes) -> bool:
    return jpeg.find(b"Exif\0\0", 0, 1 << 17) >= 0


def _is_deep_grey(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def _values(image: Image.Image, content: bytes) -> np.ndarray:
    """(H, W, C) in the image's own depth: grey or RGB, and then any alpha."""
    if _is_deep_grey(image):
        return np.asarray(image)[:, :, None]
    if content and has_sixteen_bit_colour(image):
        return all_sixteen_bits(image, content)
    return np.array(image.convert("RGBA" if image.has_transparency_data else "RGB"))


def _without_alpha(values: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    return (values, None) if values.shape[2] in (1, 3) else (values[:, :, :-1], values[:, :, -1:])


def _peak(values: np.ndarray) -> float:
    """The brightest value, less what floats may overshoot. Only floats give 1 or less."""
    low, high, slack = float(values.min()), float(values.max()), _OVERSHOOT * (values.dtype.kind == "f")
    if not (math.isfinite(high) and low >= -slack * high):
        raise UnreadableImageError(f"its values, {low:g} to {high:g}, do not run from 0 for black upwards")
    return high / (1 + slack) if slack else max(high, 2)


def _legacy_white(values: np.ndarray) -> int:
    if (peak := _peak(values)) > 65535:
        raise UnreadableImageError("its values fit neither 8 nor 16 bits")
    return 1 if peak <= 1 else 255 if peak <= 255 else 65535


def _in_eight_bits(values: np.ndarray, white: float) -> np.ndarray:
    _peak(values)  # raises if they are no image
    is_rounded = values.dtype.kind == "f" and white != 65535
    scaled = (values * (255 / white)).round() if is_rounded else values * (256 / (white + 1))
    return scaled.clip(0, 255).astype(np.uint8)


def _on_background(colours: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    """A shape of one colour on white or black, whichever shows it better, and any other on grey."""
    if alpha.min() == alpha.max():  # the channel is unused
        return colours
    visible = colours[alpha[:, :, 0] > alpha.max() // 2]
    is_one_colour = np.ptp(visible, axis=0).max() <= _ONE_COLOUR
    background = 128 if not is_one_colour else 255 if visible.mean() < 128 else 0
    share = alpha / np.float32(255)
    return (colours * share + background * (1 - share)).round().astype(np.uint8)
