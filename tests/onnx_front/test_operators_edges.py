"""Scalars, empty tensors, integers and old opsets, which the fuzzed tests seldom reach."""

import numpy as np
import pytest

from tests.onnx_front.models import assert_like_runtime, normal, one_node
from treadle.errors import InputError
from treadle.onnx import Backend

X, SCALAR, NONE = normal(2, 3, 4), np.float32(1.5), np.zeros(0, np.int64)
IMAGE, NO_IMAGES, CHANNELS = normal(1, 2, 4, 5), normal(0, 2, 4, 5), np.float32([1, 2])
PIXELS, HALVES = (IMAGE * 30 + 128).astype(np.uint8), (IMAGE * 300).astype(np.float16)
LSTM = normal(3, 2, 5), normal(1, 8, 5), normal(1, 8, 2)
EDGES = {
    "integer to a float power": one_node("Pow", 15, np.int64([100_001, 7]), np.float32([2, 0.5])),
    "integer to a negative power": one_node("Pow", 15, np.int64([1, -1, 2]), np.int64([-1, -3, -1])),
    "large integer bound": one_node("Clip", 13, np.int64([2**60 + 1, 0]), np.int64(1), np.int64(2**60 + 3)),
    "crossed bounds": one_node("Clip", 13, X, SCALAR, -SCALAR),
    "integer MatMul": one_node("MatMul", 13, np.int32([[1, 2]]), np.int32([3, 4])),
    "integer Relu": one_node("Relu", 14, np.int32([-1, 2])),
    "integer pooling": one_node("MaxPool", 12, PIXELS, kernel_shape=[2, 2], pads=[1, 0, 0, 1]),
    "integer nearest": one_node("Resize", 13, PIXELS, None, np.float32([1, 1, 2, 1.5])),
    "boolean padding": one_node("Pad", 13, X > 0, np.int64([0, 1, 0, 0, 0, 2]), np.bool_(True)),
    "powers beyond float16": one_node("LpPool", 18, HALVES, kernel_shape=[2, 2]),
    "3-D average in float16": one_node("AveragePool", 19, HALVES[None] / 300, kernel_shape=[2, 2, 2]),
    "kernel beyond the input": one_node("AveragePool", 19, IMAGE, kernel_shape=[5, 5], pads=[1, 1, 1, 1]),
    "rounding up to one window": one_node("MaxPool", 12, IMAGE, kernel_shape=[5, 5], strides=[2, 2], ceil_mode=1),
    "averaging up to one window": one_node("AveragePool", 19, IMAGE, kernel_shape=[5, 5], strides=[2, 2], ceil_mode=1),
    "step beyond the kernel": one_node("Conv", 11, IMAGE, normal(2, 2, 1, 1), strides=[2, 3], auto_pad="SAME_UPPER"),
    "dilated, same": one_node("ConvTranspose", 11, IMAGE, normal(2, 2, 2, 3), dilations=[3, 2], auto_pad="SAME_LOWER"),
    "output beyond the taps": one_node(
        "ConvTranspose", 11, IMAGE, normal(2, 2, 1, 1), strides=[2, 2], output_shape=[8, 10]
    ),
    "1-D resize": one_node("Resize", 13, X, None, np.float32([1, 1, 2.5]), mode="linear"),
    "3-D resize": one_node("Resize", 13, IMAGE[None], None, np.float32([1, 1, 2, 0.5, 2]), mode="linear"),
    "kept aspect": one_node(
        "Resize", 18, IMAGE, None, None, np.int64([7, 7]), axes=[3, 2], keep_aspect_ratio_policy="not_larger"
    ),
    "one pixel to normalise": one_node("InstanceNormalization", 6, normal(1, 2, 1, 1), CHANNELS, CHANNELS),
    "no steps": one_node("LSTM", 14, *LSTM, None, np.int32([0, 2]), normal(1, 2, 2), outputs=3, hidden_size=2),
    "batched GatherND": one_node("GatherND", 13, X, np.int64([[[-1], [0]], [[1], [2]]]), batch_dims=1),
    "scalar Reshape": one_node("Reshape", 13, np.float32([[2]]), NONE),
    "scalar Expand": one_node("Expand", 13, SCALAR, NONE),
    "scalar Tile": one_node("Tile", 13, SCALAR, NONE),
    "scalar Transpose": one_node("Transpose", 13, SCALAR),
    "scalar Flatten": one_node("Flatten", 13, SCALAR, axis=0),
    "scalar Einsum": one_node("Einsum", 12, SCALAR, X, equation=", ...i -> i..."),
    "empty Conv": one_node("Conv", 11, NO_IMAGES, normal(3, 2, 2, 2), pads=[1, 0, 0, 0]),
    "empty MaxPool": one_node("MaxPool", 12, NO_IMAGES, kernel_shape=[2, 2], outputs=2),
    "empty AveragePool": one_node("AveragePool", 11, NO_IMAGES, kernel_shape=[2, 2], pads=[1, 0, 0, 0]),
    "empty BatchNormalization": one_node("BatchNormalization", 15, NO_IMAGES, *[CHANNELS] * 4),
    "empty InstanceNormalization": one_node("InstanceNormalization", 6, NO_IMAGES, CHANNELS, CHANNELS),
    "empty LRN": one_node("LRN", 13, NO_IMAGES, size=3),
    "empty Resize": one_node("Resize", 13, NO_IMAGES, None, np.float32([1, 1, 2, 2])),
    "empty Softmax": one_node("Softmax", 11, normal(0, 3, 2)),
    "empty Hardmax": one_node("Hardmax", 13, normal(3, 0)),
    "empty Gemm": one_node("Gemm", 13, normal(2, 0), normal(0, 3), normal(3)),
    "empty ReduceMax": one_node("ReduceMax", 13, normal(0, 3), axes=[0]),
    "empty ArgMax": one_node("ArgMax", 13, normal(0, 3), axis=1),
    "empty TopK": one_node("TopK", 11, X, np.int64([0]), outputs=2),
    "empty Gather": one_node("Gather", 13, normal(0, 3), NONE),
    "empty GatherND": one_node("GatherND", 13, X, NONE.reshape(0, 2)),
    "empty ScatterND": one_node("ScatterND", 13, X, NONE.reshape(0, 2), normal(0, 4)),
    "empty Unique": one_node("Unique", 11, normal(0), outputs=4),
    "empty NonZero": one_node("NonZero", 13, 0 * X),
    "empty DepthToSpace": one_node("DepthToSpace", 13, normal(0, 4, 2, 2), blocksize=2),
    "empty SpaceToDepth": one_node("SpaceToDepth", 13, normal(0, 4, 2, 2), blocksize=2),
    "empty RoiAlign": one_node("RoiAlign", 16, IMAGE, normal(0, 4), NONE),
    "empty NonMaxSuppression": one_node("NonMaxSuppression", 11, normal(1, 0, 4), normal(1, 2, 0), np.int64([3])),
    "empty Pad": one_node("Pad", 13, normal(0, 3), np.int64([2, 0, 0, 1])),
    "empty Range": one_node("Range", 11, np.int64(3), np.int64(1), np.int64(2)),
}


def run(op_type, opset, *inputs, **options):
    return Backend.run_model(*one_node(op_type, opset, *inputs, **options))


@pytest.mark.parametrize("name", EDGES)
def test_gives_what_onnx_runtime_gives(name):
    assert_like_runtime(*EDGES[name], 2e-3 if "float16" in name else 1e-5)


def test_integer_powers_are_exact():
    assert run("Pow", 15, np.int64([100_001]), np.float32([2]))[0].tolist() == [100_001**2]


@pytest.mark.parametrize(("axis", "shape"), [(0, (2,)), (1, (3,)), (1, (3, 4)), (None, (4,)), (1, ())])
def test_opset_6_broadcasts_from_an_axis(axis, shape):
    b = normal(*shape)
    lined_up = b if axis is None else b.reshape(shape + (1,) * (3 - axis - len(shape)))
    np.testing.assert_allclose(run("Sub", 6, X, b, broadcast=1, axis=axis)[0], X - lined_up)


def test_opset_6_has_a_slope_for_each_channel():
    np.testing.assert_allclose(
        run("PRelu", 6, IMAGE, CHANNELS)[0], np.where(IMAGE > 0, 1, CHANNELS[:, None, None]) * IMAGE
    )


@pytest.mark.parametrize("clip", [None, 0.5])
def test_a_batch_first_layer_equals_the_time_first_one_transposed(clip):
    x, h = normal(3, 4, 5), normal(2, 4, 2)
    weights = normal(2, 8, 5), normal(2, 8, 2), None, None
    options = {"outputs": 3, "hidden_size": 2, "direction": "bidirectional", "clip": clip}
    y, *end = run("LSTM", 14, x, *weights, h, **options)
    ours = run("LSTM", 14, x.swapaxes(0, 1), *weights, h.swapaxes(0, 1), layout=1, **options)
    for result, expected in zip(ours, [y.transpose(2, 0, 1, 3), *(part.swapaxes(0, 1) for part in end)], strict=True):
        np.testing.assert_allclose(result, expected, atol=1e-6)


def test_too_few_activations_are_explained():
    with pytest.raises(InputError, match="names 1 activations, and needs 3"):
        run("LSTM", 14, *LSTM, hidden_size=2, activations=["Relu"])


@pytest.mark.parametrize("wrong", range(6))
def test_recurrent_shapes_are_checked_before_the_kernel_sees_them(wrong):
    inputs = [*LSTM, normal(1, 16), normal(1, 2, 2), normal(1, 2, 2)]
    inputs[wrong] = np.concatenate([inputs[wrong]] * 2, -1)
    with pytest.raises(InputError, match="do not match"):
        Backend.run_model(*one_node("LSTM", 14, *inputs[:4], None, *inputs[4:], hidden_size=2))


@pytest.mark.parametrize("op_type", ["Add", "Sub", "Div", "Greater", "Max"])
def test_uint32_has_arithmetic_though_torch_lacks_it(op_type):
    assert_like_runtime(*one_node(op_type, 14, np.uint32([1, 4_000_000_000, 7]), np.uint32([2, 500_000_000, 7])), 0)
