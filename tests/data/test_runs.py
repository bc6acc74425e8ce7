"""Runs, resumes and evaluations on data that has groups, is in memory, or has colour profiles."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import treadle
from tests.cli.commands import BRIEF, printed, summary, train, weights
from tests.data.layouts import picture, put, put_csv
from tests.data.test_phone_photos import BLOCKS, SWAPPED
from treadle.errors import InputError
from treadle.vision.data import copies

STORED = Path(__file__).parents[1] / "stored"
OPTIONS = {"model": "toy_model", "epochs": 1, "batch_size": 4}


def split_rows(run):
    with (run / "split.csv").open() as file:
        return list(csv.DictReader(file))


def test_groups_hold_through_a_run_its_resume_and_a_later_evaluation(tmp_path):
    rows = [(f"{number}.png", "ab"[number % 2], f"plant {number // 4}") for number in range(44)]
    for number, (name, _, _) in enumerate(rows):
        put(tmp_path / "data" / name, picture(number))
    listed, run = put_csv(tmp_path / "data/labels.csv", ["path", "label", "plant"], rows[:40]), tmp_path / "run"
    assert (
        train(
            listed, *BRIEF, "--image-size", 28, "--group-column", "plant", "--validation-split", 0.2, "--run-dir", run
        )
        == 0
    )
    sides = {(row["group"], row["split"]) for row in split_rows(run)}
    assert sorted(side for _, side in sides) == ["train"] * 8 + ["validation"] * 2

    finished = weights(run)
    shutil.rmtree(max((run / "checkpoints").iterdir()))
    for name in ("summary.json", "model.keras"):
        (run / name).unlink()
    put_csv(listed, ["path", "label", "plant"], rows[39::-1])
    assert train("--resume", run) == 0
    np.testing.assert_equal(weights(run), finished)

    trained = min(group for group, side in sides if side == "train")
    put_csv(listed, ["path", "label", "plant"], [*rows[:42], *((path, label, trained) for path, label, _ in rows[42:])])
    scores = json.loads(printed("evaluate", run, "--dataset-path", listed, "--format", "json"))
    assert scores["validation_samples"] == summary(run)["validation_samples"] + 2

    model, only_new = treadle.load(run), [tmp_path / "data" / path for path, _, _ in rows[40:]]
    assert model.evaluate(only_new, [*"abab"], groups=["new", "new", trained, trained])["validation_samples"] == 2
    with pytest.raises(InputError, match=f"such as '{trained}'.* add --group-column none"):
        model.evaluate(only_new, [*"abab"], groups=[trained] * 4)
    assert model.evaluate(only_new, [*"abab"], groups=[trained] * 4, group_column="none")["validation_samples"] == 4
    assert not any(copies.folder(copies.IN_MEMORY).iterdir())


@pytest.mark.parametrize("processes", [1, pytest.param(2, marks=pytest.mark.long)])
def test_a_model_trains_and_is_scored_on_data_in_memory(processes, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    images = np.random.default_rng(0).integers(0, 256, (26, 28, 28, 3), np.uint8)
    options = OPTIONS | {"task": "regression", "processes": processes, "run_dir": tmp_path / "run"}
    model = treadle.train(images[:20], np.arange(20), groups=np.arange(20) // 2, **options)
    assert [(row["label"], row["group"]) for row in split_rows(model.path)] == [
        (f"{n}", f"{n // 2}") for n in range(20)
    ]
    assert model.evaluate()["validation_samples"] == 2
    errors = [abs(answer.value - n) for n, answer in enumerate(model.predict(images[20:]))]
    assert model.evaluate(images[20:], range(6))["validation_mae"] == pytest.approx(np.mean(errors), rel=1e-5)


def test_groups_that_are_passed_count_even_if_they_are_0_and_1(tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (8, 28, 28, 3), np.uint8)
    treadle.train(images, [*"ab"] * 4, groups=np.arange(8) // 4, run_dir=tmp_path / "run", **OPTIONS)
    assert len({(row["group"], row["split"]) for row in split_rows(tmp_path / "run")}) == 2


def test_only_a_model_that_was_trained_with_colour_profiles_applies_them(tmp_path):
    Image.fromarray(BLOCKS).save(plain := tmp_path / "plain.png")
    Image.fromarray(BLOCKS).save(tagged := tmp_path / "tagged.png", icc_profile=SWAPPED)

    def applies_profiles(model):
        with Image.open(tagged) as opened:
            first, second, third = model.embed([plain, tagged, opened])
        np.testing.assert_allclose(second, third, atol=1e-5)
        return not np.allclose(first, second, atol=1e-5)

    old, photos = STORED / "format-1-held-out", STORED / "photos"
    assert not applies_profiles(treadle.load(old))
    assert not applies_profiles(treadle.train(photos, weights=old, epochs=1, run_dir=tmp_path / "further"))
    assert applies_profiles(treadle.train(photos, run_dir=tmp_path / "new", **OPTIONS))
