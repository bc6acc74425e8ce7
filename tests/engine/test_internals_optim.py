"""One test for each private name of torch that `engine.optim` uses, and the fallback on a torch without it."""

import inspect
import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, optim
from torch.optim.lr_scheduler import StepLR
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from tests.oracle import assert_match, micro_batches, plain_loop, sgd, small_cnn
from treadle import Plan, Trainer
from treadle.engine.compile import Compiler
from treadle.engine.optim import TorchOptimizer, torch_internals

HOOKS = [f"{prefix}_{when}_hooks" for prefix in ("_optimizer_step", "_global_optimizer") for when in ("pre", "post")]


@pytest.fixture(autouse=True)
def fresh_probe():
    torch_internals._probe.cache_clear()
    yield
    torch_internals._probe.cache_clear()


@pytest.fixture
def optimizer():
    return optim.SGD([torch.zeros(1)])


def test_optimizer_step_pre_hooks(optimizer):
    with optimizer.register_step_pre_hook(print):
        assert list(optimizer._optimizer_step_pre_hooks.values()) == [print]
        assert not torch_internals.can_bypass_step(optimizer)
    assert torch_internals.can_bypass_step(optimizer)


def test_optimizer_step_post_hooks(optimizer):
    with optimizer.register_step_post_hook(print):
        assert list(optimizer._optimizer_step_post_hooks.values()) == [print]
        assert not torch_internals.can_bypass_step(optimizer)
    assert torch_internals.can_bypass_step(optimizer)


def test_global_optimizer_pre_hooks(optimizer):
    with register_optimizer_step_pre_hook(print):
        assert list(torch_internals._MODULE._global_optimizer_pre_hooks.values()) == [print]
        assert not torch_internals.can_bypass_step(optimizer)
    assert torch_internals.can_bypass_step(optimizer)


def test_global_optimizer_post_hooks(optimizer):
    with register_optimizer_step_post_hook(print):
        assert list(torch_internals._MODULE._global_optimizer_post_hooks.values()) == [print]
        assert not torch_internals.can_bypass_step(optimizer)
    assert torch_internals.can_bypass_step(optimizer)


def test_a_global_step_hook_runs_once_for_each_step_of_a_compiled_run():
    weights, hook = {"w": torch.zeros(1, requires_grad=True)}, mock.Mock()
    adapter = TorchOptimizer([optim.SGD(weights.values())], [], None, Compiler(enabled=True), int)
    adapter.begin_execution(weights)
    with register_optimizer_step_post_hook(hook):
        for _ in range(3):
            adapter.step(weights, {"w": torch.ones(1)}, 1.0)
    assert hook.call_count == 3


def test_opt_called(optimizer):
    with pytest.warns(UserWarning, match="before `optimizer.step"):
        StepLR(optimizer, 1).step()
    torch_internals.mark_stepped(optimizer)
    with warnings.catch_warnings(action="error"):
        StepLR(optimizer, 1).step()


def test_version(monkeypatch):
    monkeypatch.setattr(Tensor, "is_cpu", False)  # Only a counter on a GPU is cached.
    counter = torch.zeros(())
    assert torch_internals.increment_step(counter) == 1
    with mock.patch.object(Tensor, "__float__", side_effect=AssertionError("the counter was read")):
        assert torch_internals.increment_step(counter) == 2
    counter.fill_(10)
    assert torch_internals.increment_step(counter) == counter == 11


def remove(name, optimizer, monkeypatch):
    """Imitate a torch without `name`, in which `SGD.step` still works."""

    def missing(self):
        raise AttributeError(name)

    if name == "_version":
        monkeypatch.setattr(Tensor, name, property(missing))
    elif name == "_opt_called":
        monkeypatch.setattr(optim.Optimizer, name, property(missing, lambda self, value: None), raising=False)
    else:
        monkeypatch.setattr(optim.SGD, "step", torch.no_grad()(inspect.unwrap(optim.SGD.step)))
        monkeypatch.delattr(torch_internals._MODULE if name.startswith("_global") else optimizer, name)


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")
@pytest.mark.parametrize("name", ["_opt_called", "_version", *HOOKS])
def test_without_a_private_name_the_optimizers_own_step_runs_and_matches_the_plain_loop(name, monkeypatch):
    batches, expected, model = micro_batches([4] * 4), small_cnn(), small_cnn()
    plain_loop(expected, reference := sgd(expected), batches, scheduler=StepLR(reference, 1, 0.5))

    optimizer, weights = sgd(model), dict(model.named_parameters())
    remove(name, optimizer, monkeypatch)
    adapter = TorchOptimizer([optimizer], [StepLR(optimizer, 1, 0.5)], None, Compiler(enabled=True), int)
    adapter.begin_execution(weights)
    with mock.patch.object(optimizer, "step", wraps=optimizer.step) as step:
        for x, y in batches:
            gradients = torch.autograd.grad(F.cross_entropy(model(x), y), list(weights.values()))
            adapter.step(weights, dict(zip(weights, gradients, strict=True)), 1.0)

    assert step.call_count == len(batches)
    assert_match(model, expected)


@pytest.mark.parametrize("missing", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"momentum": 0.9, "dampening": 0.1, "weight_decay": 0.1},
        {"momentum": 0.5, "nesterov": True, "maximize": True},
    ],
    ids=str,
)
def test_fused_sgd_(options, missing, monkeypatch):
    monkeypatch.setattr("treadle.engine.loop.can_compile_for", lambda _: False)
    if missing:
        monkeypatch.setattr("treadle.engine.optim.torch_optimizer.fused_sgd_step", lambda *_: None)
    model, expected, batches = small_cnn(), small_cnn(), micro_batches([4] * 6)
    optimizer = optim.SGD(model.parameters(), 0.01, **options)
    with mock.patch.object(optimizer, "step", wraps=optimizer.step) as step:
        Trainer(model, F.cross_entropy, optimizer, Plan(4, precision="64.64", compile="on"), device="cpu").run(batches)
    plain_loop(expected, optim.SGD(expected.parameters(), 0.01, **options), batches)
    assert_match(model, expected)
    assert step.call_count == (6 if missing else 2 if options else 1)
    assert optimizer.param_groups[0]["fused"] is None
