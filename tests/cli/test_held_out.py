"""No image is scored by a model that trained on it, or on a copy, in its own run or an ancestor's."""

import csv
import io
import json
import random
import shlex
import shutil
import signal
from contextlib import redirect_stdout
from itertools import count
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from PIL import Image

from tests.cli.commands import BRIEF, metrics, printed, summary, train, treadle, weights
from tests.datasets import write_folders
from tests.transfer.backbones import save_backbone, write_photos
from treadle.vision.reporting.progress import Display
from treadle.vision.scoring.metrics import Metric
from treadle.vision.training.epochs import EpochLoop
from treadle.vision.transfer.phases import Phases

pytestmark = pytest.mark.usefixtures("in_scratch_folder")


def evaluated(*argv):
    return json.loads(printed("evaluate", *argv, "--format", "json"))


def split_table(run):
    with Path(run, "split.csv").open(newline="") as file:
        return {row["path"]: row["split"] for row in csv.DictReader(file)}


def image_id(path):
    """Read the ID stored in an image's first two pixels, which identifies it independently of treadle's digests."""
    with Image.open(path) as image:
        return image.getpixel((0, 0))[0] * 256 + image.getpixel((1, 0))[0]


class Photos:
    """A CSV dataset that is edited at random between runs."""

    EDITS = ("add", "delete", "rename", "relabel", "copy", "sort", "move", "restore")

    def __init__(self, seed):
        self.random, self.names, self.rows, self.deleted = random.Random(seed), count(), [], []
        (root := Path("data")).mkdir()
        self.root = root.absolute()
        for _ in range(20):
            self.add()

    def add(self):
        for label in "abc":
            number = next(self.names)
            pixels = np.random.default_rng(number).integers(0, 256, (32, 32, 3), np.uint8)
            pixels[0, :2, 0] = divmod(number, 256)
            Image.fromarray(pixels).save(self.root / f"{number}.png")
            self.rows.append([f"{number}.png", label])

    def delete(self):
        self.deleted += [self.rows.pop(self.random.randrange(len(self.rows))) for _ in range(3)]

    def restore(self):
        self.rows, self.deleted = self.deleted + self.rows, []

    def rename(self):
        for row in self.random.sample(self.rows, 9):
            row[0] = (self.root / row[0]).rename(self.root / f"{next(self.names)}.png").name

    def relabel(self):
        for row in self.random.sample(self.rows, 6):
            row[1] = self.random.choice("abc")

    def copy(self):
        for name, label in self.random.sample(self.rows, 6):
            self.rows.append([shutil.copy(self.root / name, self.root / f"{next(self.names)}.png").name, label])

    def sort(self):
        self.random.shuffle(self.rows)

    def move(self):
        self.root = self.root.rename(self.root.with_name(f"data-{next(self.names)}"))

    def edited(self, edits=EDITS):
        for edit in self.random.sample(edits, 3):
            getattr(self, edit)()
        (self.root / "labels.csv").write_text("path,label\n" + "".join(f"{a},{b}\n" for a, b in self.rows))
        return self.root


@pytest.mark.parametrize(
    ("has_probe", "seed"),
    [(False, 0), (True, 0), *(pytest.param(n % 2 == 1, n, marks=pytest.mark.long) for n in range(1, 13))],
)
def test_no_edit_of_the_dataset_gets_a_trained_image_scored(has_probe, seed, monkeypatch):
    photos, trained, checks = Photos(seed), set(), []

    def image_ids(images):
        return set(map(image_id, images.names()))

    def check(found):
        checks.append(len(found))
        assert not found & trained

    def check_against_ancestors(found):
        assert not found & earlier

    def record_tuned(phases, loop, mask, val_set):
        trained.update(image_ids(phases._job.data.training.select(mask)))

    def spy(owner, method, action):
        real = getattr(owner, method)
        monkeypatch.setattr(owner, method, lambda *given: (action(*given), real(*given))[1])

    spy(EpochLoop, "score", lambda _, inputs: check(image_ids(inputs.images)))
    spy(EpochLoop, "image_loaders", lambda _, images, __: trained.update(image_ids(images)))
    if has_probe:  # Each fold gets a new head, so only the backbone must not have seen an image.
        monkeypatch.setattr(Metric, "beats", lambda *_: True)
        spy(Phases, "_make_loaders", record_tuned)
        spy(Phases, "_score", lambda _, held: held and check_against_ancestors(image_ids(held.images)))
    model = ["--weights", save_backbone(Path("backbone").absolute())] if has_probe else BRIEF[:2]
    for generation in range(3):
        run, earlier = f"run-{generation}", set(trained)
        flags = [*model, *BRIEF[2:], "--seed", generation, "--run-dir", run]
        flags += [] if has_probe else ["--validation-split", photos.random.choice([0.1, 0.3])]
        with mock.patch.object(Display, "on_log", side_effect=lambda *_: signal.raise_signal(signal.SIGTERM)):
            assert train(photos.edited(), *flags) == 143
        assert train("--resume", run, "--dataset-path", photos.edited(("rename", "sort", "move"))) == 0
        for argv in ([run], [run, "--dataset-path", photos.edited()]):
            with redirect_stdout(io.StringIO()) as output:
                assert treadle("evaluate", *argv, "--format", "csv") in (0, 2)
            check({image_id(row["path"]) for row in csv.DictReader(io.StringIO(output.getvalue()))})
        model = ["--weights", photos.random.choice([run, shutil.copy(*Path(run).glob("model.*"), ".")])]
    assert sum(map(bool, checks)) >= 9


def test_later_runs_keep_the_split_even_for_images_that_were_missing_from_one():
    write_folders(Path("data"), {"a": 20, "b": 20})
    assert train("data", *BRIEF, "--validation-split", 0.3, "--run-dir", "first") == 0
    first = split_table("first")
    away = [next(path for path in first if first[path] == side) for side in ("train", "validation")]
    for number, path in enumerate(away):
        Path("data", path).rename(f"{number}.png")
    assert train("data", *BRIEF[2:], "--weights", "first", "--seed", 1, "--run-dir", "second") == 0
    for number, path in enumerate(away):
        Path(f"{number}.png").rename(Path("data", path))
    assert treadle("export", "second", "--to", "shipped.onnx") == 0
    shutil.rmtree("first")
    assert train("data", *BRIEF[2:], "--model-name", "shipped.onnx", "--seed", 2, "--run-dir", "third") == 0
    assert split_table("third") == first
    held = [*first.values()].count("validation")
    scores = evaluated("shipped.onnx", "--dataset-path", "data")
    assert (scores["validation_samples"], scores["left_out"]) == (held, 40 - held)
    assert evaluated("third", "--split", "train")["validation_samples"] == 40 - held


def test_copies_in_a_users_own_sets_are_left_out_and_the_test_set_is_scored_once():
    write_folders(Path("data"), {f"{part}/{name}": 8 for part in ("train", "val", "test") for name in "ab"})
    shutil.copy("data/train/a/000.png", "data/val/a/copy.png")
    shutil.copy("data/val/b/000.png", "data/test/b/copy.png")
    with mock.patch.object(EpochLoop, "score", autospec=True, side_effect=EpochLoop.score) as score:
        text = printed("train", "data", *BRIEF, "--precision", "32.32", "--run-dir", "run")
    assert [Path(call.args[1].images.name(0)).parts[-3] for call in score.call_args_list] == ["val", "val", "test"]
    assert split_table("run")["val/a/copy.png"] == "copy of a training image"
    assert split_table("run")["test/b/copy.png"] == "copy of a validation image"
    for line in ("train: 16 images of train/", "      8           8     8  a", "on 16 images of test/"):
        assert line in text
    for name, argv in {"validation": [], "test": ["--split", "test"]}.items():
        assert evaluated("run", *argv)[f"{name}_loss"] == pytest.approx(summary("run")[f"{name}_loss"])
    assert summary("run")["test_loss"] != summary("run")["validation_loss"]


@pytest.mark.parametrize("kind", ["epochs", "patience", "phases"])
def test_without_a_validation_set_the_test_set_is_reported_but_selects_nothing(kind):
    write_photos(Path("data/train"), 40, signal=25)
    write_photos(Path("data/test"), 8, signal=25, seed=1)
    flags = {
        "epochs": [*BRIEF, "--epochs", 3],
        "patience": [*BRIEF, "--epochs", 4, "--patience", 1],
        "phases": ["--weights", save_backbone(Path("backbone").absolute()), "--lr", 1e-3],
    }[kind]
    assert train("data", *flags, "--run-dir", "right") == 0
    for old, new in (("red", "x"), ("blue", "red"), ("green", "blue"), ("x", "green")):
        Path("data/test", old).rename(Path("data/test", new))
    assert train("data", *flags, "--run-dir", "wrong") == 0
    right, wrong = summary("right"), summary("wrong")
    assert (right["split"], right["validation_samples"], right["validation_loss"]) == ("test", 24, right["test_loss"])
    assert right["test_loss"] != wrong["test_loss"]
    assert (right["updates"], right["best_epoch"]) == (wrong["updates"], wrong["best_epoch"])
    assert printed("predict", "right", "data", "--best") == printed("predict", "wrong", "data", "--best")
    if kind == "epochs":
        np.testing.assert_equal(weights("wrong", "best.keras"), weights("wrong"))
        assert metrics("wrong")[-1]["validation_loss"] == wrong["test_loss"]


def test_folds_score_all_images_of_a_rare_class_even_with_a_validation_set():
    write_photos(Path("data/train"), 12, classes=["red", "green"])
    write_photos(Path("data/train"), 3, classes=["blue"])
    write_photos(Path("data/val"), 2, classes=["red", "green"], seed=1)
    backbone = save_backbone(Path("backbone").absolute())
    text = printed("train", "data", "--weights", backbone, "--folds", 3, "--run-dir", "run")
    assert "on 27 images of train/, by 3-fold cross-validation" in text
    assert (summary("run")["validation_samples"], summary("run")["cross_validation_samples"]) == (4, 27)
    assert '<td>blue</td><td class="number">3</td>' in Path("run/report.html").read_text()
    assert "Linear probe" in Path("run/report.html").read_text()


def test_a_run_with_nothing_to_hold_out_says_that_it_has_no_score():
    write_photos(Path("data"), 1)
    text = printed("train", "data", "--weights", save_backbone(Path("backbone").absolute()), "--run-dir", "run")
    assert "warning: no image could be held out" in text


def test_starting_weights_that_change_during_start_up_are_refused_until_a_resume(capsys):
    write_folders(Path("data"), {"a": 20, "b": 20})
    for seed in range(2):
        assert train("data", *BRIEF, "--seed", seed, "--run-dir", seed) == 0
    replace = mock.Mock(side_effect=lambda _: shutil.copy("1/model.keras", "0"))
    with mock.patch("treadle.vision.run_files.trackers.check_installed", replace):
        assert train("data", *BRIEF[2:], "--weights", "./0", "--run-dir", "run") == 2
    assert treadle(*shlex.split(capsys.readouterr().err.split("`")[1])[1:]) == 0
    assert split_table("run") == split_table("1") != split_table("0")


def test_a_run_from_a_probed_keras_model_is_still_cross_validated():
    write_folders(Path("data"), {"a": 8, "b": 8})
    probing = "--linear-probe", "--tune-depth", 0
    assert train("data", "--model-name", "toy_model_bn", *probing, "--run-dir", "first") == 0
    assert train("data", "--weights", "first", "--run-dir", "second") == 0
    assert (summary("second")["validation_samples"], summary("second")["folds"]) == (16, 5)


def test_another_runs_checkpoints_are_not_scored_on_their_training_images():
    write_folders(Path("data"), {"a": 20, "b": 20})
    flags = "--validation-split", 0.5, "--checkpoint-output-dir", "disk"
    assert train("data", *BRIEF, *flags, "--run-dir", "first") == 0
    flags = "--validation-split", 0.5, "--seed", 1, "--training", "false", "--checkpoint-input-dir", "disk"
    assert train("data", *BRIEF, *flags, "--run-dir", "second") == 0
    both = sum(side == split_table("second")[path] == "validation" for path, side in split_table("first").items())
    assert {scores["validation_samples"] for scores in summary("second")["checkpoints"].values()} == {both}
    assert both < summary("second")["validation_samples"]
