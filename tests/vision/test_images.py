import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from tests.datasets import encoded
from treadle.vision.data.decode import UnreadableImage, View

GREY = np.random.default_rng(0).integers(0, 256, (40, 56), np.uint8)
COLOUR = np.random.default_rng(1).integers(0, 256, (40, 56, 3), np.uint8)
VIEW = View((8, 8, 3), "bicubic", 0.9)


def png(width, height, depth, colour, rows=b""):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


@pytest.mark.parametrize("pixels", [GREY, COLOUR], ids=["grey", "colour"])
def test_lossless_ways_of_saving_an_image_give_the_same_pixels(pixels, tmp_path):
    image, deep = Image.fromarray(pixels), pixels.astype(np.uint16) * 257
    for name in ("plain.BMP", "plain.Tiff", "猫.ppm", "misnamed.jpg"):
        image.save(tmp_path / name, "png" if "misnamed" in name else None)
    image.save(tmp_path / "plain.webp", lossless=True)
    image.convert("RGBA").save(tmp_path / "alpha.png")
    image.convert("CMYK").save(tmp_path / "cmyk.tif")
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in deep)
    (tmp_path / "deep.png").write_bytes(png(56, 40, 16, 2 * (pixels.ndim == 3), rows))
    if pixels.ndim == 2:
        image.convert("P").save(tmp_path / "palette.png")
        image.convert("LA").save(tmp_path / "grey-alpha.png")
        Image.fromarray(deep).save(tmp_path / "deep.tif")
        Image.fromarray(deep).save(tmp_path / "deep.pgm")
    expected = VIEW.centre(np.asarray(image.convert("RGB")))
    for path in tmp_path.iterdir():
        np.testing.assert_array_equal(VIEW.centre(str(path)), expected, path.name)


@pytest.mark.parametrize("suffix", ["png", "tif", "jpg", "webp"])
@pytest.mark.parametrize("orientation", range(10))
def test_an_image_is_turned_as_viewers_turn_it(orientation, suffix, tmp_path):
    exif, path = Image.Exif(), tmp_path / f"turned.{suffix}"
    exif[0x0112] = orientation
    Image.fromarray(COLOUR).save(path, exif=exif)
    with Image.open(path) as saved:
        np.testing.assert_array_equal(VIEW.centre(str(path)), VIEW.centre(np.asarray(ImageOps.exif_transpose(saved))))


def test_a_large_jpeg_gives_the_pixels_of_its_lossless_copy(tmp_path):
    Image.fromarray(COLOUR).resize((560, 400)).save(tmp_path / "a.jpg")
    with Image.open(tmp_path / "a.jpg") as image:
        np.testing.assert_array_equal(VIEW.centre(str(tmp_path / "a.jpg")), VIEW.centre(np.asarray(image)))


def test_a_drawing_on_a_transparent_ground_lies_on_white(tmp_path):
    Image.fromarray(np.dstack([0 * COLOUR, GREY])).save(tmp_path / "ink.png")
    np.testing.assert_array_equal(View((40, 56, 1)).centre(str(tmp_path / "ink.png"))[..., 0], 255 - GREY)


def test_the_centre_is_cropped_unless_the_image_has_the_inputs_size():
    np.testing.assert_array_equal(View((20, 20, 3), centre_crop=0.5).centre(COLOUR), COLOUR[10:30, 18:38])
    np.testing.assert_array_equal(View((40, 56, 3), centre_crop=0.5).centre(COLOUR), COLOUR)


@pytest.mark.parametrize("side", [16_000, 100_000])
def test_an_image_past_the_pixel_limit_is_refused_from_its_header(side, tmp_path):
    (tmp_path / "huge.png").write_bytes(png(side, side, 8, 0))
    with pytest.raises(UnreadableImage, match=r"huge\.png has more than the 250,000,000 pixels"):
        VIEW.centre(str(tmp_path / "huge.png"))


@given(kind=st.sampled_from(["jpeg", "png", "bmp", "webp"]), share=st.floats(0, 0.9))
def test_an_image_cut_anywhere_is_named(kind, share, tmp_path):
    content = encoded(COLOUR, kind)
    (tmp_path / "cut").write_bytes(content[: int(share * len(content))])
    with pytest.raises(UnreadableImage, match=str(tmp_path / "cut")):
        VIEW.centre(str(tmp_path / "cut"))
