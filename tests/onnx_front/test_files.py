"""Saving, external data, and files that cannot be used."""

import contextlib
import os
import shutil

import numpy as np
import onnx
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

from tests.onnx_front.exports import Cnn, export
from tests.onnx_front.models import model_of, normal, runtime
from treadle import files
from treadle.errors import InputError
from treadle.onnx import load, save

node = helper.make_node


def dense(dtype=np.float32):
    nodes = [node("MatMul", ["x", "w"], ["h"], "product"), node("Add", ["h", "b"], ["y"], doc_string="the bias")]
    tensors = {"w": normal(40, 30).astype(dtype), "b": normal(30).astype(dtype)}
    model = model_of(nodes, {"x": np.zeros((1, 40), dtype)}, ["y"], tensors, producer_name="maker", doc_string="notes")
    helper.set_model_props(model, {"classes": "cat, Käfer"})
    model.graph.initializer[0].doc_string = "the kernel"
    return model


def doubled(module):
    with torch.no_grad():
        for tensor in module.state_dict().values():
            tensor *= 2
    return module


def arrays(model):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


@pytest.fixture
def external(tmp_path):
    (tmp_path / "in").mkdir()
    onnx.save(dense(), tmp_path / "in/model.onnx", save_as_external_data=True, location="weights.bin")
    return tmp_path / "in/model.onnx"


def point_at(path, location):
    model = onnx.load(path, load_external_data=False)
    next(entry for entry in model.graph.initializer[0].external_data if entry.key == "location").value = location
    path.write_bytes(model.SerializeToString())


@pytest.mark.parametrize("make", [dense, lambda: export(Cnn()), lambda: export(Cnn(), training=False)])
def test_an_untrained_model_is_saved_byte_for_byte(make, tmp_path):
    model = make()
    data = model.SerializeToString()
    save(load(model).double(), tmp_path / "model.onnx")
    assert (tmp_path / "model.onnx").read_bytes() == data == model.SerializeToString()


@pytest.mark.parametrize("raw", [True, False])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_saving_changes_only_the_tensor_values(dtype, raw, tmp_path):
    def scaled(factor):
        model = dense(dtype)
        for tensor in model.graph.initializer:
            values = numpy_helper.to_array(tensor) * factor
            tensor.ClearField("raw_data")
            tensor.ClearField("dims")
            tensor.MergeFrom(helper.make_tensor(tensor.name, tensor.data_type, values.shape, values, raw))
        return model

    save(doubled(load(scaled(1)).double()), tmp_path / "model.onnx")
    assert onnx.load(tmp_path / "model.onnx") == scaled(2)


def test_the_whole_graph_is_saved_whatever_the_outputs(tmp_path):
    save(doubled(load(dense(), outputs="h")), tmp_path / "model.onnx")
    saved = onnx.load(tmp_path / "model.onnx")
    assert saved.graph.node == dense().graph.node
    np.testing.assert_equal(arrays(saved), {"w": 2 * normal(40, 30), "b": normal(30)})


def test_saving_keeps_data_external_and_removes_the_old_data_file(external, tmp_path):
    module, target = load(external), tmp_path / "[tuned].onnx"
    for factor in (2, 4):
        save(doubled(module), target)
        x = normal(1, 40)
        np.testing.assert_allclose(runtime(target, {"x": x})[0], factor * (x @ normal(40, 30) + normal(30)), atol=1e-4)
    [data] = tmp_path.glob("*.data")
    assert target.stat().st_size < 1000 < data.stat().st_size
    assert data.stat().st_mode == target.stat().st_mode
    torch.testing.assert_close(load(target).state_dict(), module.state_dict())


@pytest.mark.parametrize("keep", [shutil.copy, shutil.move])
def test_an_earlier_save_under_another_name_keeps_its_data(external, tmp_path, keep):
    module = load(external)
    save(module, tmp_path / "last.onnx")
    keep(tmp_path / "last.onnx", tmp_path / "best.bak")
    save(doubled(module), tmp_path / "last.onnx")
    torch.testing.assert_close(load(tmp_path / "best.bak").w * 2, load(tmp_path / "last.onnx").w)


def test_saving_keeps_the_file_permissions(external):
    external.chmod(0o600)
    save(load(external), external)
    assert {path.stat().st_mode & 0o777 for path in external.parent.glob("model.onnx*")} == {0o600}


def test_a_model_and_its_data_may_both_be_links_into_one_folder(external, tmp_path):
    (tmp_path / "snapshot").mkdir()
    for index, path in enumerate(list(external.parent.iterdir())):
        (tmp_path / "snapshot" / path.name).symlink_to(path.rename(path.with_name(f"blob{index}")))
    np.testing.assert_equal(load(tmp_path / "snapshot/model.onnx").w.detach().numpy(), normal(40, 30))


def test_a_value_that_the_files_type_cannot_hold_is_not_saved(tmp_path):
    module = load(dense(np.float16)).float()
    module.b.data[0] = 7e5
    with pytest.raises(InputError, match="'b' has values too large"):
        save(module, tmp_path / "model.onnx")


@pytest.mark.parametrize("step", [0, 1])
def test_a_failed_save_leaves_the_old_model_intact(external, step, monkeypatch):
    module, before = doubled(load(external)), {path: path.read_bytes() for path in external.parent.iterdir()}
    outcomes = iter([*[None] * step, OSError("the disk is full")])

    def flush(path):
        if error := next(outcomes):
            raise error

    monkeypatch.setattr(files, "fsync", flush)
    with pytest.raises(OSError, match="full"):
        save(module, external)
    assert {path: path.read_bytes() for path in external.parent.iterdir()} == before


def test_save_refuses_other_modules_and_bad_paths(tmp_path):
    with pytest.raises(TypeError, match="not a Sequential"):
        save(torch.nn.Sequential(load(dense())), tmp_path / "model.onnx")
    with pytest.raises(InputError, match="is a folder"):
        save(load(dense()), tmp_path)
    with pytest.raises(InputError, match="nowhere does not exist"):
        save(load(dense()), tmp_path / "nowhere/model.onnx")


def test_missing_or_short_external_data_is_named(external):
    with pytest.raises(InputError, match="load it from its path"):
        load(external.read_bytes())
    os.truncate(external.parent / "weights.bin", 100)
    with pytest.raises(InputError, match=r"'w' in 'weights.bin', which cannot be read"):
        load(external)
    (external.parent / "weights.bin").unlink()
    with pytest.raises(InputError, match=r"'w' in 'weights.bin', which is missing"):
        load(external)


@pytest.mark.parametrize("location", ["../weights.bin", "sub/../../weights.bin", "{}/weights.bin", "link.bin"])
def test_external_data_outside_the_folder_is_refused(external, tmp_path, location):
    (external.parent / "weights.bin").rename(tmp_path / "weights.bin")
    (external.parent / "link.bin").symlink_to(tmp_path / "weights.bin")
    point_at(external, location.format(tmp_path))
    with pytest.raises(InputError, match="leads out of the model's folder"):
        load(external)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not an ONNX model"),
        (b"<!doctype html><title>Sign in</title>", "not an ONNX file"),
        (b"PK\x03\x04" + bytes(100), "not an ONNX file"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
        (dense().SerializeToString()[:3000], "truncated"),
    ],
    ids=["empty", "page", "zip", "pointer", "cut"],
)
def test_a_file_that_is_not_a_model_gets_a_specific_error(content, message, tmp_path):
    (tmp_path / "model.json").write_bytes(content)
    with pytest.raises(InputError, match=rf"model\.json .*{message}"):
        load(tmp_path / "model.json")


def test_a_path_that_is_no_file_is_named(tmp_path):
    with pytest.raises(InputError, match="is a folder"):
        load(tmp_path)
    with pytest.raises(InputError, match="is missing"):
        load(tmp_path / "model.onnx")


def test_damage_anywhere_gives_an_input_error_or_a_model():
    data = export(Cnn()).SerializeToString()

    @given(st.randoms(use_true_random=True))
    def check(random):
        damaged = bytearray(data[: random.choice([len(data), random.randrange(len(data))])])
        for _ in range(random.randrange(4) if damaged else 0):
            damaged[random.randrange(len(damaged))] = random.randrange(256)
        with contextlib.suppress(InputError):
            assert load(bytes(damaged)).output_names

    check()


def test_unsupported_operators_are_listed_together():
    branch = helper.make_graph(
        [node("Inner", ["x"], ["i"], "deep", domain="com.example")], "g", [], [helper.make_empty_tensor_value_info("i")]
    )
    nodes = [
        node("Fancy", ["x"], ["a"], "first", domain="com.example"),
        node("Fancy", ["a"], ["b"], "second", domain="com.example"),
        node("StringNormalizer", ["b"], ["c"]),
        node("Cast", ["c"], ["d"], "narrow", to=TensorProto.INT4),
        node("DepthToSpace", ["d"], ["e"], "shuffle", blocksize=2, mode="XYZ"),
        node("If", ["e"], ["y"], then_branch=branch, else_branch=branch),
    ]
    model = model_of(nodes, {"x": [1]}, ["y"])
    model.opset_import.append(helper.make_opsetid("com.example", 3))
    with pytest.raises(NotImplementedError) as error:
        load(model)
    for part in [
        "Fancy (domain com.example, opset 3) at 'first', 'second'",
        "StringNormalizer (domain ai.onnx, opset 17) at 'c'",
        "the type INT4 is not supported, at 'narrow'",
        "mode='XYZ' is not supported, at 'shuffle'",
        "Inner (domain com.example, opset 3) at 'deep'",
    ]:
        assert part in str(error.value)


def test_unsupported_operators_after_the_outputs_do_not_matter():
    model = dense()
    model.graph.node[1].op_type = "Fancy"
    torch.testing.assert_close(load(model, outputs="h")(normal(1, 40)), torch.tensor(normal(1, 40) @ normal(40, 30)))


@pytest.mark.parametrize("opset", [5, 1000])
def test_an_opset_out_of_range_is_refused(opset):
    with pytest.raises(NotImplementedError, match=rf"Relu \(domain ai.onnx, opset {opset}\), where only opsets 6 to"):
        load(model_of([node("Relu", ["x"], ["y"])], {"x": [1]}, ["y"], opset=opset))


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([node("Add", ["x", "y"], ["a"], "one"), node("Relu", ["a"], ["y"], "two")], "a cycle: (one|two) -> (one|two)"),
        ([node("Add", ["x", "y"], ["y"], "one")], "a cycle: one -> one"),
        ([node("Relu", ["xx"], ["y"], "one")], r"'one' \(Relu\) reads 'xx', which is not a tensor.*did you mean x"),
        ([node("Relu", ["x"], ["z"])], "the graph returns 'y', which is not"),
        ([node("Relu", ["x"], ["y"]), node("Tanh", ["x"], ["y"])], "'y' is defined twice"),
        ([node("Add", ["x"], ["y"], "one")], "cannot have 1 inputs"),
        ([node("Concat", ["x"], ["y"], "one")], "lacks its attribute axis"),
        ([node("Concat", ["x"], ["y"], "one", axis="last")], "must be of type INT"),
    ],
)
def test_a_malformed_graph_is_explained(nodes, message):
    with pytest.raises(InputError, match=message):
        load(model_of(nodes, {"x": [1]}, ["y"]))


def test_a_tensor_with_too_little_data_is_named():
    model = dense()
    model.graph.initializer[0].raw_data = b"1234"
    with pytest.raises(InputError, match="tensor 'w' is damaged"):
        load(model)


@pytest.mark.parametrize(("callee", "message"), [(lambda k: 0, "calls itself"), (lambda k: k + 1, "1,000,000 nodes")])
def test_recursive_and_exponentially_nested_functions_are_refused(callee, message):
    def function(k):
        calls = [node(f"f{callee(k)}", [a], [b], domain="local") for a, b in ["xh", "hy"]]
        return helper.make_function("local", f"f{k}", ["x"], ["y"], calls, [])

    with pytest.raises(InputError, match=message):
        load(
            model_of(
                [node("f0", ["x"], ["y"], domain="local")], {"x": [1]}, ["y"], functions=list(map(function, range(40)))
            )
        )
