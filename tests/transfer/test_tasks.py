"""Multi-label and regression runs, and unequal classes, from `train` to `export`."""

import csv
import io
import json
import shutil
import signal
import warnings
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import onnxruntime
import pytest
import torch
import yaml
from PIL import Image
from safetensors.numpy import load_file
from scipy.special import expit, logit
from sklearn.metrics import f1_score, mean_absolute_error, r2_score

import treadle
from tests.cli.commands import metrics, predictions, printed, summary, train
from tests.transfer import task_models
from tests.transfer.backbones import write_photos
from treadle.vision.networks import loading
from treadle.vision.reporting.progress import Display
from treadle.vision.scoring import thresholds
from treadle.vision.scoring.metrics import Metric
from treadle.vision.transfer import token_cache

NAMES = {"multi-label": ["<red>", "=green", "blue"], "regression": ["grams", "tilt", "ripeness"]}
TASKS = list(NAMES)
MODELS = task_models.__file__
SCRATCH = ["--epochs", 3, "--batch-size", 8, "--optimizer", "adamw", "--lr", 0.03, "--image-size", 28]
TRAINING, VALIDATION = 80, 40


class Data:
    """Noisy images of one colour. Each channel's level gives a label, with some noise, and a number."""

    def __init__(self, root):
        generator, self.root = np.random.default_rng(0), root
        levels = generator.random((TRAINING + VALIDATION, 3))
        self.pixels = (200 * levels[:, None, None] + generator.integers(0, 50, (len(levels), 28, 28, 3))).astype("u1")
        self.paths = [str(root / f"{index:03}.png") for index in range(len(levels))]
        for path, pixels in zip(self.paths, self.pixels, strict=True):
            Image.fromarray(pixels).save(path)
        self.labels = {
            "multi-label": (levels + generator.normal(0, 0.1, levels.shape) > [0.5, 0.6, 0.75]).astype(int),
            "regression": levels * [9000, -0.002, 5] + [50_000, 0, 0],
        }
        self.labels["regression"][:, 2] //= 1  # A grade

    def listed(self, task, path="list.csv", *, split=True, labels=None, order=(0, 1, 2)):
        labels = (self.labels[task] if labels is None else labels)[:, order]
        with Path(path).open("w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(["path", *(NAMES[task][i] for i in order), *["split"] * split])
            for index, (image, row) in enumerate(zip(self.paths, labels.tolist(), strict=True)):
                writer.writerow([image, *row, *["train" if index < TRAINING else "val"] * split])
        return [path, "--task", task, "--label-column", ",".join(NAMES[task][i] for i in order), "--precision", "32.32"]

    def score(self, task, model):
        """Return the summary's key, and scikit-learn's score of the model's predictions for the validation images."""
        answers, true = treadle.load(model).predict(self.paths[TRAINING:]), self.labels[task][TRAINING:]
        if task == "regression":
            return "validation_r2", r2_score(true, [answer.value for answer in answers])
        chosen = [[name in answer.labels for name in NAMES[task]] for answer in answers]
        return "validation_macro_f1", f1_score(true, chosen, average="macro")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return Data(tmp_path_factory.mktemp("colours"))


@pytest.fixture
def tuning_wins(monkeypatch):
    monkeypatch.setattr(Metric, "beats", lambda *_: True)


def activations(task, model, paths):
    key = "values" if task == "regression" else "probabilities"
    return np.array([[*row[key].values()] for row in predictions(model, *paths)])


def assert_close(found, expected, tolerance=1e-4):
    scale = expected.std(0) + 1e-2 * np.abs(expected).max(0)
    np.testing.assert_allclose(found / scale, expected / scale, atol=tolerance)


def assert_learned_and_honestly_scored(data, task, run="run"):
    key, expected = data.score(task, run)
    assert expected > 0.7
    assert summary(run)[key] == pytest.approx(expected, abs=1e-4)
    assert treadle.load(run).evaluate()[key] == pytest.approx(expected, abs=1e-4)


def assert_export_matches(data, task):
    assert ("-> values" in printed("export", "run", "--to", "shipped.onnx")) == (task == "regression")
    session, expected = onnxruntime.InferenceSession("shipped.onnx"), activations(task, "run", data.paths[:5])
    shape = loading.load(Path("shipped.onnx")).card.preprocessing
    (found,) = session.run(
        ["values" if task == "regression" else "probabilities"],
        {"images": np.float32([*map(shape.apply, data.paths[:5])])},
    )
    assert_close(found, expected)
    assert_close(activations(task, "shipped.onnx", data.paths[:5]), expected)
    if task == "multi-label":
        stored = json.loads(session.get_modelmeta().custom_metadata_map["thresholds"])
        chosen = [[*np.array(NAMES[task])[row]] for row in found >= stored]
        assert chosen == [row["labels"] for row in predictions("run", *data.paths[:5])]


@pytest.mark.parametrize(
    ("task", "refit_wins"), [pytest.param("multi-label", True, marks=pytest.mark.long), ("regression", False)]
)
@pytest.mark.usefixtures("uncalibrated")
def test_a_fine_tuned_probe_is_scored_as_it_predicts(task, refit_wins, data, backbone, tuning_wins, monkeypatch):
    monkeypatch.setattr(Metric, "sort_key", mock.Mock(side_effect=[refit_wins, 0.5]))
    assert train(*data.listed(task), "--weights", backbone, "--epochs", 1, "--run-dir", "run") == 0
    assert summary("run")["fine_tuned"]
    assert (summary("run")["validation_loss"] != pytest.approx(metrics("run")[0]["validation_loss"])) == refit_wins
    assert_learned_and_honestly_scored(data, task)
    data.listed(task, "reordered.csv", order=(2, 0, 1))
    assert treadle.load("run").evaluate("reordered.csv")["by_class"] == treadle.load("run").evaluate()["by_class"]
    page = Path("run/report.html").read_text()
    assert page.count("Predicted against true ") == 3 * (task == "regression")
    assert "<red>" not in page
    assert ("&lt;red&gt;" in page) == (task == "multi-label")

    rows = [*csv.reader(io.StringIO(printed("evaluate", "run", "--format", "csv")))][1:]
    guessed = [*csv.reader(io.StringIO(printed("predict", "run", *data.paths[TRAINING:], "--format", "csv")))][1:]
    if task == "regression":
        numbers = np.array([row[1:7] for row in rows], float)
        np.testing.assert_allclose(numbers[:, :3], data.labels[task][TRAINING:], rtol=1e-14)
        assert mean_absolute_error(numbers[:, :3], numbers[:, 3:]) == pytest.approx(
            summary("run")["validation_mae"], 1e-3
        )
        assert_close(np.array([row[1:4] for row in guessed], float), numbers[:, 3:])
    else:
        assert [row[2] for row in rows] == [row[1] for row in guessed]
        assert {row[1][:2] for row in rows if "green" in row[1]} == {"<r", "'="}
    assert NAMES[task][2] in printed("evaluate", "run")
    assert NAMES[task][2] in printed("predict", "run", *data.paths[:20])


@pytest.mark.parametrize("probe", [pytest.param(True, marks=pytest.mark.long), False])
def test_validation_labels_have_no_say_in_the_thresholds(probe, data, backbone):
    flags = ["--weights", backbone, "--freeze-backbone"] if probe else ["--model", f"{MODELS}:torch_sigmoid", *SCRATCH]
    flipped = data.labels["multi-label"] ^ (np.arange(TRAINING + VALIDATION) >= TRAINING)[:, None]
    for run, labels in {"plain": None, "flipped": flipped}.items():
        assert train(*data.listed("multi-label", labels=labels), *flags, "--run-dir", run) == 0
    # They do set the temperature, which moves the thresholds along with the probabilities.
    plain, other = (loading.load(Path(run, "model.safetensors")).card.uncalibrated() for run in ("plain", "flipped"))
    assert plain.thresholds == pytest.approx(other.thresholds, abs=1e-5)
    assert treadle.load("plain").thresholds == summary("plain")["thresholds"]
    assert len({*summary("plain")["thresholds"].values()} - {0.5}) == 3
    assert (summary("plain")["warning"], "every label" in summary("flipped")["warning"]) == (None, True)


@pytest.mark.parametrize("flags", [["--freeze-backbone"], pytest.param(["--epochs", 1], marks=pytest.mark.long)])
def test_each_fold_is_scored_with_the_other_folds_thresholds(flags, data, backbone, tuning_wins):
    assert train(*data.listed("multi-label", split=False), "--weights", backbone, "--run-dir", "run", *flags) == 0
    stored, true = load_file("run/folds.safetensors"), data.labels["multi-label"]
    folds = np.array([row["fold"] for row in csv.DictReader(io.StringIO(Path("run/split.csv").read_text()))])
    temperature = loading.load(Path("run/model.safetensors")).card.temperature
    if frozen := "--freeze-backbone" in flags:
        for fold in "12345":
            expected = expit(
                logit(thresholds.tune(stored["outputs"][folds != fold], true[folds != fold])) / temperature
            )
            np.testing.assert_allclose(stored["thresholds"][folds == fold] - expected, 0, atol=1e-6)
    else:
        assert metrics("run")[0]["validation_macro_f1"] == summary("run")["validation_macro_f1"]
    assert (stored["thresholds"] != [*treadle.load("run").thresholds.values()]).any(1).all()
    chosen = expit(stored["outputs"] / temperature) >= stored["thresholds"]
    expected = f1_score(true if frozen else true[folds == "1"], chosen, average="macro")
    assert summary("run")["validation_macro_f1"] == pytest.approx(expected)
    assert (scores := treadle.load("run").evaluate())["validation_macro_f1"] == pytest.approx(expected)
    assert {row["class"]: row["threshold"] for row in scores["by_class"]} == summary("run")["thresholds"]
    assert "tuned on the other folds" in Path("run/report.html").read_text()


@pytest.mark.parametrize(
    ("task", "model", "flags"),
    [
        ("multi-label", "keras_sigmoid", ["--mixup", 0.2, "--label-smoothing", 0.1, "--class-weights", "balanced"]),
        ("regression", "keras_sigmoid", ["--weight-averaging", 0.5]),
        ("regression", "torch_relu", ["--cutmix", 1]),
        pytest.param("multi-label", "torch_sigmoid", ["--compile", "on", "--mixup", 0.2], marks=pytest.mark.long),
        pytest.param("regression", "torch_sigmoid", ["--compile", "on", "--num-replicas", 2], marks=pytest.mark.long),
        ("regression", "Subclassed", []),
    ],
)
def test_a_users_model_learns_from_random_weights(task, model, flags, data):
    assert train(*data.listed(task), "--model", f"{MODELS}:{model}", *SCRATCH, *flags, "--run-dir", "run") == 0
    assert_learned_and_honestly_scored(data, task)
    if model == "keras_sigmoid":
        alone = keras.saving.load_model("run/model.keras")(np.float32(data.pixels[:5])).detach().numpy()
        assert_close(alone, activations(task, "run", data.paths[:5]))


@pytest.mark.long
@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("model", ["backbone", "small_cnn", f"{MODELS}:torch_relu"])
@pytest.mark.usefixtures("uncalibrated")
def test_onnx_runtime_gives_the_predictions(task, model, data, backbone):
    flags = ["--weights", backbone] if model == "backbone" else ["--model", model, "--image-size", 28]
    assert train(*data.listed(task), *flags, "--epochs", 2, "--batch-size", 8, "--run-dir", "run") == 0
    assert_export_matches(data, task)
    assert train(*data.listed(task), "--model", "shipped.onnx", "--epochs", 1, "--lr", 0, "--run-dir", "next") == 0
    if model != "small_cnn":  # Its batch norms' statistics move.
        assert_close(activations(task, "next", data.paths[:5]), activations(task, "run", data.paths[:5]))


@pytest.mark.parametrize("task", TASKS)
def test_an_onnx_file_trains_and_exports_for_each_task_in_turn(task, data):
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(task_models.torch_sigmoid(), torch.zeros(1, 3, 28, 28), "mine.onnx", dynamo=False)
    (other,) = set(TASKS) - {task}
    assert train(*data.listed(other), "--model", "mine.onnx", *SCRATCH, "--epochs", 1, "--run-dir", "first") == 0
    assert "new head for 3" in printed("train", *data.listed(task), "--weights", "first", *SCRATCH, "--run-dir", "run")
    assert_learned_and_honestly_scored(data, task)
    assert_export_matches(data, task)


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("model", [pytest.param("toy_model", marks=pytest.mark.long), f"{MODELS}:torch_relu"])
def test_a_later_run_keeps_each_outputs_threshold_and_scale(task, model, data):
    assert train(*data.listed(task), "--model", model, *SCRATCH, "--epochs", 1, "--run-dir", "first") == 0
    later = data.listed(task, order=(2, 0))
    assert train(*later, "--weights", "first", "--training", "false", "--run-dir", "run") == 0
    assert_close(activations(task, "run", data.paths[:5]), activations(task, "first", data.paths[:5])[:, [2, 0]])
    kept = treadle.load("run").thresholds
    assert kept == pytest.approx({name: treadle.load("first").thresholds[name] for name in kept})


@pytest.mark.long
def test_a_later_cross_validation_scores_no_group_that_the_backbone_trained_on(data, backbone, tuning_wins):
    def fit(rows, **options):
        paths, labels, groups = data.paths[rows], data.labels["multi-label"][rows], np.arange(120)[rows] % 60
        return treadle.train(paths, labels, groups=groups, epochs=1, precision="32.32", **options)

    first = fit(slice(40), weights=backbone, run_dir="first")
    with Path("first/split.csv").open() as file:
        tuned_on = sum(row["fold"] != "1" for row in csv.DictReader(file))
    fit(slice(60, None), weights="first", tune_depth=0, run_dir="run")
    assert summary("run")["validation_samples"] == 60 - tuned_on
    assert "head_groups" in loading.load(Path("first/model.safetensors")).card.lineage
    assert loading.load(first.export("shipped.onnx")).card.lineage.keys() == {"backbone", "head", "held_out"}


@pytest.mark.long
@pytest.mark.parametrize("precision", ["32.32", "bf16.32"])
def test_tokens_on_disk_give_the_same_model_and_need_room(precision, data, backbone, tuning_wins, monkeypatch):
    flags = [*data.listed("multi-label"), "--weights", backbone, "--epochs", 1, "--precision", precision]
    assert train(*flags, "--run-dir", "memory") == 0
    monkeypatch.setattr(token_cache, "MAX_MIB_IN_MEMORY", 0)
    monkeypatch.setattr(token_cache, "_MemoryStore", None)
    assert train(*flags, "--run-dir", "disk") == 0
    assert Path("disk/model.safetensors").read_bytes() == Path("memory/model.safetensors").read_bytes()
    monkeypatch.setattr(shutil, "disk_usage", lambda _: mock.Mock(free=1000))
    assert "has no room" in printed("train", *flags, "--run-dir", "full")
    assert yaml.safe_load(Path("full/config.yaml").read_text())["token-cache-mib"] == 0


@pytest.mark.long
def test_a_target_in_other_units_is_standardised_anew(data, backbone):
    assert train(*data.listed("regression"), "--weights", backbone, "--freeze-backbone", "--run-dir", "first") == 0
    flags = data.listed("regression", labels=data.labels["regression"] / 1000, order=(0,))
    assert train(*flags, "--weights", "first", "--freeze-backbone", "--run-dir", "run") == 0
    assert (summary("run")["metric"], summary("first")["metric"]) == ("mae", "r2")
    assert summary("run")["validation_r2"] > 0.7
    (answer,) = treadle.load("run").predict(data.paths[0])
    assert answer.values == {"grams": answer.value}


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("probe", [pytest.param(True, marks=pytest.mark.long), False])
def test_a_stopped_run_resumes_to_the_same_file(task, probe, data, backbone, tuning_wins, monkeypatch):
    flags = ["--weights", backbone, "--epochs", 3] if probe else ["--model", f"{MODELS}:torch_relu", *SCRATCH]
    flags += data.listed(task, split=False)
    with monkeypatch.context() as patch:
        patch.setattr(Display, "on_log", lambda *_: signal.raise_signal(signal.SIGTERM))
        assert train(*flags, "--run-dir", "cut") == 143
    assert train("--resume", "cut") == train(*flags, "--run-dir", "whole") == 0
    assert Path("cut/model.safetensors").read_bytes() == Path("whole/model.safetensors").read_bytes()
    assert summary("cut")["validation_loss"] == summary("whole")["validation_loss"]


@pytest.mark.long
@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("probe", [True, False])
def test_two_processes_give_the_model_of_one(task, probe, data, backbone):
    flags = ["--weights", backbone, "--epochs", 2] if probe else ["--model", f"{MODELS}:torch_relu", *SCRATCH]
    for count in (1, 2):
        assert train(*data.listed(task), *flags, "--processes", count, "--run-dir", count) == 0
    assert_close(activations(task, "2", data.paths), activations(task, "1", data.paths), 0.02)
    assert treadle.load("2").thresholds == pytest.approx(treadle.load("1").thresholds, abs=0.01)


@pytest.mark.parametrize(
    ("task", "flags", "message"),
    [
        ("regression", ["--label-smoothing", 0.1], "label-smoothing has no meaning for regression"),
        ("regression", ["--class-weights", "balanced"], "class-weights has no meaning for regression"),
        ("regression", ["--metric", "accuracy"], "use mae, rmse or r2"),
        ("multi-label", ["--target-accuracy", 0.9], "target-accuracy has no meaning for multi-label"),
        ("multi-label", ["--class-weights", "bleu=2"], "did you mean blue?"),
        ("multi-label", ["--class-weights", "blue=0"], "use weights from"),
        ("multi-label", ["--class-weights", "blue"], "weights by class name"),
        ("multi-label", ["--model", f"{MODELS}:Subclassed", "--model-args", "{activation: sigmoid}"], "an activation"),
    ],
)
def test_what_does_not_suit_the_task_is_refused_by_name(task, flags, message, data, capsys):
    assert train(*data.listed(task), "--model", "toy_model", "--run-dir", "run", *flags) == 2
    assert message in capsys.readouterr().err
    assert not Path("run").exists()


def test_recipes_for_regression_leave_out_the_augmentation_that_can_change_a_target():
    def options(*flags):
        return yaml.safe_load(printed("train", "--dry-run", "--config", "photos", *flags))

    keys = "flip", "crop-area", "label-smoothing", "centre-crop", "optimizer"
    assert [*map(options("--task", "regression").get, keys)] == [False, 1, None, None, "adamw"]
    assert options("--task", "regression", "--flip")["flip"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [("no=2, 1.0 = 3,", {"no": 2, "1.0": 3}), ("{no: 2, 'a=b,c': 3}", {"no": 2, "a=b,c": 3}), ("Balanced", "balanced")],
)
def test_class_names_in_weights_stay_as_typed(text, expected):
    assert yaml.safe_load(printed("train", "--dry-run", "--class-weights", text))["class-weights"] == expected


@pytest.mark.long
@pytest.mark.parametrize("probe", [True, False])
def test_a_rare_class_is_learned_by_default(probe, backbone):
    write_photos(Path("data/train"), 60, signal=25, classes=["green", "blue"])
    write_photos(Path("data/train"), 5, signal=25, classes=["red"])
    write_photos(Path("data/val"), 20, signal=25, seed=1)
    flags = ["--weights", backbone, "--freeze-backbone"] if probe else ["--model", f"{MODELS}:torch_sigmoid", *SCRATCH]
    recalls = {}
    for name, choice in {
        "default": [],
        "none": ["--class-weights", "none"],
        "own": ["--class-weights", "red=12"],
    }.items():
        assert train("data", *flags, *choice, "--metric", "balanced-accuracy", "--run-dir", name) == 0
        recalls[name] = treadle.load(name).evaluate()["by_class"][2]["recall"]
        assert summary(name)["best_validation_balanced_accuracy"] >= summary(name)["validation_balanced_accuracy"]
    assert min(recalls["default"], recalls["own"]) >= recalls["none"] + 0.2


def test_an_earlier_config_trains_without_class_weights():
    shutil.copy(Path(__file__).parents[1] / "stored/format-2/config.yaml", "old.yaml")
    assert yaml.safe_load(printed("train", "--dry-run", "--config", "old.yaml"))["class-weights"] == "none"
