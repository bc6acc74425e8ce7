"""`treadle compare`, and the paired intervals."""

import csv
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import f1_score

import treadle
from tests.audit.pictures import write_copy, write_pictures
from tests.distillation import models
from treadle.cli.main import main
from treadle.vision.comparison import paired
from treadle.vision.scoring.metrics import METRICS
from treadle.vision.scoring.multi_label import MultiLabel
from treadle.vision.scoring.regression import Regression
from treadle.vision.scoring.single_label import SingleLabel


@pytest.fixture
def printed(capsys):
    def printed(*argv):
        capsys.readouterr()
        assert main([*map(str, argv)]) == 0
        return capsys.readouterr().out

    return printed


def rows_of(text):
    return [*csv.DictReader(io.StringIO(text))]


def copy_as_new(source, target):
    shutil.copy(source, Path(target).with_suffix(".new.png"))


def two_models(task, generator, count):
    """Return the scores of a model, and of a noisier one that shares most of its errors."""
    truth = np.eye(3)[classes := generator.integers(3, size=count)]
    outputs = 2 * truth - 1 + generator.normal(size=truth.shape)
    labels = classes if isinstance(task, SingleLabel) else truth
    return [task.scores().add(x, labels) for x in (outputs, outputs + generator.normal(0, 0.6, truth.shape))]


@pytest.mark.parametrize(
    "task", [SingleLabel("abc"), MultiLabel("abc", np.full(3, 0.5)), Regression("abc", (0,) * 3, (1,) * 3)], ids=type
)
def test_a_paired_interval_covers_the_true_difference_95_times_in_100(task, monkeypatch):
    monkeypatch.setattr(paired, "_RESAMPLES", 200)
    generator, key = np.random.default_rng(0), task.score_names[0]
    first, second = (each.summary()[key] for each in two_models(task, generator, 100_000))
    found = [paired.difference(*two_models(task, generator, 120)) for _ in range(200)]
    assert np.mean([x.low < second - first < x.high for x in found]) == pytest.approx(0.95, abs=0.04)
    assert {x.verdict(task.default_metric) for x in found} <= {"worse", "unclear"}


def test_the_difference_in_macro_f1_is_scikit_learns():
    models = two_models(MultiLabel("abc", np.full(3, 0.5)), np.random.default_rng(0), 30)
    first, second = (f1_score(each.true, each.predicted, average="macro") for each in models)
    assert paired.difference(*models).value == pytest.approx(second - first)


def test_models_that_agree_on_few_images_may_still_differ():
    scores = SingleLabel("ab").scores().add(np.eye(2), np.arange(2))
    assert paired.difference(scores, scores).high > 0.5
    assert paired.Difference(-0.02, -0.035, -0.005).text(METRICS["accuracy"]) == "-2.0 points (-3.5 to -0.5)"


@pytest.mark.parametrize("task", [MultiLabel("abc", np.full(3, 0.5)), Regression("abc", (0,) * 3, (1,) * 3)], ids=type)
def test_a_handful_of_images_gives_no_verdict_on_f1_or_error(task):
    assert paired.difference(*two_models(task, np.random.default_rng(0), 5)) is None


def test_an_export_scores_as_its_run_in_every_format(run, exported, printed, monkeypatch):
    monkeypatch.setattr(paired, "_MIN_IMAGES", 2)
    result = json.loads(printed("compare", exported, "--format", "json", run))
    own, key = treadle.load(run).evaluate(), result["metric"]
    assert result["samples"] == own["validation_samples"]
    assert [x[key] for x in result["models"]] == pytest.approx([own[f"validation_{key}"]] * 2, abs=1e-5)
    assert [x["difference"] for x in result["models"]] == [None, pytest.approx(0, abs=1e-5)]
    assert [x["bytes"] for x in result["models"]] == [x.stat().st_size for x in (exported, run / "model.onnx")]
    assert [x["runtime"] for x in result["models"]] == ["onnxruntime", "torch"]
    rows = rows_of(printed("compare", exported, run, "--format", "csv"))
    assert [float(row[key]) for row in rows] == [x[key] for x in result["models"]]
    assert printed("compare", exported, run).count(METRICS[key].text(result["models"][1][key])) >= 1


def test_runs_are_scored_only_on_images_that_both_held_out(train, printed):
    runs = train("single-label"), train("other-split", seed=1, learning_rate=0.02)
    held = [{x["path"]: x for x in rows_of(printed("evaluate", run, "--format", "csv"))} for run in runs]
    shared = held[0].keys() & held[1].keys()
    assert 0 < len(shared) < len(held[0])
    result = json.loads(printed("compare", *runs, "--format", "json"))
    expected = [np.mean([float(each[path]["loss"]) for path in shared]) for each in held]
    assert [x["loss"] for x in result["models"]] == pytest.approx(expected, abs=1e-5)
    assert result["models"][1]["options"] == {"learning-rate": 0.02, "seed": 1}


def test_no_run_is_scored_on_a_near_copy_of_its_training_images(printed, tmp_path, own_cache):
    flags = {"model_name": f"{models.__file__}:network", "image_size": 16, "epochs": 1, "compile": "off"}
    data = write_pictures(tmp_path / "pictures", 6)
    earlier = treadle.train(data, validation=False, run_dir=tmp_path / "earlier", **flags)
    for path in [*data.glob("*/*")]:
        write_copy(path, path.with_suffix(".jpg"))
    shutil.copytree(write_pictures(tmp_path / "new", 6, seed=1), data, dirs_exist_ok=True, copy_function=copy_as_new)
    later = treadle.train(data, validation_split=0.4, run_dir=tmp_path / "later", **flags)
    held = [row["path"] for row in rows_of(printed("evaluate", later.path, "--format", "csv"))]
    assert any(path.endswith(".jpg") for path in held)
    result = json.loads(printed("compare", later.path, earlier.path, "--format", "json"))
    assert result["samples"] == sum(path.endswith(".new.png") for path in held)


def test_names_in_the_csv_stay_text(train, printed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(run := train("single-label"), name := "=1+1,a")
    assert rows_of(printed("compare", name, run, "--format", "csv"))[0]["model"] == f"'{name}"


@pytest.mark.long
def test_a_cross_validated_run_is_compared_by_its_own_folds(printed, tmp_path, own_cache, capsys):
    stored = Path(__file__).parents[1] / "stored"
    runs = [shutil.copytree(stored / "format-2-phases", tmp_path / name) for name in "ab"]
    data = ["--dataset-path", stored / "photos"]
    own = json.loads(printed("evaluate", runs[0], *data, "--format", "json"))
    result = json.loads(printed("compare", *runs, *data, "--format", "json"))
    assert [x["loss"] for x in result["models"]] == pytest.approx([own["validation_loss"]] * 2)
    shutil.copy(runs[0] / "model.safetensors", copy := runs[0] / "copy.safetensors")
    assert main(["compare", str(runs[0]), str(copy), *map(str, data)]) == 2
    assert "no held-out image in common" in capsys.readouterr().err


def test_models_that_cannot_be_compared_get_one_line(train, capsys):
    single, regression = (str(train(task, task)) for task in ("single-label", "regression"))
    for runs, cause in {(single,): "at least two", (single, regression): "compare one task"}.items():
        capsys.readouterr()
        assert main(["compare", *runs]) == 2
        assert cause in capsys.readouterr().err
