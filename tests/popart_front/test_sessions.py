"""Sessions train and infer as plain PyTorch does."""

import io
import subprocess
import sys
import warnings

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import popart
from tests.popart_front.sessions import run, session_for, weights_of


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def regression(dtype=np.float32):
    builder = popart.Builder()
    x, w = builder.addInputTensor(dtype, [2, 3], "x"), builder.addInitializedInputTensor(normal(3, 4, dtype=dtype), "w")
    return builder, builder.aiGraphcore.l1loss([builder.aiOnnx.sigmoid([builder.aiOnnx.matmul([x, w])])], 1.0)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-12), (np.float32, 1e-5), (np.float16, 5e-3)])
@pytest.mark.parametrize("reduction", ["Sum", "Mean"])
@pytest.mark.parametrize(("accumulation", "replicas"), [(1, 1), (3, 1), (1, 2), (3, 2)])
def test_replicas_and_accumulation_match_a_plain_loop(accumulation, replicas, reduction, dtype, tolerance):
    (builder, loss), xs = regression(dtype), normal(3, accumulation * replicas, 2, 3, dtype=dtype, seed=1)
    settings = {"accumulationAndReplicationReductionType": popart.ReductionType[reduction]}
    optimizer = popart.ConstSGD(0.5, 0.125, 16)
    session = session_for(builder, [loss], loss, optimizer, 3, accumulation=accumulation, replicas=replicas, **settings)
    found = run(session, {"x": xs})[loss]
    w, losses = torch.tensor(normal(3, 4, dtype=dtype), dtype=torch.float64, requires_grad=True), []
    for x in torch.tensor(xs, dtype=torch.float64):
        losses.append((x @ w).sigmoid().mean((1, 2)))
        (gradient,) = torch.autograd.grad(losses[-1].sum() if reduction == "Sum" else losses[-1].mean(), w)
        w = w - 0.5 * (gradient + 0.125 * w)
    assert (session.accumulationFactor, session.replicationFactor, found.dtype) == (accumulation, replicas, dtype)
    np.testing.assert_allclose(found.ravel(), torch.cat(losses).detach(), atol=tolerance)
    np.testing.assert_allclose(weights_of(session, "w")[0], w.detach(), atol=tolerance)


@pytest.mark.parametrize("outputs", [1, 5])
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(("opset", "ddof"), [("aiOnnx", 0), ("aiGraphcore", 1)])
def test_a_batch_norm_uses_the_batch_if_it_has_five_outputs(outputs, training, opset, ddof):
    builder, xs = popart.Builder(), normal(3, 2, 4, 2, 5) + 3
    x = builder.addInputTensor("FLOAT", [4, 2, 5])
    names = [builder.addInitializedInputTensor(np.full(2, value, np.float32)) for value in (2, 0.5, 1, 4)]
    y = getattr(builder, opset).batchnormalization([x, *names], outputs, momentum=0.75)[0]
    loss = builder.aiGraphcore.l1loss([y], 0.0) if training else None
    session = session_for(builder, [y, names[2]], loss, batches=3, replicas=2)
    anchors, mean, variance = run(session, {x: xs}), np.full(2, 1.0), np.full(2, 4.0)
    for batch, micro_batches in enumerate(xs):
        means, variances = micro_batches.mean((1, 3), keepdims=True), micro_batches.var((1, 3), keepdims=True)
        centre, spread = (means, variances) if outputs == 5 else (1, 4)
        expected = (micro_batches - centre) / np.sqrt(spread + 1e-5) * 2 + 0.5
        np.testing.assert_allclose(anchors[y][batch], expected, atol=1e-5)
        if training and outputs == 5:
            mean = 0.75 * mean + means.mean(0).ravel() / 4
            variance = 0.75 * variance + micro_batches.var((1, 3), ddof=ddof).mean(0) / 4
        np.testing.assert_allclose(anchors[names[2]][batch], [mean, mean], atol=1e-5)
    np.testing.assert_allclose(weights_of(session, *names[2:]), [mean, variance], atol=1e-5)


@pytest.mark.parametrize("opset", ["aiOnnx", "aiGraphcore"])
@pytest.mark.parametrize("shape", [(4, 2, 3), (0, 2, 3), (0, 0, 0)])
def test_each_output_of_a_batch_norm_has_a_gradient(opset, shape):
    builder, xs = popart.Builder(), normal(*shape)
    x = builder.addInputTensor("FLOAT", shape)
    names = [builder.addInitializedInputTensor(np.ones(shape[1], np.float32)) for _ in range(4)]
    y, *statistics = getattr(builder, opset).batchnormalization([x, *names], 5)
    loss = builder.aiGraphcore.l1loss([y], 0.5, popart.ReductionType.Sum)
    found = run(session_for(builder, [y, *("Gradient___" + name for name in (x, y, *statistics))], loss), {x: xs})
    np.testing.assert_array_equal(found["Gradient___" + y], np.sign(found[y]) / 2, strict=True)
    for name in statistics:
        assert found["Gradient___" + name].tolist() == [0] * shape[1]
    if xs.size:
        leaf = torch.tensor(xs, requires_grad=True)
        (nn.functional.batch_norm(leaf, None, None, training=True) + 1).abs().sum().div(2).backward()
        np.testing.assert_allclose(found["Gradient___" + x], leaf.grad, atol=1e-5)


def test_the_rng_state_repeats_dropout_and_stochastic_rounding_in_any_session():
    builder, start = popart.Builder(), np.ones(200, np.float16)
    (y,) = builder.aiOnnx.dropout([builder.addInitializedInputTensor(start, "w")], 1)
    loss, sgd = builder.aiGraphcore.identityloss([y], popart.ReductionType.Sum), popart.ConstSGD(1e-4)
    first, second = (session_for(builder, [y, "w"], loss, sgd, 2, enableStochasticRounding=True) for _ in range(2))
    first.setRandomSeed(2**64 - 1)
    earlier, state = run(first, {}), first.getRNGState()
    assert all(0 <= word < 2**32 for word in state)
    first.weightsFromHost()
    expected = run(first, {})
    assert (expected["w"] != earlier["w"]).any()
    for session in first, second:
        session.weightsFromHost()
        session.setRNGState(np.array(state, np.uint32))
        np.testing.assert_equal(run(session, {}), expected)
    for wrong in [*state, 0], [-1, *state[1:]]:
        with pytest.raises(popart.popart_exception, match="setRNGState takes the 4 words that getRNGState returns"):
            first.setRNGState(wrong)


def test_dropout_differs_by_micro_batch_and_one_seed_repeats_it():
    builder, ones = popart.Builder(), np.ones((8, 500), np.float32)
    x = builder.addInputTensor("FLOAT", [500])
    (y,) = builder.aiOnnx.dropout([x], 1, 0.2)
    loss, gradient = builder.aiGraphcore.identityloss([y], popart.ReductionType.Sum), "Gradient___" + x
    first, second = (session_for(builder, [y, gradient], loss, batches=2, accumulation=2, replicas=2) for _ in range(2))

    def draws(session, seed=None):
        if seed is not None:
            session.setRandomSeed(seed)
        runs = [run(session, {x: ones}) for _ in range(2)]
        np.testing.assert_array_equal(runs[0][gradient], runs[0][y])
        return np.concatenate([anchors[y].reshape(8, 500) for anchors in runs])

    assert (draws(first) != draws(second)).any()
    seeded = draws(first, 2**64 - 1)
    assert (len(np.unique(seeded, axis=0)), set(seeded.flat)) == (16, {0, 1.25})
    assert seeded.mean() == pytest.approx(1, abs=0.03)
    assert (seeded == draws(first, 2**64 - 1)).all()
    assert (seeded == draws(second, 2**64 - 1)).all()
    assert (seeded != draws(first, 7)).any()
    assert (run(session_for(builder, [y], batches=8), {x: ones})[y] == 1).all()


def test_random_operators_give_new_values_in_each_inference_run():
    builder = popart.Builder()
    y = builder.aiOnnx.randomnormal([6])
    session, runs = session_for(builder, [y], batches=2, replicas=2), []
    for _ in range(2):
        session.setRandomSeed(3)
        runs.append(np.concatenate([run(session, {})[y] for _ in range(2)]))
    np.testing.assert_array_equal(*runs)
    assert len(np.unique(runs[0])) == runs[0].size


def exported(net, x, **settings):
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(net, (x,), file := io.BytesIO(), dynamo=False, input_names=["x"], **settings)
    return file.getvalue()


def test_a_model_from_pytorch_trains_each_of_its_parameters(tmp_path):
    """The exporter stores the two norms' equal parameters once."""
    layers = [nn.Conv1d(2, 3, 2), nn.LayerNorm(4), nn.Tanh(), nn.LayerNorm(4), nn.Flatten(), nn.Linear(12, 3)]
    net, xs, labels = nn.Sequential(*layers), normal(3, 4, 2, 5), np.arange(12).reshape(3, 4) % 3
    builder = popart.Builder(exported(net, torch.tensor(xs[0])))
    (y,), label = builder.getOutputTensorIds(), builder.addInputTensor("INT32", [4])
    loss = builder.aiGraphcore.nllloss([builder.aiOnnx.softmax([y]), label])
    session, sgd = session_for(builder, [], loss, batches=3), torch.optim.SGD(net.parameters(), 0.1)
    run(session, {"x": xs, label: labels})
    for x, target in zip(torch.tensor(xs), torch.tensor(labels), strict=True):
        sgd.zero_grad()
        nn.functional.cross_entropy(net(x), target).backward()
        sgd.step()
    for name, parameter in net.named_parameters():
        np.testing.assert_allclose(weights_of(session, name)[0], parameter.detach(), atol=1e-5, err_msg=name)
    session.modelToHost(path := tmp_path / "trained.onnx")
    onnx.checker.check_model(path)
    found = run(session_for(path, [y]), {"x": xs[0]})[y]
    np.testing.assert_allclose(found, net(torch.tensor(xs[0])).detach(), atol=1e-5)


def test_symbolic_sizes_come_from_an_input_shape_info():
    net, x = nn.Linear(3, 2), normal(5, 3)
    model = exported(net, torch.zeros(1, 3), output_names=["y"], dynamic_axes={"x": {0: "batch"}})

    def made(*form):
        shapes, device = popart.InputShapeInfo(), popart.DeviceManager().createCpuDevice()
        if form:
            shapes.add("x", popart.TensorInfo(*form))
        return popart.InferenceSession(model, popart.DataFlow(1, ["y"]), device, inputShapeInfo=shapes)

    session = made("FLOAT", [5, 3])
    assert session.getInfo("y").shape() == [5, 2]
    session.prepareDevice()
    np.testing.assert_allclose(run(session, {"x": x})["y"], net(torch.tensor(x)).detach(), atol=1e-6)
    with pytest.raises(popart.popart_exception, match="shape of the input 'x'; give it in an InputShapeInfo"):
        made()
    for form in ("FLOAT", [5, 4]), ("FLOAT", [3]), ("FLOAT16", [5, 3]):
        with pytest.raises(popart.popart_exception, match=r"'x' is FLOAT \[\?, 3\] in the model"):
            made(*form)


def test_calls_out_of_order_are_refused(tmp_path):
    (builder, loss), inputs = regression(), {"x": normal(2, 3)}
    session = popart.TrainingSession(
        fnModel=builder.getModelProto(),
        dataFlow=popart.DataFlow(1, {}),
        loss=loss,
        optimizer=popart.ConstSGD(1),
        deviceInfo=popart.DeviceManager().createCpuDevice(),
        patterns=popart.Patterns(popart.PatternsLevel.All),
    )
    assert session.getInfo("Gradient___MatMul:0").shape() == [2, 4]
    for call in lambda: run(session, inputs), lambda: session.setRandomSeed(1), lambda: session.modelToHost(tmp_path):
        with pytest.raises(popart.popart_exception, match="call prepareDevice before"):
            call()
    session.prepareDevice()
    for _ in range(2):
        with pytest.raises(popart.popart_exception, match="call weightsFromHost before run"):
            run(session, inputs)
        session.weightsFromHost()
        run(session, inputs)
        session.resetHostWeights(builder.getModelProto())


@pytest.mark.parametrize(("loss", "message"), [("L2:0", "'L2:0' is not a tensor"), ("MatMul:0", r"is FLOAT \[2, 4\]")])
def test_the_loss_must_be_a_scalar_of_the_model(loss, message):
    with pytest.raises(popart.popart_exception, match=message):
        session_for(regression()[0], [], loss)


def test_a_small_session_imports_neither_keras_nor_the_compiler():
    script = """
import sys, numpy as np, popart
builder = popart.Builder()
x, label = builder.addInputTensor("FLOAT", [2, 3]), builder.addInputTensor("INT32", [2])
y = builder.aiOnnx.matmul([x, builder.addInitializedInputTensor(np.ones((3, 4), np.float32))])
loss = builder.aiGraphcore.nllloss([builder.aiOnnx.softmax(builder.aiOnnx.dropout([y], 1)), label])
flow, device = popart.DataFlow(2, [loss, "Gradient___" + x]), popart.DeviceManager().createCpuDevice()
session = popart.TrainingSession(builder.getModelProto(), flow, loss, popart.Adam({}), device)
session.prepareDevice()
session.weightsFromHost()
session.run(popart.PyStepIO({x: np.ones(12, np.float32), label: np.ones(4, np.int32)}, session.initAnchorArrays()))
print(sorted({"keras", "sympy", "torch._dynamo"} & set(sys.modules)))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert done.stdout.strip() == "[]", done.stderr
