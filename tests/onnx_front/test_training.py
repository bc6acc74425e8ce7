"""An exported network trains to the same weights as the PyTorch original."""

import copy

import onnx
import pytest
import torch
import torch.nn.functional as F
from onnx import helper
from torch import nn

import treadle
from tests.onnx_front.exports import Cnn, Recurrent, Transformer, batches, export
from tests.onnx_front.models import model_of, normal, runtime
from tests.oracle import plain_loop, sgd
from treadle.onnx import load, save


def in_float64(data):
    return [(x.double() if x.is_floating_point() else x, y) for x, y in data]


def use_biased_variance(net):
    """Make torch's batch norms update their running variance by ONNX's formula."""

    def correct(norm, inputs, output):
        count = inputs[0].numel() // norm.num_features
        norm.running_var.data -= norm.momentum * inputs[0].detach().var((0, 2, 3)) / count

    for norm in net.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.register_forward_hook(correct)
    return net


def train(module, data, precision="64.64", outfeed=(), **plan):
    plan = treadle.Plan(len(data[0][0]), precision=precision, **{"compile": "off"} | plan)
    trainer = treadle.Trainer(module, F.cross_entropy, sgd(module), plan)
    return trainer, trainer.run(data, outfeed=outfeed)


def assert_same_tensors(module, net, tolerance=1e-9):
    theirs = net.state_dict()
    for name, tensor in module.state_dict().items():
        torch.testing.assert_close(tensor, theirs[name], atol=tolerance, rtol=0, msg=lambda m, n=name: f"{n}: {m}")


@pytest.mark.parametrize("batch", [None, 1, 2], ids=["symbolic", "fixed at 1", "fixed at 2"])
@pytest.mark.parametrize("kind", [Cnn, Recurrent, Transformer])
def test_trains_to_the_originals_weights(kind, batch):
    net, layout = kind(), {"replicas": 4, "norm_group": 2, "accumulation": 2}
    module, data = load(export(net, batch)), in_float64(batches(net, 24))
    assert module.weights().keys() == dict(net.named_parameters()).keys()
    assert module.statistics().keys() == {name for name in net.state_dict() if "running" in name}

    _, out = train(module, data, **layout)
    losses = plain_loop(use_biased_variance(net.double()), sgd(net), data, **layout)
    assert_same_tensors(module, net)
    assert out["loss"].flatten().tolist() == pytest.approx(losses, abs=1e-9)


@pytest.mark.parametrize("batch", [None, 1])
@pytest.mark.long
def test_compiled_training_matches_the_original(batch):
    class Both(nn.Module):
        sample = staticmethod(lambda n: torch.randn(n, 2, 4, 4))

        def __init__(self):
            super().__init__()
            self.conv, self.norm, self.lstm = nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.LSTM(4, 3, batch_first=True)

        def forward(self, x):
            return self.lstm(self.norm(self.conv(x)).tanh().view(x.size(0), x.size(1) + 1, -1))[0][:, -1]

    net = Both()
    module, data = load(export(net, batch)), batches(net, 3)
    trainer, _ = train(module, data, "32.32", compile="on")
    plain_loop(use_biased_variance(net), sgd(net), data)
    assert trainer.compiled
    assert_same_tensors(module, net, 1e-5)


@pytest.mark.parametrize("precision", ["bf16.32", "16.16"])
@pytest.mark.parametrize("kind", [Cnn, Transformer])
def test_16_bit_losses_stay_near_float32(kind, precision):
    net = kind()
    model, data = export(net), batches(net, 3)
    module = load(model)
    half, full = train(module, data, precision)[1]["loss"], train(load(model), data, "32.32")[1]["loss"]
    assert 0 < (half - full).abs().max() < 0.05
    assert {tensor.dtype for tensor in module.statistics().values()} <= {torch.float32}


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("batch", [None, 1])
def test_pipeline_stages_give_the_same_weights(batch, recompute):
    net = Cnn()
    module, data = load(export(net, batch)), in_float64(batches(net, 4))
    splits = ["/block/block.0/Conv", "/pool/MaxPool_output_0"]
    train(module, data, replicas=2, splits=splits, recompute=recompute)
    plain_loop(use_biased_variance(net.double()), sgd(net), data, replicas=2)
    assert_same_tensors(module, net)


@pytest.mark.parametrize(
    ("splits", "message"), [(["/fc/Gem"], "did you mean /fc/Gemm"), (["/fc/Gemm", "/pool/MaxPool"], "in the order")]
)
def test_a_bad_split_is_named(splits, message):
    with pytest.raises(ValueError, match=message):
        train(load(export(Cnn())), batches(Cnn(), 1), splits=splits)


@pytest.mark.parametrize("batch", [None, 1])
def test_any_tensor_can_be_fed_out(batch):
    net, name = Cnn(), "/stem/stem.2/Relu_output_0"
    module, data = load(export(net, batch)), batches(net, 1)
    _, out = train(module, data, "32.32", outfeed=[name])
    torch.testing.assert_close(out[name][0, 0], net.stem(data[0][0]))


def test_check_numerics_names_the_node_and_lets_masks_pass():
    net = Transformer()
    module, data = load(export(net)), batches(net, 1)
    train(module, data, "32.32", check_numerics=True, splits=["/layers.1/linear1/MatMul"], recompute=True)
    module.weights()["layers.1.linear1.weight"].data.fill_(3e38)
    with pytest.raises(FloatingPointError, match=r"began in node '/layers.1/linear1/MatMul'"):
        train(module, data, "32.32", check_numerics=True)


def test_a_checkpoint_resumes(tmp_path):
    net = Cnn()
    model, data = export(net), in_float64(batches(net, 4))
    whole, resumed = load(model), load(model)
    train(whole, data)
    train(load(model), data[:2])[0].save(tmp_path)
    trainer = treadle.Trainer(resumed, F.cross_entropy, sgd(resumed), treadle.Plan(4, precision="64.64"))
    trainer.load(tmp_path)
    trainer.run(data[2:])
    assert_same_tensors(resumed, whole, 0)


def test_a_new_head_trains_on_a_frozen_backbone():
    net = Cnn()
    backbone = load(export(net, 1), outputs="/stem/stem.2/Relu_output_0").freeze()
    head, data = nn.Sequential(nn.Flatten(), nn.Linear(100, 3)), in_float64(batches(net, 3))
    original = nn.Sequential(net.stem.eval().requires_grad_(False), copy.deepcopy(head)).double()
    train(nn.Sequential(backbone, head), data)
    plain_loop(original, sgd(original), data)
    assert_same_tensors(head, original[1])
    assert_same_tensors(backbone, net)


def test_trained_statistics_and_weights_reach_onnx_runtime(tmp_path):
    net = Cnn()
    module, (x, _) = load(export(net, training=False)), batches(net, 1)[0]
    before = module(x)
    train(module, batches(net, 3), "32.32")
    save(module, tmp_path / "model.onnx")
    assert not module.training
    assert (module(x) - before).abs().max() > 0.1
    torch.testing.assert_close(module(x), torch.from_numpy(runtime(tmp_path / "model.onnx", {"x": x.numpy()})[0]))


def test_a_training_export_can_be_saved_for_inference(tmp_path):
    net, x = Cnn(), Cnn.sample(4)
    net.pool = nn.Sequential(nn.MaxPool2d(2), nn.Dropout())
    module = load(export(net))
    train(module, batches(net, 2), "32.32")
    save(module, tmp_path / "model.onnx", inference=True)
    assert module.training
    assert not load(tmp_path / "model.onnx").training
    torch.testing.assert_close(
        module.eval()(x), torch.from_numpy(runtime(tmp_path / "model.onnx", {"x": x.numpy()})[0])
    )


def test_equal_weights_that_the_exporter_merged_train_separately(tmp_path):
    net = Cnn()
    model, data = export(net, training=False), in_float64(batches(net, 3))
    assert "Identity" in {node.op_type for node in model.graph.node}
    module = load(model)
    train(module, data)
    plain_loop(use_biased_variance(net.double()), sgd(net), data)
    assert_same_tensors(module, net)
    save(module, tmp_path / "model.onnx")
    onnx.checker.check_model(tmp_path / "model.onnx")
    assert_same_tensors(load(tmp_path / "model.onnx").double(), net, 1e-6)


@pytest.mark.parametrize("opset", [7, 11, 17])
@pytest.mark.parametrize("rows", [1, "n"])
def test_dropout_follows_the_mode_and_the_plans_seed(opset, rows):
    old = opset < 12
    nodes = [
        helper.make_node("Mul", ["x", "w"], ["h"]),
        helper.make_node("Dropout", ["h"] if old else ["h", "ratio"], ["y"], **{"ratio": 0.25} if old else {}),
    ]
    tensors = {"w": 2 + normal(500) / 10, "ratio": normal() * 0 + 0.25}
    model, x = model_of(nodes, {"x": [rows, 500]}, ["y"], tensors, opset), torch.ones(8, 500)
    module = load(model)
    torch.testing.assert_close(module(x), x * module.w)
    y = module.train()(x)
    assert (y == 0).float().mean().item() == pytest.approx(0.25, abs=0.03)
    assert not torch.equal(y[0] == 0, y[1] == 0)
    torch.testing.assert_close(y, x * module.w / 0.75 * (y != 0))

    def loss(seed):
        return train(load(model), [(x, torch.zeros(8, dtype=torch.long))], seed=seed)[1]["loss"]

    assert loss(1) == loss(1) != loss(2)


@pytest.mark.parametrize("batch", [None, 1])
def test_a_module_works_with_torch_compile_torch_export_and_deepcopy(batch):
    net = Cnn()
    module, x = load(export(net, batch)), net.sample(4)
    twin = copy.deepcopy(module)
    compiled = torch.compile(twin, backend="aot_eager", fullgraph=True)
    for mode in (True, False):
        ours, plain = compiled.train(mode)(x), module.train(mode)(x)
        torch.testing.assert_close(ours, plain)
        torch.testing.assert_close(
            *(torch.autograd.grad(y.sum(), m.fc.weight) for y, m in [(ours, twin), (plain, module)])
        )
        assert_same_tensors(twin, module, 1e-6)
    torch.testing.assert_close(torch.export.export(module, (x,)).module()(x), module(x))


@pytest.mark.filterwarnings("ignore")
def test_a_backbone_and_a_new_head_export_as_one_file(tmp_path):
    net = Cnn().eval()
    model, x = export(net, 1, training=False), net.sample(1)
    features = model.graph.node[-1].input[0]
    whole = nn.Sequential(load(model, outputs=features), head := nn.Linear(net.fc.in_features, 7)).eval()
    torch.onnx.export(whole, (x,), tmp_path / "whole.onnx", input_names=["x"], verbose=False)
    net.fc = head
    (found,) = runtime(tmp_path / "whole.onnx", {"x": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(found), net(x).detach())
