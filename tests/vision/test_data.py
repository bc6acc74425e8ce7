import gzip

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.datasets import write_folders, write_idx
from treadle import Plan
from treadle.errors import InputError
from treadle.vision.data import sources
from treadle.vision.data.dataset import ImageSet
from treadle.vision.data.formats import idx
from treadle.vision.data.loading.augment import UNIFORMS_PER_IMAGE, Augmentation
from treadle.vision.data.loading.decode import Preprocessing
from treadle.vision.data.loading.decode_pool import DecodePool
from treadle.vision.data.loading.loader import TrainingBatches, training_reader
from treadle.vision.data.loading.reader import ImageReader, SequentialBatches


@pytest.fixture(scope="module")
def pool():
    with DecodePool(2) as executor:
        yield executor


def test_the_built_in_sample_has_balanced_classes():
    data = sources.sample()
    assert data.shape == (28, 28, 1)
    assert np.bincount(data.training.labels).tolist() == [600] * 10
    assert np.bincount(data.validation.labels).tolist() == [100] * 10


@pytest.mark.parametrize(
    ("train", "val"),
    [("train", "val"), ("Train", "TEST"), ("training_set", "test_set"), ("seg_train", "seg_test"), (".", "test")],
)
def test_class_indices_come_from_the_training_set(train, val, tmp_path):
    write_folders(tmp_path, {f"{train}/ant": 2, f"{train}/bee": 1, f"{train}/猫": 1, f"{val}/BEE": 1, f"{val}/猫": 2})
    data = sources.find(tmp_path, None)
    assert data.class_names == ("ant", "bee", "猫")
    other = data.validation if val == "val" else data.test
    assert (data.training.labels.tolist(), other.labels.tolist()) == ([0, 0, 1, 2], [1, 2, 2])


@pytest.mark.parametrize(
    "names", [("bus", "train"), ("flask", "test_tube"), ("bullet_train", "test_tube"), ("a", "runs")]
)
def test_a_class_may_be_named_like_a_set(names, tmp_path):
    assert sources.find(write_folders(tmp_path, dict.fromkeys(names, 1)), None).class_names == names


@pytest.mark.parametrize(
    ("folders", "note"),
    [
        (["trainset/a", "trainset/b", "TestSet/a", "extra/a"], "/extra/: not a class or a set"),
        (["train", "train/a", "train/b", "val/a"], "/train/000.png: not in a class folder"),
    ],
)
def test_set_folders_are_not_classes_and_ignored_images_get_a_note(folders, note, tmp_path):
    data = sources.find(write_folders(tmp_path, dict.fromkeys(folders, 1)), None)
    assert (data.class_names, len(data.training), len(data.validation or data.test)) == (("a", "b"), 2, 1)
    assert note in data.notes[0]


def test_skip_unreadable_refuses_to_empty_a_class(tmp_path):
    (write_folders(tmp_path, {"a": 1, "b": 1}) / "b/000.png").write_bytes(b"")
    with pytest.raises(InputError, match="no training image of the class 'b'"):
        sources.find(tmp_path, None, skip_unreadable=True)


def test_stray_files_are_left_out_and_nested_images_are_found(tmp_path):
    write_folders(tmp_path, {"a": 1, "a/more": 2, "train": 1, ".cache": 1, "__MACOSX": 1}, suffix=".JPG")
    for name in ("._000.JPG", "Thumbs.db", "notes.txt"):
        (tmp_path / "a" / name).write_text("not an image")
    (tmp_path / "a" / "loop").symlink_to(tmp_path / "a")
    data = sources.find(tmp_path, None)
    assert (data.class_names, data.training.labels.tolist()) == (("a", "train"), [0, 0, 0, 1])
    assert data.notes == (f"not using {tmp_path}/a/notes.txt: not a supported image file extension",)


@pytest.mark.parametrize(
    ("size", "mode", "shape"),
    [((20, 30), "L", (20, 30, 1)), ((32, 32), "P", (32, 32, 3)), ((65, 9), "L", (224, 224, 3))],
)
def test_small_images_keep_their_shape(size, mode, shape, tmp_path):
    write_folders(tmp_path, {"a": 1, "b": 1}, size, mode)
    assert sources.find(tmp_path, None).shape == sources.peek_shape(tmp_path) == shape


@pytest.mark.parametrize(
    ("counts", "message"),
    [
        ({}, "has no class folders, CSV list"),
        ({"a": 2, "b": 0}, "b has no images"),
        ({"train_images": 1, "test_images": 1}, "train_images has no class folders"),
        ({"train": 0, "val/a": 1}, "train has no class folders"),
        ({"train/a": 1, "train/b": 1, "val": 0}, "val has no images"),
        ({"train/cat": 1, "train/dog": 1, "val/cats": 1}, "not a class of the training set; did you mean cat"),
    ],
)
def test_an_unusable_folder_is_refused(counts, message, tmp_path):
    with pytest.raises(InputError, match=message):
        sources.find(write_folders(tmp_path, counts), None)


@pytest.mark.parametrize("pattern", ["{}-{}-idx{}-ubyte", "{}-{}.idx{}-ubyte.gz", "emnist-digits-{}-{}-IDX{}-ubyte"])
def test_idx_files_are_read_under_their_usual_names(pattern, tmp_path):
    pixels, labels = np.arange(4 * 6).reshape(4, 2, 3), np.array([2, 0, 1, 2])
    for part, count in (("train", 4), ("t10k", 2)):
        write_idx(tmp_path / pattern.format(part, "images", 3), pixels[:count])
        write_idx(tmp_path / pattern.format(part, "labels", 1), labels[:count])
    data = sources.find(tmp_path, None)
    assert sources.peek_shape(tmp_path) == data.shape
    assert (data.shape, data.class_names, len(data.test)) == ((2, 3, 1), ("0", "1", "2"), 2)
    np.testing.assert_equal((data.training.items[..., 0], data.training.labels), (pixels, labels))


@given(cut=st.integers(0, 100), suffix=st.sampled_from(["", ".gz"]))
def test_a_truncated_idx_file_is_refused(cut, suffix, tmp_path):
    path = tmp_path / f"file{suffix}"
    write_idx(path, np.arange(24).reshape(2, 3, 4))
    full = path.read_bytes()
    path.write_bytes(full[: cut % len(full)])
    with pytest.raises(InputError, match="file"):
        idx.read(path)


def test_missing_mismatched_or_oversized_idx_files_are_refused(tmp_path):
    write_idx(tmp_path / "train-images-idx3-ubyte", np.zeros((3, 2, 2)))
    with pytest.raises(InputError, match="no train-labels-idx1-ubyte"):
        sources.find(tmp_path, None)
    write_idx(tmp_path / "train-labels-idx1-ubyte", np.arange(2))
    with pytest.raises(InputError, match="has 3 images, but"):
        sources.find(tmp_path, None)
    (tmp_path / "huge.gz").write_bytes(gzip.compress(b"\0\0\x08\x03" + b"\xff" * 12))
    with pytest.raises(InputError, match="a gzipped file may hold"):
        idx.read(tmp_path / "huge.gz")


@given(shift=st.integers(0, 3), flip=st.booleans(), seed=st.integers(0, 99))
def test_batch_augmentation_equals_a_loop_over_images(shift, flip, seed):
    generator = np.random.default_rng(seed)
    pixels, uniforms = generator.integers(1, 256, (6, 5, 4, 3), np.uint8), generator.random((6, UNIFORMS_PER_IMAGE))
    original = pixels.copy()
    for image, row, result in zip(original, uniforms, Augmentation(flip, shift).apply(pixels, uniforms), strict=True):
        top, left = (int(uniform * (2 * shift + 1)) - shift for uniform in row[4:6])
        expected = Image.fromarray(image).crop((left, top, left + 4, top + 5))
        if flip and row[6] < 0.5:
            expected = expected.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        np.testing.assert_array_equal(result, expected)
    np.testing.assert_array_equal(pixels, original)


def load_updates(reader, augmentation, plan, updates, seed=0):
    batches = TrainingBatches(reader, augmentation, plan, updates, seed, shuffle=True)
    assert len(list(batches)) == len(batches)
    flat = [(pixels, *(target if augmentation.mixes else [target])) for pixels, target in batches]
    return [np.concatenate(parts) for parts in zip(*flat, strict=True)]


@given(
    start=st.integers(0, 11),
    micro=st.sampled_from([1, 2, 3, 6]),
    area=st.sampled_from([1, 0.5]),
    mixing=st.sampled_from([0, 1]),
)
def test_an_update_depends_only_on_the_seed_and_its_number(start, micro, area, mixing, pool):
    images = ImageSet(np.random.default_rng(0).integers(0, 256, (20, 5, 5, 1), np.uint8), np.arange(20))
    augmentation = Augmentation(True, 1, area, 0, mixing, mixing)
    reader = training_reader(images, Preprocessing((5, 5, 1)), augmentation, pool)
    full = load_updates(reader, augmentation, Plan(6), range(12))

    resumed = load_updates(reader, augmentation, Plan(micro, replicas=6 // micro), range(start, 12))
    np.testing.assert_equal(resumed, [part[6 * start :] for part in full])
    epochs = full[1].reshape(4, 18)
    assert all(len(set(epoch)) == 18 for epoch in epochs)
    assert len(np.unique(epochs, axis=0)) == 4
    assert not np.array_equal(full[1], load_updates(reader, augmentation, Plan(6), range(12), seed=1)[1])


@pytest.mark.parametrize(("mixup", "cutmix"), [(1, 0), (0, 1), (0.4, 1)])
def test_mixup_and_cutmix_weights_match_the_mixed_pixels(mixup, cutmix, pool):
    flat = np.broadcast_to(np.arange(0, 250, 10, dtype=np.uint8)[:, None, None, None], (25, 9, 7, 1))
    reader = ImageReader(ImageSet(flat, np.arange(25)), Preprocessing((9, 7, 1)), pool)
    pixels, labels, partners, weights = load_updates(
        reader, Augmentation(mixup=mixup, cutmix=cutmix), Plan(5), range(20)
    )
    np.testing.assert_allclose(pixels.mean((1, 2, 3)), 10 * (weights * labels + (1 - weights) * partners), atol=0.501)
    assert (labels != partners).sum() == 80
    assert weights.std() > 0.1
    assert (pixels.std((1, 2, 3)) > 0).any() == bool(cutmix)


@pytest.mark.parametrize(("cache_bytes", "decoded"), [(0, 14), (3 * 28 * 28, 11), (10**6, 7)])
def test_the_cache_size_changes_the_decode_count_but_not_the_pixels(cache_bytes, decoded, tmp_path, pool, monkeypatch):
    data, calls, apply = sources.find(write_folders(tmp_path, {"a": 3, "b": 4}), None), [], Preprocessing.apply
    monkeypatch.setattr(Preprocessing, "apply", lambda *arguments: calls.append(1) or apply(*arguments))
    reader = ImageReader(data.training, Preprocessing(data.shape), pool, cache_bytes)
    expected = [np.asarray(Image.open(path))[..., None] for path in sorted(tmp_path.glob("*/*"))]
    for _ in range(2):
        np.testing.assert_array_equal(np.concatenate(list(SequentialBatches(reader, range(7), 2))), expected)
    assert len(calls) == decoded
