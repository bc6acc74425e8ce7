"""Call, If, Loop and Scan, with bodies from subgraph builders."""

import numpy as np
import onnx
import onnxruntime
import pytest

import popart
from popart import TensorInfo
from tests.popart_front.sessions import run, session_for

X, W = np.array([1, -2, 3], np.float32), np.array([2, 0.5, -1], np.float32)
GRADIENT = popart.reservedGradientPrefix()


def start(opset=11):
    builder = popart.Builder(opsets={"ai.onnx": opset, "ai.graphcore": 1})
    return builder, builder.addInputTensor(TensorInfo(X), "x"), builder.addInitializedInputTensor(W, "w")


def check(builder, y, value, gradient, feeds=None, runtime=True):
    """`gradient` is that of the sum of `y` by the weight."""
    feeds = {"x": X} | (feeds or {})
    assert builder.getTensorShape(y) == list(value.shape)
    builder.addOutputTensor(y)
    onnx.checker.check_model(builder.getModelProto(), full_check=True)
    if runtime:
        np.testing.assert_allclose(onnxruntime.InferenceSession(builder.getModelProto()).run([y], feeds)[0], value)
    loss = builder.aiGraphcore.identityloss([y], popart.ReductionType.Sum)
    found = run(session_for(builder, [y, GRADIENT + "w"], loss), feeds)
    np.testing.assert_allclose(found[y], value)
    np.testing.assert_allclose(found[GRADIENT + "w"], gradient)


@pytest.mark.parametrize("inputs", ["typed", "untyped", "from the parent", "of another model"])
def test_a_subgraph_can_be_called_twice(inputs):
    builder, x, w = start()
    callee = popart.Builder() if inputs == "of another model" else builder.createSubgraphBuilder()
    if inputs == "from the parent":
        own = [callee.addInputTensorFromParentGraph(name) or name for name in (x, w)]
    else:
        own = [
            callee.addUntypedInputTensor() if inputs == "untyped" else callee.addInputTensor("FLOAT", [3]) for _ in "xw"
        ]
    callee.addOutputTensor(callee.aiOnnx.mul(own))
    once = builder.aiGraphcore.call([x, w], 1, callee)
    check(builder, builder.aiGraphcore.call([*once, w], 1, callee)[0], X * W * W, 2 * X * W, runtime=False)


def test_calls_nest_and_read_outer_tensors():
    builder, x, w = start()
    outer = builder.createSubgraphBuilder()
    inner = outer.createSubgraphBuilder()
    inner.addOutputTensor(inner.aiOnnx.mul([inner.addUntypedInputTensor(), w]))
    outer.addOutputTensor(outer.aiGraphcore.call([outer.addUntypedInputTensor()], 1, inner)[0])
    check(builder, builder.aiGraphcore.call([x], 1, callee=outer)[0], X * W, X, runtime=False)


@pytest.mark.parametrize("condition", [True, False])
def test_if_has_else_branch_as_its_first_argument(condition):
    builder, x, w = start()
    chosen = builder.addInputTensor(TensorInfo("BOOL", []))
    then, otherwise = builder.createSubgraphBuilder(), builder.createSubgraphBuilder()
    then.addInputTensorFromParentGraph(x)
    then.addOutputTensor(then.aiOnnx.mul([then.aiOnnx.mul([x, w]), then.addInitializedInputTensor(X)]))
    otherwise.addInputTensorFromParentGraph(w)
    otherwise.addOutputTensor(w)
    [y] = builder.aiOnnx.logical_if([chosen], 1, otherwise, then)
    check(builder, y, *((X * W * X, X * X) if condition else (W, [1, 1, 1])), {chosen: np.array(condition)})


@pytest.mark.parametrize("opset", [10, 11])
@pytest.mark.parametrize("scanned", [False, True])
def test_a_loop_carries_state_and_stacks_its_scan_outputs(opset, scanned):
    builder, x, w = start(opset)
    body = builder.createSubgraphBuilder()
    body.addInputTensor(TensorInfo("INT64", []))
    going = body.addInputTensor(TensorInfo("BOOL", []))
    product = body.aiOnnx.mul([body.addUntypedInputTensor(x), w])
    for name in (going, product, product):
        body.addOutputTensor(name)
    limits = [builder.aiOnnx.constant(np.array(value)) for value in (2, True)]
    last, steps = builder.aiOnnx.loop([*limits, x], 2, body)
    if scanned:
        check(builder, steps, np.stack([X * W, X * W * W]), X + 2 * X * W)
    else:
        check(builder, last, X * W * W, 2 * X * W)


@pytest.mark.parametrize("opset", [9, 11])
def test_scan_iterates_over_its_input(opset):
    builder, x, w = start(opset)
    body = builder.createSubgraphBuilder()
    total = body.aiOnnx.add([body.addInputTensor("FLOAT", []), body.addInputTensor("FLOAT", [])])
    body.addOutputTensor(total)
    body.addOutputTensor(body.aiOnnx.identity([total]))
    zero = builder.aiOnnx.constant(np.float32(0))
    _, sums = builder.aiOnnx.scan([zero, builder.aiOnnx.mul([x, w])], 2, body, 1)
    check(builder, sums, np.cumsum(X * W), X * [3, 2, 1])


def test_names_are_unique_across_parent_and_children():
    builder, x, _ = start()
    child = builder.createSubgraphBuilder()
    assert [each.aiOnnx.relu([x]) for each in (builder, child, builder)] == ["Relu:0", "Relu:0/1", "Relu:0/2"]
    assert child.getTensorShape("Relu:0/1") == [3]
    assert (builder.hasParent(), child.hasParent()) == (False, True)
    with pytest.raises(popart.popart_exception, match="'Relu:0/1' is not a tensor"):
        builder.aiOnnx.relu(["Relu:0/1"])


def test_a_subgraph_must_fit_its_node():
    builder, x, w = start()
    callee = builder.createSubgraphBuilder()
    callee.addOutputTensor(callee.addUntypedInputTensor())
    for args, count in (([x, w], 1), ([x], 2)):
        with pytest.raises(popart.popart_exception, match=f"{len(args)} inputs and {count} outputs, but .* 1 and 1"):
            builder.aiGraphcore.call(args, count, callee)
    with pytest.raises(popart.popart_exception, match="'absent' is not a tensor"):
        callee.addInputTensorFromParentGraph("absent")
