"""Keras and ONNX models get the same fusions as torch modules, and train as they do uncompiled."""

from collections import Counter

import keras
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from keras import layers
from torch import nn

import treadle.keras
import treadle.onnx
from benchmarks.native import SqueezeExcite
from treadle import Plan, Trainer
from treadle.engine.compile import inductor
from treadle.engine.compile.kernels import native

pytestmark = pytest.mark.skipif(not native.target_for(torch.float32), reason="this CPU has no kernels")
ACTIVATIONS = {
    "silu": (lambda: layers.Activation("swish"), nn.SiLU),
    "relu6": (lambda: layers.ReLU(6.0), nn.ReLU6),
    "hard_swish": (lambda: layers.Activation("hard_swish"), nn.Hardswish),
}


@pytest.fixture
def counts(monkeypatch):
    """The number of calls of each operator on whole images, in the graphs that have been built."""
    found, interpret = Counter(), inductor.interpret

    def counting(module):
        for node in module.graph.nodes:
            values = torch.utils._pytree.tree_leaves([each.meta.get("val") for each in node.all_input_nodes])
            if "." in str(node.target) and any(x.numel() == 4 * 32 * 10 * 10 for x in values if x is not None):
                found[str(node.target).split(".")[1]] += 1
        return interpret(module)

    monkeypatch.setattr(inductor, "interpret", counting)
    monkeypatch.setenv("CXX", "no-compiler")
    return found


def check_fused(counts):
    for view in ("permute", "detach", "view", "alias"):
        del counts[view]
    assert counts == Counter(
        conv2d=2,
        conv2d_backward_input=1,
        conv2d_backward_weight=3,
        scale_shift_add=2,
        pixel_sums=2,
        apply_gate=1,
        finish_gradient=1,
    )


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_a_keras_block_with_squeeze_and_excitation(name, counts):
    def trained(mode):
        keras.utils.set_random_seed(0)
        x = images = keras.Input((10, 10, 3))
        for layer in (layers.Conv2D(32, 1, use_bias=False), layers.DepthwiseConv2D(3, padding="same", use_bias=False)):
            x = ACTIVATIONS[name][0]()(layers.BatchNormalization()(layer(x)))
        pooled = layers.Reshape((1, 1, 32))(layers.GlobalAveragePooling2D()(x))
        x = layers.Multiply()([x, layers.Conv2D(32, 1, activation="sigmoid")(pooled)])
        model = keras.Model(images, layers.Conv2D(16, 1, use_bias=False)(x))
        model.compile(keras.optimizers.SGD(1.0), "mse")
        data = [np.random.default_rng(0).normal(size=(8, 10, 10, size)).astype("float32") for size in (3, 16)]
        treadle.keras.accelerate(model, Plan(4, compile=mode)).fit(*data, batch_size=4, shuffle=False, verbose=0)
        return model.get_weights()

    torch.testing.assert_close(trained("on"), trained("off"))
    check_fused(counts)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_onnx_block_with_squeeze_and_excitation(name, counts, tmp_path):
    activation, batches = ACTIVATIONS[name][1], [(torch.randn(4, 3, 10, 10), torch.randn(4, 16, 10, 10))] * 2
    model = nn.Sequential(
        *(nn.Conv2d(3, 32, 1, bias=False), nn.BatchNorm2d(32), activation()),
        *(nn.Conv2d(32, 32, 3, padding=1, groups=32, bias=False), nn.BatchNorm2d(32), activation()),
        *(SqueezeExcite(32, 8), nn.Conv2d(32, 16, 1, bias=False)),
    )
    options = {"training": torch.onnx.TrainingMode.TRAINING, "do_constant_folding": False, "dynamo": False}
    torch.onnx.export(model, batches[0][:1], tmp_path / "model.onnx", **options)
    loaded = treadle.onnx.load(tmp_path / "model.onnx")
    for each, mode in ((loaded, "on"), (model, "off")):
        Trainer(each, F.mse_loss, torch.optim.SGD(each.parameters(), 1.0), Plan(4, compile=mode)).run(batches)
    weights = loaded.weights()
    torch.testing.assert_close(
        {name: weights[name] for name, _ in model.named_parameters()}, dict(model.named_parameters())
    )
    check_fused(counts)
