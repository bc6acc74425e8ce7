"""Which tensors train, and choosing them."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper, numpy_helper

from tests.onnx_front.exports import Cnn, export
from tests.onnx_front.models import model_of, normal, runtime
from treadle.errors import InputError
from treadle.onnx import load, save

ONES, ZEROS, TRIANGLE = np.ones(4, np.float32), np.zeros(4, np.float32), np.tri(4, dtype=np.float32)
ANGLES = np.outer(np.arange(4), [1, 0.1]).astype(np.float32)


def chain(text, tensor, *, constants=(), first="MatMul x w"):
    """Build a layer with the output `h`, then nodes such as `Add h t`. `_` is the previous node's output."""
    nodes, tensors = [], {"w": normal(4, 4), "t": tensor, "i": [0, 1, 2, 3]}
    for index, step in enumerate([first, *text.split(", ")]):
        kind, *inputs = step.split()
        names = [{"_": f"v{index - 1}", "h": "v0"}.get(name, name) for name in inputs]
        nodes.append(helper.make_node(kind, names, [f"v{index}"], **{"to": 7} if kind == "Cast" else {}))
    output = nodes[-1].output
    for name in constants:
        nodes.insert(0, helper.make_node("Constant", [], [name], value=numpy_helper.from_array(tensors.pop(name))))
    return model_of(nodes, {"x": ["n", 4]}, output, tensors)


@pytest.mark.parametrize(
    ("text", "tensor"),
    [
        ("Add h t, Softmax _", ZEROS),
        ("Add h t", np.float32([0.5])),
        ("Mul h t", ONES),
        ("Relu h, Add _ t", ZEROS),
        ("PRelu h t", np.float32([0.25])),
        ("Transpose t, MatMul h _", np.eye(4, dtype=np.float32)),
        ("Gather t i, Add h _", normal(4, 4)),
        ("Exp t, Mul h _", normal(4)),
        ("Mul h t, Sin _", normal(4)),
        ("MatMul h t", normal(4, 4) * 1e5),
        ("Gather t i, Add h _", normal(4, 4) / 10 * np.float32([[0], [1], [1], [1]])),
    ],
)
def test_layer_parameters_are_weights(text, tensor):
    assert list(load(chain(text, tensor)).weights()) == ["w", "t"]


@pytest.mark.parametrize(
    ("text", "tensor"),
    [
        ("Mul h t", np.float32(0.125)),
        ("Mul h t", np.float32([0.125])),
        ("Div h t", normal(4)),
        ("Sub h t", normal(4)),
        ("Mul h t", TRIANGLE),
        ("Add h t", TRIANGLE * -1e4),
        ("Add h t", np.where(TRIANGLE, 0, -np.inf).astype(np.float32)),
        ("Relu h, Add _ t, Softmax _", np.zeros((4, 4), np.float32)),
        ("Gather t i, Add h _", np.hstack([np.sin(ANGLES), np.cos(ANGLES)])),
        ("Mul h t", np.sin(np.tile(ANGLES, 2))),
        ("Mul x t, Cos _, Mul h _", normal(4)),
        ("Greater h t, Where _ h x", normal(4)),
        ("Resize h i t", np.float32([1, 2])),
        ("Mul x t, Cast _, Gather h _", normal(4)),
    ],
)
def test_masks_scales_and_settings_are_not_weights(text, tensor):
    assert list(load(chain(text, tensor)).weights()) == ["w"]


def test_the_normalisation_of_an_image_is_no_weight():
    model = chain("Conv h w", normal(1, 3, 1, 1), first="Mul x t")
    assert list(load(model).weights()) == ["w"]


def test_literals_in_constant_nodes_do_not_train_beside_initializers():
    def trains(text, tensor, producer):
        model = chain(text, tensor, constants="t")
        model.producer_name = producer
        return "t" in load(model).weights()

    assert not trains("Mul h t", normal(4), "pytorch")
    assert not trains("Mul h t", ONES, "other")
    assert trains("Mul h t", normal(4), "other")
    assert trains("Add h t", normal(4), "pytorch")


@pytest.mark.parametrize(("name", "count"), [("second.weight", 2), ("onnx::MatMul_7", 1)])
def test_an_identity_with_a_generated_name_keeps_its_weight_tied(name, count):
    nodes = [
        helper.make_node(*parts)
        for parts in [("Identity", ["w"], [name]), ("MatMul", ["x", "w"], ["h"]), ("MatMul", ["h", name], ["y"])]
    ]
    assert (
        len(load(model_of(nodes, {"x": [1, 4]}, ["y"], {"w": normal(4, 4)}, producer_name="pytorch")).weights())
        == count
    )


def test_weights_in_constant_nodes_train_and_are_saved_there(tmp_path):
    model = chain("Mul h t", ONES, constants="wt")
    model.graph.node[0].CopyFrom(helper.make_node("Constant", [], ["t"], value_floats=[1.0] * 4))
    module, x = load(model), normal(2, 4)
    module(x).square().sum().backward()
    torch.optim.SGD(module.parameters(), 0.01).step()
    save(module, tmp_path / "model.onnx")
    again = load(tmp_path / "model.onnx")
    assert not np.allclose(again.t.detach(), ONES)
    assert not np.allclose(again.w.detach(), normal(4, 4))
    np.testing.assert_allclose(module(x).detach(), runtime(tmp_path / "model.onnx", {"x": x})[0], atol=1e-5)


def test_a_full_name_makes_any_float_tensor_a_weight_and_a_pattern_does_not():
    model = chain("Mul h t", np.float32(0.125))
    assert list(load(model, train="*").weights()) == ["w"]
    assert {name: x.requires_grad for name, x in load(model, train="t").weights().items()} == {"w": False, "t": True}
    with pytest.raises(InputError, match="no weight matches 'i'"):
        load(model, train="i")


def changed_by_a_step(module):
    before = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    module.zero_grad()
    module.train()(Cnn.sample(4)).square().sum().backward()
    torch.optim.SGD(module.parameters(), 0.1, weight_decay=0.1).step()
    return {name for name, tensor in module.state_dict().items() if not torch.equal(tensor, before[name])}


def test_weights_and_statistics_are_chosen_by_name_or_pattern():
    module = load(export(Cnn()), train=["block.1.*", "fc.bias"])
    chosen = {f"block.1.{name}" for name in ("weight", "bias", "running_mean", "running_var")}
    assert changed_by_a_step(module) == chosen | {"fc.bias"}
    assert changed_by_a_step(module.freeze("*running*", "fc.*")) == {"block.1.weight", "block.1.bias"}
    assert changed_by_a_step(module.unfreeze()) == module.state_dict().keys()
    assert list(module.weights("fc.*")) == ["fc.weight", "fc.bias"]
    with pytest.raises(InputError, match=r"no weight matches 'fc.wieght'; did you mean fc.weight"):
        module.freeze("fc.wieght")


def test_a_batch_norm_without_statistics_of_its_own_trains_only_if_frozen():
    model = chain("BatchNormalization h t t t t", 1 + normal(4) / 4)
    module, x = load(model), normal(5, 4)
    np.testing.assert_allclose(module(x).detach(), runtime(model, {"x": x})[0], atol=1e-5)
    with pytest.raises(InputError, match=r"cannot update its running statistics.*freeze\('t'\)"):
        module.train()(x)
    module.freeze(*module.fixed_statistics)
    np.testing.assert_allclose(module(x).detach(), runtime(model, {"x": x})[0], atol=1e-5)


@given(
    st.lists(
        st.lists(st.sampled_from(["a", "a_", "", "0", "train", "_tree"]), min_size=1, max_size=3)
        .map(".".join)
        .filter(bool),
        min_size=1,
        max_size=6,
        unique=True,
    )
)
def test_any_tensor_names_become_distinct_parameters(names):
    nodes = [helper.make_node("MatMul", [f"v{k}", name], [f"v{k + 1}"]) for k, name in enumerate(names)]
    tensors = {name: normal(2, 2, seed=k) for k, name in enumerate(names)}
    model = model_of(nodes, {"v0": [1, 2]}, [f"v{len(names)}"], tensors)
    module = load(model)
    module.load_state_dict(module.state_dict())
    assert len(list(module.parameters())) == len(names)
    np.testing.assert_equal({name: x.detach().numpy() for name, x in module.weights().items()}, tensors)
    np.testing.assert_allclose(module(normal(1, 2)).detach(), runtime(model, {"v0": normal(1, 2)})[0], atol=1e-4)
