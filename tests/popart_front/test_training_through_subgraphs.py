"""How a training session treats the weights and statistics that subgraphs use."""

import numpy as np
import onnx
import pytest

import popart
from tests.popart_front.sessions import run, session_for, weights_of

DECAYING = popart.ConstSGD(0.1, 0.5)


@pytest.fixture
def builder():
    return popart.Builder()


def called(builder, inputs, body):
    callee = builder.createSubgraphBuilder()
    callee.addOutputTensor(body(callee, [callee.addUntypedInputTensor() for _ in inputs]))
    return builder.aiGraphcore.call(inputs, 1, callee)[0]


def test_a_batch_norm_in_a_call_updates_its_statistics(builder):
    x = builder.addInputTensor("FLOAT", [2, 1])
    tensors = [builder.addInitializedInputTensor(np.float32([value])) for value in (1, 0, 0, 1)]
    y = called(builder, [x, *tensors], lambda callee, own: callee.aiOnnx.batchnormalization(own, 5, momentum=0.5)[0])
    session = session_for(builder, [], builder.aiGraphcore.l1loss([y], 1), DECAYING)
    run(session, {x: np.float32([0, 4])})
    np.testing.assert_allclose(weights_of(session, *tensors[2:]), [[1], [2.5]])


def test_a_weight_that_a_call_detaches_is_not_trained(builder):
    w = builder.addInitializedInputTensor(np.float32([1, 2]))
    y = called(builder, [w], lambda callee, own: callee.aiGraphcore.detach(own))
    session = session_for(builder, [], builder.aiGraphcore.l1loss([y], 1), DECAYING)
    run(session, {})
    np.testing.assert_array_equal(weights_of(session, w), [[1, 2]])


def test_a_weight_in_a_branch_that_is_not_taken_only_decays(builder):
    x, flag = builder.addInputTensor("FLOAT", [2]), builder.addInputTensor("BOOL", [])
    w, branches = builder.addInitializedInputTensor(np.float32([1, 2])), []
    for factor in (x, w):
        branches.append(builder.createSubgraphBuilder())
        branches[-1].addOutputTensor(branches[-1].aiOnnx.mul([x, factor]))
    loss = builder.aiGraphcore.l1loss(builder.aiOnnx.logical_if([flag], 1, *branches), 1)
    session = session_for(builder, [], loss, DECAYING)
    run(session, {x: np.float32([3, 4]), flag: np.array(False)})
    np.testing.assert_allclose(weights_of(session, w), [[0.95, 1.9]], rtol=1e-6)


def test_a_callees_own_weight_trains_once_for_all_calls_and_is_saved(builder, tmp_path):
    x, callee = builder.addInputTensor("FLOAT", [2]), builder.createSubgraphBuilder()
    own, w = callee.addInputTensor("FLOAT", [2]), callee.addInitializedInputTensor(np.float32([1, 2]), "w")
    callee.addOutputTensor(callee.aiOnnx.mul([own, w]))
    y = builder.aiGraphcore.call(builder.aiGraphcore.call([x], 1, callee), 1, callee)
    loss = builder.aiGraphcore.l1loss(y, 1, popart.ReductionType.Sum)
    session = session_for(builder, [], loss, popart.ConstSGD(0.1))
    run(session, {x: np.float32([3, 1])})
    expected = [[1 - 0.1 * 2 * 3, 2 - 0.1 * 2 * 2]]  # The gradient of x * w**2 is 2 * x * w.
    np.testing.assert_allclose(weights_of(session, w), expected, rtol=1e-6)

    session.modelToHost(tmp_path / "model.onnx")
    saved = onnx.load(tmp_path / "model.onnx").graph.initializer
    np.testing.assert_allclose([onnx.numpy_helper.to_array(tensor) for tensor in saved], expected, rtol=1e-6)


def test_weights_of_one_name_in_two_branches_train_separately():
    branch = "b () => (float[2] o) <float[2] w = {{{}}}> {{ o = Mul(x, w) }}".format
    model = onnx.parser.parse_model(f"""<ir_version: 6, opset_import: ["": 11]>
        g (float[2] x, bool flag) => (float loss) {{
            y = If(flag) <then_branch = {branch("1, 2")}, else_branch = {branch("5, 6")}>
            loss = ReduceSum <keepdims = 0> (y)
        }}""")
    device = popart.DeviceManager().createCpuDevice()
    session = popart.TrainingSession(model.SerializeToString(), popart.DataFlow(1), "loss", popart.ConstSGD(1), device)
    session.prepareDevice()
    session.weightsFromHost()
    run(session, {"x": np.float32([3, 4]), "flag": np.array(False)})
    assert [w.tolist() for w in weights_of(session, "w__1", "w__2")] == [[1, 2], [2, 2]]


def test_scanned_outputs_need_a_constant_trip_count(builder):
    trips, body = builder.addInputTensor("INT64", []), builder.createSubgraphBuilder()
    trip, going = body.addInputTensor("INT64", []), body.addInputTensor("BOOL", [])
    body.addOutputTensor(going)
    body.addOutputTensor(body.addInputTensor("INT64", []))
    body.addOutputTensor(body.aiOnnx.neg([trip]))
    _, scanned = builder.aiOnnx.loop([trips, builder.aiOnnx.constant(np.array(True)), trips], 2, body)
    with pytest.raises(popart.popart_exception, match="need a constant trip count"):
        session_for(builder, [scanned])
