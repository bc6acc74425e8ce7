"""Evaluation and prediction as graphs with the kernels give what the model's own code gives."""

import copy
from collections import Counter

import keras
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import treadle.keras
from benchmarks.native import BasicBlock, TransformerBlock
from tests.kernels.test_rewriting import check_rewrite
from treadle import Plan, Trainer
from treadle.engine.compile import FrozenFunction, policy
from treadle.engine.compile.kernels import native

pytestmark = pytest.mark.skipif(not native.target_for(torch.float32), reason="this CPU has no kernels")


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """Counts the kernels' calls, and lets small models count as large."""
    found, call = Counter(), native.call
    monkeypatch.setattr(native, "call", lambda target, name, *rest: (found.update([name]), call(target, name, *rest)))
    monkeypatch.setattr(policy, "_KERNELS_SAVE_PER_MULTIPLY", 1e-6)
    monkeypatch.setenv("CXX", "no-compiler")
    return found


class ScaledBlock(TransformerBlock):
    def __init__(self):
        super().__init__(64, 2)
        self.scale = nn.Parameter(torch.randn(64))

    def forward(self, x):
        return super().forward(x) + self.mlp(x) * self.scale


def convolutional():
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 3), nn.Flatten())
    model(torch.randn(4, 3, 6, 6) + 1)
    return model.eval()


@pytest.mark.parametrize("quantise", [False, True])
def test_a_frozen_transformer_block_is_only_linear_layers_and_attention(dtype, quantise, calls):
    block, x = ScaledBlock(), torch.randn(4, 20, 64)
    exact, frozen = copy.deepcopy(block).double()(x.double()), FrozenFunction(block, None, quantise=quantise)
    with torch.no_grad(), torch.autocast("cpu", enabled=dtype == torch.bfloat16):
        plain, _ = block(x), frozen(x)
        calls.clear()
        with torch.profiler.profile(acc_events=True) as profile:
            ours = frozen(x)
    assert calls == {"linear": 6, "attention": 1}
    assert not {event.name for event in profile.events()} & {
        "aten::native_layer_norm",
        "aten::gelu",
        "aten::mul",
        "aten::add",
        "aten::_to_copy",
    }
    assert (ours - exact).norm() <= 2 * (plain - exact).norm() + (3e-4 if quantise else 1e-6) * exact.norm()


def test_a_transformer_blocks_gradients(dtype, monkeypatch):
    def block(x, first, second, bias):
        with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
            query, key, value = F.linear(x, first, bias).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4) / 8
            mixed = F.scaled_dot_product_attention(query, key, value.contiguous()).transpose(1, 2).flatten(2)
            return x + F.gelu(F.linear(mixed, second, bias[:64]))

    monkeypatch.setattr("treadle.engine.hardware.is_amd", lambda: True)
    counts = check_rewrite(block, *map(torch.randn, [(4, 20, 64), (192, 64), (64, 64), (192,)]))
    expected = {"linear": 4, "linear_backward_weight": 2, "attention": 1, "attention_backward": 1, "gelu_backward": 1}
    assert {name: counts[name] for name in expected} == expected


@pytest.mark.parametrize("form", ["none", "tanh"])
def test_gelus_gradient_also_sums_the_biass(form, dtype):
    def layer(x, weight, bias):
        with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
            return F.gelu(F.linear(x, weight, bias), approximate=form)

    counts = check_rewrite(layer, *map(torch.randn, [(4, 40, 16), (64, 16), (64,)]))
    assert (counts["gelu_backward"], counts["sum"]) == (1, 1)  # The one sum is the loss.


@pytest.mark.parametrize("options", [{"is_causal": True}, {"attn_mask": torch.eye(20).flip(0) * 3}])
def test_masked_attention_stays_torchs(options):
    counts = check_rewrite(lambda *qkv: F.scaled_dot_product_attention(*qkv, **options), *torch.randn(3, 4, 2, 20, 16))
    assert not counts["attention"] + counts["attention_backward"]


def overwrites_the_norms_input(x, layer):
    x = x * 1
    normed = F.layer_norm(x, [64], layer.bias, layer.bias)
    x.zero_()
    return layer(normed) + x


def overwrites_the_layers_input(x, layer):
    x = x * 1
    result = layer(x)
    x.view(-1).neg_()
    return F.gelu(result) + x


def overwrites_a_constant(x, layer):
    total = layer.bias.repeat(len(x), 1)
    total += layer(x)
    return total


def scales_rows(x, layer):
    return layer(x).view(32, 128) * layer.bias.repeat(2) + x.view(32, 128)


@pytest.mark.parametrize(
    "function", [overwrites_the_norms_input, overwrites_the_layers_input, overwrites_a_constant, scales_rows]
)
@torch.no_grad()
def test_no_fusion_changes_what_is_read(function, calls):
    layer = nn.Linear(64, 64)
    frozen = FrozenFunction(lambda x: function(x, layer), None)
    for x in torch.randn(2, 64, 64):
        torch.testing.assert_close(frozen(x), function(x, layer))
    assert calls["linear"] == 2


@torch.no_grad()
def test_a_frozen_function_follows_new_weights_and_folds_batch_norm(calls):
    model, x = convolutional(), torch.randn(4, 3, 6, 6).contiguous(memory_format=torch.channels_last)
    frozen = FrozenFunction(model, None)
    for _ in range(2):
        torch.testing.assert_close(frozen(x), model(x))
        frozen.forget_weights()
        model[1].running_mean += 1
    assert calls["conv2d"] == 4
    assert not calls["scale_shift_add"]


@torch.no_grad()
def test_a_frozen_function_that_reads_values_runs_as_it_is(calls):
    layer = nn.Linear(64, 64)
    frozen = FrozenFunction(lambda x: layer(x) if x.sum() > 0 else x, None)
    torch.testing.assert_close(
        [frozen(x) for x in (torch.ones(64, 64), -torch.ones(64, 64))], [layer(torch.ones(64, 64)), -torch.ones(64, 64)]
    )
    assert not calls


@pytest.mark.parametrize(("planned", "traced"), [(1, 0), (100, 2)])
@torch.no_grad()
def test_a_frozen_function_is_traced_only_if_its_calls_repay_that(planned, traced, calls):
    frozen = FrozenFunction(nn.Linear(64, 64), planned)
    for _ in range(3):
        frozen(torch.randn(64, 64))
    assert calls["linear"] == traced


@pytest.mark.parametrize("stock", [True, False])
def test_evaluate_and_predict_follow_training_and_pool_a_weighted_loss(stock, calls):
    model = convolutional() if stock else nn.Sequential(nn.Conv2d(3, 16, 5), BasicBlock(16, 16), nn.Flatten())
    loss, x, y = nn.CrossEntropyLoss(torch.rand(64)), torch.randn(10, 3, 6, 6), torch.randint(64, (10,))
    trainer = Trainer(model, loss, torch.optim.SGD(model.parameters(), 0.1), Plan(4, compile="on"))
    batches = [*zip(x.split(4), y.split(4), strict=True)]
    for _ in range(2):
        trainer.run(batches[:1])
        calls.clear()
        expected = copy.deepcopy(model).eval()(x).detach()
        assert trainer.evaluate(batches)["loss"] == pytest.approx(loss(expected, y).item(), rel=1e-5)
        torch.testing.assert_close(trainer.predict(x), expected)
        assert calls["conv2d"] == 4 * (2 if stock else 3)


def test_auto_decides_anew_in_each_call(calls):
    trainer, x = Trainer(convolutional(), F.cross_entropy, None, Plan(4)), torch.randn(400, 3, 6, 6)
    used = []
    for samples in (4, 400, 4):
        calls.clear()
        trainer.predict(x[:samples])
        used.append(calls["conv2d"])
    assert used[0] == used[2] == 0 < used[1]


class WithOwnLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = convolutional()

    def forward(self, x, labels):
        return {"loss": F.cross_entropy(self.body(x), labels)}


def test_a_models_own_masked_loss_is_still_pooled(warned):
    model, x, y = WithOwnLoss().eval(), torch.randn(8, 3, 6, 6), torch.tensor([1, -100, -100, -100, 2, 3, 4, 5])
    batches = [{"x": images, "labels": labels} for images, labels in zip(x.split(4), y.split(4), strict=True)]
    scores = Trainer(model, None, None, Plan(4, compile="on")).evaluate(batches)
    assert scores["loss"] == pytest.approx(model(x, y)["loss"].item(), rel=1e-5)
    assert not warned()


def test_a_hook_with_side_effects_runs_once_for_each_batch():
    model, seen = convolutional(), []
    model.register_forward_hook(lambda *_: seen.append(1))
    Trainer(model, F.cross_entropy, None, Plan(4, compile="on")).predict(torch.randn(12, 3, 6, 6))
    assert len(seen) == 3


def test_keras_evaluates_and_predicts_as_stock_keras_does(calls):
    steps = keras.layers.Conv2D(16, 3, activation="relu"), keras.layers.BatchNormalization(), keras.layers.Flatten()
    model = keras.Sequential([keras.Input((6, 6, 3)), *steps, keras.layers.Dense(3, activation="softmax")])
    model.compile("sgd", "sparse_categorical_crossentropy", metrics=["accuracy"])
    x, y = torch.randn(12, 6, 6, 3).numpy(), np.arange(12) % 3
    scores, outputs = model.evaluate(x, y, 4, verbose=0), model.predict(x, verbose=0)
    treadle.keras.accelerate(model, Plan(4, compile="on"))
    assert model.evaluate(x, y, 4, verbose=0) == pytest.approx(scores, rel=1e-5)
    torch.testing.assert_close(model.predict(x, 4, verbose=0), outputs)
    assert calls["conv2d"] == 6


class KeepsAPenalty(nn.Linear):
    def __init__(self):
        super().__init__(64, 64)
        self.register_buffer("penalty", torch.zeros(()))

    def forward(self, x):
        self.penalty.copy_(x.abs().mean())
        return super().forward(x)


class MaskedEncoder(nn.TransformerEncoder):
    def __init__(self):
        super().__init__(nn.TransformerEncoderLayer(64, 2, 64, batch_first=True), 1)
        self.head = nn.Linear(64, 64)

    def forward(self, x):
        tokens = x[:, None].repeat(1, 3, 1)
        return self.head(super().forward(tokens, src_key_padding_mask=torch.arange(3) > (x[:, :1] > 0)).mean(1))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize(
    "make", [KeepsAPenalty, MaskedEncoder, lambda: nn.Sequential(nn.LeakyReLU(0.2, True), nn.Linear(64, 64))]
)
def test_inference_is_the_same_whether_or_not_it_may_be_traced(make):
    model, x = make(), torch.randn(64, 64)

    def loss(output, target):
        return F.cross_entropy(output, target.sub_(1)) + getattr(model, "penalty", 0)

    def results(mode):
        trainer = Trainer(model, loss, None, Plan(64, compile=mode))
        return trainer.predict(x.clone()), trainer.evaluate([(x.clone(), torch.arange(64) + 1)])

    torch.testing.assert_close(results("on"), results("off"), atol=1e-5, rtol=1e-5)


def test_a_resumed_trainer_predicts_the_same_bits(tmp_path, calls):
    def trainer():
        model = convolutional()
        return Trainer(model, F.cross_entropy, torch.optim.SGD(model.parameters(), 0.1), Plan(4))

    first, resumed, x = trainer(), trainer(), torch.randn(4, 3, 6, 6)
    first.run([(x, torch.arange(4))] * 20)
    first.save(tmp_path / "saved")
    resumed.load(tmp_path / "saved")
    for size in range(7, 12):
        first.predict(torch.randn(4, 3, size, size))
    calls.clear()
    assert torch.equal(first.predict(x), resumed.predict(x))
    assert calls["conv2d"] == 4
