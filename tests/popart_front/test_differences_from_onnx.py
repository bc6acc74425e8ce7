"""Where PopART's result differs from that of the same nodes in ONNX, a session gives PopART's."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import popart
import treadle.onnx
from popart import Patterns, PatternsLevel, ReductionType
from tests.popart_front.sessions import run, session_for

LABELS = np.array([1, 0, 2, 7], np.int32)
ONE_HOT = np.eye(8)[LABELS, :3]


def logits(dtype, gap):
    return np.array([[gap, 0, 1], [0.5, -1, -np.inf], [1, 2, 3], [0, 1, 0]], dtype)


def softmax(x):
    return torch.tensor(x).double().softmax(-1).numpy()


def classifier(x, between=lambda builder, p: p, opset=10, **named):
    builder = popart.Builder(opsets={"ai.onnx": opset})
    with builder.virtualGraph(0):
        p = builder.aiOnnx.softmax([builder.addInputTensor(x.dtype, x.shape, "x")], axis=-1)
    with builder.virtualGraph(1):
        labels = builder.aiOnnx.constant(LABELS.reshape(x.shape[:-1]))
        return builder, p, builder.aiGraphcore.nllloss([between(builder, p), labels], **named)


@pytest.mark.parametrize(("dtype", "gap"), [(np.float16, 12), (np.float16, 20), (np.float32, 40), (np.float32, 200)])
@pytest.mark.parametrize(("opset", "shape"), [(10, (4, 3)), (11, (2, 2, 3)), (13, (2, 2, 3))])
def test_softmax_and_nll_give_p_minus_one_hot_at_any_gap_and_loss_scale(dtype, gap, opset, shape):
    x = logits(dtype, gap)
    builder, _, loss = classifier(x.reshape(shape), opset=opset, ignoreIndex=2)
    found = run(session_for(builder, ["Gradient___x", loss], loss, popart.ConstSGD(1, loss_scaling=1024)), {"x": x})
    kept, floor = LABELS != 2, 6.104e-5 if dtype == np.float16 else 1e-7
    expected = (softmax(x) - ONE_HOT) * kept[:, None] / 3
    np.testing.assert_allclose(found["Gradient___x"].reshape(4, 3) / 1024, expected, atol=np.finfo(dtype).eps)
    np.testing.assert_allclose(found[loss], -np.log((softmax(x) * ONE_HOT).sum(1).clip(floor))[kept].mean(), 2e-3)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"patterns": Patterns(["SoftmaxGradDirect"])},
        {"enablePipelining": True, "virtualGraphMode": popart.VirtualGraphMode.Manual, "ipus": 2},
    ],
)
@pytest.mark.parametrize("anchored", [False, True])
def test_the_direct_gradient_is_the_same_with_other_readers_and_anchors_of_the_probabilities(settings, anchored):
    x, weights = logits(np.float32, 24), np.array([1, -2, 3], np.float32)
    builder, p, nll = classifier(x, lambda builder, p: builder.checkpointOutput([p])[0], reduction=ReductionType.Sum)
    weighted = builder.aiOnnx.mul([p, builder.aiOnnx.constant(weights)])
    loss = builder.aiOnnx.add([nll, builder.aiGraphcore.identityloss([weighted], ReductionType.Sum)])
    anchors = ["Gradient___x", *["Gradient___" + p] * anchored]
    found, s = run(session_for(builder, anchors, loss, batches=3, **settings), {"x": np.stack([x] * 3)}), softmax(x)
    np.testing.assert_allclose(found["Gradient___x"][0], s - ONE_HOT + s * (weights - s @ weights[:, None]), atol=1e-5)
    if anchored:
        np.testing.assert_allclose(found["Gradient___" + p][0], weights - ONE_HOT / s.clip(1e-10), 1e-5)


def test_the_direct_gradient_reaches_logits_from_inside_a_subgraph():
    def branch():
        body = builder.createSubgraphBuilder()
        body.addOutputTensor(body.aiGraphcore.nllloss([p, body.aiOnnx.constant(LABELS)], ReductionType.Sum))
        return body

    builder, x = popart.Builder(), logits(np.float32, 40)
    p = builder.aiOnnx.softmax([builder.addInputTensor("FLOAT", [4, 3], "x")])
    (loss,) = builder.aiOnnx.logical_if([builder.addInputTensor("BOOL", [], "if")], 1, branch(), branch())
    found = run(session_for(builder, ["Gradient___x"], loss), {"x": x, "if": np.array(True)})
    np.testing.assert_allclose(found["Gradient___x"], softmax(x) - ONE_HOT, atol=1e-6)


def test_without_the_pattern_the_gradient_has_a_floor():
    x = logits(np.float32, 26)
    builder, _, loss = classifier(x, reduction=ReductionType.Sum)
    found = run(session_for(builder, ["Gradient___x"], loss, patterns=Patterns(PatternsLevel.NoPatterns)), {"x": x})
    np.testing.assert_allclose(found["Gradient___x"][0, 1], -np.exp(-26) / 1e-10, 1e-4)


@pytest.mark.parametrize(("opset", "axes"), [(10, (1, 2)), (13, (1,))])
def test_a_softmax_over_other_axes_than_the_classes_keeps_its_true_gradient(opset, axes):
    builder, x = popart.Builder(opsets={"ai.onnx": opset}), torch.linspace(-1, 2, 12).view(2, 2, 3).requires_grad_()
    p = builder.aiOnnx.softmax([builder.addInputTensor("FLOAT", [2, 2, 3], "x")], axis=1)
    loss = builder.aiGraphcore.nllloss([p, builder.aiOnnx.constant(LABELS.reshape(2, 2) % 3)])
    F.nll_loss((x - x.logsumexp(axes, keepdim=True)).view(4, 3), torch.tensor(LABELS % 3).long()).backward()
    found = run(session_for(builder, ["Gradient___x"], loss), {"x": x.detach().numpy()})
    np.testing.assert_allclose(found["Gradient___x"], x.grad, atol=1e-6)


@pytest.mark.parametrize(("size", "popart_start", "onnx_start"), [(3, 0, 0), (2, 0, 1), (1, 1, 1)])
def test_output_shape_crops_the_end_in_a_session_and_the_start_in_onnx(size, popart_start, onnx_start):
    builder, x = popart.Builder(opsets={"ai.onnx": 11}), np.array([[[[1, 2], [3, 4]]]], np.float32)
    w = builder.addInitializedInputTensor(np.array([[[[1, 2], [2, 1]]]], np.float32))
    y = builder.aiOnnx.convtranspose([builder.addInputTensor("FLOAT", x.shape, "x"), w], output_shape=[size, size])
    builder.addOutputTensor(y)
    whole = np.array([[1, 4, 4], [5, 15, 10], [6, 11, 4]])
    in_session = run(session_for(builder, [y]), {"x": x})[y]
    in_onnx = treadle.onnx.load(builder.getModelProto())(torch.tensor(x)).detach().numpy()
    for found, start in (in_session, popart_start), (in_onnx, onnx_start):
        np.testing.assert_array_equal(found[0, 0], whole[start:, start:][:size, :size])


def mixed(method, *arrays, constant=False):
    """Return the operator's result, and the first operand's gradient. The others are inputs, or constants."""
    builder, feeds, ids = popart.Builder(opsets={"ai.onnx": 11}), {}, []
    for array in arrays:
        if array is None or (constant and ids):
            ids.append("" if array is None else builder.aiOnnx.constant(array))
        else:
            ids.append(builder.addInputTensor(popart.TensorInfo(array)))
            feeds[ids[-1]] = array
    y = getattr(builder.aiOnnx, method)(ids)
    loss = builder.aiGraphcore.identityloss([y], ReductionType.Sum)
    found = run(session_for(builder, [y, "Gradient___" + ids[0]], loss), feeds)
    assert builder.getTensorDtypeString(y) == found[y].dtype
    return found.values()


HALF = np.array([-300, 0.5, 2000], np.float16)


@pytest.mark.parametrize("shape", [(), (1,)])
@pytest.mark.parametrize("constant", [False, True])
@pytest.mark.parametrize(
    ("method", "function", "scalar"),
    [("mul", np.multiply, 1e-9), ("div", np.divide, 1e5), ("add", np.add, 0.3), ("min", np.minimum, 1e9)],
)
def test_float16_with_a_float_scalar_stays_float16(method, function, scalar, shape, constant):
    scalar = np.full(shape, scalar, np.float32)
    y, gradient = mixed(method, HALF, scalar, constant=constant)
    np.testing.assert_array_equal(y, function(HALF.astype(np.float32), scalar).astype(np.float16), strict=True)
    assert gradient.dtype == np.float16


@pytest.mark.parametrize(
    ("method", "first", "second", "dtype"),
    [
        ("mul", np.ones(1, np.float32), HALF, np.float16),
        ("mul", np.ones((), np.float16), np.ones((), np.float32), np.float16),
        ("add", np.ones((), np.float16), np.ones((), np.float32), np.float32),
        ("mul", HALF, np.ones(3, np.float32), np.float32),
    ],
)
def test_only_a_float_scalar_gives_way_to_float16(method, first, second, dtype):
    y, gradient = mixed(method, first, second)
    assert (y.dtype, gradient.dtype) == (dtype, first.dtype)


@pytest.mark.parametrize("shape", [(), (1,)])
@pytest.mark.parametrize("constant", [False, True])
@pytest.mark.parametrize("high", [None, 1e9])
def test_a_clip_of_float16_with_float_bounds_stays_float16(shape, constant, high):
    bounds = [bound and np.full(shape, bound, np.float32) for bound in (-0.1, high)]
    y, gradient = mixed("clip", HALF, *bounds, constant=constant)
    np.testing.assert_array_equal(y, np.array([-0.1, 0.5, 2000], np.float16), strict=True)
    assert gradient.tolist() == [0, 1, 1]
