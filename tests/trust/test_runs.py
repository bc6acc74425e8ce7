"""A finished run is calibrated and knows unfamiliar images, in every file; and `predict`'s flags."""

import csv
import io
import json
from pathlib import Path

import keras
import numpy as np
import onnxruntime
import pytest
from PIL import Image
from scipy.special import softmax
from sklearn.metrics import log_loss

import treadle as api
from tests.cli.commands import predictions, printed, probabilities, summary, train, treadle
from tests.transfer.backbones import CLASSES, save_backbone, write_photos
from treadle.vision.data.lists.predictions import has_outputs
from treadle.vision.data.splits.lineage import read_card
from treadle.vision.scoring.metrics import Metric

EXACT = "--precision", "32.32"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("trust")
    write_photos(root / "data/train", 24, (32, 32), signal=30)
    write_photos(root / "data/val", 12, (32, 32), signal=30, seed=1)
    (root / "stripes").mkdir()
    for width in range(1, 5):
        stripes = np.uint8(np.arange(32) // width % 2 * 255)[:, None, None] * np.uint8([1, 0, 1])
        Image.fromarray(stripes.repeat(32, 1)).save(root / f"stripes/{width}.png")
    save_backbone(root / "backbone")
    return root


@pytest.fixture(scope="module")
def probe(root):
    flags = "--weights", root / "backbone", "--freeze-backbone", "--feature-cache-mib", 0, "--centre-crop", 1
    assert train(root / "data", *flags, *EXACT, "--run-dir", root / "probe") == 0
    return root / "probe"


@pytest.fixture(scope="module")
def scratch(root):
    flags = "--model-name", "tests.cli.models:small_keras", "--epochs", 4, "--batch-size", 8, "--optimizer", "adamw"
    assert train(root / "data", *flags, "--lr", 0.002, "--weights", "none", *EXACT, "--run-dir", root / "scratch") == 0
    return root / "scratch"


@pytest.fixture
def run(request):
    return request.getfixturevalue(request.param)


def validation(root):
    paths = sorted(root.glob("data/val/*/*"))
    return np.float32([*map(Image.open, paths)]), [CLASSES.index(path.parent.name) for path in paths]


@pytest.mark.parametrize(("run", "best"), [("probe", []), ("scratch", []), ("scratch", ["--best"])], indirect=["run"])
def test_no_other_temperature_does_much_better_on_the_held_out_images(run, best, root):
    found, labels = probabilities(run, root / "data/val", *best), validation(root)[1]
    loss = log_loss(labels, softmax(np.log(found), 1))
    assert all(loss < log_loss(labels, softmax(np.log(found) * factor, 1)) for factor in (0.7, 2))
    scores = json.loads(printed("evaluate", run, *best, "--format", "json"))
    assert scores["validation_loss"] == pytest.approx(loss, abs=1e-5)
    for key in [] if best else ["loss", "calibration_error", "accepted_at_95"]:
        assert summary(run)[f"validation_{key}"] == pytest.approx(scores[f"validation_{key}"], abs=1e-4)


def test_the_keras_file_is_calibrated_without_treadle(scratch, root):
    assert read_card(scratch / "model.keras")["temperature"] != 1
    found = keras.saving.load_model(scratch / "model.keras").predict(validation(root)[0], verbose=0)
    np.testing.assert_allclose(found, probabilities(scratch, root / "data/val"), atol=1e-5)


def test_unfamiliar_images_are_marked(probe, root):
    assert [row["unfamiliar"] for row in predictions(probe, root / "stripes")] == [True] * 4
    assert printed("predict", probe, root / "stripes").count("unfamiliar\n") == 4


@pytest.mark.parametrize("run", ["probe", "scratch"], indirect=True)
def test_the_models_own_images_are_familiar(run, root):
    answers = api.load(run).predict(root / "data/val")
    assert sum(answer.unfamiliar for answer in answers) <= 1
    assert max(answer.unfamiliarity for answer in answers) > 0.3


@pytest.mark.long
def test_a_head_that_is_refitted_after_fine_tuning_has_its_own_temperature(root, monkeypatch):
    """Heavy label smoothing makes the fine-tuned head unsure, and the refitted one is not."""
    monkeypatch.setattr(Metric, "beats", lambda *_: True)
    flags = "--weights", root / "backbone", "--label-smoothing", 0.8, "--lr", 0.003, "--epochs", 2, "--run-dir", "run"
    assert train(write_photos(Path("data"), 60, signal=30), *flags, *EXACT) == 0
    assert summary("run")["fine_tuned"]
    stored = json.loads(printed("evaluate", "run", "--format", "json"))
    assert stored["validation_loss"] == pytest.approx(summary("run")["validation_loss"])
    new = api.load("run").evaluate(write_photos(Path("new"), 100, signal=30, seed=5))
    assert new["validation_calibration_error"] < 0.12


@pytest.mark.long
def test_an_export_has_both_and_a_run_from_it_calibrates_afresh(scratch, root):
    assert treadle("export", scratch, "--to", "a.onnx") == 0
    found, scores = onnxruntime.InferenceSession("a.onnx").run(None, {"images": validation(root)[0]})
    expected = predictions(scratch, root / "data/val")
    np.testing.assert_allclose(found, [[*row["probabilities"].values()] for row in expected], atol=1e-4)
    np.testing.assert_allclose(scores, [row["unfamiliarity"] for row in expected], rtol=1e-2)
    assert [row["unfamiliarity"] for row in predictions("a.onnx", root / "data/val")] == pytest.approx(scores, 1e-4)
    maps = [np.int16(api.load(each).heat_maps(root / "stripes")) for each in (scratch, "a.onnx")]
    assert np.abs(maps[0] - maps[1]).mean() < 8  # Folding the batch norm changes which tensor is the last.

    flags = "--weights", "a.onnx", "--freeze-backbone", "--epochs", 1, "--learning-rate", 1e-9, "--run-dir", "next"
    assert train(root / "data", *flags, *EXACT) == 0
    np.testing.assert_allclose(probabilities("next", root / "data/val"), found, atol=1e-3)
    (own,) = onnxruntime.InferenceSession("next/model.onnx").run(None, {"images": validation(root)[0]})
    np.testing.assert_allclose(own, found, atol=1e-3)


def test_top_k_threshold_and_order(probe, root):
    argv = probe, root / "data/val"
    plain, flags = predictions(*argv), ["--top-k", 2, "--threshold", 0.6, "--order", "uncertainty"]
    ranked = {row["path"]: sorted(row["probabilities"].items(), key=lambda x: -x[1])[:2] for row in plain}
    expected = sorted(ranked.items(), key=lambda x: x[1][0][1] - x[1][1][1])
    rows = predictions(*argv, *flags)
    assert [(row["path"], [*row["probabilities"].items()]) for row in rows] == expected
    unsure = [top[0][1] < 0.6 for _, top in expected]
    assert [row["unsure"] for row in rows] == unsure
    assert 0 < sum(unsure) < len(unsure)
    Path("out.csv").write_text(text := printed("predict", *argv, *flags, "--format", "csv"))
    found = [(row["label"], row["label_2"], row["unsure"]) for row in csv.DictReader(io.StringIO(text))]
    assert found == [(top[0][0], top[1][0], str(x).lower()) for (_, top), x in zip(expected, unsure, strict=True)]
    assert has_outputs(Path("out.csv"))
    assert [" unsure" in line for line in printed("predict", *argv, *flags).splitlines()[1:]] == unsure


def test_the_reported_threshold_accepts_the_reported_images(probe, root):
    scores = summary(probe)
    rows = predictions(probe, root / "data/val", "--threshold", scores["validation_threshold_at_95"])
    right = [row["label"] == Path(row["path"]).parent.name for row in rows if not row["unsure"]]
    assert len(right) / len(rows) == scores["validation_accepted_at_95"]
    assert np.mean(right) >= 0.95
    page = (probe / "report.html").read_text()
    assert f"{scores['validation_threshold_at_95']:.3f}" in page
    assert page.count('alt="Heat map"') == round(36 * (1 - scores["validation_accuracy"])) > 0


def test_heat_maps_of_images_with_one_name_are_all_kept(probe, root):
    paths = sorted(root.glob("data/val/*/000.png"))
    rows = predictions(probe, *paths, "--heat-maps", "maps")
    assert sorted(row["heat_map"] for row in rows) == sorted(map(str, Path("maps").iterdir()))
    np.testing.assert_array_equal([Image.open(row["heat_map"]) for row in rows], api.load(probe).heat_maps(paths))


@pytest.mark.parametrize(
    "flags", ["--top-k 0", "--threshold 95", "--threshold nan", "--order best", "--heat-maps file"]
)
def test_a_bad_value_is_refused_by_name(flags, probe, root, capsys):
    Path("file").touch()
    assert treadle("predict", probe, root / "stripes", *flags.split()) == 2
    assert flags.split()[0] in capsys.readouterr().err
