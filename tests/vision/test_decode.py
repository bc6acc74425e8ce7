import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from tests.datasets import encoded
from treadle.vision.data import sources
from treadle.vision.data.loading import white_level
from treadle.vision.data.loading.crops import RandomCrop
from treadle.vision.data.loading.decode import Preprocessing, UnreadableImage, to_display_image

GREY = np.random.default_rng(0).integers(0, 256, (40, 56), np.uint8)
COLOUR = np.random.default_rng(1).integers(0, 256, (40, 56, 3), np.uint8)
TINY = Preprocessing((8, 8, 3), "bicubic", 0.9)


def png(width, height, depth, colour, rows=b""):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


@pytest.mark.parametrize("pixels", [GREY, COLOUR], ids=["grey", "colour"])
def test_all_lossless_encodings_decode_to_the_same_pixels(pixels, tmp_path):
    image, pixels_16_bit = Image.fromarray(pixels), pixels.astype(np.uint16) * 257
    for name in ("plain.BMP", "plain.Tiff", "猫.ppm", "misnamed.jpg"):
        image.save(tmp_path / name, "png" if "misnamed" in name else None)
    image.save(tmp_path / "plain.webp", lossless=True)
    image.convert("RGBA").save(tmp_path / "alpha.png")
    image.convert("CMYK").save(tmp_path / "cmyk.tif")
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels_16_bit)
    (tmp_path / "deep.png").write_bytes(png(56, 40, 16, 2 * (pixels.ndim == 3), rows))
    if pixels.ndim == 2:
        image.convert("P").save(tmp_path / "palette.png")
        image.convert("LA").save(tmp_path / "grey-alpha.png")
        Image.fromarray(pixels_16_bit).save(tmp_path / "deep.tif")
        Image.fromarray(pixels_16_bit).save(tmp_path / "deep.pgm")
    expected = TINY.apply(np.asarray(image.convert("RGB")))
    for path in tmp_path.iterdir():
        np.testing.assert_array_equal(TINY.apply(str(path)), expected, path.name)


@pytest.mark.parametrize("suffix", ["png", "tif", "jpg", "webp"])
@pytest.mark.parametrize("orientation", range(10))
def test_exif_orientation_matches_pillows_exif_transpose(orientation, suffix, tmp_path):
    exif, path = Image.Exif(), tmp_path / f"turned.{suffix}"
    exif[0x0112] = orientation
    Image.fromarray(COLOUR).save(path, exif=exif)
    with Image.open(path) as saved:
        np.testing.assert_array_equal(TINY.apply(str(path)), TINY.apply(np.asarray(ImageOps.exif_transpose(saved))))


def test_a_large_jpeg_gives_the_pixels_of_its_lossless_copy(tmp_path):
    Image.fromarray(COLOUR).resize((560, 400)).save(tmp_path / "a.jpg")
    with Image.open(tmp_path / "a.jpg") as image:
        np.testing.assert_array_equal(TINY.apply(str(tmp_path / "a.jpg")), TINY.apply(np.asarray(image)))


def test_transparent_pixels_are_composited_onto_white(tmp_path):
    Image.fromarray(np.dstack([0 * COLOUR, GREY])).save(tmp_path / "ink.png")
    np.testing.assert_array_equal(Preprocessing((40, 56, 1)).apply(str(tmp_path / "ink.png"))[..., 0], 255 - GREY)


def test_a_white_drawing_with_transparency_is_composited_onto_black(tmp_path):
    for name, ink, alpha, expected in [
        ("white", 255, GREY, GREY),
        ("empty", 255, 0 * GREY, 255),
        ("pale", 240, 255 * (GREY > 99), np.where(GREY > 99, 240, 255)),
    ]:
        Image.fromarray(np.dstack([np.full_like(GREY, ink), alpha]).astype(np.uint8)).save(tmp_path / f"{name}.png")
        np.testing.assert_array_equal(Preprocessing((40, 56, 1)).apply(str(tmp_path / f"{name}.png"))[..., 0], expected)


def write_16_bit(folder, values):
    """Save 16-bit RGB values in each supported encoding, and return the values that each file holds."""

    def rows(array):
        return b"".join(b"\0" + row.astype(">u2").tobytes() for row in array)

    def tiff(data, compression):
        tags = {256: 56, 257: 40, 258: 16, 259: compression, 262: 2, 273: 110, 277: 3, 279: len(data)}
        entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
        return b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4) + data

    grey, opaque, raw = values[..., :1], np.full((40, 56), 65535), values.astype("<u2").tobytes()
    files = {
        "grey.png": png(56, 40, 16, 0, rows(grey)),
        "grey.tif": encoded(grey[..., 0], "tiff"),
        "grey-alpha.png": png(56, 40, 16, 4, rows(np.dstack([grey, opaque]))),
        "rgb.png": png(56, 40, 16, 2, rows(values)),
        "rgba.png": png(56, 40, 16, 6, rows(np.dstack([values, opaque]))),
        "rgb.tif": tiff(raw, 1),
        "deflated.tif": tiff(zlib.compress(raw), 8),
        "rgb.ppm": b"P6 56 40 65535\n" + values.astype(">u2").tobytes(),
    }
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return {str(folder / name): grey.repeat(3, 2) if "grey" in name else values for name in files}


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_16_bit_images_are_scaled_by_the_bits_that_their_set_uses(bits, tmp_path):
    (tmp_path / "a").mkdir()
    files = write_16_bit(tmp_path / "a", np.random.default_rng(0).integers(0, 2**bits, (40, 56, 3), np.uint16))
    preprocessing = Preprocessing((40, 56, 3), white_level=sources.find(tmp_path, None).white_level)
    for path, values in files.items():
        assert white_level.white_level([path]) == preprocessing.white_level == 2**bits - 1
        with Image.open(path) as image:
            shown = [np.asarray(to_display_image(image, preprocessing.white_level).convert("RGB")) for _ in range(2)]
        for pixels in (preprocessing.apply(path), RandomCrop(preprocessing, 1).decode(path).pixels, *shown):
            # Pillow rounds a PPM's 16 bits.
            np.testing.assert_allclose(pixels, values >> (bits - 8), atol=bits == 16 and "ppm" in path, err_msg=path)


def test_values_above_the_white_level_are_clipped_and_8_bit_images_are_left_alone(tmp_path):
    preprocessing = Preprocessing((40, 56, 3), white_level=1023)
    for path, values in write_16_bit(tmp_path, COLOUR.astype(np.uint16) * 16).items():
        np.testing.assert_array_equal(preprocessing.apply(path), np.minimum(values // 4, 255), path)
    Image.fromarray(COLOUR).save(tmp_path / "plain.png")
    np.testing.assert_array_equal(preprocessing.apply(str(tmp_path / "plain.png")), COLOUR)


@given(order=st.permutations(range(8)))
def test_the_white_level_depends_on_neither_names_nor_order(order, tmp_path, monkeypatch):
    def level(numbers):
        for name, number in enumerate(numbers):
            (tmp_path / f"{name}.tif").write_bytes(encoded(np.full((2, 2), 200 << number, np.uint16), "tiff"))
        return white_level.white_level([str(tmp_path / f"{name}.tif") for name in range(8)])

    monkeypatch.setattr(white_level, "_SAMPLE_SIZE", 1)
    assert level(order) == level(range(8))


@pytest.mark.parametrize(("suffix", "orientation"), [("png", 6), ("tif", 6), ("tif", 2)])
def test_exif_orientation_is_applied_once_to_a_16_bit_image(suffix, orientation, tmp_path):
    exif, paths = Image.Exif(), [str(tmp_path / f"{bits}.{suffix}") for bits in (8, 16)]
    exif[0x0112] = orientation
    for path, pixels in zip(paths, (GREY, GREY.astype(np.uint16) << 8), strict=True):
        Image.fromarray(pixels).save(path, exif=exif)
    np.testing.assert_array_equal(*map(TINY.apply, paths))


@pytest.mark.parametrize("bits", [12, 16])
def test_a_16_bit_white_is_zero_tiff_is_inverted(bits, tmp_path):
    Image.fromarray((255 - GREY).astype(np.uint16) << (bits - 8)).save(tmp_path / "a.tif", tiffinfo={262: 0})
    preprocessing = Preprocessing((40, 56, 1), white_level=2**bits - 1)
    np.testing.assert_array_equal(preprocessing.apply(str(tmp_path / "a.tif"))[..., 0], GREY)


def test_the_centre_is_cropped_unless_the_image_has_the_inputs_size():
    np.testing.assert_array_equal(Preprocessing((20, 20, 3), centre_crop=0.5).apply(COLOUR), COLOUR[10:30, 18:38])
    np.testing.assert_array_equal(Preprocessing((40, 56, 3), centre_crop=0.5).apply(COLOUR), COLOUR)


@pytest.mark.parametrize("side", [16_000, 100_000])
def test_an_image_past_the_pixel_limit_is_refused_from_its_header(side, tmp_path):
    (tmp_path / "huge.png").write_bytes(png(side, side, 8, 0))
    with pytest.raises(UnreadableImage, match=r"huge\.png has more than the 250,000,000 pixels"):
        TINY.apply(str(tmp_path / "huge.png"))


@given(kind=st.sampled_from(["jpeg", "png", "bmp", "webp"]), share=st.floats(0, 0.9))
def test_a_truncated_image_raises_with_its_name(kind, share, tmp_path):
    content = encoded(COLOUR, kind)
    (tmp_path / "cut").write_bytes(content[: int(share * len(content))])
    with pytest.raises(UnreadableImage, match=str(tmp_path / "cut")):
        TINY.apply(str(tmp_path / "cut"))
