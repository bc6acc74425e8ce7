"""Anchors have PopART's shapes, and the values that a plain loop gives."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import popart
from tests.popart_front.sessions import run, session_for

GRADIENT = popart.reservedGradientPrefix()
START = np.array([[0.5, -1.0], [0.25, 2.0], [-0.75, 0.1]], np.float32)


def layer():
    builder = popart.Builder()
    x, w = builder.addInputTensor("FLOAT", [1, 3], "x"), builder.addInitializedInputTensor(START, "w")
    y = builder.aiOnnx.tanh([builder.aiOnnx.matmul([x, w])])
    return builder, y, builder.aiGraphcore.identityloss([y], popart.ReductionType.Sum)


def data(*leading, seed=0):
    return np.random.default_rng(seed).standard_normal((*leading, 1, 3), np.float32)


def by_formula(xs, w, rate, scale=1):
    """Train `layer` on [B, A, R, ...] inputs. Return each tensor by [B, A, R], and the last weights."""
    updates = []
    for x in xs:
        y = np.tanh(x @ w)
        dx, dw = (1 - y**2) @ w.T, x.swapaxes(-1, -2) @ (1 - y**2)
        w, loss = w - rate * dw.sum((0, 1)), y.sum((-1, -2))
        gradients = {"x": dx, "w": dw, "Tanh:0": np.ones_like(y), "MatMul:0": 1 - y**2}
        gradients["IdentityLoss:0"] = np.ones_like(loss)
        values = {"x": x, "Tanh:0": y, "IdentityLoss:0": loss, "w": np.broadcast_to(w, dw.shape)}
        updates.append(values | {GRADIENT + name: scale * value for name, value in gradients.items()})
    return {name: np.stack([update[name] for update in updates]) for name in updates[0]}, w


def returned(values, kind, period):
    batches, accumulation, replicas, *shape = values.shape
    steps = values.reshape(-1, replicas, *shape)
    kept = {"All": steps, "EveryN": steps[period - 1 :: period], "Final": steps[-1], "Sum": steps.sum(0)}[kind]
    leading = {"All": [batches, accumulation], "EveryN": [batches // period, accumulation]}.get(kind, [])
    return kept.reshape([count for count in [*leading, replicas] if count > 1] + shape)


def through_callbacks(session, xs):
    anchors, pending, got = session.initAnchorArrays(), iter(xs.reshape(-1, 1, 3)), {}

    def output(name):
        got.setdefault(name, []).append(np.empty(session.getInfo(name).shape(), np.float32))
        return got[name][-1]

    session.run(popart.PyStepIOCallback(lambda *_: next(pending), lambda _: None, output, lambda _: None))
    return {name: np.reshape(got[name], array.shape) for name, array in anchors.items()}


@given(st.data(), st.tuples(*[st.integers(1, 3)] * 3), st.integers(1, 2), st.booleans(), st.booleans())
def test_each_kind_has_its_shape_and_values_in_consecutive_runs(choices, counts, period, training, callbacks):
    batches, accumulation, replicas = counts[0] * period, counts[1] if training else 1, counts[2]
    builder, y, loss = layer()
    names = ["x", "w", y, loss]
    names += [GRADIENT + name for name in [*names, "MatMul:0"]] if training else []
    kinds = {name: choices.draw(st.sampled_from(["All", "EveryN", "Final", "Sum"])) for name in names}
    flow = {name: popart.AnchorReturnType(kind, *[period][: kind == "EveryN"]) for name, kind in kinds.items()}
    trained = (loss, popart.ConstSGD(0.01, loss_scaling=4)) if training else ()
    session = session_for(builder, flow, *trained, batches=batches, accumulation=accumulation, replicas=replicas)
    w = START
    for seed in range(2):
        xs = data(batches, accumulation, replicas, seed=seed)
        anchors = through_callbacks(session, xs) if callbacks else run(session, {"x": xs})
        expected, w = by_formula(xs, w, 0.01 if training else 0, scale=4)
        for name, kind in kinds.items():
            np.testing.assert_allclose(anchors[name], returned(expected[name], kind, period), 1e-4, 1e-4, strict=True)


def test_a_graph_with_no_weights_has_gradients_and_needs_no_upload():
    builder, x = popart.Builder(), data(2)
    square = builder.aiOnnx.mul([builder.addInputTensor("FLOAT", [1, 3], "x")] * 2)
    loss = builder.aiGraphcore.l1loss([square], 0.3)
    flow = popart.DataFlow(2, [GRADIENT + "x", GRADIENT + square, GRADIENT + loss])
    device = popart.DeviceManager().createCpuDevice()
    session = popart.TrainingSession(builder.getModelProto(), flow, loss, popart.ConstSGD(1, loss_scaling=8), device)
    assert not any(array.any() for array in session.initAnchorArrays().values())
    session.prepareDevice()
    anchors = run(session, {"x": x})
    np.testing.assert_allclose(anchors[GRADIENT + "x"], 1.6 * x, 1e-6)
    np.testing.assert_allclose(anchors[GRADIENT + square], 0.8, 1e-6)
    assert anchors[GRADIENT + loss].tolist() == [8, 8]


def test_an_alias_has_a_gradient_of_its_own():
    builder = popart.Builder()
    x = builder.addInputTensor("FLOAT", [1, 3], "x")
    alias = builder.aiOnnx.identity([x])
    loss = builder.aiGraphcore.identityloss([builder.aiOnnx.add([x, alias])], popart.ReductionType.Sum)
    anchors = run(session_for(builder, [GRADIENT + x, GRADIENT + alias], loss), {x: data()})
    assert [array.tolist() for array in anchors.values()] == [[[2, 2, 2]], [[1, 1, 1]]]


def test_optimizer_state_is_anchored_after_each_update():
    (builder, _, loss), xs = layer(), data(3, 2, 1)
    names = ["Accl1___w", "Accl2___w", "Step___w", "Accum___w", "UpdatedVar___w", "Restored___x", "w"]
    anchors = run(session_for(builder, names, loss, popart.Adam({}), batches=3, accumulation=2), {"x": xs})
    w = torch.tensor(START, requires_grad=True)
    adam = torch.optim.Adam([w], 0.1, eps=1e-6)
    for batch, x in enumerate(torch.tensor(xs)):
        adam.zero_grad()
        (x @ w).tanh().sum().backward()
        adam.step()
        state = adam.state[w]
        expected = [state["exp_avg"], state["exp_avg_sq"], state["step"], w.grad, w, x[-1, 0], w]
        for name, tensor in zip(names, expected, strict=True):
            np.testing.assert_allclose(anchors[name][batch, -1], tensor.detach(), 1e-4, 1e-6, err_msg=name)


def test_the_reserved_scalars_follow_the_optimizer():
    def sgd(rate, scale):
        constant = {"defaultDampening": (0.25, True), "defaultWeightDecay": (0.1, True)}
        return popart.SGD({"defaultLearningRate": (rate, False), "lossScaling": (scale, False), **constant})

    builder, _, loss = layer()
    prefixes = [
        popart.reservedLossScalingPrefix(),
        popart.reservedDefaultScaledLearningRate0Prefix(),
        popart.reservedDefaultWeightDecayScaleFactor0Prefix(),
    ]
    session = session_for(builder, [prefix + "FLOAT" for prefix in prefixes], loss, sgd(1, 1))
    for rate, scale in (0.2, 4), (0.4, 16):
        session.updateOptimizerFromHost(sgd(rate, scale))
        found = list(run(session, {"x": data()}).values())
        np.testing.assert_allclose(found, [scale, rate * 0.75 / scale, 1 - rate * 0.075], 1e-6)


@pytest.mark.parametrize("dtype", ["float16", "float64", "int8", "uint8", "uint16", "uint32", "int32", "int64"])
@pytest.mark.parametrize("kind", ["All", "Sum"])
def test_an_anchor_keeps_its_type(dtype, kind):
    builder, values = popart.Builder(), np.arange(12, dtype=dtype).reshape(3, 2, 2)
    x = builder.addInputTensor(dtype, [2])
    anchors = run(session_for(builder, {x: popart.AnchorReturnType(kind)}, batches=3, replicas=2), {x: values})
    np.testing.assert_array_equal(anchors[x], values.sum(0, dtype) if kind == "Sum" else values, strict=True)


@pytest.mark.parametrize(
    ("anchor", "training", "message"),
    [
        ("Tanh:1", False, "'Tanh:1' is not a tensor.*Tanh:0"),
        (GRADIENT + "v", True, "'Gradient___v' is not a tensor"),
        (GRADIENT + "x", False, "'Gradient___x': only a training session"),
        (GRADIENT + "Exp:0", True, "no gradient of the loss .* reaches 'Exp:0'"),
        ("Accl1___w", True, "'Accl1___w' is not a tensor of this session or its optimizer"),
    ],
)
def test_an_anchor_that_is_not_there_is_refused_at_construction(anchor, training, message):
    builder, y, loss = layer()
    builder.aiOnnx.exp([y])
    with pytest.raises(popart.popart_exception, match=message):
        session_for(builder, [anchor], loss if training else None)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: popart.DataFlow(0, ["x"]), "batchesPerStep must be"),
        (lambda: popart.DataFlow(3, ["x"], popart.AnchorReturnType("everyn", 2)), "2 of 'x' must divide"),
        (lambda: popart.DataFlow(1, ["x"]).art("y"), "'y' is not an anchor"),
        (lambda: popart.AnchorReturnType("EveryN"), "needs a return period"),
        (lambda: popart.AnchorReturnType("EveryN", 0), "needs a return period"),
        (lambda: popart.AnchorReturnType("FINAL", 2), "only EveryN"),
        (lambda: popart.AnchorReturnType("Mean"), "no anchor return type"),
        (lambda: session_for(layer()[0], []), "at least one anchor"),
    ],
)
def test_a_data_flow_is_checked(misuse, message):
    with pytest.raises(popart.popart_exception, match=message):
        misuse()
