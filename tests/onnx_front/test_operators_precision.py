"""Operators in 16 bits and under autocast, and their gradients at zero."""

import numpy as np
import pytest
import torch

from tests.onnx_front.cases import as_function, written
from tests.onnx_front.models import normal, one_node

ROWS, IMAGE, FOUR = normal(2, 3, 4), normal(2, 4, 5, 5), np.abs(normal(4)) + 0.5
KERNEL = normal(4, 4, 2, 2)


def recurrent(name, gates, *more, **attributes):
    weights = normal(1, 2 * gates, 4), normal(1, 2 * gates, 2), normal(1, 4 * gates)
    return one_node(name, 14, ROWS, *weights, *more, hidden_size=2, **attributes)


LAYERS = {
    "Conv": one_node("Conv", 17, IMAGE, KERNEL, FOUR, pads=[0, 0, 1, 1]),
    "ConvTranspose": one_node("ConvTranspose", 17, IMAGE, KERNEL, FOUR),
    "cropped ConvTranspose": one_node("ConvTranspose", 17, IMAGE, KERNEL, FOUR, pads=[0, 0, 1, 1]),
    "Gemm": one_node("Gemm", 17, ROWS[0], normal(4, 4), FOUR),
    "MatMul and Add": written("p = MatMul(x, w) y = Add(b, p)", x=ROWS, w=normal(4, 4), b=FOUR),
    "batched Gemm": one_node("Gemm", 17, ROWS, normal(4, 4), FOUR),
    "BatchNormalization": one_node("BatchNormalization", 17, IMAGE, *[FOUR] * 4),
    "training BatchNormalization": one_node("BatchNormalization", 17, IMAGE, *[FOUR] * 4, training_mode=1),
    "InstanceNormalization": one_node("InstanceNormalization", 17, IMAGE, FOUR, FOUR),
    "LayerNormalization": one_node("LayerNormalization", 17, ROWS, FOUR, FOUR),
    "broadcast LayerNormalization": one_node("LayerNormalization", 17, ROWS, FOUR, FOUR, axis=1),
    "RMSNormalization": one_node("RMSNormalization", 23, ROWS, FOUR),
    "PRelu": one_node("PRelu", 17, ROWS, FOUR),
    "MaxPool": one_node("MaxPool", 17, IMAGE, kernel_shape=[2, 2], pads=[0, 0, 1, 1]),
    "AveragePool": one_node("AveragePool", 17, IMAGE[None], kernel_shape=[2, 2, 2], pads=[0, 0, 0, 1, 1, 1]),
    "Resize": one_node("Resize", 17, IMAGE, None, np.float32([1, 1, 2, 2]), mode="linear"),
    "Softmax": one_node("Softmax", 17, ROWS),
    "Attention": one_node("Attention", 23, IMAGE, IMAGE, IMAGE, normal(5, 5)),
    "RNN": recurrent("RNN", 1),
    "GRU": recurrent("GRU", 3, None, normal(1, 3, 2), linear_before_reset=1),
    "stepwise GRU": recurrent("GRU", 3, None, normal(1, 3, 2)),
    "LSTM": recurrent("LSTM", 4, None, normal(1, 3, 2), normal(1, 3, 2)),
    "stepwise LSTM": recurrent("LSTM", 4, np.int32([2, 1, 2]), None, None, normal(1, 6)),
}
AT_ZERO = {
    "a norm by Sqrt": written("s = Mul(x, x) t = ReduceSum(s) y = Sqrt(t)", x=ROWS),
    "a norm by Pow": written("h = Constant <value_float = 0.5> () s = Mul(x, x) y = Pow(s, h)", x=ROWS),
    "a learnt root": one_node("Pow", 17, ROWS, np.float32([0.3, 0.5, 1, 3])),
    "LpPool": one_node("LpPool", 18, IMAGE, kernel_shape=[2, 2]),
    **{
        name: one_node(name, 17, IMAGE)
        for name in ["GlobalLpPool", "LpNormalization", "MeanVarianceNormalization", "ReduceL2", "ReduceProd"]
    },
    **LAYERS,
}


def prepared(model, inputs, dtype=torch.float32):
    function, operands = as_function(model, inputs.values(), dtype)
    return function, [x.clone().requires_grad_(x.is_floating_point()) for x in operands]


@pytest.mark.parametrize("name", LAYERS)
def test_autocast_keeps_activations_in_bfloat16(name):
    function, (x, *weights) = prepared(*LAYERS[name])
    with torch.autocast("cpu", torch.bfloat16):
        y = function(x.bfloat16(), *weights)[0]
    y.float().square().sum().backward()
    assert y.dtype == torch.bfloat16
    assert x.grad.isfinite().all()
    torch.testing.assert_close(y.float(), function(x, *weights)[0], atol=0.08, rtol=0.03)


@pytest.mark.parametrize("shape", [(2, 3, 4), (1, 1, 4), (1,)])
def test_a_residual_a_mask_or_an_epsilon_keeps_its_float32(shape):
    function, (x, other) = prepared(*one_node("Add", 17, ROWS, normal(*shape)))
    with torch.autocast("cpu", torch.bfloat16):
        assert function(x.bfloat16(), other)[0].dtype == torch.float32


@pytest.mark.parametrize("name", AT_ZERO)
def test_gradients_are_finite_at_zero(name):
    function, (x, *weights) = prepared(*AT_ZERO[name])
    function(x * 0, *weights)[0].sum().backward()
    assert all(operand.grad is None or operand.grad.isfinite().all() for operand in (x, *weights))


def test_16_bit_sampling_resolves_each_pixel_of_a_wide_image():
    x = (np.arange(600, dtype=np.float32) % 2).reshape(1, 1, 1, -1)
    node = one_node("DeformConv", 19, x, np.ones((1, 1, 1, 1), np.float32), np.zeros((1, 2, 1, 600), np.float32))
    function, operands = prepared(*node, torch.bfloat16)
    torch.testing.assert_close(function(*operands)[0], operands[0], atol=1e-3, rtol=0)


def test_grid_sample_finds_the_pixels_of_a_wide_image_in_16_bits():
    x, grid = (np.arange(600, dtype=np.float32) % 2).reshape(1, 1, 1, -1), np.float32([[[[0.75, 0], [0.875, 0]]]])
    node = one_node("GridSample", 20, x, grid)
    (narrow, halves), (wide, floats) = prepared(*node, torch.bfloat16), prepared(*node)
    torch.testing.assert_close(narrow(*halves)[0].float(), wide(*floats)[0], atol=1e-2, rtol=0)
