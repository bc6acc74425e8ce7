"""HEIC files and embedded colour profiles.

The files in heic/ are `BLOCKS`, encoded by pillow-heif 1.9.0 at quality 100 with 4:4:4 chroma: plain, with the EXIF
orientation 6, with `SWAPPED` as its profile, and with Display P3's primaries as a code.
"""

import io
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageCms

from tests.data.layouts import picture, put, read
from treadle.vision.data.loading import decode
from treadle.vision.data.loading.crops import RandomCrop
from treadle.vision.data.loading.decode import Preprocessing, UnreadableImage

HEIC = Path(__file__).parent / "heic"
BLOCKS = np.uint8([[[200, 60, 50], [70, 180, 90], [80, 90, 200]], [[220, 200, 120], [128, 128, 128], [40, 20, 30]]])
BLOCKS = BLOCKS.repeat(32, 0).repeat(32, 1)
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
SWAPPED = SRGB.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")
"""sRGB with its red and blue primaries exchanged, so that converting to sRGB reverses the channels."""


def loaded(path, **options):
    return np.asarray(decode.load(str(path), None, **options)[0], int)


def from_display_p3(pixels):
    def to_xyz(red, green, blue=(0.15, 0.06), white=(0.3127, 0.3290)):
        points = np.array([[x / y, 1, (1 - x - y) / y] for x, y in (red, green, blue, white)]).T
        return points[:, :3] * np.linalg.solve(points[:, :3], points[:, 3])

    linear = np.where(pixels > 10, ((pixels / 255 + 0.055) / 1.055) ** 2.4, pixels / 255 / 12.92)
    matrix = np.linalg.solve(to_xyz((0.64, 0.33), (0.3, 0.6)), to_xyz((0.68, 0.32), (0.265, 0.69)))
    return 255 * (1.055 * (linear @ matrix.T).clip(0, 1) ** (1 / 2.4) - 0.055).clip(0)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("plain", BLOCKS),
        ("rotated", np.rot90(BLOCKS, -1)),
        ("profile", BLOCKS[..., ::-1]),
        ("p3", from_display_p3(BLOCKS)),
    ],
)
def test_heic_is_decoded_upright_and_in_srgb(name, expected):
    np.testing.assert_allclose(loaded(HEIC / f"{name}.heic"), expected, atol=4)


def test_heic_is_listed_except_for_an_old_run_and_a_damaged_file_is_unreadable(tmp_path):
    for name in "ab":
        shutil.copy(HEIC / "plain.heic", put(tmp_path / name / "0.png", picture(0)).with_name("IMG_1.HEIC"))
    assert (len(read(tmp_path).training), len(read(tmp_path, legacy=True).training)) == (4, 2)
    content = (HEIC / "plain.heic").read_bytes()
    for size in (40, len(content) - 40):
        with pytest.raises(UnreadableImage):
            loaded(put(tmp_path / "cut.heic", content[:size]))


@pytest.mark.parametrize(
    ("suffix", "mode"), [("jpg", "RGB"), ("png", "RGB"), ("png", "RGBA"), ("png", "P"), ("tif", "RGB"), ("webp", "RGB")]
)
def test_a_profile_is_applied_unless_the_model_was_trained_without(suffix, mode, tmp_path):
    image, paths = Image.fromarray(BLOCKS).convert(mode), {}
    for name, profile in {"none": None, "srgb": SRGB, "swapped": SWAPPED, "damaged": SRGB[:200]}.items():
        image.save(paths.setdefault(name, tmp_path / f"{name}.{suffix}"), icc_profile=profile)
    plain = loaded(paths["none"])
    np.testing.assert_allclose(loaded(paths["swapped"]), plain[..., ::-1], atol=1)
    for unchanged in (loaded(paths["srgb"]), loaded(paths["damaged"]), loaded(paths["swapped"], to_srgb=False)):
        np.testing.assert_array_equal(unchanged, plain)
    for to_srgb in (True, False):  # Random crops have a JPEG decoder of their own.
        crop = RandomCrop(Preprocessing((64, 96, 3), to_srgb=to_srgb), 0.5)
        np.testing.assert_array_equal(
            crop.decode(str(paths["swapped"])).pixels, loaded(paths["swapped"], to_srgb=to_srgb)
        )


def test_transparency_survives_the_conversion():
    Image.new("RGBA", (2, 2), (200, 0, 0, 128)).save(file := io.BytesIO(), "png", icc_profile=SWAPPED)
    np.testing.assert_allclose(decode.to_display_image(Image.open(file)).getpixel((0, 0)), (127, 127, 227), atol=1)


def test_a_large_photo_is_converted_at_a_smaller_size_to_nearly_the_same_input(tmp_path):
    image = Image.fromarray(BLOCKS).resize((2101, 1403), Image.Resampling.BICUBIC)
    image.save(path := tmp_path / "large.tif", icc_profile=SWAPPED)
    preprocessing = Preprocessing((64, 64, 3))
    assert preprocessing.load(str(path), None)[0].height < 1403
    np.testing.assert_allclose(
        preprocessing.apply(str(path)), preprocessing.apply(np.asarray(image)[..., ::-1]), atol=2
    )
