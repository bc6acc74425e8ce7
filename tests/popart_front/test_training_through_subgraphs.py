"""How a training session treats the weights and statistics that subgraphs use."""

import numpy as np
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


def test_a_weight_that_belongs_to_a_subgraph_gets_a_warning(builder, warned):
    def body(callee, own):
        return callee.aiOnnx.mul([*own, callee.addInitializedInputTensor(np.float32([1, 2]), "w")])

    y = called(builder, [builder.addInputTensor("FLOAT", [2])], body)
    session_for(builder, [], builder.aiGraphcore.l1loss([y], 1))
    assert warned() == ["'w' belongs to a subgraph, so it is not trained; add it to the main graph"]


def test_scanned_outputs_need_a_constant_trip_count(builder):
    trips, body = builder.addInputTensor("INT64", []), builder.createSubgraphBuilder()
    trip, going = body.addInputTensor("INT64", []), body.addInputTensor("BOOL", [])
    body.addOutputTensor(going)
    body.addOutputTensor(body.addInputTensor("INT64", []))
    body.addOutputTensor(body.aiOnnx.neg([trip]))
    _, scanned = builder.aiOnnx.loop([trips, builder.aiOnnx.constant(np.array(True)), trips], 2, body)
    with pytest.raises(popart.popart_exception, match="need a constant trip count"):
        session_for(builder, [scanned])
