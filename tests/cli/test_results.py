"""`predict`, `evaluate` and report.html on a finished run."""

import csv
import html
import io
import json
import re
from pathlib import Path

import keras
import numpy as np
import pytest
from PIL import Image

from tests.cli.commands import metrics, predictions, printed, probabilities, summary, train, treadle
from tests.datasets import write_folders

pytestmark = pytest.mark.usefixtures("in_scratch_folder")

CLASSES = ["<script>alert(1)<", "=1+1", "a", "b", "c", "d\x1b[2J", "猫"]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A run that has learnt little. One class is missing from its validation set."""
    root = tmp_path_factory.mktemp("results")
    counts = {f"train/{name}": 4 for name in CLASSES} | {f"val/{name}": 3 for name in CLASSES if name != "a"}
    flags = ["--model-name", "toy_model_bn", "--epochs", 3, "--batch-size", 7, "--precision", "32.32", "--lr", 0.004]
    data = write_folders(root / "data", counts, mode="RGB")
    assert train(*flags, "--dataset-path", data, "--run-dir", root / "run", "--validation-micro-batch-size", 1) == 0
    return root


def keras_predictions(root, name="model.keras"):
    paths = sorted(root.glob("data/val/*/*"))
    pixels = np.array([np.asarray(Image.open(path)) for path in paths])
    labels = np.array([CLASSES.index(path.parent.name) for path in paths])
    return paths, labels, keras.saving.load_model(root / "run" / name).predict(pixels, verbose=0)


def test_predictions_match_plain_keras_in_every_format(root):
    (paths, _, expected), argv = keras_predictions(root), [root / "run", root / "data/val"]
    rows = predictions(*argv)
    assert [row["path"] for row in rows] == list(map(str, paths))
    assert [row["label"] for row in rows] == [CLASSES[n] for n in expected.argmax(1)]
    np.testing.assert_allclose([[row["probabilities"][name] for name in CLASSES] for row in rows], expected, atol=1e-6)
    _, *cells = csv.reader(io.StringIO(printed("predict", *argv, "--format", "csv")))
    np.testing.assert_allclose(np.array(cells)[:, 3:-2].astype(float), expected, atol=1e-6)
    table = printed("predict", *argv)
    assert [line.removesuffix("unfamiliar").split()[-1] for line in table.splitlines()[1:]] == [
        f"{p:.1%}" for p in expected.max(1)
    ]
    assert "\x1b" not in table
    np.testing.assert_allclose(probabilities(*argv, "--best"), keras_predictions(root, "best.keras")[2], atol=1e-6)


def test_csv_cells_are_escaped_against_spreadsheet_formulas(root, capsys):
    from treadle.cli.prediction_formats import Printer, Row
    from treadle.vision.inference.predictor import Answer, Predictor

    card = Predictor(root / "run/model.keras", trust=False).card.model_copy(update={"class_names": ("=1+1", "-1")})
    Printer(card).print("csv", [Row("=a.png", Answer([0.9, 0.1])), Row("@b.png", Answer([0.1, 0.9]))], [])
    _, *rows = csv.reader(io.StringIO(capsys.readouterr().out))
    assert [row[:2] for row in rows] == [["./=a.png", "'=1+1"], ["./@b.png", "-1"]]


def test_scores_match_those_computed_from_keras_predictions(root):
    _, labels, output = keras_predictions(root)
    result = json.loads(printed("evaluate", root / "run", "--format", "json"))
    expected = {
        "validation_samples": 18,
        "validation_accuracy": (output.argmax(1) == labels).mean(),
        "validation_baseline_accuracy": 3 / 18,
        "validation_loss": -np.log(output[np.arange(18), labels]).mean(),
    }
    assert result["validation_top5_accuracy"] is None
    for found in (result, summary(root / "run"), metrics(root / "run")[-1]):
        assert {key: found[key] for key in expected} == pytest.approx(expected)
    by_class = [(output.argmax(1)[labels == n] == n).mean() if n != 2 else None for n in range(7)]
    assert [row["accuracy"] for row in result["by_class"]] == by_class


def test_evaluate_gives_a_row_for_each_image_and_names_the_set(root):
    paths, labels, output = keras_predictions(root)
    rows = list(csv.DictReader(io.StringIO(printed("evaluate", root / "run", "--format", "csv"))))
    assert [(row["path"], row["label"].lstrip("'"), row["prediction"].lstrip("'")) for row in rows] == [
        (str(path), path.parent.name, CLASSES[guess]) for path, guess in zip(paths, output.argmax(1), strict=True)
    ]
    np.testing.assert_allclose([float(row["loss"]) for row in rows], -np.log(output[np.arange(18), labels]), atol=1e-5)
    for text in (printed("evaluate", root / "run"), (root / "run/report.html").read_text()):
        assert "18 images of val/" in text
        assert "95% interval" in text
        assert "top-5" not in text.lower()
    assert "'=1+1" in (root / "run/split.csv").read_text()


def test_other_images_are_scored_by_the_names_of_their_classes(root, capsys):
    Path("new").mkdir()
    Path("new/B").symlink_to(root / "data/val/b")
    own = json.loads(printed("evaluate", root / "run", "--format", "json"))["by_class"][3]
    other = printed(
        "evaluate", root / "run/model.keras", "--dataset-path", "new", "--format", "json", "--report", "r.html"
    )
    row = json.loads(other)["by_class"][3]  # Its precision also depends on the other classes' images.
    assert row | {"precision": own["precision"], "f1": own["f1"]} == own
    assert "Confusion matrix" in Path("r.html").read_text()
    Path("new/B").rename("new/zebra")
    assert treadle("evaluate", root / "run", "--dataset-path", "new") == 2
    assert "'zebra' is not a class of the model" in capsys.readouterr().err


def test_the_report_is_self_contained_with_the_confusion_matrix_and_sorted_mistakes(root):
    (paths, labels, output), page = keras_predictions(root), (root / "run/report.html").read_text()
    assert "<script" not in page
    assert all(link.startswith("data:image/") for link in re.findall(r'(?:src|href)="(.*?)"', page))
    assert page.count("<polyline") == 5
    confusion = np.zeros((7, 7), int)
    np.add.at(confusion, (labels, output.argmax(1)), 1)
    assert [int(count or 0) for count in re.findall(r'<td style=".*?">(\d*)<', page)] == confusion.ravel().tolist()
    wrong = sorted(np.flatnonzero(output.argmax(1) != labels), key=lambda n: output[n, labels[n]])
    page = page.partition("Problems in the data")[0]
    assert [html.unescape(name) for name in re.findall('<figure title="(.*?png)"', page)] == [
        str(paths[n]) for n in wrong
    ]


def test_an_unreadable_image_stops_prediction_or_is_counted(root, capsys):
    Path("bad.jpg").write_text("not an image")
    argv = [root / "run", "bad.jpg", root / "data/val/b"]
    assert treadle("predict", *argv) == 2
    assert "bad.jpg is not an image" in capsys.readouterr().err
    assert len(predictions(*argv, "--skip-unreadable")) == 3
    assert "skipped: 1" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        ("predict absent .", "absent does not exist"),
        ("predict . .", "is not a run directory"),
        ("predict RUN .", "has no images"),
        ("predict RUN/config.yaml RUN/config.yaml", "is not a safetensors file"),
        ("predict RUN . --formt csv", "did you mean --format?"),
        ("export RUN --to model.pt", "not the name of a .onnx file"),
    ],
)
def test_bad_input_gets_one_line(argv, cause, root, capsys):
    assert treadle(*argv.replace("RUN", str(root / "run")).split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
