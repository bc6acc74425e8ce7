"""One test for each private name of torch that treadle.onnx uses, and one for each fallback without that name."""

import contextlib
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch._dynamo
from onnx import helper
from torch import nn
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from tests.onnx_front.models import model_of
from treadle.onnx import load, torch_internals

X = torch.arange(6.0).reshape(2, 3)
EXPECTED = X.reshape(-1) / 4


@pytest.fixture
def module():
    """Flattens by shape arithmetic, which is folded, and divides by a constant."""
    nodes = [
        helper.make_node("Shape", ["x"], ["shape"]),
        helper.make_node("ReduceProd", ["shape"], ["size"]),
        helper.make_node("Reshape", ["x", "size"], ["flat"]),
        helper.make_node("Div", ["flat", "four"], ["y"]),
    ]
    return load(model_of(nodes, {"x": ["n", "m"]}, ["y"], {"four": np.float32(4)}))


def hide(monkeypatch, submodule, name):
    """Remove `torch.<submodule>.<name>` from treadle's view only, because torch itself still needs it."""
    remaining = {key: value for key, value in vars(getattr(torch, submodule)).items() if key != name}
    monkeypatch.setattr(
        torch_internals, "torch", SimpleNamespace(**vars(torch) | {submodule: SimpleNamespace(**remaining)})
    )


def trace(function):
    return make_fx(lambda x: function(x), tracing_mode="fake")(X)


def test_disable_current_modes():
    with FakeTensorMode():
        with torch.utils._python_dispatch._disable_current_modes():
            assert type(torch.ones(1)) is torch.Tensor
        assert type(torch.ones(1)) is FakeTensor


def test_without_disable_current_modes_a_trace_fails_and_eager_calls_still_work(module, monkeypatch):
    monkeypatch.setattr(torch_internals, "_disable_current_modes", None)
    with pytest.raises(ValueError, match="run it uncompiled"):
        trace(module)
    torch.testing.assert_close(module(X), EXPECTED)


def test_torch_dispatch_mode_key():
    assert FakeTensorMode()._mode_key == torch._C._TorchDispatchModeKey.FAKE


def test_get_dispatch_mode():
    key = torch._C._TorchDispatchModeKey.FAKE
    assert torch._C._get_dispatch_mode(key) is None
    with FakeTensorMode() as mode:
        assert torch._C._get_dispatch_mode(key) is mode


@pytest.mark.parametrize("name", ["_get_dispatch_mode", "_TorchDispatchModeKey"])
@pytest.mark.parametrize("fake", [False, True])
def test_without_get_dispatch_mode_or_its_key_fake_mode_is_still_detected(name, fake, monkeypatch):
    hide(monkeypatch, "_C", name)
    with FakeTensorMode() if fake else contextlib.nullcontext():
        assert torch_internals.in_fake_mode() == fake


def test_lift_fresh_copy():
    real = torch.tensor([1.0, 2.0, 3.0])
    graph = trace(lambda x: x * torch.ops.aten.lift_fresh_copy(real))
    torch.testing.assert_close(graph(X), X * real)


def test_nonstrict_trace():
    def untraceable(x):
        torch._dynamo.graph_break()
        return x + 1

    compiled = torch.compile(lambda x: torch._dynamo.nonstrict_trace(untraceable)(x), backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(X), X + 1)


def test_without_nonstrict_trace_a_compiled_model_runs_eagerly(module, monkeypatch):
    torch.compiler.reset()
    hide(monkeypatch, "_dynamo", "nonstrict_trace")
    torch.testing.assert_close(torch.compile(module, backend="aot_eager")(X), EXPECTED)
    torch.compiler.reset()


def test_forward_pre_hooks():
    layer, hooks = nn.Identity(), [lambda *_: None, lambda *_: None]
    for hook in hooks:
        layer.register_forward_pre_hook(hook)
    assert torch_internals.forward_pre_hooks(layer) == hooks
    assert not torch_internals.has_forward_or_kwargs_hooks(layer)


def test_forward_hooks():
    layer = nn.Identity()
    with layer.register_forward_hook(lambda *_: None):
        assert torch_internals.has_forward_or_kwargs_hooks(layer)
    assert not layer._forward_hooks


def test_forward_pre_hooks_with_kwargs():
    layer = nn.Identity()
    with layer.register_forward_pre_hook(lambda *_: None, with_kwargs=True):
        assert torch_internals.has_forward_or_kwargs_hooks(layer)
    assert not layer._forward_pre_hooks_with_kwargs


@pytest.mark.parametrize("convert", [nn.Module.double, lambda module: module.to(torch.float64)])
def test_module_apply(convert):
    class Recording(nn.Linear):
        def _apply(self, fn, recurse=True):
            self.converted = fn(torch.empty(0))
            return super()._apply(fn, recurse)

    layer = convert(Recording(1, 1))
    assert layer.converted.dtype == layer.weight.dtype == torch.float64
