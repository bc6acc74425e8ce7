import copy
import os
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.oracle import assert_match, micro_batches, plain_loop, sgd, small_cnn
from treadle import Plan, Trainer
from treadle.engine.compile import graph_cache, kernels, policy

aten = torch.ops.aten


def trainer_for(model, loss=F.cross_entropy, compile="on"):
    return Trainer(model, loss, sgd(model), Plan(4, precision="64.64", compile=compile), device="cpu")


class Quirky(nn.Module):
    def __init__(self, quirk):
        super().__init__()
        self.linear, self.quirk = nn.Linear(5, 3).double(), quirk
        self.calls, self.seen, self.gain = 0, [], 1.0
        self.count = torch.zeros(())

    def forward(self, x):
        return self.linear(x) * self.quirk(self, x)


def count_calls(self, x):
    self.calls += 1
    return self.calls / 2


def limit_norm(self, x):
    self.linear.bias.data = self.linear.bias.data.clamp(-0.1, 0.1)
    return 1


def keep_history(self, x):
    self.seen.append(x.mean())
    return sum(self.seen)


@pytest.mark.parametrize(
    ("quirk", "reason"),
    [
        (lambda self, x: 2 if x.mean() > 0.7 else 1, "depend on the values of tensors"),
        (lambda self, x: x[x > 0].mean(), "depend on the values of tensors"),
        (lambda self, x: float(x.numpy().max()), "calls numpy"),
        (lambda self, x: random.choice([1, 1]), "Dynamo cannot trace it"),
        (lambda self, x: np.random.uniform(1, 1), "Dynamo cannot trace it"),
        (count_calls, "Python value calls"),
        (keep_history, "Python value seen"),
        (lambda self, x: self.count.add_(1).clone(), "not a persistent buffer"),
        (limit_norm, "assigns to the .data"),
    ],
)
def test_a_model_that_cannot_be_traced_runs_uncompiled_with_one_warning(quirk, reason, warned):
    batches, model = micro_batches([4] * 4, shape=(5,)), Quirky(quirk)
    expected = copy.deepcopy(model)
    trainer = trainer_for(model)
    trainer.run(batches)
    plain_loop(expected, sgd(expected), batches)

    assert_match(model, expected)
    assert not trainer.compiled
    (line,) = warned()
    assert reason in line
    assert "\n" not in line


@pytest.mark.parametrize("reach", ["through the model", "through a kept list"])
def test_a_weight_penalty_inside_the_loss_contributes_its_gradient(reach):
    def train(compile):
        torch.manual_seed(1)
        model = nn.Linear(5, 3).double()
        kept = list(model.parameters())

        def loss(output, target):
            weights = kept if "kept" in reach else model.parameters()
            return F.cross_entropy(output, target) + sum(weight.square().sum() for weight in weights)

        trainer = trainer_for(model, loss, compile)
        trainer.run(batches)
        return model, trainer.compiled

    batches = micro_batches([4] * 3, shape=(5,))
    torch.manual_seed(1)
    expected = nn.Linear(5, 3).double()
    plain_loop(expected, torch.optim.SGD(expected.parameters(), 0.1, momentum=0.9, weight_decay=2.01), batches)

    assert_match(train("off")[0], expected)
    model, compiled = train("on")
    assert_match(model, expected)
    assert compiled == (reach == "through the model")


def test_changes_between_runs_reach_the_compiled_step():
    def train(compile):
        torch.manual_seed(1)
        model, class_weights = Quirky(lambda self, x: self.gain), torch.ones(3, dtype=torch.float64)
        trainer = trainer_for(model, lambda output, target: F.cross_entropy(output, target, class_weights), compile)
        trainer.run(batches)
        class_weights[0] = 5
        trainer.run(batches)
        model.gain = 0.5
        trainer.run(batches)
        assert trainer.compiled == (compile == "on")
        return model

    batches = micro_batches([4] * 2, shape=(5,))
    assert_match(train("on"), train("off"))


def test_an_lstm_on_onednn_is_compiled():
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(4, 3, 2, bias=False, batch_first=True, bidirectional=True)

        def forward(self, x):
            outputs, (_, cells) = self.lstm(x)
            return outputs[:, 0, :3] + cells[0]

    model, data = Tagger(), micro_batches([4] * 3, (2, 4), dtype=torch.float32)
    expected, trainer = copy.deepcopy(model), Trainer(model, F.cross_entropy, sgd(model), Plan(4, compile="on"))
    trainer.run(data)
    plain_loop(expected, sgd(expected), data)
    assert trainer.compiled
    assert_match(model, expected, 1e-5)


def test_hooks_still_run_when_compiling_is_on(warned):
    def train(hook):
        model = nn.Linear(5, 3).double()
        trainer = trainer_for(model)
        trainer.run(batches)
        hook(model)
        trainer.run(batches)

    batches, outputs, gradients = micro_batches([4] * 3, shape=(5,)), [], []
    train(lambda model: model.weight.register_hook(gradients.append))
    train(lambda model: model.register_forward_hook(lambda module, x, y: outputs.append(y.detach())))
    assert [type(tensor) for tensor in outputs + gradients] == [torch.Tensor] * 6
    assert len(warned()) == 1


def test_a_convolution_may_constrain_its_weight_in_forward():
    def build():
        model = small_cnn()
        model[0].register_forward_pre_hook(lambda conv, x: setattr(conv.weight, "data", conv.weight.data.clamp(0, 0.1)))
        return model

    batches, model, expected = micro_batches([4] * 3), build(), build()
    trainer_for(model, compile="off").run(batches)
    plain_loop(expected, sgd(expected), batches)
    assert_match(model, expected)


def test_without_a_cpp_compiler_the_graph_is_interpreted_with_one_warning(tmp_path):
    script = (
        "import torch, treadle; model = torch.nn.Linear(2, 1); plan = treadle.Plan(1, compile='on');"
        "t = treadle.Trainer(model, torch.nn.MSELoss(), torch.optim.SGD(model.parameters()), plan, device='cpu');"
        "t.run([(torch.ones(1, 2), torch.ones(1, 1))] * 3); print(t.updates, t.compiled)"
    )
    environment = os.environ | {"CXX": str(tmp_path / "no-compiler"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True)
    assert done.stdout == "3 True\n"
    assert (
        done.stderr == "Inductor is not used, since no C++ compiler was found; for more speed, install g++ or set CXX\n"
    )


def test_auto_compiles_once_the_planned_run_is_long_enough_to_break_even(monkeypatch):
    trainer = trainer_for(small_cnn(), compile="auto")
    trainer.run(micro_batches([4] * 50))
    assert not trainer.compiled

    monkeypatch.setattr(policy.OpCounter, "break_even", lambda self, passes: policy.BreakEven(6, 6))
    batches, model, expected = micro_batches([4] * 4), small_cnn(), small_cnn()
    trainer = trainer_for(model, compile="auto")
    trainer.run(batches)
    assert not trainer.compiled
    trainer.run(batches)
    assert trainer.compiled
    plain_loop(expected, sgd(expected), batches * 2)
    assert_match(model, expected)


def test_auto_traces_and_later_compiles_a_stream_and_a_resumed_run_gives_the_same_bits(monkeypatch, tmp_path):
    def recording(module, *arguments, inductor, **options):
        graphs.append((trainer.updates, inductor))
        return compile_graph(module, *arguments, inductor=False, **options)

    graphs, compile_graph, batches = [], graph_cache.compile_graph, micro_batches([4] * 7)
    monkeypatch.setattr(graph_cache, "compile_graph", recording)
    monkeypatch.setattr(policy.OpCounter, "break_even", lambda self, passes: policy.BreakEven(2, 5))
    trainer = trainer_for(model := small_cnn(), compile="auto")
    trainer.run(iter(batches[:3]))
    trainer.save(tmp_path)
    trainer.run(iter(batches[3:]))
    assert graphs == [(2, False), (5, True), (5, True)]  # The last is the optimizer's.
    plain_loop(expected := small_cnn(), sgd(expected), batches)
    assert_match(model, expected)

    trainer = trainer_for(resumed := small_cnn(), compile="auto")
    trainer.load(tmp_path)
    trainer.run(iter(batches[3:]))
    assert_match(resumed, model, 0)


def test_compiling_breaks_even_sooner_for_larger_tensors():
    def updates_to_repay(elements):
        with policy.OpCounter() as meter:
            torch.ones(elements).relu()
        return meter.break_even(passes=1).inductor

    assert updates_to_repay(10**7) * 100 < updates_to_repay(10)


@pytest.mark.parametrize("shape", [(6, 5, 7, 7), (67, 3, 1, 1), (2, 16, 8, 8)])
@pytest.mark.parametrize("affine", [True, False])
def test_the_blocked_batch_norm_agrees_with_torch_in_float64(shape, affine):
    x, incoming = ((torch.randn(shape) * 2 + 5).to(torch.bfloat16, memory_format=torch.channels_last) for _ in "xy")
    scale, shift = (torch.randn(shape[1]) if affine else None for _ in "ab")
    moving = [torch.zeros(shape[1]), torch.ones(shape[1])]
    exact = [t if t is None else t.double().requires_grad_() for t in (x, scale, shift)]
    exact_moving = [t.double() for t in moving]
    expected = F.batch_norm(exact[0], *exact_moving, *exact[1:], True, 0.3, 1e-5)
    expected.backward(incoming.double())

    forward, backward = (
        kernels.decompositions(symbolic=False, inductor=True)[op.default]
        for op in (aten.native_batch_norm, aten.native_batch_norm_backward)
    )
    output, mean, inverse = forward(x, scale, shift, *moving, True, 0.3, 1e-5)
    gradients = backward(incoming, x, scale, *moving, mean, inverse, True, 1e-5, [True, affine, affine])

    close = {"check_dtype": False, "atol": 1e-3, "rtol": 2**-8}
    torch.testing.assert_close(output, expected.detach(), **close)
    torch.testing.assert_close(list(gradients), [t if t is None else t.grad for t in exact], **close)
    torch.testing.assert_close(moving, exact_moving, check_dtype=False, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(("precision", "tolerance"), [("32.32", 1e-5), ("bf16.32", 2e-2)])
def test_compiled_lower_precisions_stay_close_to_a_plain_loop(precision, tolerance):
    batches, model, expected = micro_batches([4] * 4), small_cnn().float(), small_cnn()
    trainer = Trainer(model, F.cross_entropy, sgd(model), Plan(4, replicas=2, precision=precision, compile="on"))
    trainer.run(batches)
    plain_loop(expected, sgd(expected), batches, replicas=2)
    assert trainer.compiled
    assert_match(model.double(), expected, tolerance)
