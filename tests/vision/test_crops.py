import os
import threading

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from tests.datasets import encoded, write_records
from treadle import Plan
from treadle.vision.data import sources
from treadle.vision.data.dataset import ImageSet
from treadle.vision.data.loading import jpeg
from treadle.vision.data.loading.augment import Augmentation
from treadle.vision.data.loading.crops import RandomCrop
from treadle.vision.data.loading.decode import Preprocessing, UnreadableImage
from treadle.vision.data.loading.decode_pool import DecodePool
from treadle.vision.data.loading.loader import TrainingBatches, training_reader

FOUR_UNIFORMS = st.lists(st.floats(0, 1), min_size=4, max_size=4)


def random_crop(preprocessing, item, area, uniforms, cover=0, **options):
    cropper = RandomCrop(preprocessing, area, cover)
    return cropper.crop(cropper.decode(item), uniforms, **options)


def sampled_box(height, width, area, uniforms):
    """Each pixel holds its own coordinates, so an enlarged crop's corners show where it was taken."""
    rows, columns = np.mgrid[:height, :width].astype(np.uint8)
    image = np.dstack([columns, rows, rows])
    crop = random_crop(Preprocessing((256, 256, 3), "nearest"), image, area, uniforms).astype(int)
    return *crop[0, 0, :2], *(crop[-1, -1, :2] + 1)


@pytest.fixture
def photos(tmp_path):
    """Files of several kinds and sizes. The large JPEG is decoded at a reduced size."""
    generator = np.random.default_rng(0)
    kinds = {"a.jpg": "RGB", "b.jpg": "CMYK", "c.png": "RGBA", "d.png": "L", "e.gif": "P", "large.jpg": "RGB"}
    for name, mode in kinds.items():
        size = (200, 150) if "large" in name else (30, 20)
        noise = Image.fromarray(generator.integers(0, 256, (20, 30, 4), np.uint8))
        noise.resize(size).convert(mode).save(tmp_path / name)
    return ImageSet.from_items([str(tmp_path / name) for name in kinds], range(len(kinds)))


def load_epochs(images, augmentation, updates, threads=2, cache_bytes=0):
    with DecodePool(threads) as pool:
        reader = training_reader(images, Preprocessing((12, 16, 3)), augmentation, pool, cache_bytes)
        batches = TrainingBatches(reader, augmentation, Plan(len(images)), updates, 0, shuffle=True)
        return np.stack([pixels for pixels, _ in batches])


@given(height=st.integers(60, 250), width=st.integers(60, 250), uniforms=FOUR_UNIFORMS)
def test_a_random_crop_has_the_sampled_area_and_position_and_a_bounded_aspect_ratio(height, width, uniforms):
    left, top, right, bottom = sampled_box(height, width, 0.4, uniforms)
    box_height, box_width = bottom - top, right - left
    assert 0.73 < box_width / box_height < 1.37
    area = height * width * (0.4 + 0.6 * uniforms[0])
    assert box_height * box_width == pytest.approx(area, rel=0.03) or (
        box_height * box_width < area and (box_height == height or box_width == width)
    )
    assert (left, top) == pytest.approx((uniforms[2] * (width - box_width), uniforms[3] * (height - box_height)), abs=1)


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "nearest", "lanczos"])
@given(
    size=st.tuples(st.integers(1, 150), st.integers(1, 150)),
    channels=st.sampled_from([1, 3]),
    flip=st.booleans(),
    uniforms=FOUR_UNIFORMS,
)
def test_a_resized_crop_is_within_two_grey_levels_of_pillow(interpolation, size, channels, flip, uniforms):
    noise = np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)
    expected = Image.fromarray(noise).convert("L" if channels == 1 else "RGB").crop(sampled_box(*size, 0.05, uniforms))
    if interpolation == "bicubic":  # Each pass clips its overshoot. torch does the width first, but Pillow may not.
        expected = expected.resize((32, expected.height), Image.Resampling.BICUBIC)
    expected = expected.resize((32, 32), Image.Resampling[interpolation.upper()])
    if flip:
        expected = expected.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    found = random_crop(Preprocessing((32, 32, channels), interpolation), noise, 0.05, uniforms, flip=flip)
    np.testing.assert_allclose(found.astype(int), np.atleast_3d(expected), atol=2)


def test_a_crop_overlaps_a_bounding_box_when_min_cover_is_set(tmp_path):
    pixels = np.zeros((60, 60), np.uint8)
    pixels[:12, 48:] = 255
    box = {"xmin": [0.8], "ymin": [0.0], "xmax": [1.0], "ymax": [0.2]}
    example = {"image/encoded": encoded(pixels), "image/class/label": 1}
    write_records(tmp_path / "a.tfrecord", [example | {f"image/object/bbox/{k}": v for k, v in box.items()}])
    (item,), uniforms = sources.find(tmp_path, None).training.items, np.random.default_rng(0).random((20, 4))
    seen = {
        cover: [random_crop(Preprocessing((30, 30, 1)), item, 0.1, row, cover).max() for row in uniforms]
        for cover in (0, 0.2)
    }
    assert (min(seen[0]), min(seen[0.2])) == (0, 255)


@pytest.mark.parametrize(("cache_bytes", "decoded"), [(0, 18), (5000, 14), (10**6, 6)])
def test_crops_are_the_same_however_many_images_are_cached(cache_bytes, decoded, photos, monkeypatch):
    augmentation = Augmentation(flip=True, crop_area=0.3)
    expected = np.concatenate([load_epochs(photos, augmentation, range(n, n + 1), threads=1) for n in range(3)])
    calls, decode = [], RandomCrop.decode
    monkeypatch.setattr(RandomCrop, "decode", lambda *arguments: calls.append(1) or decode(*arguments))
    np.testing.assert_array_equal(load_epochs(photos, augmentation, range(3), 3, cache_bytes), expected)
    assert len(calls) == decoded


@given(
    size=st.tuples(st.integers(1, 200), st.integers(1, 200)),
    mode=st.sampled_from(["L", "RGB"]),
    options=st.fixed_dictionaries({"subsampling": st.integers(0, 2), "progressive": st.booleans()}),
    least_side=st.sampled_from([8, 20, 50, 300]),
)
def test_the_jpeg_fast_path_equals_pillow_at_every_scale(size, mode, options, least_side, tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)
    Image.fromarray(noise).convert(mode).save(path := tmp_path / "a.jpg", **options)
    with Image.open(path) as image:
        image.draft(None, (least_side, least_side))
        expected = np.asarray(image.convert("RGB"))
    np.testing.assert_array_equal(RandomCrop(Preprocessing((least_side, 1, 3)), 1).decode(str(path)).pixels, expected)
    assert (jpeg.load(str(path), least_side) is None) == (min(size) < 8)


@pytest.mark.parametrize("where", ["exif", "xmp"])
@pytest.mark.parametrize("orientation", [1, 3, 6])
def test_jpeg_orientation_is_applied_before_cropping(orientation, where, tmp_path):
    tags = {"exif": Image.Exif(), "xmp": b'<rdf:Description tiff:Orientation="%d"/>' % orientation}
    tags["exif"][0x0112] = orientation
    noise = np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8)
    Image.fromarray(noise).save(path := tmp_path / "a.jpg", **{where: tags[where]})
    with Image.open(path) as image:
        expected = ImageOps.exif_transpose(image)
    np.testing.assert_array_equal(RandomCrop(Preprocessing((32, 32, 3)), 0.5).decode(str(path)).pixels, expected)


@given(share=st.floats(0, 0.99))
def test_cropping_a_truncated_jpeg_raises_with_its_name(share, tmp_path):
    content = encoded(np.random.default_rng(0).integers(0, 256, (40, 56, 3), np.uint8), "jpeg")
    (tmp_path / "cut").write_bytes(content[: int(share * len(content))])
    with pytest.raises(UnreadableImage, match=str(tmp_path / "cut")):
        RandomCrop(Preprocessing((8, 8, 3)), 0.5).decode(str(tmp_path / "cut"))


def test_cropping_a_jpeg_over_the_pixel_limit_raises(photos, monkeypatch):
    monkeypatch.setattr("treadle.vision.data.loading.decode.MAX_PIXELS", 599)
    with pytest.raises(UnreadableImage, match=r"a\.jpg has more than the 599 pixels"):
        RandomCrop(Preprocessing((8, 8, 3)), 0.5).decode(photos.items[0])


def test_the_pool_reports_the_first_unreadable_image_of_a_batch(photos):
    names = [*photos.items, *(f"missing-{n}.jpg" for n in range(9))]
    with DecodePool(4) as pool, pytest.raises(UnreadableImage, match="missing-0"):
        pool.for_each(lambda n: Preprocessing((8, 8, 3)).apply(names[n]), len(names))


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="counts threads as Linux lists them")  # noqa: PTH112
def test_openmp_is_disabled_on_decoding_threads_only():
    def threads_started():
        before = set(os.listdir("/proc/self/task"))  # noqa: PTH208
        torch.ones(1 << 20).add_(1)
        return len(set(os.listdir("/proc/self/task")) - before)  # noqa: PTH208

    before, found = torch.get_num_threads(), []
    torch.set_num_threads(2)
    try:
        with DecodePool(1) as pool:
            found.append(pool.submit(threads_started).result())
        other = threading.Thread(target=lambda: found.append(threads_started()))
        other.start()
        other.join()
    finally:
        torch.set_num_threads(before)
    assert found == [0, 1]
