import csv
import json
import shutil
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from tests.audit.pictures import write_copy, write_pictures
from tests.cli.commands import printed, summary, treadle
from treadle.vision.audit import auditing, label_noise, pictures
from treadle.vision.audit.class_similarity import ClassSimilarity
from treadle.vision.audit.findings import Pool
from treadle.vision.audit.out_of_fold import Judge
from treadle.vision.data.dataset import Dataset, ImageSet
from treadle.vision.data.similarity import near_copies
from treadle.vision.scoring.single_label import SingleLabel
from treadle.vision.transfer.features import FeatureExtractor

HOSTILE = "=<img src=x onerror=alert(1)>"


def findings(*argv):
    return [json.loads(line) for line in printed("audit", *argv, "--format", "jsonl").splitlines()]


def elements(page):
    found, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: found.append((tag, dict(attributes)))
    parser.feed(Path(page).read_text(encoding="utf-8"))
    return found


def pool_of(task, labels, width):
    images = ImageSet(np.zeros((len(labels), 1, 1, 1), np.uint8), labels, None, np.arange(len(labels), dtype=np.uint64))
    return Pool.of(Dataset("", tuple("abcd"[:width]), images, None, task=task))


@pytest.mark.long
def test_an_audit_finds_each_problem_and_a_run_takes_its_corrections(tmp_path, backbone, monkeypatch):
    train = write_pictures(tmp_path / "data/train", 14, ("blue", "green", HOSTILE))
    val = write_pictures(tmp_path / "data/val", 3, ("blue", "green", HOSTILE), seed=1)
    (train / HOSTILE / "000.png").rename(train / "blue" / '"><script>.png')
    write_copy(train / "green/001.png", train / "green/copy.jpg")
    write_copy(train / "green/002.png", val / "green/leak.jpg")
    shutil.copy(train / "blue/003.png", train / "green/same.png")
    Image.new("RGB", (80, 80), "white").save(train / "green/white.png")
    (train / "blue/broken.png").write_bytes((train / "blue/004.png").read_bytes()[:500])
    before = {path: path.read_bytes() for path in train.parent.rglob("*") if path.is_file()}

    found = findings("data", "--weights", backbone, "--report", "audit.html")
    assert [x["score"] for x in found] == sorted((x["score"] for x in found), reverse=True)
    assert {
        (x["problem"], x["path"], x.get("other") or x.get("suggestion")) for x in found if x["problem"] != "outlier"
    } == {
        ("label", 'train/blue/"><script>.png', HOSTILE),
        ("label", "train/green/same.png", "blue"),
        ("conflict", "train/green/same.png", "train/blue/003.png"),
        ("conflict", "train/blue/003.png", "train/green/same.png"),
        ("duplicate", "train/green/copy.jpg", "train/green/001.png"),
        ("leak", "val/green/leak.jpg", "train/green/002.png"),
        ("blank", "train/green/white.png", None),
        ("unreadable", "train/blue/broken.png", None),
    }
    compute = FeatureExtractor._batch_features
    monkeypatch.setattr(FeatureExtractor, "_batch_features", None)  # The cache has every feature.
    assert "train/green/copy.jpg" in printed("audit", "data", "--weights", backbone)
    Path("audit.csv").write_text(text := printed("audit", "data", "--weights", backbone, "--format", "csv"))
    assert not any(cell.startswith("=") for row in csv.reader(text.splitlines()) for cell in row)

    flags = "--weights", backbone, "--freeze-backbone"
    assert "identical images" in printed("train", "data", *flags, "--skip-unreadable", "--run-dir", "plain")
    for page in ("audit.html", "plain/report.html"):
        tags = elements(page)
        assert {"label", "conflict", "leak", "duplicate", "blank", "unreadable"} <= {x.get("id") for _, x in tags}
        assert 'train/blue/"><script>.png' in {x.get("alt") for _, x in tags}
        assert all(tag != "script" and x.get("src", "data:").startswith("data:") for tag, x in tags)
    monkeypatch.setattr(FeatureExtractor, "_batch_features", compute)  # New labels may favour another resize mode.
    output = printed("train", "data", *flags, "--corrections", "audit.csv", "--run-dir", "run")
    assert "2 labels changed by auto" in output
    assert "identical images" not in output
    assert Path("run/corrections.csv").read_text() == text
    assert {path: path.read_bytes() for path in train.parent.rglob("*") if path.is_file()} == before


@pytest.mark.long
def test_cross_validation_scores_against_accepted_labels_only_and_needs_the_file_once(photos, backbone):
    for index in range(3):
        (photos / f"red/00{index}.png").rename(photos / f"blue/x{index}.png")
    rows = [f"blue/x{index}.png,red,{action}" for index, action in enumerate(["auto", "relabel", "drop"])]
    Path("fixes.csv").write_text("\n".join(["path,suggestion,action", *rows]))
    printed("train", photos, "--weights", backbone, "--epochs", 1, "--corrections", "fixes.csv", "--run-dir", "run")
    Path("fixes.csv").unlink()
    expected = summary("run")
    assert (expected["cross_validation_samples"], expected["cross_validation_accuracy"]) == (35, pytest.approx(34 / 35))
    assert (
        json.loads(printed("evaluate", "run", "--format", "json"))["validation_accuracy"]
        == expected["validation_accuracy"]
    )
    Path("run/summary.json").unlink()
    assert treadle("train", "--resume", "run") == 0
    assert summary("run")["cross_validation_loss"] == expected["cross_validation_loss"]


@pytest.mark.parametrize("layout", ["loose", "one class", "two images", "unreadable class"])
def test_data_that_cannot_be_trained_on_is_audited(tmp_path, backbone, layout):
    root = write_pictures(tmp_path / "data", 1, ("a",) if layout in ("loose", "one class") else ("a", "b"))
    write_copy(root / "a/000.png", root / "a/copy.jpg")
    if layout == "unreadable class":
        (root / "b/000.png").write_text("")
    found = findings(root / "a" if layout == "loose" else root, "--weights", backbone, "--report", "audit.html")
    assert [x["problem"] for x in found] == ["unreadable"] * (layout == "unreadable class") + ["duplicate"]


@pytest.mark.parametrize("task", ["single-label", "multi-label", "regression"])
def test_planted_errors_come_first_and_are_mended(task):
    generator, wrong = np.random.default_rng(0), np.arange(20)
    if task == "single-label":
        truth = generator.integers(0, 4, 400)
        outputs, labels = 5 * np.eye(4)[truth] + generator.normal(size=(400, 4)), truth.copy()
        labels[wrong] = (truth[wrong] + 1) % 4
    elif task == "multi-label":
        truth = generator.integers(0, 2, (400, 4), np.uint8)
        outputs, labels = 8.0 * truth - 4 + generator.normal(size=(400, 4)), truth.copy()
        labels[wrong, wrong % 4] ^= 1
    else:
        truth = generator.integers(0, 10, (400, 4)).astype(float)
        outputs, labels = truth + generator.normal(0, 0.15, (400, 4)), truth.copy()
        labels[wrong, 1] = (truth[wrong, 1] + 5) % 10
    data = pool_of(task, labels, 4).data
    found, clean = (
        [x for x in label_noise.fit(data, outputs, each).findings(outputs, each, np.arange(400)) if x.score > 0.5]
        for each in (labels, truth)
    )
    assert [x.row for x in found] == wrong.tolist()
    assert {x.action for x in found} == {"keep" if task == "regression" else "auto"}
    assert np.array_equal([x.suggestion for x in found], truth[wrong])
    assert not clean


@pytest.mark.parametrize("task", ["single-label", "multi-label", "regression"])
def test_right_labels_that_the_model_cannot_foresee_are_seldom_auto(task):
    generator = np.random.default_rng(0)
    outputs = 2 * generator.normal(size=(1000, 4))
    if task == "single-label":
        labels = (outputs + generator.gumbel(size=outputs.shape)).argmax(1)
    elif task == "multi-label":
        labels = (outputs + generator.logistic(size=outputs.shape) > 0).astype(np.uint8)
    else:  # Like prices, whose errors grow with them.
        outputs, labels = np.exp(outputs / 2), np.exp(outputs / 2 + generator.normal(0, 0.3, outputs.shape))
    noise = label_noise.fit(pool_of(task, labels, 4).data, outputs, labels)
    scores = [x.score for x in noise.findings(outputs, labels, np.arange(1000)) if x.action == "auto"]
    assert len(scores) <= 5
    assert min(scores, default=1) > 0.5


@pytest.mark.parametrize(
    ("task", "cells", "odd"),
    [("regression", ["0,0", "1,0", "2,0"], "20,0"), ("multi-label", ["0,0", "0,1", "1,1"], "1,0")],
)
def test_a_label_that_no_other_image_has_is_judged(photos, backbone, task, cells, odd):
    paths = [path.relative_to(photos).as_posix() for path in sorted(photos.glob("*/*"))]
    rows = [f"{path},{odd if path == 'red/003.png' else cells[index // 12]}" for index, path in enumerate(paths)]
    (photos / "list.csv").write_text("\n".join(["path,a,b", *rows]))
    found = findings(photos / "list.csv", "--weights", backbone, "--task", task, "--label-column", "a,b")
    assert next(x["path"] for x in found if x["problem"] == "label") == "red/003.png"


@pytest.mark.long
def test_an_onnx_file_is_refused_as_the_weights(photos, capsys):
    assert treadle("export", Path(__file__).parents[1] / "stored/format-2", "--to", "model.onnx") == 0
    assert treadle("audit", photos, "--weights", "model.onnx") == 2
    assert "model.onnx cannot be used for an audit" in capsys.readouterr().err


def test_a_class_that_the_model_has_not_learnt_is_not_relabelled_unasked():
    labels = np.array([0] * 50 + [1] * 50 + [2] * 3)
    outputs = 6 * np.eye(3)[labels % 2]
    found = label_noise.fit(pool_of("single-label", labels, 3).data, outputs, labels).findings(
        outputs, labels, np.arange(103)
    )
    assert [(x.row, x.action) for x in found] == [(100, "keep"), (101, "keep"), (102, "keep")]


def test_a_few_strangers_are_outliers_even_together():
    generator = np.random.default_rng(0)
    centres = generator.normal(size=(4, 64))
    features = centres[[*np.arange(200) % 3, 3, 3, 3]] + generator.normal(0, 0.4, (203, 64))
    found = pictures.outliers(pool_of("single-label", np.zeros(203, int), 1), pictures.directions(features))
    assert {x.row for x in sorted(found, key=lambda x: -x.score)[:3]} == {200, 201, 202}


def test_copies_and_groups_share_a_fold_across_sets(tmp_path):
    train, val = write_pictures(tmp_path / "data/train"), write_pictures(tmp_path / "data/val", seed=1)
    for index in range(6):
        write_copy(train / f"red/00{index}.png", val / f"red/10{index}.jpg")
    for options, picture in [
        ({}, lambda x: x.replace("val/red/1", "train/red/0")[:-4]),
        ({"group-pattern": r"\d+"}, lambda x: x[-6:-4]),
    ]:
        pool = auditing.read({"dataset-path": train.parent} | options)
        folds = Judge(pool.with_images(near_copies.with_keys(pool.data, pool.images)), None, 0).folds
        assert len({*zip(map(picture, pool.paths), folds, strict=True)}) == len({*map(picture, pool.paths)})
        assert len(set(folds)) == 10


def test_held_out_labels_do_not_change_what_a_model_trains_on():
    """The third cluster is class 0 in the training set, and class 1 in the larger test set."""
    clusters, labels = np.repeat([0, 1, 2, 2], [30, 30, 8, 60]), np.repeat([0, 1, 0, 1], [30, 30, 8, 60])
    features = torch.tensor(np.eye(8)[clusters] + np.random.default_rng(0).normal(0, 0.1, (128, 8))).float()
    whole, rows = pool_of("single-label", labels, 2), np.arange(128)
    pool = Pool.of(replace(whole.data, training=whole.images.select(rows < 68), test=whole.images.select(rows >= 68)))
    judge = Judge(pool, SingleLabel("ab"), 0)
    judge.fit(features[judge.sample], [8])
    assert [x.row for x in judge.findings(features, rows)] == [*range(68, 128)]


def test_class_similarity_ignores_the_images_own_fold():
    features, labels = np.float32([[1, 0], [1, 0], [0, 1], [0, 1]]), np.array([0, 1, 1, 1])
    similarity = ClassSimilarity(features, labels, np.array([0, 0, 1, 2]), 2)
    np.testing.assert_allclose(similarity(features[[0, 2]], np.array([0, 1])), [[0, -1], [-1, 0]], atol=1e-6)
