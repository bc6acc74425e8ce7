"""Every kind of model (built-in, file, function, earlier run) trains, predicts and exports."""

import json
import shutil
import warnings
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import onnxruntime
import pytest
import safetensors.torch
import torch
from onnx import TensorProto, helper
from PIL import Image

from tests.cli import models
from tests.cli.commands import probabilities, summary, train, treadle, weights
from tests.datasets import write_folders
from treadle.vision.job import make_job
from treadle.vision.networks import loading

MEAN, STD = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
SHORT = ["--dataset-path", "data", "--epochs", 2, "--batch-size", 4, "--precision", "32.32", "--run-dir", "run"]


@pytest.fixture(autouse=True)
def images(in_scratch_folder):
    write_folders(Path("data"), {"ant": 5, "bee": 5, "cat": 5}, mode="RGB")
    return np.array([np.asarray(Image.open(path)) for path in sorted(Path("data").glob("*/*"))], np.float32)


def normalised(images):
    return ((torch.tensor(images) / 255 - MEAN) / STD).permute(0, 3, 1, 2)


def check_export(images, expected):
    assert treadle("export", "run", "--to", "out/shipped.onnx") == 0
    session = onnxruntime.InferenceSession("out/shipped.onnx")
    assert json.loads(session.get_modelmeta().custom_metadata_map["class_names"]) == ["ant", "bee", "cat"]
    for count in (1, 15):
        np.testing.assert_allclose(session.run(None, {"images": images[:count]})[0], expected[:count], atol=1e-5)
    np.testing.assert_allclose(probabilities("out/shipped.onnx", "data"), expected, atol=1e-5)
    assert str(Path(torch.__file__).parent).encode() not in Path("out/shipped.onnx").read_bytes()


@pytest.mark.parametrize("name", ["timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k"])
def test_pretrained_logits_match_plain_pytorch(name):
    from huggingface_hub import hf_hub_download

    try:
        tensors = safetensors.torch.load_file(hf_hub_download(name, "model.safetensors"))
    except OSError:
        pytest.skip("the Hugging Face Hub cannot be reached")
    options = {"weights": name, "synthetic-data": "host", "dataset": "imagenet"}
    network, pixels = loading.build(make_job(options, lambda: "32.32")), 255 * torch.rand(1, 224, 224, 3)
    assert (network.card.interpolation, network.card.centre_crop) == ("bicubic", 0.95)
    with torch.no_grad():
        expected = models.resnet_logits(tensors, normalised(pixels.numpy()))
        torch.testing.assert_close(network.logits(pixels), expected, rtol=0, atol=1e-4)


def test_a_keras_file_gets_a_new_head_and_its_frozen_backbone_does_not_change(images):
    (model := models.small_keras()).save("mine.keras")
    assert train(*SHORT, "--model-name", "mine.keras", "--freeze-backbone") == 0
    trained = keras.saving.load_model("run/model.keras")
    np.testing.assert_equal(trained.get_weights()[:-2], model.get_weights()[:-2])
    assert np.abs(trained.get_weights()[-1]).max() > 0
    expected = trained.predict(images, verbose=0)
    np.testing.assert_allclose(probabilities("run", "data"), expected, atol=1e-5)
    check_export(images, expected)

    assert train(*SHORT, "--weights", "run", "--run-dir", "thawed") == 0
    assert not np.array_equal(weights("thawed")[0], model.get_weights()[0])


def test_a_keras_file_that_would_run_code_is_refused(capsys):
    keras.Sequential([keras.Input((28, 28, 3)), keras.layers.Lambda(lambda x: x)]).save("mine.keras")
    assert train(*SHORT, "--model-name", "mine.keras") == 2
    assert "mine.keras cannot be used" in capsys.readouterr().err


@pytest.mark.parametrize("function", ["small_keras", "Subclassed"])
def test_a_function_may_return_a_keras_model(function, images):
    assert train(*SHORT, "--model-name", f"tests.cli.models:{function}") == 0
    expected = keras.saving.load_model("run/model.keras", {"Subclassed": models.Subclassed}).predict(images, verbose=0)
    np.testing.assert_allclose(probabilities("run", "data"), expected, atol=1e-5)


def test_a_function_may_return_a_torch_module(images, own_cache, capsys):
    start = models.small_torch(6).state_dict()
    safetensors.torch.save_file(start, "start.safetensors")
    shutil.copy(models.__file__, "mine.py")
    origin = ["--model-name", "mine:small_torch", "--model-args", "{width: 6}", "--weights", "start.safetensors"]
    assert train(*SHORT, *origin, "--freeze-backbone") == 0
    module, saved = models.small_torch(6).eval(), safetensors.torch.load_file("run/model.safetensors")
    assert all(torch.equal(saved[name], start[name]) for name in start if not name.startswith("5."))
    module[5] = torch.nn.Linear(24, 3)
    module.load_state_dict(saved)
    expected = module(normalised(images)).softmax(1).detach().numpy()
    check_export(images, expected)
    assert train(*SHORT, "--weights", "run", "--run-dir", "again", "--training", "no") == 0
    np.testing.assert_allclose(probabilities("again", "data"), expected, atol=1e-5)

    shutil.rmtree(own_cache)
    assert treadle("predict", "run", "data") == 2
    assert "--trust-code" in capsys.readouterr().err
    np.testing.assert_allclose(probabilities("run", "data", "--trust-code"), expected, atol=1e-5)


@pytest.mark.parametrize("classes", [3, 7])
def test_an_onnx_classifier_with_a_fixed_batch_trains_and_exports_with_a_dynamic_one(classes, images):
    module = torch.nn.Sequential(
        *models.small_torch()[:3], models.Flat(), torch.nn.Linear(676, classes), torch.nn.Softmax(1)
    )
    with warnings.catch_warnings(action="ignore"):
        names = {"input_names": ["images"], "output_names": ["logits"]}
        torch.onnx.export(module.eval(), normalised(images[:1]), "mine.onnx", dynamo=False, **names)
    assert train(*SHORT, "--model-name", "mine.onnx", "--training", "no", "--run-dir", "before") == 0
    before = probabilities("before", "data")
    if classes == 3:
        np.testing.assert_allclose(before, module(normalised(images)).detach(), atol=1e-5)
    assert train(*SHORT, "--model-name", "mine.onnx") == 0
    assert summary("run")["validation_loss"] < summary("before")["validation_loss"]
    session = onnxruntime.InferenceSession("run/model.onnx")
    expected = np.concatenate([session.run(None, {"images": image[None]})[0] for image in images])
    np.testing.assert_allclose(probabilities("run", "data"), expected, atol=1e-5)
    check_export(images, expected)
    assert train(*SHORT, "--weights", "run", "--run-dir", "again", "--training", "no") == 0
    np.testing.assert_allclose(probabilities("again", "data"), expected, atol=1e-5)
    assert train(*SHORT, "--model-name", "mine.onnx", "--pipeline-stages", 2, "--run-dir", "split") == 0
    np.testing.assert_allclose(probabilities("split", "data"), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("operator", "domain", "cause"),
    [("Gelu", "com.microsoft", "output is off by"), ("Unheard", "com.microsoft", "ONNX Runtime cannot load it")],
)
def test_a_wrong_graph_is_not_exported_even_with_an_operator_that_treadle_lacks(operator, domain, cause, capsys):
    node = helper.make_node(operator, ["means"], ["probabilities"], domain=domain)
    nodes = [helper.make_node("ReduceMean", ["images"], ["means"], axes=[1, 2], keepdims=0), node]
    shapes = {"images": ["batch", 28, 28, 3], "probabilities": ["batch", 3]}
    values = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)] for name, shape in shapes.items()]
    opsets = [helper.make_opsetid("", 13), helper.make_opsetid(domain, 1)]
    graph = helper.make_model(helper.make_graph(nodes, "wrong", *values), opset_imports=opsets, ir_version=8)
    # Too few images for an `unfamiliarity` output, which this graph has no head for.
    assert train(*SHORT, "--model-name", "toy_model", "--max-images", 6) == 0
    with mock.patch("treadle.vision.networks.onnx_export.to_onnx", return_value=graph):
        assert treadle("export", "run", "--to", "shipped.onnx") == 2
    assert cause in capsys.readouterr().err
    assert not Path("shipped.onnx").exists()


def test_an_earlier_run_keeps_its_head_for_the_same_classes_only():
    assert train(*SHORT, "--model-name", "small_cnn", "--standardise-images") == 0
    again = [*SHORT, "--weights", "run", "--training", "no"]
    assert train(*again, "--run-dir", "same", "--image-size", 12, "--precision", "64.64") == 0
    np.testing.assert_equal(weights("same"), weights("run"))
    Path("data/cat").rename("data/dog")
    assert train(*again, "--run-dir", "other") == 0
    np.testing.assert_equal(weights("other")[:-2], weights("run")[:-2])
    assert not np.array_equal(weights("other")[-2], weights("run")[-2])
