"""Runs that start from a pretrained backbone."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import yaml
from PIL import Image
from safetensors.torch import load_file

import treadle
from tests.cli.commands import metrics, predictions, printed, probabilities, summary, train
from tests.transfer.backbones import CLASSES, save_backbone, write_photos
from treadle.vision.networks import loading
from treadle.vision.networks.network import Network
from treadle.vision.reporting.progress import Display
from treadle.vision.scoring.metrics import Metric
from treadle.vision.training.history import History
from treadle.vision.transfer import phases, time_budget
from treadle.vision.transfer.feature_cache import FeatureCache

TUNING = ["--epochs", 3, "--lr", 1e-3]


def model(run):
    return load_file(Path(run, "model.safetensors"))


def card(run):
    return loading.load(Path(run, "model.safetensors")).card


def changed(run, backbone):
    start = load_file(backbone / "model.safetensors")
    return {name for name, tensor in start.items() if not torch.equal(model(run)[f"backbone.{name}"], tensor)}


def assert_same_bits(first, second):
    torch.testing.assert_close(model(first), model(second), atol=0, rtol=0)


@pytest.fixture
def tuning_wins(monkeypatch):
    """Decides whether fine-tuning beats the probe."""
    return lambda wins: monkeypatch.setattr(Metric, "beats", lambda *_: wins)


def test_a_small_dataset_is_cross_validated_and_fitted_on_all_images(backbone, photos):
    text = printed("train", photos, "--weights", backbone, "--run-dir", "run")
    found = summary("run")
    assert (found["validation_samples"], found["training_samples"], found["folds"]) == (36, 36, 5)
    assert found["validation_accuracy"] > 0.9
    assert found["seconds_to_first_model"] > 0
    assert "by 5-fold cross-validation" in text
    assert "skipping fine-tuning" in text
    scores = json.loads(printed("evaluate", "run", "--format", "json"))
    assert scores["validation_loss"] == pytest.approx(found["validation_loss"])
    assert [row["label"] for row in predictions("run", photos, "--best")] == [c for c in CLASSES for _ in range(12)]


def test_random_labels_score_at_chance_and_get_a_warning_before_the_score(backbone):
    write_photos(Path("noise"), 12, signal=0, classes=["a", "b", "c"])
    write_photos(Path("noise"), 40, signal=0, classes=["d"])
    lines = printed("train", "noise", "--weights", backbone, "--run-dir", "run").splitlines()
    assert summary("run")["validation_accuracy"] <= 40 / 76
    assert lines[-5].startswith("warning: the model is no better than always predicting 'd', which scores 52.6%")
    assert "no better than always" in Path("run/report.html").read_text()
    assert json.loads(printed("evaluate", "run", "--format", "json"))["validation_accuracy"] <= 40 / 76


def test_the_probe_is_kept_if_fine_tuning_does_not_beat_it(backbone, hard_photos, tuning_wins):
    tuning_wins(False)
    assert train(hard_photos, "--weights", backbone, "--run-dir", "tuned", *TUNING) == 0
    assert train(hard_photos, "--weights", backbone, "--run-dir", "probe", "--freeze-backbone") == 0
    assert (summary("tuned")["updates"], summary("probe")["updates"]) == (18, 0)
    assert summary("tuned")["validation_samples"] == 120
    assert_same_bits("tuned", "probe")


def test_the_probe_is_kept_if_fine_tuning_diverges(backbone, hard_photos):
    text = printed("train", hard_photos, "--weights", backbone, "--run-dir", "run", "--lr", 1e30)
    assert "fine-tuning diverged" in text
    assert not changed("run", backbone)


@pytest.mark.parametrize("flags", [[], ["--flip", "--rotate", 10, "--colour-jitter", 0.1, "--vertical-flip"]])
@pytest.mark.usefixtures("uncalibrated")
def test_the_model_is_the_best_epoch_and_only_the_last_blocks_train(
    flags, backbone, hard_photos, tuning_wins, monkeypatch
):
    tuning_wins(True)
    monkeypatch.setattr(Metric, "sort_key", lambda _, record: (-abs(record["epoch"] - 2),))
    shutil.copytree(hard_photos, "data/train")
    write_photos(Path("data/val"), 10, signal=25, seed=1)
    assert train("data", "--weights", backbone, "--run-dir", "run", "--precision", "32.32", *TUNING, *flags) == 0
    losses = [record["validation_loss"] for record in metrics("run")]
    scores = json.loads(printed("evaluate", "run", "--format", "json"))
    assert scores["validation_loss"] == pytest.approx(losses[1], abs=1e-5)
    assert summary("run")["validation_loss"] == pytest.approx(losses[1], abs=1e-5) != losses[2]
    blocks = {name.rsplit(".", name.count(".") - 2)[0] for name in changed("run", backbone) if "layer." in name}
    assert blocks == {"encoder.layer.4", "encoder.layer.5"}
    sizes = [path.stat().st_size for path in Path("run").rglob("*") if path.suffix not in (".html", "")]
    assert sum(sizes) < 1.5 * max(sizes)


@pytest.mark.usefixtures("uncalibrated")
def test_a_fine_tuned_model_is_scored_on_the_held_out_fold(backbone, hard_photos, tuning_wins):
    tuning_wins(True)
    assert train(hard_photos, "--weights", backbone, "--run-dir", "run", *TUNING) == 0
    best = metrics("run")[int(summary("run")["best_epoch"]) - 1]
    scores = json.loads(printed("evaluate", "run", "--format", "json"))
    assert scores["validation_samples"] == 24
    assert scores["validation_loss"] == pytest.approx(best["validation_loss"])
    # The next run cannot be scored on the images that this one has tuned the backbone on.
    assert train(hard_photos, "--weights", "run", "--run-dir", "next", "--freeze-backbone", "--seed", 1) == 0
    assert summary("next")["validation_samples"] == 24


def test_training_stops_early_without_improvement(backbone, hard_photos, tuning_wins):
    tuning_wins(False)
    flags = "--epochs", 9, "--patience", 2, "--lr", 0, "--logs-per-epoch", 0
    assert "stopping early" in printed("train", hard_photos, "--weights", backbone, "--run-dir", "run", *flags)
    assert summary("run")["epochs"] == 3


def test_a_backbone_trains_in_stages(backbone, photos):
    for run, flags in (("whole", ()), ("split", ("--pipeline-stages", 2))):
        assert (
            train(
                photos,
                "--weights",
                backbone,
                "--epochs",
                1,
                "--tune-depth",
                1,
                "--precision",
                "32.32",
                "--run-dir",
                run,
                *flags,
            )
            == 0
        )
    whole, split = (load_file(Path(run, "model.safetensors")) for run in ("whole", "split"))
    torch.testing.assert_close(split, whole, atol=1e-4, rtol=0)


def test_history_of_format_1_is_migrated():
    history = History.from_stored({"accuracy_sum": 3.0, "loss_sum": 2.0, "updates": 4})
    assert history.means() == {"loss": 0.5, "training_accuracy": 0.75}


def test_a_rerun_computes_only_the_features_that_are_new(backbone, photos, passes):
    shutil.copytree(photos, "data")
    flags = "--weights", backbone, "--freeze-backbone", "--resize-mode", "crop"
    assert train("data", "--run-dir", "first", *flags) == 0
    assert sum(passes) == 36
    Path("data/red/000.png").rename("data/blue/renamed.png")
    write_photos(Path("data"), 5, classes=["grey"])
    assert train("data", "--run-dir", "warm", *flags) == 0
    assert sum(passes) == 41
    assert train("data", "--run-dir", "cold", "--feature-cache-mib", 0, *flags) == 0
    assert sum(passes) == 82
    assert_same_bits("warm", "cold")
    for number, other in enumerate([("--interpolation", "nearest"), ("--pixel-std", 0.3)]):
        assert train("data", "--run-dir", number, *flags, *other) == 0
        assert sum(passes) == 123 + 41 * number


def test_the_cache_stays_within_its_limit_and_evicts_the_least_recently_used(own_cache):
    cache, keys = FeatureCache(1 << 20), [number.to_bytes(32) for number in range(300)]
    for key in keys:
        cache.write({key: key * 400})
        assert cache.read(keys[:1]) == {keys[0]: keys[0] * 400}
    assert sum(path.stat().st_size for path in own_cache.iterdir()) <= 1 << 20
    assert cache.read([keys[1], keys[-1]]).keys() == {keys[-1]}


def test_a_corrupt_cache_is_recreated_and_an_unwritable_one_is_disabled(own_cache, warned):
    (own_cache / "features.sqlite").write_bytes(b"torn" * 5000)
    cache = FeatureCache(1 << 20)
    assert cache.read([b"a"]) == {}
    cache.write({b"a": b"b"})
    assert cache.read([b"a"]) == {b"a": b"b"}
    (own_cache / "features.sqlite").unlink()
    (own_cache / "features.sqlite").mkdir()
    cache.write({b"a": b"b"})
    assert cache.read([b"a"]) == {}
    assert len(warned()) == 1


@pytest.mark.parametrize(("size", "shape"), [((32, 128), (16, 64, 3)), ((120, 30), (64, 16, 3))])
def test_elongated_images_keep_their_aspect_ratio_and_are_not_cropped(size, shape, backbone):
    write_photos(Path("data"), 24, size=size, signal=0)
    for path in Path("data").rglob("*.png"):
        pixels = np.array(Image.open(path))
        pixels[
            : size[0] // 4 if size[0] > size[1] else None,
            : size[1] // 4 if size[1] > size[0] else None,
            CLASSES.index(path.parent.name),
        ] = 255
        Image.fromarray(pixels).save(path)
    assert train("data", "--weights", backbone, "--run-dir", "run") == 0
    assert (card("run").shape, card("run").resize_mode) == (shape, "squash")
    assert summary("run")["validation_accuracy"] > 0.8


def test_squash_is_chosen_if_cropping_removes_what_shows_the_class(backbone):
    write_photos(Path("data"), size=(90, 120), signal=0)
    for path in Path("data").rglob("*.png"):
        pixels = np.array(Image.open(path))
        pixels[:, :14, CLASSES.index(path.parent.name)] = 255
        Image.fromarray(pixels).save(path)
    assert train("data", "--weights", backbone, "--run-dir", "run") == 0
    assert (card("run").resize_mode, card("run").centre_crop) == ("squash", 1)


def test_with_many_images_the_first_model_is_of_a_balanced_sample(backbone, monkeypatch, passes):
    monkeypatch.setattr(phases, "_FIRST_MODEL_IMAGES", 12)
    write_photos(Path("data"), 100, classes=["red"])
    write_photos(Path("data"), 5, classes=["blue", "green"])
    seen, real = [], Network.set_linear_head

    def save(self, head):
        seen.append(sum(passes))
        real(self, head)

    monkeypatch.setattr(Network, "set_linear_head", save)
    monkeypatch.setattr(phases.Phases, "fit_probe", mock.Mock(side_effect=phases.Stopped))
    assert train("data", "--weights", backbone, "--run-dir", "run") == 143
    assert seen == [0, 12]
    assert [row["label"] for row in predictions("run", "data/blue", "data/green")] == ["blue"] * 5 + ["green"] * 5


@pytest.mark.usefixtures("uncalibrated")
def test_adding_a_class_keeps_the_heads_weights_for_the_others(backbone, hard_photos):
    assert train(hard_photos, "--weights", backbone, "--run-dir", "first", "--freeze-backbone") == 0
    write_photos(Path("more"), 2, signal=25, classes=CLASSES, seed=2)
    write_photos(Path("more"), 6, classes=["amber"])
    for path in Path("more/amber").iterdir():
        Image.fromarray(255 - np.array(Image.open(path))).save(path)
    text = printed("train", "more", "--weights", "first", "--run-dir", "kept", "--linear-probe", "false", "--lr", 0)
    assert "keeping the existing head for 3 of the 4 classes" in text
    before, after = probabilities("first", hard_photos), probabilities("kept", hard_photos)[:, 1:]
    np.testing.assert_allclose(after / after.sum(1, keepdims=True), before, atol=1e-5)
    # Two images say little about a colour, so a probe that starts from the earlier head stays closer to it.
    likeness = {}
    for name, weights in {"on": "first", "anew": backbone}.items():
        assert train("more", "--weights", weights, "--run-dir", name) == 0
        odds = (np.diff(np.log(each)).ravel() for each in (before, probabilities(name, hard_photos)[:, 1:]))
        likeness[name] = np.corrcoef(*odds)[0, 1]
    assert likeness["on"] > likeness["anew"]


def test_validation_images_that_the_starting_weights_have_seen_are_not_scored(backbone, photos):
    assert train(photos, "--weights", backbone, "--run-dir", "first") == 0
    write_photos(Path("data/train"), seed=1)
    write_photos(Path("data/val"), 2, seed=2)
    shutil.copy(photos / "red/005.png", "data/val/red/seen.png")
    assert "1 images of val/ are left out" in printed("train", "data", "--weights", "first", "--run-dir", "run")
    assert summary("run")["validation_samples"] == treadle.load("run").evaluate()["validation_samples"] == 6


@pytest.mark.parametrize(
    ("method", "call"),
    [("on_features", 1), ("on_features", 12), ("on_features", 20), ("on_progress", 2), ("on_log", 2)],
)
def test_a_stop_in_any_phase_resumes_to_the_same_bits(
    method, call, backbone, hard_photos, tuning_wins, monkeypatch, own_cache
):
    tuning_wins(True)
    flags, calls = (hard_photos, "--weights", backbone, *TUNING), []
    with monkeypatch.context() as patch:
        patch.setattr(
            Display, method, lambda *_: calls.append(1) or (len(calls) == call and signal.raise_signal(signal.SIGTERM))
        )
        assert train(*flags, "--run-dir", "cut") == 143
    assert train("--resume", "cut") == 0
    (own_cache / "features.sqlite").unlink()
    assert train(*flags, "--run-dir", "whole") == 0
    assert_same_bits("cut", "whole")
    assert [record["loss"] for record in metrics("cut")] == [record["loss"] for record in metrics("whole")]


KILLER = """
import os, signal, sys
from treadle import files
from treadle.cli.main import main
from treadle.vision.scoring.metrics import Metric
Metric.beats = lambda *_: True
real, left = files.fsync, [int(sys.argv[1])]
def flush(path):
    left[0] -= 1
    if left[0] == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    real(path)
files.fsync = flush
sys.exit(main(sys.argv[2:]))
"""


@pytest.mark.long
def test_a_run_that_is_killed_again_and_again_ends_with_the_same_bits(backbone, hard_photos, tmp_path):
    def run(count, *argv):
        command = [sys.executable, "-c", KILLER, str(count), "train", *map(str, argv)]
        return subprocess.run(
            command, env=os.environ | {"XDG_CACHE_HOME": str(tmp_path / f"cache-{count % 2}")}
        ).returncode

    flags = hard_photos, "--weights", backbone, *TUNING
    assert run(0, *flags, "--run-dir", "whole") == 0
    statuses = [run(3, *flags, "--run-dir", "cut")]
    while statuses[-1]:
        assert statuses[-1] == -signal.SIGKILL
        statuses.append(run(3 + 3 * len(statuses), "--resume", "cut"))
    assert len(statuses) > 5
    assert_same_bits("cut", "whole")


@pytest.mark.long
def test_two_processes_give_the_model_of_one(backbone, hard_photos):
    flags = {"weights": backbone, "epochs": 2, "validation": False}
    one, two = (treadle.train(hard_photos, processes=n, run_dir=f"run-{n}", **flags) for n in (1, 2))
    found, expected = ([list(p.probabilities.values()) for p in each.predict(hard_photos)] for each in (two, one))
    np.testing.assert_allclose(found, expected, atol=2e-3)


@pytest.mark.parametrize(
    ("limit", "plan"),
    [
        ("1h", {"image-size": None, "max-images": None, "num-epochs": 4, "resize-mode": None}),
        ("250s", {"image-size": None, "max-images": None, "tune-depth": 0, "resize-mode": None}),
        ("75s", {"image-size": 120, "max-images": None, "tune-depth": 0, "resize-mode": "crop"}),
    ],
)
def test_a_time_limit_is_planned_once_and_the_plan_repeats_the_run(limit, plan, hard_photos, monkeypatch):
    backbone = save_backbone(Path("large").absolute(), side=160)
    monkeypatch.setattr(time_budget.Speed, "measure", lambda *_: time_budget.Speed(0, 0.8 / 160**2 * (limit != "1h")))
    assert train(hard_photos, "--weights", backbone, "--run-dir", "run", "--time-limit", limit) == 0
    recorded = yaml.safe_load(Path("run/config.yaml").read_text())
    assert {name: recorded[name] for name in plan} == plan
    monkeypatch.delattr(time_budget.Speed, "measure")
    assert train("--config", "run/config.yaml", "--run-dir", "again") == 0
    assert_same_bits("run", "again")


def test_a_time_limit_that_is_too_short_for_all_images_takes_a_sample(backbone, hard_photos, monkeypatch):
    monkeypatch.setattr(time_budget.Speed, "measure", lambda *_: time_budget.Speed(1, 0))
    assert train(hard_photos, "--weights", backbone, "--run-dir", "run", "--time-limit", "100s") == 0
    assert 65 < summary("run")["training_samples"] < 80  # Each takes a second, and the heat maps a fifth of that.


def test_a_time_limit_sets_the_epochs_of_a_run_from_random_weights(photos):
    assert train(photos, "--model-name", "toy_model", "--run-dir", "run", "--time-limit", "1s") == 0
    assert summary("run")["epochs"] == 1


@pytest.mark.parametrize(
    ("flags", "recipe", "weights"),
    [
        ([], "transfer", "facebook/dinov2-small@ed25f3a31f01632728cabb09d1542f84ab7b0056"),
        (["--weights", "none"], "photos", "none"),
        (["--model-name", "resnet18"], "photos", None),
        (["--pipeline-stages", 2], "photos", None),
        (["--weights", "microsoft/resnet-50"], "transfer_cnn", "microsoft/resnet-50"),
        (["--model-name", "own.onnx"], "fine_tune", None),
    ],
)
def test_photographs_start_from_pretrained_weights_unless_a_model_is_named(flags, recipe, weights, monkeypatch):
    monkeypatch.setattr("treadle.vision.launch._has_gpu", bool)
    text = printed("train", write_photos(Path("data"), 2, (80, 80)), "--dry-run", *flags)
    assert (text.splitlines()[0], yaml.safe_load(text)["weights"]) == (f"# built-in recipe: {recipe}", weights)


def test_a_run_on_a_backbone_loads_neither_keras_nor_onnx(backbone, hard_photos, tmp_path):
    script = "import sys, treadle; treadle.train(sys.argv[1], weights=sys.argv[2], epochs=1); print(*sys.modules)"
    variables = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-c", script, hard_photos, backbone], env=variables, capture_output=True, check=True, text=True
    )
    assert {"keras", "onnx", "transformers"} & set(done.stdout.splitlines()[-1].split()) == {"transformers"}
    assert not done.stderr
