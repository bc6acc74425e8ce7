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
from treadle.vision.data.dataset import Images
from treadle.vision.data.loading import jpeg
from treadle.vision.data.loading.augment import Augmentation
from treadle.vision.data.loading.crops import RandomCrop
from treadle.vision.data.loading.decode import UnreadableImage, View
from treadle.vision.data.loading.decode_pool import Decoders
from treadle.vision.data.loading.loader import TrainingBatches, training_reader

FOUR_DRAWS = st.lists(st.floats(0, 1), min_size=4, max_size=4)


def cut(view, item, area, draws, cover=0, **options):
    crop = RandomCrop(view, area, cover)
    return crop.cut(crop.source(item), draws, **options)


def drawn_box(height, width, area, draws):
    """Each pixel holds its own coordinates, so an enlarged crop's corners show where it was taken."""
    rows, columns = np.mgrid[:height, :width].astype(np.uint8)
    crop = cut(View((256, 256, 3), "nearest"), np.dstack([columns, rows, rows]), area, draws).astype(int)
    return *crop[0, 0, :2], *(crop[-1, -1, :2] + 1)


@pytest.fixture
def photos(tmp_path):
    """Files of several kinds and sizes. The large JPEG is decoded at a reduced size."""
    generator = np.random.default_rng(0)
    kinds = {"a.jpg": "RGB", "b.jpg": "CMYK", "c.png": "RGBA", "d.png": "L", "e.gif": "P", "large.jpg": "RGB"}
    for name, mode in kinds.items():
        size = (200, 150) if "large" in name else (30, 20)
        Image.fromarray(generator.integers(0, 256, (20, 30, 4), np.uint8)).resize(size).convert(mode).save(
            tmp_path / name
        )
    return Images.of([str(tmp_path / name) for name in kinds], range(len(kinds)))


def passes(images, augmentation, updates, threads=2, cache_bytes=0):
    with Decoders(threads) as pool:
        reader = training_reader(images, View((12, 16, 3)), augmentation, pool, cache_bytes)
        batches = TrainingBatches(reader, augmentation, Plan(len(images)), updates, 0, shuffle=True)
        return np.stack([pixels for pixels, _ in batches])


@given(height=st.integers(60, 250), width=st.integers(60, 250), draws=FOUR_DRAWS)
def test_a_random_crop_has_the_drawn_area_and_a_mild_aspect(height, width, draws):
    left, top, right, bottom = drawn_box(height, width, 0.4, draws)
    tall, wide = bottom - top, right - left
    assert 0.73 < wide / tall < 1.37
    area = height * width * (0.4 + 0.6 * draws[0])
    assert tall * wide == pytest.approx(area, rel=0.03) or (tall * wide < area and (tall == height or wide == width))
    assert (left, top) == pytest.approx((draws[2] * (width - wide), draws[3] * (height - tall)), abs=1)


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "nearest", "lanczos"])
@given(
    size=st.tuples(st.integers(1, 150), st.integers(1, 150)),
    channels=st.sampled_from([1, 3]),
    mirrored=st.booleans(),
    draws=FOUR_DRAWS,
)
def test_a_crop_is_within_two_levels_of_pillows(interpolation, size, channels, mirrored, draws):
    noise = np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)
    expected = Image.fromarray(noise).convert("L" if channels == 1 else "RGB").crop(drawn_box(*size, 0.05, draws))
    expected = expected.resize((32, 32), Image.Resampling[interpolation.upper()])
    if mirrored:
        expected = expected.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    found = cut(View((32, 32, channels), interpolation), noise, 0.05, draws, mirrored=mirrored)
    np.testing.assert_allclose(found.astype(int), np.atleast_3d(expected), atol=2)


def test_a_crop_keeps_its_share_of_an_annotated_object(tmp_path):
    pixels = np.zeros((60, 60), np.uint8)
    pixels[:12, 48:] = 255
    box = {"xmin": [0.8], "ymin": [0.0], "xmax": [1.0], "ymax": [0.2]}
    example = {"image/encoded": encoded(pixels), "image/class/label": 1}
    write_records(tmp_path / "a.tfrecord", [example | {f"image/object/bbox/{k}": v for k, v in box.items()}])
    (item,), draws = sources.find(tmp_path, None).training.items, np.random.default_rng(0).random((20, 4))
    seen = {cover: [cut(View((30, 30, 1)), item, 0.1, row, cover).max() for row in draws] for cover in (0, 0.2)}
    assert (min(seen[0]), min(seen[0.2])) == (0, 255)


@pytest.mark.parametrize(("cache_bytes", "decoded"), [(0, 18), (5000, 14), (10**6, 6)])
def test_crops_are_the_same_however_many_images_are_cached(cache_bytes, decoded, photos, monkeypatch):
    augmentation = Augmentation(flip=True, crop_area=0.3)
    expected = np.concatenate([passes(photos, augmentation, range(n, n + 1), threads=1) for n in range(3)])
    calls, source = [], RandomCrop.source
    monkeypatch.setattr(RandomCrop, "source", lambda *arguments: calls.append(1) or source(*arguments))
    np.testing.assert_array_equal(passes(photos, augmentation, range(3), 3, cache_bytes), expected)
    assert len(calls) == decoded


@given(
    size=st.tuples(st.integers(1, 200), st.integers(1, 200)),
    mode=st.sampled_from(["L", "RGB"]),
    options=st.fixed_dictionaries({"subsampling": st.integers(0, 2), "progressive": st.booleans()}),
    least_side=st.sampled_from([8, 20, 50, 300]),
)
def test_an_ordinary_jpeg_has_pillows_pixels_at_every_scale(size, mode, options, least_side, tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)
    Image.fromarray(noise).convert(mode).save(path := tmp_path / "a.jpg", **options)
    with Image.open(path) as image:
        image.draft(None, (least_side, least_side))
        expected = np.asarray(image.convert("RGB"))
    np.testing.assert_array_equal(RandomCrop(View((least_side, 1, 3)), 1).source(str(path)).pixels, expected)
    assert (jpeg.load(str(path), least_side) is None) == (min(size) < 8)


@pytest.mark.parametrize("where", ["exif", "xmp"])
@pytest.mark.parametrize("orientation", [1, 3, 6])
def test_a_jpeg_is_turned_before_it_is_cropped(orientation, where, tmp_path):
    tags = {"exif": Image.Exif(), "xmp": b'<rdf:Description tiff:Orientation="%d"/>' % orientation}
    tags["exif"][0x0112] = orientation
    noise = np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8)
    Image.fromarray(noise).save(path := tmp_path / "a.jpg", **{where: tags[where]})
    with Image.open(path) as image:
        expected = ImageOps.exif_transpose(image)
    np.testing.assert_array_equal(RandomCrop(View((32, 32, 3)), 0.5).source(str(path)).pixels, expected)


@given(share=st.floats(0, 0.99))
def test_a_jpeg_that_is_cut_short_is_named_and_not_cropped(share, tmp_path):
    content = encoded(np.random.default_rng(0).integers(0, 256, (40, 56, 3), np.uint8), "jpeg")
    (tmp_path / "cut").write_bytes(content[: int(share * len(content))])
    with pytest.raises(UnreadableImage, match=str(tmp_path / "cut")):
        RandomCrop(View((8, 8, 3)), 0.5).source(str(tmp_path / "cut"))


def test_a_jpeg_past_the_pixel_limit_is_not_cropped(photos, monkeypatch):
    monkeypatch.setattr("treadle.vision.data.loading.decode.MAX_PIXELS", 599)
    with pytest.raises(UnreadableImage, match=r"a\.jpg has more than the 599 pixels"):
        RandomCrop(View((8, 8, 3)), 0.5).source(photos.items[0])


def test_the_first_unreadable_image_of_a_batch_is_named(photos):
    names = [*photos.items, *(f"missing-{n}.jpg" for n in range(9))]
    with Decoders(4) as pool, pytest.raises(UnreadableImage, match="missing-0"):
        pool.each(lambda n: View((8, 8, 3)).centre(names[n]), len(names))


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="counts threads as Linux lists them")  # noqa: PTH112
def test_a_decoding_thread_starts_no_team_and_leaves_other_threads_theirs():
    def started_by_torch():
        before = set(os.listdir("/proc/self/task"))  # noqa: PTH208
        torch.ones(1 << 20).add_(1)
        return len(set(os.listdir("/proc/self/task")) - before)  # noqa: PTH208

    before, found = torch.get_num_threads(), []
    torch.set_num_threads(2)
    try:
        with Decoders(1) as pool:
            found.append(pool.submit(started_by_torch).result())
        other = threading.Thread(target=lambda: found.append(started_by_torch()))
        other.start()
        other.join()
    finally:
        torch.set_num_threads(before)
    assert found == [0, 1]
