"""Weights have a copy on the host and one on the device, and a saved model resumes exactly."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import popart
from tests.popart_front.sessions import run, session_for, weights_of

START, X = np.array([1, -2, 3], np.float32), np.array([0.5, 1, 2], np.float32)


def product(start=START, name="w"):
    builder = popart.Builder()
    x, w = builder.addInputTensor(start.dtype, start.shape, "x"), builder.addInitializedInputTensor(start, name)
    y = builder.aiOnnx.mul([x, w])
    return builder, y, builder.aiGraphcore.identityloss([y], popart.ReductionType.Sum)


def read(session):
    session.readWeights(popart.PyWeightsIO({"w": (array := np.empty(3, np.float32))}))
    return array.tolist()


def test_host_and_device_weights_sync_only_on_request(tmp_path):
    builder, y, loss = product()
    session = session_for(builder, [y], loss, popart.ConstSGD(1))
    run(session, {"x": X})
    assert read(session) == START.tolist()
    session.weightsToHost()
    assert read(session) == (START - X).tolist()
    session.weightsFromHost()
    assert run(session, {"x": X})[y].tolist() == (START * X).tolist()
    session.writeWeights(popart.PyWeightsIO({"w": (written := 2 * START)}))
    written[:] = 0
    assert run(session, {"x": X})[y].tolist() == ((START - X) * X).tolist()
    session.weightsFromHost()
    assert run(session, {"x": X})[y].tolist() == (2 * START * X).tolist()
    session.modelToHost(str(tmp_path / "model.onnx"))
    run(session, {"x": X})
    session.weightsFromHost()
    assert weights_of(session, "w")[0].tolist() == (2 * START - X).tolist()


@pytest.mark.parametrize("training", [False, True])
def test_host_weights_are_reset_from_bytes_or_a_file(training, tmp_path):
    builder, y, loss = product()
    session = session_for(builder, [y], loss if training else None, constantWeights=False)
    product(3 * START)[0].saveModelProto(path := str(tmp_path / "model.onnx"))
    for factor, source in (2, product(2 * START)[0].getModelProto()), (3, path):
        session.resetHostWeights(source)
        session.weightsFromHost()
        assert run(session, {"x": X})[y].tolist() == (factor * START * X).tolist()
    other = product(name="v")[0].getModelProto()
    session.resetHostWeights(other, ignoreWeightsInModelWithoutCorrespondingHostWeight=True)
    with pytest.raises(popart.popart_exception, match="no weight 'v'"):
        session.resetHostWeights(other)
    for wrong in START[:2], START.astype(np.float16):
        with pytest.raises(popart.popart_exception, match=r"'w' is FLOAT \[3\] in the session"):
            session.resetHostWeights(product(wrong)[0].getModelProto())


def test_constant_weights_cannot_be_changed():
    builder, y, _ = product()
    session = session_for(builder, [y])
    with pytest.raises(popart.popart_exception, match="writeWeights needs constantWeights"):
        session.writeWeights(popart.PyWeightsIO({"w": START}))
    with pytest.raises(popart.popart_exception, match="resetHostWeights needs constantWeights"):
        session.resetHostWeights(builder.getModelProto())


@pytest.mark.parametrize("method", ["readWeights", "writeWeights"])
@pytest.mark.parametrize(
    ("name", "array", "message"),
    [
        ("v", START, "no weight 'v'"),
        ("w", START[:2], "'w' needs 3 elements"),
        ("w", np.zeros(3), "'w' needs an array of float32"),
        ("w", START[::-1], "'w' to be C-contiguous"),
    ],
)
def test_arrays_for_weights_are_checked(method, name, array, message):
    builder, _, loss = product()
    with pytest.raises(popart.popart_exception, match=message):
        getattr(session_for(builder, [], loss), method)(popart.PyWeightsIO({name: array}))


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize(
    ("optimizer", "state"),
    [
        (popart.SGD({"defaultMomentum": (0.9, True), "defaultWeightDecay": (0.1, True)}), ["Accl___w"]),
        (popart.Adam({}), ["Accl1___w", "Accl2___w", "Step___w"]),
        (popart.Adaptive({}), ["Accl1___w"]),
    ],
)
def test_a_saved_model_resumes_exactly(optimizer, state, accumulation, dtype, tmp_path):
    (builder, y, loss), path = product(START.astype(dtype)), tmp_path / "model.onnx"
    inputs = {"x": np.random.default_rng(0).standard_normal((2, accumulation, 3)).astype(dtype)}

    def made(model):
        return session_for(model, ["w", *state], loss, optimizer, batches=2, accumulation=accumulation)

    run(first := made(builder), inputs)
    first.modelToHost(path)
    onnx.checker.check_model(path, full_check=True)
    saved = {tensor.name: numpy_helper.to_array(tensor) for tensor in onnx.load(path).graph.initializer}
    assert set(saved) == {"w", *state, *(["Accum___w"] if accumulation > 1 and state != ["Accl___w"] else [])}
    np.testing.assert_equal([saved[name] for name in state], weights_of(first, *state))

    resumed, reset = made(path), made(builder)
    reset.resetHostWeights(path)
    reset.weightsFromHost()
    expected = run(first, inputs)
    np.testing.assert_equal(run(resumed, inputs), expected)
    np.testing.assert_equal(run(reset, inputs), expected)
    np.testing.assert_equal(run(session_for(path, [y]), {"x": X.astype(dtype)})[y], saved["w"] * X.astype(dtype))
    first.modelToHost(path)
    resumed.modelToHost(again := tmp_path / "again.onnx")
    assert onnx.load(again) == onnx.load(path)


MOMENTUM = {"defaultMomentum": (0.9, True)}
SEPARATE = popart.SGD(MOMENTUM, accumulatorAndMomentum=popart.SGDAccumulatorAndMomentum.Separate)


def initializers(session, path):
    session.modelToHost(path)
    onnx.checker.check_model(path, full_check=True)
    return {tensor.name for tensor in onnx.load(path).graph.initializer}


@pytest.mark.parametrize(
    ("optimizer", "no_sums", "no_state", "saved"),
    [
        (SEPARATE, False, False, {"Accum___w", "Accl1___w"}),
        (SEPARATE, True, False, {"Accl1___w"}),
        (SEPARATE, False, True, {"Accum___w"}),
        (popart.Adam({}), True, True, set()),
        (popart.SGD(MOMENTUM), True, False, {"Accl___w"}),
        (popart.SGD(MOMENTUM), False, True, {"Accl___w"}),
        (popart.SGD(MOMENTUM), True, True, set()),
    ],
)
def test_disabled_streams_keep_tensors_out_of_a_saved_model(optimizer, no_sums, no_state, saved, tmp_path):
    (builder, _, loss), inputs, path = product(), {"x": np.stack([X, X])}, tmp_path / "whole.onnx"
    run(whole := session_for(builder, ["w"], loss, optimizer, accumulation=2), inputs)
    whole.modelToHost(path)
    disabled = {"disableGradAccumulationTensorStreams": no_sums, "disableOptimizerStateTensorStreams": no_state}
    session = session_for(path, ["w"], loss, optimizer, accumulation=2, **disabled)
    np.testing.assert_equal(run(session, inputs), run(whole, inputs))
    assert initializers(session, tmp_path / "model.onnx") == {"w", *saved}
    session.weightsFromHost()
    np.testing.assert_equal(run(session, inputs), run(whole, inputs))
    session.resetHostWeights(path)


@pytest.mark.parametrize("name", ["Accum___w", "Accl___Accum___w"])
def test_a_model_with_a_separate_accumulator_resumes_under_combined_momentum(name, tmp_path):
    (builder, _, loss), inputs, path = product(), {"x": np.stack([X, X])}, tmp_path / "model.onnx"

    def made(model):
        return session_for(model, ["w"], loss, popart.SGD(MOMENTUM), accumulation=2)

    run(first := made(builder), inputs)
    first.modelToHost(path)
    model = onnx.load(path)
    model.graph.initializer.append(numpy_helper.from_array(np.zeros(3, np.float32), name))
    resumed, reset, expected = made(model.SerializeToString()), made(builder), run(first, inputs)
    reset.resetHostWeights(model.SerializeToString())
    reset.weightsFromHost()
    for session in resumed, reset:
        np.testing.assert_equal(run(session, inputs), expected)
        assert initializers(session, path) == {"w", "Accl___w"}


def test_float16_values_packed_in_pairs_are_read():
    builder, y, _ = product(START.astype(np.float16))
    model = onnx.load_from_string(builder.getModelProto())
    model.graph.initializer[0].ClearField("raw_data")
    model.graph.initializer[0].int32_data[:] = np.array([*START, 0], np.float16).view(np.int32).tolist()
    found = run(session_for(model.SerializeToString(), [y]), {"x": X.astype(np.float16)})[y]
    assert found.tolist() == (START * X).tolist()
