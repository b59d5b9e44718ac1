import io

import numpy as np
import pytest
from PIL import Image

from tests.datasets import encoded, picture
from vitmask.data import decoding
from vitmask.data.decoding import UnreadableImageError, decode

ORANGE = Image.new("RGB", (12, 7), (230, 120, 20))
GREY = Image.new("L", (12, 7), 90)


def grey_tiff(value, dtype):
    return encoded(Image.fromarray(np.full((7, 12), value, dtype)), "TIFF")


@pytest.mark.parametrize(
    ("content", "colour"),
    [
        (encoded(GREY), (90, 90, 90)),
        (encoded(ORANGE.convert("CMYK"), quality=98), (230, 120, 20)),
        (encoded(ORANGE.convert("RGBA"), "PNG"), (230, 120, 20)),
        (encoded(GREY.convert("LA"), "PNG"), (90, 90, 90)),
        (encoded(ORANGE.quantize(), "PNG", transparency=b"\x80"), (230, 120, 20)),
        (encoded(Image.fromarray(np.full((7, 12), 90 * 257, np.uint16)), "PNG"), (90, 90, 90)),
        (grey_tiff(90, np.int32), (90, 90, 90)),
        (grey_tiff(90, np.uint16), (90, 90, 90)),
        (grey_tiff(90 * 257, np.int32), (90, 90, 90)),
        (grey_tiff(90 / 255, np.float32), (90, 90, 90)),
        (grey_tiff(90, np.float32), (90, 90, 90)),
        (encoded(ORANGE, "AVIF", quality=95), (230, 120, 20)),
        (encoded(ORANGE, "WEBP", lossless=True), (230, 120, 20)),
        (encoded(ORANGE, progressive=True, exif=b"Exif\0\0II*\0\xff\xff\xff\x7fbroken"), (230, 120, 20)),
        (encoded(ORANGE) + b"trailing bytes", (230, 120, 20)),
    ],
    ids=[
        *("grey", "CMYK", "alpha", "grey alpha", "palette", "16-bit", "8 bits in 32", "8 bits in 16"),
        *("16 bits in 32", "floats to 1", "floats to 255", "AVIF", "WebP", "broken EXIF", "trailer"),
    ],
)
def test_oddities_have_the_right_colours(content, colour):
    pixels = decode(content, 10**6)
    assert pixels.shape == (7, 12, 3)
    assert pixels.dtype == np.uint8
    assert np.abs(pixels.astype(int) - colour).max() <= 3


@pytest.mark.parametrize("white", [1, 255])
def test_floats_that_overshoot_are_clipped(white):
    image = Image.fromarray(np.array([[-0.01, 0.4, 1.02]], np.float32) * white)
    assert decode(encoded(image, "TIFF"), 10)[0, :, 0].tolist() == [0, 102, 255]


def test_twelve_bits_do_not_turn_black_in_silence(capfd):
    decoding._warn_of_darkness.cache_clear()
    assert decode(grey_tiff(4095, np.uint16), 10**6).max() == 15
    assert "nearly black" in capfd.readouterr().err


@pytest.mark.parametrize("subsampling", [0, 1, 2])
def test_jpegs_decode_as_pillow_does_and_rotation_is_ignored(subsampling):
    exif = Image.Exif()
    exif[0x0112] = 6
    content = encoded(picture(0, (83, 50)), subsampling=subsampling, exif=exif)
    assert np.abs(decode(content, 10**6).astype(int) - np.asarray(Image.open(io.BytesIO(content)))).max() <= 1


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "empty"),
        (b"<html>", "not an image"),
        (encoded(picture(0, (200, 200)))[:-900], "truncated"),
        (grey_tiff(-1024, np.int32), "neither 8 nor 16 bits"),
        (grey_tiff(np.nan, np.float32), "neither 8 nor 16 bits"),
    ],
    ids=["empty", "html", "cut", "negative", "NaN"],
)
def test_unreadable_files_say_why(content, reason):
    with pytest.raises(UnreadableImageError, match=reason):
        decode(content, 10**6)


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_the_pixel_limit_holds_before_decoding(format, monkeypatch):
    content = encoded(picture(0, (100, 100)), format)
    monkeypatch.setattr(decoding.simplejpeg, "decode_jpeg", None)
    monkeypatch.setattr(Image.Image, "convert", None)
    with pytest.raises(UnreadableImageError, match=r"100x100 pixels.*data.max_pixels=9999"):
        decode(content, 9999)
