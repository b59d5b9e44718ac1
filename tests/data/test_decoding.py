import io

import numpy as np
import pytest
from PIL import Image, ImageOps

from tests.datasets import encoded, picture, png16, tiff16
from vitmask.data import decoding
from vitmask.data.decoding import Decoder, UnreadableImageError

ORANGE = Image.new("RGB", (12, 7), (230, 120, 20))
GREY = Image.new("L", (12, 7), 90)


def decode(content, max_pixels=10**6, **options):
    return Decoder(max_pixels, **options)(content)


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


@pytest.mark.parametrize(
    ("write", "channels"),
    [
        *((png16, channels) for channels in (1, 2, 3, 4)),
        (tiff16, 3),
        (lambda values: tiff16(values, ">"), 3),
        (lambda values: tiff16(values, ">", deflate=True), 3),
    ],
)
def test_twelve_bits_in_a_sixteen_bit_file_give_the_picture(write, channels):
    plain = np.array(picture(0).convert("RGB" if channels > 2 else "L").convert("RGB"))
    opaque = np.full((30, 40, 1 - channels % 2), 65535)
    values = np.dstack([(plain[..., : 3 if channels > 2 else 1] * (4095 / 255)).round(), opaque])
    assert np.array_equal(decode(write(values), white_level=4095), plain)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_each_orientation_is_followed_once(format):
    for orientation in range(1, 9):
        (exif := Image.Exif())[0x0112] = orientation
        content = encoded(picture(0), format, exif=exif)
        upright = ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
        assert upright.size == ((30, 40) if orientation > 4 else (40, 30))
        assert np.array_equal(decode(content), upright)
        assert decoding.traits_of(content, 10**6).turned == (orientation > 1)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "16 bits"])
@pytest.mark.parametrize("ink", [0, 255])
def test_a_shape_in_the_alpha_channel_is_the_plain_picture(ink, mode):
    plain = np.array(picture(0).convert("L"))
    values = np.dstack([np.full_like(plain, ink), plain if ink else 255 - plain])
    deep = png16(values.astype(int) * 257)
    content = deep if mode == "16 bits" else encoded(Image.fromarray(values).convert(mode), "PNG")
    assert np.array_equal(decode(content), np.dstack([plain] * 3))


def test_what_is_hidden_stays_hidden_and_black_and_white_both_show():
    values = np.array([[[0, 0, 0, 255], [255, 255, 255, 255], [200, 0, 9, 0]]], np.uint8)
    content = encoded(Image.fromarray(values), "PNG")
    assert decode(content)[0].tolist() == [[0] * 3, [255] * 3, [128] * 3]
    assert np.array_equal(decode(content, legacy=True), values[..., :3])


@pytest.mark.parametrize("subsampling", [0, 1, 2])
def test_jpegs_decode_as_pillow_does_and_rotation_can_be_ignored(subsampling):
    exif = Image.Exif()
    exif[0x0112] = 6
    content = encoded(picture(0, (83, 50)), subsampling=subsampling, exif=exif)
    assert np.abs(decode(content, upright=False).astype(int) - Image.open(io.BytesIO(content))).max() <= 1


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "empty"),
        (b"<html>", "not an image"),
        (encoded(picture(0, (200, 200)))[:-900], "truncated"),
        (grey_tiff(-1024, np.int32), "do not run from 0"),
        (grey_tiff(np.nan, np.float32), "do not run from 0"),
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
