"""`aiOnnx`: the methods of each opset, against ONNX's checker and ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import pytest

import popart
from tests.popart_front.sessions import run, session_for

NEWEST = onnx.defs.onnx_opset_version()
RANDOM = np.random.default_rng(0)
KIND = onnx.defs.OpSchema.AttrType
SAMPLES = {KIND.INT: 1, KIND.INTS: [1], KIND.FLOAT: 1.0, KIND.FLOATS: [1.0], KIND.STRING: "a", KIND.STRINGS: ["a"]}


def floats(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def built(opset, method, arrays, *values, **named):
    """Arrays of int64 are constants, as sizes are in a PopART program."""
    builder, ids, feeds = popart.Builder(opsets={"ai.onnx": opset}), [], {}
    for array in arrays:
        if array is None or array.dtype == np.int64:
            ids.append("" if array is None else builder.aiOnnx.constant(array))
        else:
            ids.append(builder.addInputTensor(popart.TensorInfo(array)))
            feeds[ids[-1]] = array
    outputs = getattr(builder.aiOnnx, method)(ids, *values, **named)
    return builder, feeds, outputs if isinstance(outputs, list) else [outputs]


@pytest.mark.parametrize("opset", [6, 7, 8, 9, 10, 11, NEWEST])
def test_every_operator_has_a_method_that_makes_a_valid_node(opset):
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, {"": opset}
    builder = popart.Builder(opsets={"ai.onnx": opset})
    x = builder.addInputTensor("FLOAT", [1, 1, 1])
    names = {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}
    for name in sorted(
        name for name in names - {"Constant", "If", "Loop", "Scan", "SequenceMap"} if onnx.defs.has(name, opset)
    ):
        schema = onnx.defs.get_schema(name, opset)
        if schema.deprecated and opset > 10 and (name, opset) != ("Scatter", 11):
            continue
        method = getattr(builder.aiOnnx, ("logical_" if name in ("And", "Not", "Or", "Xor") else "") + name.lower())
        values = [[x] * schema.min_input] if schema.max_input else []
        values += [max(schema.min_output, 1)] if schema.min_output != schema.max_output else []
        values += [SAMPLES[found.type] for _, found in sorted(schema.attributes.items()) if found.required]
        outputs = method(*values)
        assert (outputs if schema.max_output == 1 else outputs[0]) == f"{name}:0"
    for node in onnx.load_from_string(builder.getModelProto()).graph.node:
        onnx.checker.check_node(node, context)


X, IMAGE = floats(3, 4), floats(2, 2, 4, 4)
CASES = [
    (10, "argmax", [X], (1, 0)),
    (9, "topk", [X], (np.int64(2), 1)),
    (11, "topk", [X, np.array([2])], ()),
    (10, "averagepool", [IMAGE], ([2, 2], 0, 1, [1, 1, 0, 0], np.array([2, 2]))),
    (10, "maxpool", [IMAGE], (1, (2, 2), 0, [], np.array([]), 0, [2, 2])),
    (7, "maxpool", [IMAGE], ([2, 2],)),
    (11, "conv", [IMAGE, floats(4, 1, 2, 2)], ([2, 1], 2, [], [0, 1, 0, 1], [1, 2], "name")),
    (10, "convtranspose", [IMAGE, floats(2, 1, 2, 2)], ()),
    (9, "batchnormalization", [IMAGE, *abs(floats(4, 2))], (1, 0.1)),
    (10, "cast", [X], ("INT32",)),
    (10, "cast", [X], (popart.DataType.FLOAT16,)),
    (10, "cast", [abs(X)], (np.uint32,)),
    (10, "clip", [X], (0.5, np.float32(-0.25))),
    (11, "clip", [X, None, np.array(0.5, np.float32)], ()),
    (10, "concat", [X, X], (np.int32(1),)),
    (9, "constantofshape", [np.array([2, 3])], (np.array(7, np.int32),)),
    (10, "dropout", [X], (1, 0.3)),
    (10, "gather", [X, np.array([[2], [0]], np.int32)], ()),
    (11, "gemm", [X, X], (2, 1, np.True_)),
    (10, "lstm", [floats(3, 2, 4), floats(1, 8, 4), floats(1, 8, 2)], (3, [], [], [], None, "forward", 2)),
    (10, "pad", [X], (np.array([0, 1, 1, 0]), "constant", 2)),
    (10, "reducesum", [X], (None, False)),
    (11, "reducemax", [X], (range(1),)),
    (11, "scatter", [X, np.array([[1, 0, 2, 1]], np.int32), floats(1, 4)], ()),
    (9, "slice", [X], ([3], [1], [1])),
    (10, "split", [X], (2, 1, [1, 3])),
    (18, "split", [X], (2, 1)),
    (10, "transpose", [IMAGE], ([],)),
    (10, "add", [X.astype(np.float16)] * 2, ()),
]


@pytest.mark.parametrize(("opset", "method", "arrays", "values"), CASES, ids=[f"{c[1]}-{c[0]}" for c in CASES])
def test_a_model_is_valid_and_agrees_with_onnx_runtime(opset, method, arrays, values):
    builder, feeds, outputs = built(opset, method, arrays, *values)
    for name in outputs:
        builder.addOutputTensor(name)
    onnx.checker.check_model(builder.getModelProto(), full_check=True)
    wanted = onnxruntime.InferenceSession(builder.getModelProto()).run(outputs, feeds)
    found = run(session_for(builder, outputs), feeds)
    for name, array in zip(outputs, wanted, strict=True):
        assert (builder.getTensorShape(name), builder.getTensorDtypeString(name)) == (list(array.shape), array.dtype)
        np.testing.assert_allclose(found[name], array, 1e-5, 1e-5, strict=True)


def infer(*arguments, **named):
    builder, feeds, outputs = built(*arguments, **named)
    return run(session_for(builder, outputs), feeds)[outputs[-1]]


def test_optional_attributes_are_alphabetical():
    np.testing.assert_array_equal(infer(10, "clip", [X], 0.5, -0.25), X.clip(-0.25, 0.5))


def test_indices_are_int32_and_their_node_takes_attributes():
    builder, _, outputs = built(9, "topk", [X], k=2)
    assert outputs == ["TopK:0", "TopK:1"]
    assert builder.getTensorDtypeString("TopK:1") == "int32"
    builder.virtualGraph(set(outputs), 3)
    assert builder.getVirtualGraph("TopK:1") == 3


def test_an_empty_list_of_axes_reduces_none():
    np.testing.assert_allclose(infer(11, "reducel1", [X], axes=[]), abs(X), strict=True)


@pytest.mark.parametrize("opset", [9, 10])
def test_upsample_works_in_opsets_that_deprecate_it(opset):
    builder = popart.Builder(opsets={"ai.onnx": opset})
    x, scales = builder.addInputTensor(popart.TensorInfo(X)), builder.aiOnnx.constant(np.array([1, 2], np.float32))
    builder.addOutputTensor(y := builder.aiOnnx.upsample([x, scales]))
    onnx.checker.check_model(builder.getModelProto(), full_check=True)
    np.testing.assert_array_equal(run(session_for(builder, [y]), {x: X})["Upsample:0"], X.repeat(2, 1))


@pytest.mark.parametrize(
    ("method", "arrays", "named", "error", "message"),
    [
        ("add", [X], {}, popart.popart_exception, "invalid number of inputs 1; it takes 2"),
        ("dropout", [X], {"num_outputs": 3}, popart.popart_exception, "cannot have 3 outputs"),
        ("conv", [IMAGE, IMAGE], {"strides": [1] * 4}, popart.popart_exception, "strides needs 2 values, not 4"),
        ("averagepool", [IMAGE], {"kernel_shape": [2, 2], "pads": [0, 0]}, popart.popart_exception, "pads needs 4"),
        ("cast", [X], {"to": "REAL"}, popart.popart_exception, "'REAL' is not supported"),
        ("softmax", [X], {"axes": 1}, TypeError, "did you mean axis"),
        ("softmax", [X], {"axis": 0.5}, TypeError, "axis cannot be 0.5"),
        ("concat", [X], {}, TypeError, "needs axis"),
        ("round", [X], {}, AttributeError, "opset 10 has no operator 'round'"),
    ],
)
def test_misuse_names_its_cause(method, arrays, named, error, message):
    with pytest.raises(error, match=message):
        built(10, method, arrays, **named)
