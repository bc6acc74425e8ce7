"""Image digests, and the train/validation/test split that is derived from them."""

import os
import shutil
from pathlib import Path
from random import Random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.datasets import write_folders, write_tar
from treadle.vision.data import cache, sources
from treadle.vision.data.dataset import Dataset, ImageSet
from treadle.vision.data.splits import identity
from treadle.vision.data.splits.lineage import Lineage
from treadle.vision.data.splits.manifest import DatasetChanged, Manifest
from treadle.vision.data.splits.split import TEST, TRAIN, VALIDATION, Split

NONE = np.empty(0, np.uint64)
ROWS = st.lists(st.tuples(st.integers(0, 60), st.integers(0, 3)), min_size=1, max_size=80)


def images(rows):
    """Each row is an image's (digest, label)."""
    values, labels = np.array(rows).T
    return ImageSet(np.arange(len(rows)), labels, known_digests=values.astype(np.uint64))


def split_of(training, validation=None, test=None):
    others = {"validation": validation and images(validation), "test": test and images(test)}
    return Split.from_dataset(Dataset("", tuple("abcd"), images(training), **others))


def held_out_digests(rows, share=0.2, seed=0, seen=NONE, kept=NONE):
    return set(split_of(rows).hold_out(share, seed, seen, kept).digests(VALIDATION).tolist())


def test_the_held_out_fraction_is_as_requested_and_depends_on_the_seed():
    rows = [(digest, digest % 4) for digest in range(40_000)]
    first, second = held_out_digests(rows), held_out_digests(rows, seed=1)
    assert len(first) == pytest.approx(8000, abs=4 * 80)  # Four standard deviations.
    assert len(first & second) == pytest.approx(1600, abs=4 * 40)


@given(st.integers().map(Random))
def test_an_images_set_does_not_depend_on_the_other_images(random):
    before = [(digest, digest % 4) for digest in range(600)]
    after = [(digest, random.randrange(4)) for digest in random.choices(range(300, 900), k=600)]
    shared = {digest for digest, _ in before} & {digest for digest, _ in after}
    assert held_out_digests(before) & shared == held_out_digests(after) & shared


@given(ROWS, st.floats(0.01, 0.99), st.integers(0, 9))
def test_duplicates_are_in_one_set_and_every_class_has_training_images(rows, share, seed):
    data = split_of(rows).hold_out(share, seed, NONE, NONE).data
    assert set(data.training.labels) == {label for _, label in rows}
    assert len(data.training) + len(data.validation or ()) == len(rows)
    assert set(data.training.digests).isdisjoint(data.validation.digests if data.validation else ())


@given(st.lists(st.integers(1, 9), min_size=1, max_size=4), st.floats(0.01, 0.99), st.integers(0, 9))
def test_a_class_with_two_or_more_images_has_a_validation_image(counts, share, seed):
    rows = [*enumerate(np.repeat(np.arange(len(counts)), counts))]
    validated = {rows[n][1] for n in held_out_digests(rows, share, seed)}
    assert validated == {n for n, count in enumerate(counts) if count > 1}


@given(st.floats(0.01, 0.9), st.integers(1, 9))
def test_an_inherited_split_overrides_the_seed_and_the_fraction(share, seed):
    rows = [(digest, digest % 4) for digest in range(200)]
    kept = held_out_digests(rows[:100])
    seen = np.array(sorted(set(range(100)) - kept), np.uint64)
    assert held_out_digests(rows, share, seed, seen, np.array([*kept], np.uint64)) & set(range(100)) == kept


@given(ROWS, ROWS, ROWS, st.lists(st.integers(0, 60)))
def test_without_leaks_removes_exactly_the_leaking_images(training, validation, test, seen):
    split = split_of(training, validation, test).without_leaks(np.array(seen, np.uint64))
    first, second, third = ({digest for digest, _ in rows} for rows in (training, validation, test))
    expected = [first, second - first - {*seen}, third - second - first - {*seen}]
    assert [set(split.digests(use).tolist()) for use in (TRAIN, VALIDATION, TEST)] == expected


@given(ROWS, st.randoms())
def test_a_manifest_restores_the_order_and_refuses_any_other_image_or_label(tmp_path, rows, random):
    split = split_of(rows).hold_out(0.3, 0, NONE, NONE)
    Manifest.from_split(split, Lineage(), {}).write(tmp_path / "manifest")
    manifest, shuffled = Manifest.read(tmp_path / "manifest"), random.sample(rows, len(rows))
    assert manifest.restore_split(split_of(shuffled).source).data.fingerprint() == split.data.fingerprint()
    (digest, label), rest = shuffled[0], shuffled[1:]
    for other in ([(99, label), *rest], [(digest, (label + 1) % 4), *rest], [*shuffled, rows[0]], rest or rows * 2):
        with pytest.raises(DatasetChanged):
            manifest.restore_split(split_of(other).source)


def digests(path):
    return identity.with_digests(sources.find(Path(path), None)).training.digests.tolist()


def test_an_image_has_the_same_digest_in_a_folder_and_in_a_shard(tmp_path):
    paths = sorted(write_folders(tmp_path / "data", {"a": 2, "b": 2}).glob("*/*"))
    members = {f"{n}.png": path.read_bytes() for n, path in enumerate(paths)}
    write_tar(tmp_path / "train.tar", members | {f"{n}.cls": b"%d" % (n // 2) for n in range(4)})
    assert digests(tmp_path / "data") == digests(tmp_path / "train.tar")
    assert len(set(digests(tmp_path / "data"))) == 4


def test_large_files_are_read_once_and_again_when_one_byte_changes(tmp_path, monkeypatch, own_cache):
    monkeypatch.setattr(cache, "MIN_BYTES_TO_CACHE", 0)
    monkeypatch.setattr(identity, "_MIN_AGE_NS", 0)
    path = write_folders(tmp_path / "data", {"a": 2, "b": 2}, (200, 200), suffix=".bmp") / "b/000.bmp"
    first, read, real = digests(tmp_path / "data"), [], identity._digest
    monkeypatch.setattr(identity, "_digest", lambda item: read.append(item) or real(item))
    assert (digests(tmp_path / "data"), read) == (first, [])
    content, status = bytearray(path.read_bytes()), path.stat()
    content[20_000] ^= 1
    (tmp_path / "new").write_bytes(content)
    os.utime(tmp_path / "new", ns=(status.st_atime_ns, status.st_mtime_ns))
    shutil.move(tmp_path / "new", path)
    assert [a == b for a, b in zip(digests(tmp_path / "data"), first, strict=True)] == [True, True, False, True]
    assert read == [str(path)]
