"""`treadle export`: the simplified graph, int8, and what it prints."""

import re
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

import treadle
from treadle.cli.main import main
from treadle.vision.export import int8, samples, simplify, writing
from treadle.vision.networks import onnx_familiarity
from treadle.vision.run_files.directory import model_in
from treadle.vision.scoring.metrics import METRICS


def operators(model):
    return Counter(node.op_type for node in model.graph.node)


def output_of(model, pixels):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"images": np.float32(pixels)})[0]


def graph_of(nodes, weights, shape):
    """Each node is (operator, inputs, output, attributes), and the last gives `logits`."""
    nodes = [helper.make_node(kind, inputs, [output], **attributes) for kind, inputs, output, attributes in nodes]
    nodes.append(helper.make_node("Softmax", ["logits"], ["probabilities"]))
    shapes = {"images": ["batch", *shape], "probabilities": ["batch", 3]}
    values = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)] for name, shape in shapes.items()]
    stored = [numpy_helper.from_array(np.float32(x) if x.dtype == float else x, name) for name, x in weights.items()]
    graph = helper.make_graph(nodes, "test", *values, stored)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)


def test_an_export_has_no_batch_norm_and_only_standard_operators(exported):
    onnx.checker.check_model(model := onnx.load(exported), full_check=True)
    assert (operators(model)["BatchNormalization"], operators(model)["Transpose"]) == (0, 1)
    assert [opset.domain for opset in model.opset_import] == [""]


def test_an_export_names_none_of_the_users_folders_or_arguments(run, exported, root):
    assert str(root).encode() in (run / "model.onnx").read_bytes()
    assert root.name.encode() not in exported.read_bytes()
    predictor = treadle.load(run)._predictor
    for name, shipped in {r"C:\Users\ann\nets.py:small": "nets.py:small", "timm/vit": "timm/vit"}.items():
        private = {"model_name": name, "model_args": {"token": "secret"}}
        predictor.torch_backend.card = predictor.card.model_copy(update=private)
        card = writing._card_to_ship(predictor)
        assert (card.model_name, card.model_args) == (shipped, {})


def test_a_wrong_second_output_stops_the_export_and_leaves_the_old_file(train, tmp_path, monkeypatch):
    append = onnx_familiarity.append
    monkeypatch.setattr(onnx_familiarity, "append", lambda graph, fitted: append(graph, fitted.with_limit(1.1)))
    (path := tmp_path / "out/shipped.onnx").parent.mkdir()
    path.write_text("old")
    with pytest.raises(treadle.UnsupportedError, match="unfamiliarity is off"):
        treadle.load(train("single-label")).export(path)
    assert [each.read_text() for each in path.parent.iterdir()] == ["old"]


def test_an_export_never_replaces_a_runs_model(train, tmp_path, capsys):
    run = shutil.copytree(train("single-label"), tmp_path / "run")
    before = {path: path.read_bytes() for path in run.glob("*.onnx")}
    for source, name in [([run], "best"), ([run, "--best"], "model"), ([train("single-label")], "model")]:
        assert main(["export", *map(str, source), "--to", f"{run}/{name}.onnx"]) == 2
        assert "uses for its own model" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in run.glob("*.onnx")} == before


def test_an_export_is_not_taken_for_a_runs_model(train, root, tmp_path, capsys):
    (tmp_path / "config.yaml").write_text("port: 80")
    path = treadle.load(train("single-label")).export(tmp_path / "model.onnx", int8=True)
    assert treadle.load(path).predict(root / "data/0.png")
    assert main(["evaluate", str(path)]) == 2
    assert "is not in a run directory" in capsys.readouterr().err
    probed = shutil.copytree(Path(__file__).parents[1] / "stored/format-2-phases", tmp_path / "probed")
    shutil.copy(path, probed / "best.onnx")
    assert model_in(probed, best=True) == probed / "model.safetensors"
    assert treadle.load(probed / "best.onnx").predict(root / "data/0.png")


def test_a_channels_last_network_keeps_one_transpose(tmp_path):
    generator, nodes, x = np.random.default_rng(0), [], "images"
    for n in range(3):
        nodes += [
            ("Transpose", [x], f"first{n}", {"perm": [0, 3, 1, 2]}),
            ("Conv", [f"first{n}", "kernel"], f"conv{n}", {}),
            ("Transpose", [f"conv{n}"], f"last{n}", {"perm": [0, 2, 3, 1]}),
            ("Relu", [f"last{n}"], x := f"relu{n}", {}),
        ]
    nodes += [("ReduceMean", [x, "axes"], "features", {"keepdims": 0}), ("Gemm", ["features", "head"], "logits", {})]
    weights = {"kernel": generator.normal(0.2, 0.5, (3, 3, 1, 1)), "axes": np.array([1, 2]), "head": np.eye(3)}
    pixels = generator.random((2, 3, 3, 3))  # With equal sides, pooling the wrong axes gives the right shape.
    expected = output_of(model := graph_of(nodes, weights, (3, 3, 3)), pixels)
    model = simplify.simplified(model, tmp_path)
    assert operators(model)["Transpose"] == 1
    np.testing.assert_allclose(output_of(model, pixels), expected, atol=1e-6)


def test_int8_is_smaller_nearly_the_same_and_prints_both_scores(run, exported, root, tmp_path, capsys):
    path = tmp_path / "small.onnx"
    assert main(["export", str(run), "--to", str(path), "--int8"]) == 0
    text, data = capsys.readouterr().out, root / "data/labels.csv"
    assert path.stat().st_size < 0.5 * exported.stat().st_size
    assert f"size: {path.stat().st_size / 1e3:.0f} kB" in text
    assert re.search(r"time for one image: [\d.]+ ms", text)
    new, old = treadle.load(path).evaluate(data), treadle.load(run).evaluate()
    metric = METRICS[{"single-label": "accuracy", "multi-label": "macro_f1", "regression": "mae"}[run.name]]
    scores = [metric.text(each[metric.validation_key]) for each in (new, old)]
    assert f"{scores[0]}, against the original's {scores[1]}, on {old['validation_samples']} images" in text
    assert new["validation_loss"] == pytest.approx(old["validation_loss"], rel=0.03)
    scores = [[x.unfamiliarity for x in treadle.load(each).predict(root / "data")] for each in (path, run)]
    assert np.median(np.subtract(*scores)) == pytest.approx(0, abs=0.1)

    model, pixels = onnx.load(path), np.random.default_rng(0).integers(256, size=(4, 8, 8, 3))
    np.testing.assert_allclose(output_of(model, pixels)[:1], output_of(model, pixels[:1]), atol=1e-6)
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    (head,) = (node for node in model.graph.node if "logits" in node.output)
    assert stored[head.input[1]].dtype == np.float32
    # Two products of a uint8 and a weight must fit in the int16 that AVX2 sums them in.
    assert 0 < 2 * 255 * max(int(np.abs(x).max()) for x in stored.values() if x.dtype == np.int8) < 2**15


def test_a_layer_whose_input_has_outliers_gets_int8_weights_only(tmp_path):
    generator = np.random.default_rng(0)
    shapes = {"first": (32, 512), "second": (512, 32), "head": (32, 3)}
    weights = {name: generator.normal(0, 0.04, shape) for name, shape in shapes.items()}
    weights["scale"], weights["second"][:256] = np.r_[1000.0, np.ones(511)] / 4, 0
    nodes = [
        ("MatMul", ["images", "first"], "hidden", {}),
        ("Mul", ["hidden", "scale"], "spiked", {}),
        ("MatMul", ["spiked", "second"], "features", {}),
        ("MatMul", ["features", "head"], "logits", {}),
    ]
    pixels = generator.integers(256, size=(16, 32), dtype=np.uint8)
    expected = output_of(model := graph_of(nodes, weights, (32,)), pixels)
    onnx.checker.check_model(model := int8.quantised(model, pixels, tmp_path))
    assert [node.input[0] for node in model.graph.node if node.op_type == "QuantizeLinear"] == ["images"]
    assert sum(x.data_type == TensorProto.INT8 and len(x.dims) == 2 for x in model.graph.initializer) == 2
    np.testing.assert_allclose(output_of(model, pixels), expected, atol=0.08)


def test_moved_images_stop_only_int8_until_they_are_named(train, root, tmp_path, capsys):
    run = shutil.copytree(train("single-label"), tmp_path / "run")
    (config := run / "config.yaml").write_text(config.read_text().replace(str(root / "data"), str(tmp_path / "gone")))
    argv = ["export", str(run), "--to", str(path := tmp_path / "shipped.onnx")]
    assert main([*argv, "--int8"]) == 2
    assert re.search("needs training images.*--dataset-path", capsys.readouterr().err)
    assert main([*argv, "--dataset-path", str(tmp_path / "absent")]) == 2
    assert not path.exists()
    assert main(argv) == 0
    assert "not scored: the run's images are no longer in" in capsys.readouterr().out
    treadle.load(path).export(tmp_path / "small.onnx", int8=True, data=root / "data/labels.csv")
    assert "against the original's" in capsys.readouterr().out


def test_the_images_scored_are_bounded(train, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(samples, "SCORED_IMAGES", 5)
    (model := treadle.load(train("single-label"))).export(tmp_path / "shipped.onnx")
    assert f"on 5 of the {model.evaluate()['validation_samples']} images" in capsys.readouterr().out


def test_without_held_out_images_only_the_agreement_is_given(train, tmp_path, capsys):
    run = train("all", validation=False, validation_split=None)
    capsys.readouterr()
    treadle.load(run).export(tmp_path / "shipped.onnx")
    text = capsys.readouterr().out
    assert "no held-out score" in text
    assert "agree on 90 of 90 images" in text
    assert "accuracy" not in text
