"""Run directories of each released format still open, and resume to the weights that they ended with.

Each was written by `treadle train --config config.yaml`, with its report removed. Those that hold images out were
trained on the folder `photos`, which has since moved here. `format-2-calibrated` was trained on other images, and has
its own export and its predictions for `photos`.
"""

import csv
import io
import json
import re
import shutil
from contextlib import redirect_stdout
from pathlib import Path

import pytest
import torch

from tests.cli.commands import metrics, predictions, printed, summary, train, treadle
from treadle.engine import checkpoint

HERE = Path(__file__).parent
RESUMABLE = ["format-1", "format-1-held-out", "format-2"]


@pytest.fixture
def stored(name):
    return HERE / name


@pytest.fixture
def data(name, tmp_path):
    """The flags that say where the run's images are."""
    return [] if name == "format-1" else ["--dataset-path", shutil.copytree(HERE / "photos", tmp_path / "photos")]


@pytest.fixture
def run(stored, tmp_path, own_cache):
    return shutil.copytree(stored, tmp_path / "run")


def unfinish(run):
    shutil.rmtree(last := max((run / "checkpoints").iterdir()))
    for name in ("summary.json", "model.keras"):
        (run / name).unlink()
    return last


@pytest.mark.parametrize("name", [*RESUMABLE, "format-2-phases"])
def test_a_stored_model_reproduces_the_scores_in_its_summary(run, data):
    scores = json.loads(printed("evaluate", run, *data, "--format", "json"))
    assert scores["validation_samples"] == summary(run)["validation_samples"]
    assert scores["validation_accuracy"] == pytest.approx(summary(run)["validation_accuracy"], abs=0.0011)
    assert scores["validation_loss"] == pytest.approx(summary(run)["validation_loss"], abs=1e-4)


@pytest.mark.parametrize("file", ["model.safetensors", "exported.onnx"])
def test_a_stored_model_repeats_its_calibrated_probabilities_and_unfamiliarity(file):
    run = HERE / "format-2-calibrated"
    expected = csv.DictReader((run / "predictions.csv").read_text().splitlines())
    for found, row in zip(predictions(run / file, HERE / "photos"), expected, strict=True):
        assert found["probabilities"]["red"] == pytest.approx(float(row["p(red)"]), abs=1e-3)
        assert found["unfamiliarity"] == pytest.approx(float(row["unfamiliarity"]), rel=0.02)


@pytest.mark.parametrize("name", RESUMABLE)
def test_a_stored_run_resumes_to_the_weights_that_it_ended_with(run, stored, data):
    for _ in range(2):  # The second time, a run of format 1 has been migrated.
        last = unfinish(run)
        assert train("--resume", run, *data) == 0
    assert summary(run)["validation_loss"] == pytest.approx(summary(stored)["validation_loss"], abs=1e-6)
    found, expected = (checkpoint.read(folder / "checkpoints" / last.name)["model"] for folder in (run, stored))
    torch.testing.assert_close(found, expected, atol=1e-9, rtol=0)
    assert metrics(run)[0] == metrics(stored)[0]  # With its timings, so the run did not start over.


@pytest.mark.parametrize("name", ["format-1-held-out", "format-2"])
def test_a_new_run_inherits_a_stored_split(run, data, tmp_path):
    flags = "--weights", run, "--training", "false", "--seed", 5, "--precision", "64.64", "--run-dir", tmp_path / "new"
    assert train(*data, *flags) == 0
    assert summary(tmp_path / "new")["validation_loss"] == pytest.approx(summary(run)["validation_loss"], abs=1e-5)


@pytest.mark.parametrize("name", ["format-1-held-out"])
@pytest.mark.parametrize("change", ["rename", "delete"])
def test_format_1_scores_nothing_if_its_split_cannot_be_rebuilt(change, run, data, tmp_path):
    config = run / "config.yaml"
    config.write_text(re.sub("dataset-path: .*", f"dataset-path: {data[1]}", config.read_text()))
    first = data[1] / "a/000.png"
    first.rename(first.with_stem("last") if change == "rename" else tmp_path / "gone.png")
    assert treadle("evaluate", run) == 2
    assert train(*data, "--weights", run, "--epochs", 1, "--run-dir", tmp_path / "new") == 0
    assert summary(tmp_path / "new")["validation_samples"] == 0
    unfinish(run)
    assert train("--resume", run) == 2


@pytest.mark.parametrize("name", ["format-1-held-out"])
def test_format_1_ignores_a_csv_split_column_in_export_evaluate_and_resume(run, data, tmp_path):
    paths = sorted(data[1].glob("*/*"))
    rows = [f"{path},{path.parent.name},{number % 4 == 0}\n" for number, path in enumerate(paths)]
    (table := tmp_path / "labels.csv").write_text("".join(["path,label,is_valid\n", *rows]))
    config, held = run / "config.yaml", printed("evaluate", run, *data, "--format", "csv")
    config.write_text(re.sub("dataset-path: .*", f"dataset-path: {table}", config.read_text()))
    assert treadle("export", run, "--to", tmp_path / "shipped.onnx") == 0
    assert json.loads(printed("evaluate", tmp_path / "shipped.onnx", *data, "--format", "json"))["left_out"] == 12
    with redirect_stdout(io.StringIO()) as output:
        assert treadle("evaluate", run, "--format", "csv") in (0, 2)
    assert all(line.split(",")[0] in held for line in output.getvalue().splitlines())
    loss = summary(run)["validation_loss"]
    for _ in range(2):
        unfinish(run)
        assert train("--resume", run) == 0
    assert summary(run)["validation_loss"] == pytest.approx(loss, abs=1e-6)


@pytest.mark.parametrize("name", ["format-1-held-out"])
def test_format_1_is_not_scored_on_training_images_that_have_moved_to_val(run, data):
    for name in "ab":
        (data[1] / "val" / name).mkdir(parents=True)
        for path in sorted((data[1] / name).iterdir())[:4]:
            path.rename(data[1] / "val" / name / path.name)
    config = run / "config.yaml"
    config.write_text(re.sub("dataset-path: .*", f"dataset-path: {data[1]}", config.read_text()))
    assert treadle("evaluate", run) == 2
