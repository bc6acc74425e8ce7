"""Inputs and outputs, batch sizes, functions and subgraphs."""

import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import AttributeProto, TensorProto, helper, numpy_helper
from torch.fx.experimental.proxy_tensor import make_fx

import treadle
from tests.onnx_front.exports import Cnn, Transformer, export
from tests.onnx_front.models import model_of, normal, runtime
from treadle.errors import DimensionError, InputError
from treadle.onnx import Backend, load, save

node = helper.make_node


def assert_each_sample_like_runtime(model, **inputs):
    """ONNX Runtime takes the samples one by one, as the file demands."""
    count = len(next(iter(inputs.values())))
    rows = [runtime(model, {name: x[k : k + 1] for name, x in inputs.items()})[0] for k in range(count)]
    np.testing.assert_allclose(load(model)(**inputs).detach(), np.concatenate(rows), atol=1e-5)


def subgraph(nodes, inputs, outputs, tensors=None):
    declared = [
        [helper.make_tensor_value_info(name, kind, None) for name, kind in side.items()] for side in (inputs, outputs)
    ]
    return helper.make_graph(
        nodes, "inner", *declared, [numpy_helper.from_array(x, n) for n, x in (tensors or {}).items()]
    )


@pytest.fixture
def pair():
    nodes = [node("Sub", ["a", "input:1"], ["difference"]), node("Neg", ["a"], ["negative"])]
    return model_of(nodes, {"a": ["n", 3], "input:1": ["n", 3]}, ["negative", "difference"])


def test_inputs_go_by_position_or_name_and_outputs_in_order(pair):
    module, a, b = load(pair), torch.randn(2, 3), torch.randn(2, 3)
    assert (module.input_names, module.output_names) == (["a", "input:1"], ["negative", "difference"])
    for outputs in module(a, b), module(**{"input:1": b, "a": a}), module(a.numpy(), b.double()):
        torch.testing.assert_close(outputs, (-a, a - b))
    torch.testing.assert_close(load(pair, outputs="negative")(a), -a)


@pytest.mark.parametrize(
    ("inputs", "named", "message"),
    [
        ([(2, 3)], {}, "needs the input 'input:1'"),
        ([(2, 3)] * 3, {}, r"takes 2 inputs \(a, input:1\), but got 3"),
        ([(2, 3)], {"input_1": (2, 3)}, "did you mean input:1"),
        ([(2, 3)], {"a": (2, 3)}, "'a' is given twice"),
        ([(2, 4), (2, 3)], {}, r"'a' has the shape \[2, 4\], but the file declares \[n, 3\]"),
        ([(2, 3), (5, 3)], {}, r"the Sub node of 'difference' failed on inputs of shape \[2, 3\], \[5, 3\]"),
    ],
)
def test_wrong_inputs_are_named(pair, inputs, named, message):
    with pytest.raises(InputError, match=message):
        load(pair)(*map(torch.zeros, inputs), **{name: torch.zeros(shape) for name, shape in named.items()})


def test_integers_are_not_taken_for_floats(pair):
    with pytest.raises(InputError, match=r"'a' must be a tensor of torch.float32, but is torch.uint8"):
        load(pair)(torch.zeros(2, 3, dtype=torch.uint8), torch.zeros(2, 3))


def test_an_unknown_output_gets_a_suggestion(pair):
    with pytest.raises(InputError, match="did you mean negative"):
        load(pair, outputs="negativ")


def test_nodes_may_come_in_any_order():
    model, x = export(Transformer()), Transformer.sample(3)
    expected, nodes = runtime(model, {"x": x.numpy()})[0], list(model.graph.node)

    @settings(max_examples=5)
    @given(st.randoms(use_true_random=True))
    def check(random):
        model.graph.ClearField("node")
        model.graph.node.extend(random.sample(nodes, len(nodes)))
        np.testing.assert_allclose(Backend.run_model(model, [x.numpy()])["y"], expected, atol=1e-5)

    check()


def test_shape_arithmetic_is_folded_anew_for_each_shape():
    net = Transformer()
    module = load(export(net))
    for samples in (3, 5, 3):
        x = net.sample(samples)
        with torch.inference_mode():
            module(x)
        torch.testing.assert_close(module(x), net(x))
        module(x).sum().backward()
    assert sum(node.op_type == "Shape" for node in export(net).graph.node) > 10
    graph = make_fx(lambda x: module(x), tracing_mode="fake", _allow_non_fake_inputs=True)(x).graph
    integers = [node for node in graph.nodes if getattr(node.meta.get("val"), "dtype", None) == torch.int64]
    assert len(integers) < 10  # The tokens, on their way into the embedding.


def test_writing_to_a_constant_output_does_not_change_later_calls():
    module = load(model_of([node("Shape", ["x"], ["y"])], {"x": ["n"]}, ["y"]))
    module(torch.zeros(3)).zero_()
    assert module(torch.zeros(3)).tolist() == [3]


def test_a_finite_mask_stays_finite_in_float16():
    tensors = {"lowest": np.finfo(np.float32).min}
    module = load(model_of([node("Mul", ["x", "lowest"], ["y"])], {"x": ["n"]}, ["y"], tensors)).half()
    assert module(torch.tensor([0.0, 1.0])).tolist() == [0, -65504]


def test_lifting_works_when_constants_and_reshapes_hide_the_batch_axis():
    nodes = [
        node("Concat", ["token", "x"], ["joined"], axis=1),
        node("Reshape", ["joined", "heads"], ["split"]),  # The batch axis is gone from here on.
        node("Softmax", ["split"], ["soft"], axis=0),
        node("RandomUniform", [], ["noise"], shape=[1], low=1.0, high=1.0),
        node("Mul", ["soft", "noise"], ["same"]),
        node("Reshape", ["same", "image"], ["picture"]),
        node("Resize", ["picture", "", "", "sizes"], ["large"]),
        node("Mul", ["large", "gain"], ["y"]),
    ]
    tensors = {"token": normal(1, 1, 4), "heads": [2, 3, 2], "image": [1, 1, 3, 4], "sizes": [1, 1, 6, 8]}
    model = model_of(nodes, {"x": [1, 2, 4], "gain": [1, 1]}, ["y"], tensors)
    assert_each_sample_like_runtime(model, x=normal(5, 2, 4), gain=normal(5, 1))
    with pytest.raises(DimensionError, match=r"'gain' has the shape \[4, 1\].*while 'x' has 5 samples"):
        load(model)(normal(5, 2, 4), normal(4, 1))


def flattening(rows):
    nodes = [
        node("Relu", ["x"], ["h"]),
        node("Reshape", ["h", "shape"], ["flat"], "flatten"),
        node("MatMul", ["flat", "w"], ["y"]),
    ]
    return model_of(nodes, {"x": [rows, 2, 3]}, ["y"], {"shape": [1, -1], "w": normal(6, 4)})


@pytest.mark.parametrize("splits", [[], ["y"]])
def test_a_symbolic_batch_size_that_a_reshape_fixes_at_1_is_lifted(splits, warned):
    assert_each_sample_like_runtime(flattening("n"), x=normal(5, 2, 3))
    assert not warned()
    assert load(flattening("n"), outputs="flat")(normal(5, 2, 3)).shape == (5, 6)
    module = load(flattening("n"))
    trainer = treadle.Trainer(
        module, torch.nn.MSELoss(), torch.optim.SGD(module.parameters()), treadle.Plan(5, splits=splits)
    )
    loss = trainer.run([(normal(5, 2, 3), np.zeros((5, 4), np.float32))])["loss"].item()
    assert loss == pytest.approx(np.mean((normal(5, 2, 3).clip(0).reshape(5, 6) @ normal(6, 4)) ** 2))


@pytest.mark.parametrize(
    ("last", "message"),
    [
        (node("Squeeze", ["x"], ["y"], "culprit"), r"node 'culprit' \(Squeeze\) gives 'y' the shape \[3\]"),
        (node("NonZero", ["x"], ["y"], "culprit"), r"node 'culprit' \(NonZero\) failed.*the size that the file fixes"),
    ],
)
def test_the_node_that_prevents_lifting_is_named(last, message):
    module = load(model_of([last], {"x": [1, 3]}, ["y"]))
    assert module(normal(1, 3)).numel()
    with pytest.raises(InputError, match=message):
        module(normal(4, 3))


def test_a_fixed_batch_size_above_1_runs_in_chunks():
    nodes = [node("Reshape", ["x", "shape"], ["rows"]), node("Softmax", ["rows"], ["y"])]
    module = load(model_of(nodes, {"x": [2, 4]}, ["y"], {"shape": [2, -1]}))
    for samples in (2, 1, 3, 6):
        x = torch.randn(samples, 4)
        torch.testing.assert_close(module(x), x.softmax(1))


def test_batch_norm_does_not_train_on_padding():
    with pytest.raises(DimensionError, match="multiples of that, not on 3 samples"):
        load(export(Cnn(), 2))(Cnn.sample(3))


def test_a_reshape_to_one_that_is_not_the_batch_is_left_alone(warned):
    nodes = [
        node("Neg", ["x"], ["h"]),
        node("Reshape", ["h", "one"], ["all"]),
        node("Softmax", ["all"], ["s"]),
        node("Reshape", ["s", "back"], ["y"]),
    ]
    module, x = load(model_of(nodes, {"x": ["n", 3]}, ["y"], {"one": [1, -1], "back": [-1, 3]})), torch.randn(4, 3)
    assert module(x).sum().item() == pytest.approx(1)
    assert not warned()


def test_a_layer_cannot_be_swapped_but_can_be_put_in_eval_mode():
    module = load(export(Cnn()))
    with pytest.raises(InputError, match=r"fc only holds tensors.*outputs="):
        module.fc = torch.nn.Linear(16, 10)
    before = {name: tensor.clone() for name, tensor in module.statistics().items()}
    module.stem.eval()
    module(Cnn.sample(4))
    assert [torch.equal(tensor, before[name]) for name, tensor in module.statistics().items()] == [
        True,
        True,
        False,
        False,
    ]


def test_a_batch_norm_that_was_exported_in_eval_mode_among_others_stays_so():
    net, x = Cnn(), Cnn.sample(4)
    model = export(net)
    norm = next(node for node in model.graph.node if node.op_type == "BatchNormalization")
    next(attribute for attribute in norm.attribute if attribute.name == "training_mode").i = 0
    del norm.output[1:]
    net.stem.eval()
    torch.testing.assert_close(load(model)(x), net(x))


def test_a_module_can_be_pickled():
    module, x = load(export(Transformer())), Transformer.sample(3)
    torch.testing.assert_close(module(x), pickle.loads(pickle.dumps(module))(x))


def test_local_functions_bind_attributes_and_share_their_weights(tmp_path):
    leaky = node("LeakyRelu", ["h"], ["out"])
    leaky.attribute.append(helper.make_attribute_ref("alpha", AttributeProto.FLOAT, ref_attr_name="slope"))
    body = [
        node("Constant", [], ["w"], value=numpy_helper.from_array(normal(3, 3))),
        node("Gemm", ["in", "w", "c"], ["h"]),
        leaky,
    ]
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("local", 1)]
    layer = helper.make_function(
        "local", "Layer", ["in", "c"], ["out"], body, opsets, attribute_protos=[helper.make_attribute("slope", 0.5)]
    )
    calls = [
        node("Layer", ["x", "b"], ["h"], "one", domain="local", slope=0.2),
        node("Layer", ["h"], ["y"], domain="local"),
    ]
    model = model_of(calls, {"x": [1, 3]}, ["y"], {"b": normal(3)}, functions=[layer])
    model.opset_import.append(opsets[1])
    assert_each_sample_like_runtime(model, x=normal(4, 3))

    module = load(model)
    assert list(module.weights()) == ["b", "one/w"]
    module.weights()["one/w"].data += 1
    save(module, tmp_path / "model.onnx")
    expected = runtime(tmp_path / "model.onnx", {"x": normal(1, 3)})[0]
    np.testing.assert_allclose(module(normal(1, 3)).detach(), expected, atol=1e-5)


def test_weights_and_statistics_inside_subgraphs_train_and_are_saved(tmp_path):
    def branch(seed):
        tensors = {name: 1 + normal(3, seed=seed + k) / 4 for k, name in enumerate(["g", "b", "mean", "var"])}
        return subgraph([node("BatchNormalization", ["state", *tensors], ["r"])], {}, {"r": TensorProto.FLOAT}, tensors)

    step = [
        node("Cast", ["trip"], ["later"], to=TensorProto.BOOL),
        node("If", ["later"], ["normal"], then_branch=branch(0), else_branch=branch(10)),
        node("MatMul", ["normal", "w"], ["next"]),
        node("Identity", ["going"], ["still"]),
    ]
    kinds = {"trip": TensorProto.INT64, "going": TensorProto.BOOL, "state": TensorProto.FLOAT}
    body = subgraph(step, kinds, {"still": TensorProto.BOOL, "next": TensorProto.FLOAT})
    tensors = {"trips": 3, "yes": True, "w": normal(3, 3)}
    model = model_of([node("Loop", ["trips", "yes", "x"], ["y"], body=body)], {"x": [1, 3]}, ["y"], tensors)
    for value in model.graph.node[0].attribute[0].g.input[:2]:
        value.type.tensor_type.shape.SetInParent()
    assert_each_sample_like_runtime(model, x=normal(4, 3))

    module = load(model).train()
    before = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    (module(normal(4, 3)) * torch.randn(4, 3)).sum().backward()
    torch.optim.SGD(module.parameters(), 0.1).step()
    assert (len(module.weights()), len(module.statistics())) == (5, 4)
    assert not any(torch.equal(module.statistics()[name], before[name]) for name in module.statistics())
    save(module, tmp_path / "model.onnx")
    expected = runtime(tmp_path / "model.onnx", {"x": normal(1, 3)})[0]
    np.testing.assert_allclose(module.eval()(normal(1, 3)).detach(), expected, atol=1e-5)


def test_the_backend_runs_a_node_in_a_given_opset():
    x, softmax = normal(2, 3, 4), node("Softmax", ["x"], ["y"])
    assert Backend.run_node(softmax, [x], opset_version=11)[0].sum() == pytest.approx(2)
    assert Backend.run_node(softmax, [x])["y"].sum() == pytest.approx(6)


def test_the_backend_says_what_it_can_run(pair):
    assert Backend.is_compatible(pair)
    assert not Backend.is_compatible(pair, "TPU")
    assert not Backend.is_compatible(model_of([node("Fancy", ["x"], ["y"])], {"x": [1]}, ["y"]))
