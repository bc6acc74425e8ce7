"""`TensorInfo`, and a builder's names, scopes, attributes and models."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import popart
from popart import TensorInfo, attributes, builder_shapes
from tests.popart_front.sessions import run, session_for

X = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture
def builder():
    builder = popart.Builder()
    builder.addInputTensor(TensorInfo(X), "x")
    return builder


def model_of(builder):
    return onnx.load_from_string(builder.getModelProto())


@pytest.mark.parametrize("dtype", ["FLOAT16", np.float16, np.dtype("float16"), popart.DataType.FLOAT16])
def test_tensor_info_describes_a_tensor(dtype):
    info = TensorInfo(dtype, np.array([2, 3]))
    info.shape().append(4)
    assert info == TensorInfo(X.astype(np.float16))
    assert (info.shape(), info.rank(), info.dim(1), info.nelms(), info.nbytes()) == ([2, 3], 2, 3, 6, 12)
    assert (info.data_type(), info.data_type_lcase(), info.dataType()) == (
        "FLOAT16",
        "float16",
        popart.DataType.FLOAT16,
    )


@pytest.mark.parametrize("dtype", ["float", np.complex64, None, 1])
def test_tensor_info_refuses_other_types(dtype):
    with pytest.raises(popart.popart_exception, match="is not supported; use"):
        TensorInfo(dtype, [1])


def test_the_first_use_locks_the_opset():
    default, chosen = popart.Builder(), popart.Builder()
    assert default.aiOnnx.version == popart.defaultAiOnnxOpset == 10
    with pytest.raises(RuntimeError, match="already defined as 10"):
        _ = default.aiOnnxOpset9
    [kept] = chosen.checkpointOutput([chosen.addInputTensor("FLOAT", [2])])
    assert chosen.getTensorShape(kept) == [2]
    assert chosen.aiOnnxOpset7.version == chosen.aiOnnx.version == 7


def test_inputs_take_their_arguments_by_position_or_name():
    builder, info, settings = popart.Builder(), TensorInfo(X), popart.InputSettings()
    names = [
        builder.addInputTensor(info),
        builder.addInputTensor("FLOAT", [2, 3]),
        builder.addInputTensor(info, settings, "a"),
        builder.addInputTensor(tensorInfo=info, settings=settings, debugContext="a"),
        builder.addInputTensor("FLOAT", shape=(2, 3), debugContext="b"),
        builder.addInitializedInputTensor(X),
        builder.addInitializedInputTensor(X, "w"),
        builder.addInitializedInputTensor(X, popart.VariableSettings(), "w"),
    ]
    assert names == builder.getInputTensorIds() == ["input", "input/1", "a", "a/1", "b", "init_input", "w", "w/1"]
    assert [builder.isInitializer(name) for name in names] == [False] * 5 + [True] * 3
    assert all(builder.getTensorShape(name) == [2, 3] for name in names)


def test_outputs_are_named_by_operator_and_scope(builder):
    assert [builder.aiOnnx.relu(["x"], "same") for _ in range(3)] == ["Relu:0", "Relu:0/1", "Relu:0/2"]
    with builder.nameScope("a"), builder.nameScope("b"):
        assert builder.getNameScope("name") == "a/b/name"
        assert builder.aiGraphcore.l1loss(["x"], 0.1, debugContext="loss") == "a/b/L1:0"
    assert builder.reshape_const(builder.aiOnnx, ["x"], [-1]) == "Reshape:0"
    assert builder.getTensorShape("Reshape:0") == [6]
    builder.addOutputTensor("Reshape:0")
    assert builder.getOutputTensorIds() == ["Reshape:0"]
    assert "Relu:0" in builder.getValueTensorIds()


def test_placement_scopes_nest_and_restore(builder):
    with builder.virtualGraph(1), builder.pipelineStage(2):
        with builder.virtualGraph(0):
            inner = builder.aiOnnx.relu(["x"])
        assert (builder.getVirtualGraph(), builder.getPipelineStage()) == (1, 2)
    assert not builder.hasVirtualGraph()
    assert not builder.hasPipelineStage()
    with pytest.raises(popart.popart_exception, match="no pipeline stage"):
        builder.getPipelineStage()
    builder.pipelineStage(inner, 5)
    assert {a.name: a.i for a in model_of(builder).graph.node[0].attribute} == {
        "__ipu_number": 0,
        "__pipeline_stage": 5,
    }


@pytest.mark.parametrize(
    ("kind", "value"),
    [("Int64", 3), ("Int64Vector", [1, 2]), ("Float", 0.5), ("FloatVector", [0.5]), ("String", "a"), ("Bool", True)],
)
def test_a_node_attribute_is_kept_and_changes_no_result(builder, kind, value):
    y = builder.aiOnnx.neg(["x"])
    builder.addNodeAttribute("note", value, {y})
    assert getattr(builder, f"get{kind}NodeAttribute")("note", {y}) == value
    with pytest.raises(popart.popart_exception, match="already has"):
        builder.addNodeAttribute("note", value, {y})
    np.testing.assert_array_equal(run(session_for(builder, [y]), {"x": X})[y], -X)
    builder.removeNodeAttribute("note", {y})
    assert builder.getAllNodeAttributeNames({y}) == []


def test_hints_are_recorded_and_change_no_result(builder):
    with (
        builder.executionPhase(1),
        builder.schedulePriority(2),
        builder.outlineAttributes({"a": "b"}),
        builder.recomputeOutput(popart.RecomputeType.Checkpoint),
        builder.outputTensorLocation(popart.TensorLocation(popart.TensorStorage.OffChip)),
    ):
        y = builder.aiOnnx.neg(["x"])
        assert builder.hasExecutionPhase()
    assert not builder.getRecomputeOutputInBackwardPass(y)
    builder.recomputeOutputInBackwardPass(y)
    builder.setInplacePreferences(y, {"NegInplace": 1.0})
    builder.setSerializeMatMul({y}, "output_channels", 2, keep_precision=True)
    builder.setPartialsType(y, "HALF")
    builder.setAvailableMemoryProportion(y, 0.5)
    builder.setEnableConvDithering(y, True)
    builder.excludePatterns(y, ["InPlace"])
    assert (builder.getPartialsType(y), builder.getExecutionPhase(y)) == ("HALF", 1)
    assert builder.getRecomputeOutputInBackwardPass(y)
    assert set(builder.getAllNodeAttributeNames(y)) == set(attributes.HINTS.values())
    builder.addOutputTensor(y)
    onnx.checker.check_model(builder.getModelProto(), full_check=True)
    np.testing.assert_array_equal(run(session_for(builder, [y]), {"x": X})[y], -X)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.uint32, np.bool_, np.int64])
@pytest.mark.parametrize("array", [X.T, np.array(3), np.ones(2**20 + 1)], ids=["transposed", "scalar", "large"])
def test_an_initializer_reads_back(array, dtype):
    builder = popart.Builder()
    builder.addInitializedInputTensor(array.astype(dtype))
    [tensor] = model_of(builder).graph.initializer
    assert np.array_equal(numpy_helper.to_array(tensor), array.astype(dtype))
    assert bool(tensor.float_data) == (dtype == np.float32 and array.size < 100)


def test_only_weights_are_trainable(builder):
    parts = [builder.addInitializedInputTensor(X[0], name) for name in ("scale", "shift", "mean", "variance")]
    builder.addInitializedInputTensor(np.array([6]))
    builder.aiOnnx.batchnormalization(["x", *parts], 5)
    assert builder.getTrainableTensorIds() == ["scale", "shift"]


def test_a_saved_model_can_be_extended(builder, tmp_path):
    y = builder.aiOnnxOpset9.neg(["x"])
    builder.setGraphName("first")
    builder.saveModelProto(str(tmp_path / "model.onnx"))
    for source in (builder.getModelProto(), str(tmp_path / "model.onnx")):
        again = popart.Builder(source)
        again.addOutputTensor(z := again.aiOnnx.neg([y]))
        assert (z, again.aiOnnx.version, model_of(again).graph.name) == ("Neg:0/1", 9, "first")
        np.testing.assert_array_equal(run(session_for(again, [z]), {"x": X})[z], X)


def test_a_model_with_symbolic_sizes_stays_valid():
    graph = helper.make_graph([], "graph", [helper.make_tensor_value_info("x", 1, ["batch", 3])], [])
    builder = popart.Builder(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 11)]).SerializeToString())
    y = builder.aiOnnx.relu(["x"])
    assert builder.getTensorShape(y) == [0, 3]
    builder.addOutputTensor(y := builder.aiOnnx.transpose([y]))
    assert builder.getTensorShape(y) == [3, 0]
    onnx.checker.check_model(builder.getModelProto(), full_check=True)


def test_a_custom_operator_runs_or_is_refused_by_name(builder):
    [y] = builder.customOp("Scale", 1, "ai.graphcore", ["x"], {"scale": 2.0})
    np.testing.assert_array_equal(run(session_for(builder, [y]), {"x": X})[y], 2 * X)
    builder.addOutputTensor(z := builder.customOp("Cube", 1, "com.example", [y], {})[0])
    with pytest.raises(popart.popart_exception, match="Cube"):
        session_for(builder, [z])


def test_asking_for_the_shape_of_a_bad_node_names_the_cause(builder):
    y = builder.aiOnnx.relu([builder.aiOnnx.matmul(["x", "x"])])
    builder.addOutputTensor(y)
    with pytest.raises(popart.popart_exception, match=r"MatMul.*\[2, 3\], \[2, 3\]"):
        builder.getTensorShape(y)
    with pytest.raises(popart.popart_exception, match="MatMul"):
        session_for(builder, [y])
    with pytest.raises(popart.popart_exception, match="'y' is not a tensor"):
        builder.getTensorShape("y")


def test_asking_for_every_shape_looks_at_each_node_once(builder, monkeypatch):
    parsed, parse, y = [], builder_shapes.parse_model, "x"
    monkeypatch.setattr(builder_shapes, "parse_model", lambda model: parsed.extend(model.graph.node) or parse(model))
    for _ in range(50):
        assert builder.getTensorShape(y := builder.aiOnnx.relu([y])) == [2, 3]
    assert len(parsed) == 50
