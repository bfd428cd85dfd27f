"""Image files and arrays as people have them give the pixels of a clean one."""

import io
import random
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile, features

from headrace import RequestError
from headrace.media.images import read_image
from headrace.media.limits import MediaLimits

CLEAN = np.random.default_rng(0).integers(0, 256, (14, 22, 3), np.uint8)
GREY = np.repeat(CLEAN[..., :1], 3, axis=2)
LOSSLESS = {"PNG": {}, "WEBP": {"lossless": True}, "BMP": {}, "TIFF": {}, "JPEG2000": {}, "PPM": {}}


def saved(image, format="PNG", **options):
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(file := io.BytesIO(), format, **LOSSLESS.get(format, {}) | options)
    return file.getvalue()


def read(given, **limits):
    pixels = read_image(given, MediaLimits(**limits))
    assert pixels.dtype == np.uint8
    return pixels.tolist()


@pytest.mark.parametrize("format", LOSSLESS)
def test_lossless_formats(format):
    assert read(saved(CLEAN, format)) == CLEAN.tolist()


@pytest.mark.parametrize("format", ["JPEG", "MPO", "WEBP", "AVIF"])
def test_lossy_formats(format):
    if format == "AVIF" and not features.check("avif"):
        pytest.skip("This build of Pillow lacks AVIF")
    image = Image.new("RGB", (20, 10), (200, 40, 90))
    more = {"save_all": True, "append_images": [Image.new("RGB", (20, 10))]} if format == "MPO" else {}
    np.testing.assert_allclose(read(saved(image, format, lossless=False, **more)), np.asarray(image), atol=4)


@pytest.mark.parametrize("format", ["PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation(format, orientation):
    across = CLEAN.swapaxes(0, 1)
    stored = [CLEAN, CLEAN[:, ::-1], CLEAN[::-1, ::-1], CLEAN[::-1], across, across[::-1], across[::-1, ::-1]]
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = saved([*stored, across[:, ::-1]][orientation - 1], format, exif=exif)
    opened = Image.open(io.BytesIO(data))
    assert read(data) == read(opened) == read(opened) == CLEAN.tolist()


def test_a_phone_s_jpeg_is_turned_and_damaged_metadata_are_passed_over():
    exif = Image.Exif()
    exif[0x0112] = 6
    plain = read(saved(CLEAN, "JPEG"))
    assert read(saved(CLEAN, "JPEG", exif=exif)) == np.rot90(plain, -1).tolist()
    assert read(saved(CLEAN, "JPEG", exif=b"Exif\0\0nonsense")) == plain


def test_transparency_lies_on_white():
    is_clear = CLEAN[..., :1] < 100
    alpha = np.where(is_clear, 0, 255).astype(np.uint8)
    for format in ("PNG", "WEBP", "TIFF"):
        assert read(saved(np.dstack([CLEAN, alpha]), format)) == np.where(is_clear, 255, CLEAN).tolist()
    assert read(saved(np.dstack([GREY[..., 0], alpha]))) == np.where(is_clear, 255, GREY).tolist()
    assert read(Image.new("RGBA", (1, 1), (0, 100, 255, 51))) == [[[204, 224, 255]]]
    palette = Image.fromarray(np.array([[0, 1]], np.uint8))
    palette.putpalette([0, 0, 0, 10, 20, 30])
    for format in ("PNG", "GIF"):
        assert read(saved(palette, format, transparency=0)) == [[[255, 255, 255], [10, 20, 30]]]
    assert read(saved(np.array([[0, 2570]], np.uint16), transparency=0)) == [[[255] * 3, [10] * 3]]


def test_cmyk():
    inks = Image.fromarray(CLEAN).convert("CMYK")
    assert read(saved(inks, "TIFF")) == read(saved(inks, "TIFF", icc_profile=b"nonsense")) == CLEAN.tolist()
    flat = Image.new("RGB", (8, 8), (200, 40, 90))
    np.testing.assert_allclose(read(saved(flat.convert("CMYK"), "JPEG")), np.asarray(flat), atol=2)


@pytest.mark.parametrize("format", ["PNG", "TIFF", "PPM"])
def test_16_bits(format):
    assert read(saved(GREY[..., 0].astype(np.uint16) * 257, format)) == GREY.tolist()
    assert read(saved(np.array([[255, 0]], np.uint16), format)) == [[[0] * 3] * 2]


@pytest.mark.parametrize("format", ["GIF", "WEBP", "PNG", "TIFF"])
def test_the_first_frame(format):
    red, blue = (Image.new("RGB", (2, 1), color) for color in ("red", "blue"))
    assert read(saved(red, format, save_all=True, append_images=[blue])) == [[[255, 0, 0]] * 2]


def test_arrays():
    for given in (CLEAN, CLEAN.transpose(2, 0, 1), CLEAN / 255, CLEAN.astype(int), CLEAN.astype(np.uint16) * 257):
        assert read(given) == CLEAN.tolist()
    assert read(GREY[..., 0]) == read(GREY[..., :1]) == GREY.tolist()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (b"", "It is empty. Send JPEG"),
        (b"Hello", "not an image of a known format. Send JPEG"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "a HEIC image. Send JPEG"),
        (b"%PDF-1.7", "a PDF document"),
        (b'<?xml version="1.0"?><svg></svg>', "an SVG drawing"),
        (saved(CLEAN, "EPS"), "not an image of a known format"),
        (saved(CLEAN)[:500], "damaged or incomplete .* Save it again"),
        (saved(CLEAN, "JPEG")[:-60], "damaged or incomplete"),
        (np.zeros((0, 5, 3), np.uint8), "no pixels"),
        (np.zeros((9, 9, 7)), r"shape \[9, 9, 7\]. Give"),
        (CLEAN - 128.0, "not normalised"),
        (np.full((2, 2), np.nan), "from nan to nan"),
        ({"url": "a"}, "It is a dict"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(given, message):
    with pytest.raises(RequestError, match=message):
        read(given)


def test_pixels_are_limited_before_any_is_decoded(monkeypatch):
    header = b"IHDR" + struct.pack(">IIBBBBB", 60_000, 50_000, 8, 2, 0, 0, 0)
    data = saved(CLEAN)
    files = [saved(CLEAN, format) for format in (*LOSSLESS, "JPEG", "GIF")]
    monkeypatch.delattr(ImageFile.ImageFile, "load")
    with pytest.raises(RequestError, match=r"60000 by 50000 pixels.*raise max_image_pixels"):
        read(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])
    for file in files:
        with pytest.raises(RequestError, match="22 by 14 pixels"):
            read(file, max_image_pixels=300)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", [*LOSSLESS, "JPEG", "GIF"])
def test_any_damage_gives_pixels_or_a_refusal(format):
    draws, num_refused = random.Random(0), 0
    for _ in range(40):
        data = bytearray(saved(CLEAN, format))
        data[draws.randrange(min(150, len(data)))] = draws.randrange(256)
        try:
            assert len(read(data[: draws.choice([None, 100])], max_image_pixels=10_000)[0][0]) == 3
        except RequestError:
            num_refused += 1
    assert num_refused
