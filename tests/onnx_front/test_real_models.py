"""Published architectures and a published model, against ONNX Runtime."""

import math
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from huggingface_hub import errors, hf_hub_download
from onnx import helper, numpy_helper

import treadle
from tests.onnx_front.models import normal, runtime
from treadle.onnx import load, save

LIGHT = sorted((Path(onnx.__file__).parent / "backend/test/data/light").glob("*.onnx"))


def with_random_weights(model):
    """These models make each weight by filling a shape. The values here keep the activations near 1."""
    graph, random = model.graph, np.random.default_rng(0)
    shapes = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    for node in [node for node in graph.node if node.op_type == "ConstantOfShape"]:
        shape = shapes[node.input[0]].tolist()
        values = np.resize(random.random(min(math.prod(shape), 1_000_003), np.float32), shape) - 0.5
        reader = next(other for other in graph.node if node.output[0] in other.input)
        positive = reader.op_type == "BatchNormalization" and list(reader.input).index(node.output[0]) in (1, 4)
        values = values / 2 + 1 if positive else values * math.sqrt(12 / math.prod(shape[1:]))
        graph.initializer.append(numpy_helper.from_array(values, node.output[0]))
        graph.node.remove(node)
    model.ir_version = 7
    if graph.node[-1].op_type == "Softmax":
        # Among 1,000 classes, almost any probabilities are within 1e-3 of each other.
        graph.output.append(helper.make_empty_tensor_value_info(graph.node[-1].input[0]))
    return model


def test_there_are_nine_light_models():
    assert len(LIGHT) == 9


@pytest.mark.long
@pytest.mark.parametrize("path", LIGHT, ids=lambda path: path.stem)
def test_light_model_matches_onnx_runtime(path):
    data, images = with_random_weights(onnx.load(path)).SerializeToString(), normal(2, 3, 224, 224)
    module = load(data)
    expected = runtime(data, {module.input_names[0]: images[1:]})
    with torch.no_grad():
        outputs = module(images)  # The files fix the batch size at 1.
    assert expected[-1].std() > 0.01
    for ours, theirs in zip(outputs if len(expected) > 1 else [outputs], expected, strict=True):
        np.testing.assert_allclose(ours[1:], theirs, atol=1e-3, rtol=0)


def test_minilm_fine_tunes(tmp_path):
    try:
        path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    except errors.LocalEntryNotFoundError:
        pytest.skip("the model hub cannot be reached")
    ids, lengths = torch.randint(1000, 20000, (8, 12)), torch.arange(5, 13)
    inputs = {
        "input_ids": ids,
        "attention_mask": (torch.arange(12) < lengths[:, None]).long(),
        "token_type_ids": ids * 0,
    }
    arrays, module = {name: x.numpy() for name, x in inputs.items()}, load(path)
    before = module(**inputs).detach()
    np.testing.assert_allclose(before, runtime(path, arrays)[0], atol=1e-4, rtol=0)
    assert sum(weight.numel() for weight in module.parameters()) == 22_565_376  # BERT's count, without the pooler.

    def loss(hidden, labels):
        return F.cross_entropy(hidden[:, 0, :2], labels)

    optimizer = torch.optim.AdamW(module.parameters(), 1e-4, fused=True)
    losses = treadle.Trainer(module, loss, optimizer, treadle.Plan(8)).run([(inputs, torch.arange(8) % 2)] * 8)["loss"]
    assert losses[-1] < losses[0] / 2

    save(module, tmp_path / "tuned.onnx")
    after = module(**inputs).detach()
    assert (after - before).abs().max() > 0.1
    np.testing.assert_allclose(after, runtime(tmp_path / "tuned.onnx", arrays)[0], atol=1e-4, rtol=0)
