import shutil
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image

from tests.audit.pictures import CLASSES, write_copy, write_pictures
from treadle.vision.data.similarity import near_copies, neighbours, thumbnails
from treadle.vision.data.splits.lineage import Lineage
from treadle.vision.data.splits.manifest import Manifest
from treadle.vision.data.splits.split import Split
from treadle.vision.job import find_data, make_job
from treadle.vision.options.recipe import Recipe


def read(root):
    return find_data(Recipe(**{"dataset-path": root}))


def job_for(root, past=None, **flags):
    options = {"dataset-path": root} | {key.replace("_", "-"): value for key, value in flags.items()}
    return make_job(options, lambda: "32.32", past=past)


def sets_of_copies(root):
    data, found = read(root), {}
    for path, key in zip(data.paths("train"), near_copies.with_keys(data, data.training).copy_keys, strict=True):
        found.setdefault(key, []).append(path)
    return sorted(paths for paths in found.values() if len(paths) > 1)


def with_copies(root):
    for path in sorted(root.glob("*/00[0-7].png")):
        write_copy(path, path.with_suffix(".jpg"))
    return root


def sides(job):
    """Map each picture to the sets or folds that its files are in."""
    found, places = {}, job.folds if job.cross_validates else job.split.uses["train"]
    for path, place in zip(job.split.source.paths("train"), places.tolist(), strict=True):
        found.setdefault(path[:-4], set()).add(place)
    return found


def all_distances(vectors):
    distances = np.linalg.norm(vectors[:, None].astype(float) - vectors, axis=2)
    np.fill_diagonal(distances, np.inf)
    return distances


@given(arrays(np.int8, st.tuples(st.integers(1, 12), st.just(3))), st.integers(1, 5))
def test_neighbours_are_the_nearest_others(vectors, count):
    rows, distances = neighbours.nearest(vectors, count)
    expected, found = all_distances(vectors), np.isfinite(distances)
    assert found.sum(1).tolist() == [min(count, len(vectors) - 1)] * len(vectors)
    np.testing.assert_allclose(distances[:, : len(vectors)], np.sort(expected)[:, :count], rtol=1e-6)
    np.testing.assert_allclose(np.take_along_axis(expected, rows, 1)[found], distances[found], rtol=1e-6)


@pytest.mark.long
def test_the_index_agrees_with_exact_search_and_with_itself(monkeypatch):
    monkeypatch.setattr(neighbours, "_MAX_EXACT", 0)
    vectors = np.random.default_rng(0).integers(-127, 128, (600, 16), np.int8)
    (rows, distances), again = neighbours.nearest(vectors, 4), neighbours.nearest(vectors, 4)
    assert np.isclose(distances, np.sort(all_distances(vectors))[:, :4]).mean() > 0.98
    assert np.array_equal(rows, again[0])


def test_resized_and_recompressed_files_are_copies_but_other_colours_and_edits_are_not(photos):
    write_copy(photos / "red/000.png", photos / "red/small.jpg", 0.4, 70)
    write_copy(photos / "red/000.png", photos / "blue/large.webp", 3)
    write_copy(photos / "red/001.png", photos / "red/rough.jpg", 1, 25)
    with Image.open(photos / "green/000.png") as image:
        image.convert("L").save(photos / "green/grey.png")
        image.paste("white", (40, 40, 48, 48))
        image.save(photos / "green/spot.png")
    assert sets_of_copies(photos) == [
        ["blue/large.webp", "red/000.png", "red/small.jpg"],
        ["red/001.png", "red/rough.jpg"],
    ]


@pytest.mark.parametrize("frames", [8, 30])
def test_frames_of_a_fixed_camera_and_flat_pictures_are_not_copies(tmp_path, frames):
    root, generator = write_pictures(tmp_path / "frames", 1), np.random.default_rng(0)
    for name in CLASSES:
        with Image.open(root / name / "000.png") as image:
            scene = np.asarray(image)
        for index in range(frames):
            noisy = (scene + generator.integers(-4, 5, scene.shape)).clip(0, 255).astype(np.uint8)
            Image.fromarray(noisy).save(root / name / f"frame{index}.bmp")
        Image.new("RGB", (90, 90), (200, 200, 200 + len(name))).save(root / name / "flat.png")
    assert sets_of_copies(root) == []


def test_a_slow_video_does_not_chain_into_one_group(photos):
    with Image.open(photos / "red/000.png") as first, Image.open(photos / "red/001.png") as last:
        for step in range(1, 50):
            Image.blend(first, last, step / 50).save(photos / "red" / f"frame{step}.bmp")
    assert 1 < max(map(len, sets_of_copies(photos))) <= near_copies.MAX_COPIES


@pytest.mark.parametrize("flags", [{}, {"validation_split": 0.4}, {"group_pattern": r"\d(?:\d\.png|\.jpg)"}])
def test_near_copies_fall_on_one_side_also_after_resuming(photos, flags):
    job = job_for(with_copies(photos), **flags)
    assert {len(places) for places in sides(job).values()} == {1}
    assert len(set.union(*sides(job).values())) > 1
    Manifest.from_split(job.split, job.inherited, job.recipe.to_options()).write(photos.parent / "manifest")
    resumed = make_job(job.recipe.to_options(), str, past=Manifest.read(photos.parent / "manifest"))
    assert sides(resumed) == sides(job)


def test_a_run_from_before_near_copies_resumes_on_its_own_folds(photos, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(near_copies, "with_keys", lambda data, images: images)
        old = job_for(with_copies(photos))
    assert max(map(len, sides(old).values())) == 2
    manifest = Manifest.from_split(old.split, old.inherited, old.recipe.to_options())
    assert np.array_equal(make_job(old.recipe.to_options(), str, past=manifest).folds, old.folds)


def test_data_without_near_copies_is_split_as_by_digests_alone(photos):
    nothing = np.empty(0, np.uint64)
    expected = Split.from_dataset(read(photos)).hold_out(0.3, 0, nothing, nothing)
    assert np.array_equal(job_for(photos, validation_split=0.3).split.uses["train"], expected.uses["train"])


def test_a_near_copy_of_what_the_starting_weights_saw_is_not_held_out(photos):
    seen = Lineage().extended(backbone=read(photos).training.digests[::2])
    job = job_for(with_copies(photos), seen, validation_split=0.9)
    assert {int(path[-7:-4]) % 2 for path in job.data.validation.names()} == {1}


def test_thumbnails_are_made_once_and_only_for_a_split(photos, monkeypatch):
    made, real = [], thumbnails._thumbnail
    monkeypatch.setattr(thumbnails, "_thumbnail", lambda *args: made.append(1) or real(*args))
    job_for(photos, validation=False)
    shutil.copytree(photos, photos.parent / "sets/train")
    write_pictures(photos.parent / "sets/val", 1, seed=1)
    job_for(photos.parent / "sets")
    assert not made
    job_for(photos)
    write_copy(photos / "red/000.png", photos / "red/new.jpg")
    keys = job_for(photos).data.training
    assert len(made) == 37
    assert len(set(keys.copy_keys)) == len(set(replace(keys, known_copy_keys=None).copy_keys)) - 1


def test_a_run_says_when_identical_files_have_different_labels(photos):
    assert not job_for(photos).data.notes
    shutil.copy(photos / "red/000.png", photos / "blue/x.png")
    [note] = job_for(photos).data.notes
    assert note.startswith("2 identical images have different labels, such as blue/x.png and red/000.png")
