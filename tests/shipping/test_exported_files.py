"""Exported files, float and quantised, in `predict`, `evaluate` and `treadle.load`."""

import shutil
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.quantization import QuantType, quantize_dynamic
from PIL import Image

import treadle
from treadle.cli.main import main


def numbers(model, images):
    answers = treadle.load(model).predict(images)
    return np.array([[*(getattr(each, "probabilities", None) or each.values).values()] for each in answers])


@pytest.fixture(scope="module")
def images(root):
    return [root / f"data/{n}.png" for n in range(5)]


@pytest.fixture(scope="module")
def quantised(exported):
    quantize_dynamic(exported, path := exported.with_suffix(".own.onnx"), weight_type=QuantType.QUInt8)
    return path


def test_an_export_has_the_predictions_scores_and_features_of_its_run(run, exported, images, root):
    np.testing.assert_allclose(numbers(exported, images), numbers(run, images), atol=1e-5)
    original, shipped = treadle.load(run), treadle.load(exported)
    expected, found = original.evaluate(), shipped.evaluate(root / "data/labels.csv")
    del expected["by_class"], found["by_class"]
    assert found == pytest.approx(expected, abs=1e-4)
    np.testing.assert_allclose(shipped.embed(images), original.embed(images), atol=1e-5)


def test_a_copy_that_the_user_quantised_predicts_but_does_not_train(quantised, images, train, run):
    pixels = np.float32([Image.open(path) for path in images])
    expected = onnxruntime.InferenceSession(quantised).run(None, {"images": pixels})[0]
    np.testing.assert_allclose(numbers(quantised, images), expected, atol=1e-6)
    with pytest.raises(treadle.UnsupportedError, match="is quantised"):
        treadle.load(quantised).embed(images)
    with pytest.raises(treadle.UnsupportedError, match="is quantised"):
        train("refused", run.name, model_name=None, weights=str(quantised))


def test_an_export_is_a_start_for_training(run, exported, images, train):
    again = train(f"again-{run.name}", run.name, model_name=None, weights=str(exported), training=False)
    np.testing.assert_allclose(numbers(again, images), numbers(run, images), atol=1e-5)


def test_a_copy_of_a_runs_own_file_with_a_fixed_batch_predicts(train, images, tmp_path):
    model = onnx.load((run := train("single-label")) / "model.onnx")
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1
    onnx.save(model, tmp_path / "copy.onnx")
    np.testing.assert_allclose(numbers(tmp_path / "copy.onnx", images), numbers(run, images), atol=1e-5)


def test_a_foreign_or_damaged_file_gets_one_line(root, images, tmp_path, capsys):
    (tmp_path / "cut.onnx").write_bytes((root / "start.onnx").read_bytes()[:999])
    for path, cause in {root / "start.onnx": "not written by treadle", tmp_path / "cut.onnx": "is truncated"}.items():
        assert main(["predict", str(path), str(images[0])]) == 2
        (line,) = capsys.readouterr().err.splitlines()
        assert cause in line


@pytest.mark.long
def test_an_export_is_used_without_torch(train, root, tmp_path):
    run = shutil.copytree(train("single-label"), tmp_path / "run")
    treadle.load(run).export(run / "shipped.onnx")
    script = f"""
import sys, treadle
from treadle.cli.main import main
assert main(["predict", "run/shipped.onnx", "{root}/data/0.png"]) == 0
assert not sys.modules.keys() & {{"treadle.vision.job", "treadle.vision.options.recipe", "jinja2"}}, "slow imports"
assert main(["predict", "run/shipped.onnx", "{root}/data"]) == 0
assert main(["evaluate", "run/shipped.onnx", "--report", "report.html"]) == 0
assert treadle.load("run/shipped.onnx").evaluate()["validation_samples"]
assert not sys.modules.keys() & {{"torch", "keras", "onnx"}}
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
