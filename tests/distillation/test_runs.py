"""`treadle train --teacher`, on tiny networks."""

import copy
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
import torch.nn.functional as F
import yaml
from PIL import Image

import treadle
from tests.audit.pictures import write_copy, write_pictures
from tests.cli.commands import printed, summary, train
from tests.distillation import models
from tests.transfer.backbones import save_backbone, write_photos
from treadle.vision import finalize
from treadle.vision.distillation.batches import TaughtBatches
from treadle.vision.distillation.teacher import Teacher
from treadle.vision.job import dry_run_recipe
from treadle.vision.networks import loading
from treadle.vision.reporting.progress import Display
from treadle.vision.training.epochs import EpochLoop

NETWORK = ["--model-name", f"{models.__file__}:network", "--precision", "32.32", "--compile", "off"]
TEACHER = [*NETWORK, "--model-args", "{width: 6}", "--optimizer", "adamw", "--lr", 0.05, "--epochs", 3]
TEACHER += ["--batch-size", 8, "--seed", 5, "--validation-split", 0.3]
STUDENT = [*NETWORK, "--epochs", 3, "--batch-size", 8, "--flip", "--crop-area", 0.5, "--mixup", 1, "--cutmix", 1]
SIZE = 16, 16


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """Labelled images, unlabelled ones, and a teacher."""
    root = tmp_path_factory.mktemp("distillation")
    write_photos(root / "photos", 10, SIZE)
    write_photos(root / "more", 4, SIZE, seed=1)
    with mock.patch("treadle.vision.data.cache.folder", return_value=root / "cache"):
        assert train(root / "photos", *TEACHER, "--run-dir", root / "teacher") == 0
    return root


@pytest.fixture(autouse=True)
def in_scratch(shared, tmp_path, monkeypatch):
    shutil.copytree(shared, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("treadle.vision.data.cache.folder", lambda: tmp_path / "cache")


def distil(run, *flags, data="photos"):
    return train(data, "--teacher", "teacher", *STUDENT, *flags, "--run-dir", run)


def network(run):
    return loading.load(next(Path(run).glob("model.*")))


def assert_same_weights(run, other, tolerance=0):
    torch.testing.assert_close(network(run).tensors(), network(other).tensors(), rtol=0, atol=tolerance)


def images_of(run, split):
    rows = (line.split(",") for line in Path(run, "split.csv").read_text().splitlines())
    return sorted(row[0] for row in rows if row[2] == split)


@pytest.fixture
def seen(monkeypatch):
    """Records the micro-batches that students train on."""
    batches, own_share = [], TaughtBatches.own_share

    def recording(self, reads):
        for batch in own_share(self, reads):
            batches.append(batch)
            yield batch

    monkeypatch.setattr(TaughtBatches, "own_share", recording)
    return batches


def test_the_weights_are_those_of_a_plain_loop_on_the_same_views(monkeypatch, seen):
    start, init = {}, EpochLoop.__init__

    def keeping_start(self, job, student, *others):
        init(self, job, student, *others)
        start["layers"] = copy.deepcopy(torch.nn.Sequential(*student.module))
        start["projection"] = copy.deepcopy([*self.trainer._program.projection.values()])

    monkeypatch.setattr(EpochLoop, "__init__", keeping_start)
    Path("plain.yaml").write_text("optimizer: sgd\noptimizer-params:\nlr-warmup-params:\nlabel-smoothing:\n")
    flags = ["--config", "plain.yaml", "--lr", 0.1, "--lr-schedule", "const", "--l2-regularization", 0, "--shift", 0]
    flags += ["--weight-decay", 0, "--class-weights", "none", "--weight-averaging", 0, "--optimizer-params", "{}"]
    flags += ["--teacher-weight", 0.6, "--teacher-temperature", 3, "--teacher-feature-weight", 2, "--teacher-reuse", 1]
    assert distil("run", "--unlabelled", "more", *flags) == 0

    def inputs(pixels):
        x = (torch.as_tensor(pixels) / 255 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
        return x.permute(0, 3, 1, 2)

    teacher, student, projection = network("teacher"), start["layers"], start["projection"]
    layers = torch.nn.Sequential(*teacher.module).requires_grad_(False)
    plain = layers[:-1](inputs(np.stack([Image.open(f"photos/{path}") for path in images_of("run", "train")])))
    std = plain.std(0, correction=0).clamp(min=0.1 * plain.var(0, correction=0).mean().sqrt())
    optimizer = torch.optim.SGD([*student.parameters(), *projection], lr=0.1)
    for pixels, ((first, second, share), is_labelled, _) in seen:
        first, second, share, is_labelled = map(torch.tensor, (first, second, share, is_labelled))
        features, wanted = student[:-1](inputs(pixels)), layers[:-1](inputs(pixels))
        logits, soft = student[-1](features), (layers[-1](wanted) / 3).softmax(1)
        hard = share[:, None] * F.one_hot(first, 3) + (1 - share[:, None]) * F.one_hot(second, 3)
        loss = 0.4 * F.cross_entropy(logits[is_labelled], hard[is_labelled], reduction="sum") / 8
        loss += 0.6 * 9 * F.kl_div((logits / 3).log_softmax(1), soft, reduction="batchmean")
        loss += 2 * F.mse_loss(F.linear(features, *projection), (wanted - plain.mean(0)) / std)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert len(seen) == 3 * ((len(plain) + 12) // 8)
    assert 0 < np.mean([target[1] for _, target in seen]) < 1
    torch.testing.assert_close(network("run").tensors(), dict(student.named_parameters()), rtol=0, atol=1e-5)


def test_micro_batches_and_the_cache_do_not_change_the_weights_and_views_are_scored_once(seen):
    with mock.patch.object(Teacher, "targets", autospec=True, side_effect=Teacher.targets) as targets:
        assert distil("whole", "--unlabelled", "more") == 0
    assert targets.call_count == summary("whole")["updates"] / 3
    first, second, third = torch.stack([pixels for pixels, _ in seen]).chunk(3)
    assert torch.equal(first, second.flip(3))
    assert torch.equal(first, third)
    assert distil("uncached", "--unlabelled", "more", "--cache-mib", 0) == 0
    assert_same_weights("uncached", "whole")
    flags = ["--unlabelled", "more", "--optimizer", "sgd"]
    assert distil("one", *flags) == 0
    assert distil("split", *flags, "--batch-size", 2, "--num-replicas", 2, "--gradient-accumulation-count", 2) == 0
    assert_same_weights("split", "one", 1e-5)


def test_a_run_resumes_to_the_bit_and_only_with_its_own_teacher_and_images(capsys):
    flags = ["--unlabelled", "more", "--teacher-reuse", 2]  # It then stops within the first round of views.
    assert distil("whole", *flags) == 0
    with mock.patch.object(Display, "on_log", side_effect=lambda *_: signal.raise_signal(signal.SIGTERM)):
        assert distil("run", *flags) == 143
    assert train("photos", *TEACHER, "--lr", 0.01, "--run-dir", "other") == 0
    assert train("--resume", "run", "--teacher", "other") == 2
    assert "other is not the teacher that the run" in capsys.readouterr().err
    Path("more/red/000.png").rename("renamed.png")
    assert train("--resume", "run") == 2
    assert "more is not the set of unlabelled images" in capsys.readouterr().err
    Path("renamed.png").rename("more/renamed.png")
    Path("teacher").rename("moved")
    assert train("--resume", "run") == 2
    assert "teacher does not exist" in capsys.readouterr().err
    assert train("--resume", "run", "--teacher", "moved/model.safetensors") == 0
    assert_same_weights("run", "whole")

    for folder in ("moved", "more"):
        shutil.rmtree(folder)
    assert "already finished" in printed("train", "--resume", "run")
    assert treadle.load("run").evaluate()["validation_samples"] == len(images_of("run", "validation"))


def test_a_student_inherits_the_split_and_counts_what_it_learned_from_as_trained_on(capsys):
    held, trained = images_of("teacher", "validation"), images_of("teacher", "train")
    shutil.copy(f"photos/{held[0]}", "more/held.png")
    shutil.copy(f"photos/{trained[0]}", "more/trained.png")
    Path("dropped", trained[1]).parent.mkdir(parents=True)
    Path("photos", trained[1]).rename(f"dropped/{trained[1]}")
    assert distil("run", "--unlabelled", "more") == 0
    text = capsys.readouterr().out
    assert "unlabelled: 12 images" in text
    assert "1 unlabelled images are left out, since they are copies of held-out images" in text
    assert images_of("run", "validation") == held
    for name in ("held", "trained"):
        Path(f"more/{name}.png").unlink()
    shutil.copy(f"dropped/{trained[1]}", "more/red/only-the-teachers.png")
    with pytest.raises(treadle.InputError, match="trained on all these images"):
        treadle.load("run").evaluate("more")


def test_near_copies_of_held_out_images_and_dropped_images_do_not_return_as_unlabelled(capsys):
    write_pictures(Path("pictures"), 8)
    write_pictures(Path("others"), 2, seed=1)
    shutil.rmtree("teacher")
    assert train("pictures", *TEACHER, "--image-size", 16, "--run-dir", "teacher") == 0
    held, (dropped, trained, *_) = images_of("teacher", "validation"), images_of("teacher", "train")
    for number, path in enumerate([*held, trained]):
        write_copy(f"pictures/{path}", f"others/{number}.jpg")
    shutil.copy(f"pictures/{dropped}", "others")
    Path("fixes.csv").write_text(f"path,action\n{dropped},drop\n")
    # Without validation, the run does not score the teacher's held-out images, but `evaluate` may.
    for run, flags in {"scored": [], "unscored": ["--validation", "false", "--max-images", 9]}.items():
        flags += ["--unlabelled", "others", "--corrections", "fixes.csv", "--image-size", 16, "--epochs", 1]
        capsys.readouterr()
        assert distil(run, *flags, data="pictures") == 0
        text = capsys.readouterr().out
        assert "unlabelled: 7 images" in text
        assert f"{len(held)} unlabelled images are left out, since they are copies of held-out images" in text
        assert "1 unlabelled images are left out, since the corrections drop them" in text


@pytest.mark.parametrize("task", ["single-label", "multi-label"])
def test_the_student_learns_the_calibrated_probabilities_that_the_teacher_predicts(task):
    shutil.rmtree("teacher")
    with mock.patch("treadle.vision.scoring.calibration.fit_temperature", return_value=2.5):
        assert train("photos", *TEACHER, "--task", task, "--run-dir", "teacher") == 0
    with mock.patch.object(Teacher, "targets", autospec=True, side_effect=Teacher.targets) as targets:
        assert distil("run", "--task", task, "--epochs", 1) == 0
    paths = sorted(Path("more").glob("*/*"))
    logits = targets.call_args[0][0].targets(torch.tensor(np.stack([Image.open(path) for path in paths])))[:, :3]
    expected = [[*answer.probabilities.values()] for answer in treadle.load("teacher").predict(paths)]
    np.testing.assert_allclose(logits.softmax(1) if task == "single-label" else logits.sigmoid(), expected, atol=1e-5)


def test_unlabelled_images_of_a_held_out_group_are_left_out(capsys):
    grouped = ["--group-pattern", r"(\d+)\.png"]
    shutil.rmtree("teacher")
    assert train("photos", *TEACHER, *grouped, "--run-dir", "teacher") == 0
    write_photos(Path("all"), 10, SIZE, seed=2)
    assert distil("run", "--unlabelled", "all", *grouped) == 0
    count = len(images_of("run", "validation"))
    assert f"{count} unlabelled images are left out, since their groups are held out" in capsys.readouterr().out


@pytest.mark.long
def test_the_student_of_a_cross_validated_teacher_is_scored_on_new_images_only(capsys):
    shutil.rmtree("teacher")
    backbone = save_backbone(Path("backbone").absolute())
    assert train("photos", "--weights", backbone, "--freeze-backbone", "--run-dir", "teacher") == 0
    assert summary("teacher")["folds"] == 5
    keras_student = ["--model-name", "toy_model_bn", "--image-size", 28, "--epochs", 1]
    assert distil("run", *keras_student, "--checkpoint-input-dir", "run/c", "--checkpoint-output-dir", "run/c") == 0
    assert "The student keeps its last weights and gets no score" in capsys.readouterr().out
    assert summary("run")["validation_accuracy"] is None
    shutil.copytree("more", "photos", dirs_exist_ok=True, copy_function=lambda a, b: shutil.copy(a, f"{b}.png"))
    assert distil("again", *keras_student, "--checkpoint-input-dir", "run") == 0
    assert {path[-8:] for path in images_of("again", "validation")} == {".png.png"}
    assert summary("again")["checkpoints"]


@pytest.mark.parametrize("task", ["multi-label", "regression"])
def test_the_teachers_outputs_reach_the_student_by_name_and_in_its_units(task, monkeypatch):
    paths = sorted(Path("photos").glob("*/*"))
    pixels = np.stack([Image.open(path) for path in paths])
    levels = pixels.mean((1, 2))
    labels = levels * [1, 10, 0.1] if task == "regression" else (levels > 120).astype(int)
    rows = [f"{path},{a},{b},{c}" for path, (a, b, c) in zip(paths, labels, strict=True)]
    Path("all.csv").write_text("\n".join(["path,r,g,b", *rows]))
    Path("some.csv").write_text("\n".join(["path,r,g,b", *rows[5:]]))
    shutil.rmtree("teacher")
    assert train("all.csv", *TEACHER, "--task", task, "--label-column", "r,g,b", "--run-dir", "teacher") == 0
    with mock.patch.object(Teacher, "targets", autospec=True, side_effect=Teacher.targets) as targets:
        assert distil("run", "--task", task, "--label-column", "b,r,g", "--unlabelled", "more", data="some.csv") == 0
    student = network("run")
    outputs = targets.call_args[0][0].targets(torch.tensor(pixels))[:, :3]
    found = student.card.make_task().activation(outputs.numpy())
    answers = [x.values if task == "regression" else x.probabilities for x in treadle.load("teacher").predict(paths)]
    assert student.card.class_names == ("b", "r", "g")
    np.testing.assert_allclose(found, [[answer[name] for name in "brg"] for answer in answers], 1e-4, 1e-5)


def test_what_cannot_be_distilled_is_refused_before_a_run_is_made(capsys):
    write_photos(Path("fewer"), 10, SIZE, ("red", "green"))
    write_photos(Path("other"), 10, SIZE, ("red", "green", "blues"))
    Path("bad").mkdir()
    Path("bad/a.png").write_text("no image")
    shutil.copytree("teacher", "unfinished", ignore=shutil.ignore_patterns("summary.json"))
    cases = [
        ("fewer", [], "has 'blue', which the data lacks"),
        ("other", [], "'blues' is not a class of the teacher"),
        ("photos", ["--task", "multi-label"], "is for single-label, but the data is for multi-label"),
        ("photos", ["--teacher", "unfinished"], "has not finished"),
        ("photos", ["--linear-probe"], "cannot be combined with linear-probe"),
        ("photos", ["--pipeline-stages", 2], "cannot be combined with pipeline-stages"),
        ("photos", ["--unlabelled", "missing"], "is not a folder with images"),
        ("photos", ["--unlabelled", "photos"], "no image of"),
        ("photos", ["--unlabelled", "bad"], "a.png is not an image"),
        ("photos", ["--unlabelled", "bad", "--skip-unreadable"], "they cannot be read"),
    ]
    for data, flags, message in cases:
        assert distil("run", *flags, data=data) == 2
        assert message in capsys.readouterr().err
        assert not Path("run").exists()
    assert train("photos", "--unlabelled", "more") == 2
    assert "add --teacher" in capsys.readouterr().err


def test_the_default_student_is_a_pretrained_resnet_that_fits_images_as_its_teacher_does():
    write_photos(Path("large"), 1, (80, 80))
    card = {"input_shape": [154, 308, 3], "resize_mode": "squash", "centre_crop": 1}
    options = {"dataset-path": "large", "teacher": "teacher"}
    with mock.patch("treadle.vision.options.defaults.read_card", return_value=card):
        name, recipe = dry_run_recipe(options, lambda: "32.32", None)
    assert (name, recipe.weights.partition("@")[0]) == ("distil", "timm/resnet18.a1_in1k")
    assert (recipe.resize_mode, recipe.aspect_ratio, recipe.linear_probe) == ("squash", 2, False)
    name, recipe = dry_run_recipe(options | {"model-name": "small_cnn"}, lambda: "32.32", None)
    assert (name, recipe.weights) == ("photos", None)


def test_a_time_limit_counts_the_teachers_time_for_new_views_only(monkeypatch):
    measure = finalize._time_updates

    def slow_teacher(job, seconds):
        assert min(measure(job, 0)) > 0
        return finalize._UpdateSeconds(training=0, teacher=400, set_up=100)

    monkeypatch.setattr(finalize, "_time_updates", slow_teacher)
    flags = ["--teacher", "teacher", *NETWORK, "--batch-size", 8, "--weight-updates-per-epoch", 2]
    assert train("photos", *flags, "--time-limit", "2000s", "--run-dir", "run") == 0
    # 93% of the limit, less the set-up, pays for four updates' views, and each serves three updates.
    assert yaml.safe_load(Path("run/config.yaml").read_text())["num-epochs"] == 6


@pytest.mark.long
def test_two_processes_and_a_compiled_step_give_the_weights_of_one_process():
    flags = ["--unlabelled", "more", "--optimizer", "sgd"]
    assert distil("one", *flags) == 0
    assert distil("compiled", *flags, "--compile", "on") == 0
    assert summary("compiled")["compiled"]
    assert_same_weights("compiled", "one", 1e-5)
    command = [sys.executable, "-m", "treadle", "train", "photos", "--teacher", "teacher", *STUDENT, *flags]
    trusting = {**os.environ, "XDG_CACHE_HOME": str(Path("home").absolute())}
    shutil.copytree("cache", "home/treadle")
    for shard in ("none", "weights"):
        layout = ["--processes", "2", "--shard", shard, "--run-dir", shard]
        subprocess.run([*map(str, command), *layout], check=True, env=trusting)
        assert_same_weights(shard, "one", 1e-5)
