"""Users' own torch, Keras and ONNX models get the input that they expect, and keep their outputs when adapted."""

import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper

import treadle
from tests.cli.commands import printed, summary
from tests.transfer.backbones import write_photos

PIXELS = np.random.default_rng(0).integers(0, 256, (3, 32, 32, 3), np.uint8)
NORMALISED = np.float32((PIXELS / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225])
NO_UPDATES = {"epochs": 1, "lr": 0, "precision": "32.32", "run_dir": "run"}
"""With a learning rate of 0, the trained model can be compared with the original."""


@pytest.fixture
def data():
    return write_photos(Path("data"), 8, (32, 32), ["blue", "red"])


def predicted(model, pixels=PIXELS):
    return np.array([list(answer.probabilities.values()) for answer in model.predict(pixels)])


def two_classes(positive):
    return np.stack([1 - positive.ravel(), positive.ravel()], 1)


def module(layers, forward):
    """Write net.py, and return its `--model-name` and an instance of its module."""
    Path("net.py").write_text(
        "import torch\nfrom torch import nn\n"
        "class Net(nn.Module):\n"
        "    def __init__(self):\n"
        "        super().__init__()\n"
        f"        self.body, self.head = {layers}\n"
        "    def forward(self, x):\n"
        f"        return {forward}\n"
    )
    exec(Path("net.py").read_text(), names := {"__name__": "net"})
    torch.manual_seed(0)
    return "net.py:Net", names["Net"]().eval()


POOLED = "nn.Sequential(nn.Conv2d(3, 8, 3), nn.AdaptiveAvgPool2d(1))"


@pytest.mark.parametrize(
    ("layers", "forward", "given", "activation"),
    [
        ("nn.Conv2d(3, 4, 3, 4), nn.Linear(256, 2)", "self.head(self.body(x).view(len(x), -1))", NORMALISED, "softmax"),
        ("nn.Identity(), nn.Linear(3072, 2)", "self.head(x.view(x.size(0), -1))", NORMALISED, "softmax"),
        (f"{POOLED}, nn.Linear(8, 2)", "self.head(self.body(x).squeeze()).log_softmax(1)", NORMALISED, "softmax"),
        (f"{POOLED}, nn.Linear(8, 1)", "self.head(self.body(x).flatten(1)).sigmoid().squeeze()", NORMALISED, "binary"),
        (
            f"{POOLED}, nn.Sequential(nn.Linear(8, 2), nn.Sigmoid())",
            "self.head(self.body(x).flatten(1))",
            NORMALISED,
            "logit",
        ),
        (f"{POOLED}, nn.Linear(8, 2)", "self.head(self.body(x / 255).flatten(1))", PIXELS, "softmax"),
        (f"{POOLED}, nn.Linear(8, 2)", "self.head(self.body((x - 0.45) / 0.2).flatten(1))", PIXELS / 255, "softmax"),
    ],
)
def test_an_adapted_torch_module_gives_its_original_outputs(layers, forward, given, activation, data):
    name, original = module(layers, forward)
    model = treadle.train(data, model=name, **NO_UPDATES)
    output = original(torch.tensor(given).float().permute(0, 3, 1, 2).contiguous()).detach()
    expected = (
        two_classes(output.numpy())
        if activation == "binary"
        else (output.logit() if activation == "logit" else output).softmax(1)
    )
    np.testing.assert_allclose(predicted(model), expected, atol=1e-5)
    np.testing.assert_allclose(predicted(model, PIXELS[:1]), expected[:1], atol=1e-5)


@pytest.mark.long
@pytest.mark.parametrize("flatten", ["squeeze()", "view(len(x), -1)"])
def test_modules_that_use_squeeze_or_len_export_with_a_dynamic_batch(flatten, data):
    import onnxruntime

    name, _ = module(f"{POOLED}, nn.Linear(8, 1)", f"self.head(self.body(x).{flatten}).sigmoid()")
    model = treadle.train(data, model=name, **NO_UPDATES)
    session = onnxruntime.InferenceSession(model.export("model.onnx"))
    for pixels in (PIXELS, PIXELS[:1]):
        np.testing.assert_allclose(
            session.run(None, {"images": np.float32(pixels)})[0], predicted(model, pixels), atol=1e-5
        )


def test_a_sigmoid_does_not_bound_what_a_model_can_learn(data):
    name, _ = module(f"{POOLED}, nn.Linear(8, 1)", "self.head(self.body(x).flatten(1)).sigmoid()")
    model = treadle.train(data, model=name, epochs=10, batch_size=4, lr=0.1)
    assert model.predict(data / "red/000.png")[0].probabilities["red"] > 0.9


@pytest.mark.parametrize(
    ("body", "flags", "recipe"),
    [
        ("Net()", [], "small_colour"),
        ("torch.manual_seed(5) and Net()", [], "small_colour"),
        ("Net()", ["--freeze-backbone"], "transfer"),
        ("loaded(Net())", [], "transfer"),
        ("loaded(Net())", ["--weights", "none"], "small_colour"),
    ],
)
def test_only_a_pretrained_module_gets_the_transfer_recipe(body, flags, recipe, data):
    _, original = module(f"{POOLED}, nn.Linear(8, 1000)", "self.head(self.body(x).flatten(1))")
    torch.save(original.state_dict(), "net.pt")
    with Path("net.py").open("a") as file:
        file.write("def loaded(net):\n    net.load_state_dict(torch.load('net.pt'))\n    return net\n")
        file.write(f"def make():\n    return {body}\n")
    assert f"recipe  {recipe}:" in printed(
        "train", data, "--model", "net.py:make", "--run-dir", "run", "--epochs", 1, *flags
    )
    assert recipe != "transfer" or summary("run")["validation_accuracy"] == 1


def keras_model(kind):
    keras.utils.set_random_seed(0)
    images = keras.Input((32, 32, 3))
    x = images / 127.5 - 1 if kind == "scaling" else images
    x = keras.layers.GlobalAveragePooling2D()(keras.layers.Conv2D(8, 3)(x))
    if kind == "nested":
        return keras.Model(images, keras.Sequential([keras.Sequential([keras.layers.Dense(1, "sigmoid")])])(x))
    return keras.Model(images, keras.ops.sigmoid(keras.layers.Dense(1)(x)))


@pytest.mark.parametrize("kind", ["scaling", "nested", "operation"])
def test_an_adapted_keras_model_gives_its_original_outputs(kind, data):
    (original := keras_model(kind)).save("own.keras")
    expected = two_classes(original(np.float32(PIXELS) if kind == "scaling" else NORMALISED).detach().numpy())
    np.testing.assert_allclose(predicted(treadle.train(data, model="own.keras", **NO_UPDATES)), expected, atol=1e-5)


def onnx_model(*, scales):
    kernel, bias = np.float32([[0.3], [-0.2], [0.5]]), np.float32([0.1])
    nodes = [
        helper.make_node("Div", ["x", "top"], ["scaled"]),
        helper.make_node("GlobalAveragePool", ["scaled"], ["pooled"]),
        helper.make_node("Flatten", ["pooled"], ["flat"]),
        helper.make_node("Gemm", ["flat", "kernel", "bias"], ["z"]),
        helper.make_node("Sigmoid", ["z"], ["y"]),
    ]
    stored = {"top": np.float32([255 if scales else 1]), "kernel": kernel, "bias": bias}
    shapes = {"x": ["n", 3, 32, 32], "y": ["n", 1]}
    ends = ([helper.make_tensor_value_info(name, 1, shape)] for name, shape in shapes.items())
    graph = helper.make_graph(nodes, "own", *ends, [numpy_helper.from_array(x, name) for name, x in stored.items()])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), "own.onnx")
    return two_classes(1 / (1 + np.exp(-((PIXELS / 255 if scales else NORMALISED).mean((1, 2)) @ kernel + bias))))


@pytest.mark.parametrize("scales", [False, True])
def test_an_adapted_onnx_model_gives_its_original_outputs(scales, data):
    expected = onnx_model(scales=scales)
    np.testing.assert_allclose(predicted(treadle.train(data, model="own.onnx", **NO_UPDATES)), expected, atol=1e-5)


@pytest.mark.parametrize("kind", ["keras", "onnx", "torch"])
def test_adding_a_class_keeps_the_heads_rows_for_the_others(kind, data):
    keras_model("nested").save("own.keras") if kind == "keras" else onnx_model(scales=False)
    function, _ = module(f"{POOLED}, nn.Linear(8, 2)", "self.head(self.body(x).flatten(1))")
    name = function if kind == "torch" else f"own.{kind}"
    before = predicted(treadle.train(data, model=name, **NO_UPDATES))
    write_photos(data, 8, (32, 32), ["green"])
    extended = treadle.train(data, weights="run", linear_probe=False, **NO_UPDATES | {"run_dir": "next"})
    after = predicted(extended)[:, ::2]
    np.testing.assert_allclose(after / after.sum(1, keepdims=True), before, atol=1e-5)


@pytest.mark.long
def test_a_function_that_is_the_first_to_import_keras_gets_the_same_weights_each_time():
    Path("net.py").write_text("def make():\n    import keras\n    return keras.layers.Dense(3)\n")
    script = """
from unittest import mock
from treadle.vision.networks import loading
job = mock.Mock(**{"recipe.model_args": {}, "data.class_names": "ab"})
first, second = (loading._call_seeded(job, "net.py:make", 1).kernel_initializer((4,)).tolist() for _ in range(2))
assert first == second
"""
    subprocess.run([sys.executable, "-c", script], check=True)
