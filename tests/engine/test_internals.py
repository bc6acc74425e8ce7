"""Each test is named after the private part of torch that it checks, so that an upgrade says which one has changed."""

import ast
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.oracle import assert_match, micro_batches, plain_loop, sgd, small_cnn
from treadle import Plan, Trainer, engine
from treadle.engine import hardware
from treadle.engine.compile import torch_internals as of_compile
from treadle.engine.core import torch_internals as of_core
from treadle.engine.nn import torch_internals as of_nn

aten = torch.ops.aten
MODULES = [p for p in Path(engine.__file__).parent.rglob("*.py") if p.stem not in ("torch_internals", "hardware")]


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def test_the_engine_uses_private_names_of_torch_only_in_its_torch_internals_modules():
    uses = set()
    for path in MODULES:
        nodes = list(ast.walk(ast.parse(path.read_text())))
        attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
        # ATen's operators, NamedTuple's methods and the file's own attributes are not torch's private Python names.
        allowed = {node.attr for node in attributes if ast.unparse(node.value) in ("self", "cls", "aten")}
        allowed |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)} | {
            "_replace",
            "_getframe",
            "_exit",
        }
        names = [node.attr for node in attributes if node.attr not in allowed]
        for node in nodes:
            if isinstance(node, ast.ImportFrom) and node.module.startswith("torch"):
                names += [*node.module.split("."), *(alias.name for alias in node.names)]
        uses |= {f"{path.name}: {name}" for name in names if is_private(name)}
    assert not uses


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/cpuinfo")
def test_is_avx512_bf16_supported_is_amx_tile_supported_and_is_mkldnn_fp16_supported():
    flags = Path("/proc/cpuinfo").read_text().split()
    assert torch.cpu._is_avx512_bf16_supported() == hardware.has_avx512_bf16() == ("avx512_bf16" in flags)
    assert torch.cpu._is_amx_tile_supported() == hardware.has_amx() == ("amx_tile" in flags)
    assert isinstance(torch.ops.mkldnn._is_mkldnn_fp16_supported(), bool)


def test_init_amx():
    assert torch.cpu._init_amx() == hardware.enable_amx()


def test_a_torch_that_cannot_report_bfloat16_trains_in_float32(monkeypatch):
    monkeypatch.delattr(torch.cpu, "_is_avx512_bf16_supported")
    monkeypatch.delattr(torch.cpu, "_is_amx_tile_supported")
    assert hardware.fastest_precision(torch.device("cpu")) == "32.32"


def test_foreach_copy():
    targets = [torch.zeros(2), torch.zeros(1)]
    torch._foreach_copy_(targets, [torch.ones(2), torch.ones(1)])
    assert [target.tolist() for target in targets] == [[1, 1], [1]]


def test_schema():
    assert of_core.takes_generator(aten.multinomial)
    assert not of_core.takes_generator(aten.native_dropout)


def test_python_dispatch():
    class Recorder(of_core.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs or {})

    seen, x = [], torch.ones(1)
    with Recorder():
        x.neg()
    assert seen == [aten.neg.default]
    assert Recorder._should_skip_dynamo()


def test_pytree_and_cxx_pytree():
    from torch.utils import _cxx_pytree

    for pytree in (of_core.pytree, _cxx_pytree):
        leaves, structure = pytree.tree_flatten({"b": (1, None), "a": [2]})
        assert leaves == [1, None, 2]
        assert structure.unflatten([3, 4, 5]) == {"b": (3, 4), "a": [5]}


def test_version():
    x = torch.ones(2)
    before = of_core.version(x)
    x[:1].add_(1)
    assert of_core.version(x) == before + 1


def test_parameters_buffers_and_non_persistent_buffers_set():
    module, other = nn.BatchNorm1d(1), torch.ones(1)
    module.register_buffer("cache", other, persistent=False)
    of_nn.parameter_table(module)["weight"] = of_nn.buffer_table(module)["running_mean"] = other
    assert module.weight is module.running_mean is other
    assert [of_nn.is_persistent(module, name) for name in ("running_mean", "cache")] == [True, False]


def test_apply_and_batchnorm():
    module = nn.Sequential(nn.BatchNorm2d(1), nn.SyncBatchNorm(1))
    weight = module[0].weight
    of_nn.convert_tensors(module, torch.Tensor.double)
    assert module[0].weight is weight
    assert weight.dtype == module[1].running_var.dtype == torch.float64
    assert all(isinstance(norm, of_nn.BatchNorm) for norm in module)


def test_flat_weights():
    assert vars(nn.LSTM(1, 1)).keys() >= of_nn.RNN_CACHES


@pytest.mark.parametrize("function", [torch.Tensor.nonzero, torch.Tensor.item])
def test_fake_tensor_mode_and_its_exceptions(function):
    with of_compile.quiet(), of_compile.fake_tensor_mode(), pytest.raises(RuntimeError) as raised:
        function(torch.ones(1))
    assert "depend on the values" in of_compile.known_cause(raised.value)
    assert of_compile.known_cause(RuntimeError("DataDependentOutputException")) is None


def test_set_grad_enabled_and_is_any_autocast_enabled():
    set_grad_enabled, is_autocast_enabled = of_compile.grad_and_autocast_switches()
    assert not is_autocast_enabled()
    with torch.enable_grad(), torch.autocast("cpu"):
        set_grad_enabled(False)
        assert (torch.is_grad_enabled(), is_autocast_enabled()) == (False, True)


def test_inductor_lowerings():
    graph = torch.fx.Graph()
    nodes = [graph.call_function(target) for target in (aten.relu.default, aten.convolution.default)]
    assert [*map(of_compile.is_extern_kernel, nodes)] == [False, True]


def test_standalone_compile_and_compiled_fx_graph():
    x = torch.tensor([1.0, 2.0])
    with of_compile.quiet(), of_compile.stopping_compile_workers():
        of_compile.load_inductor()
        module = torch.fx.symbolic_trace(lambda x: [aten.neg.default(x)])
        compiled = of_compile.standalone_compile(module, [x], {})
    with of_compile.recording_inductor_calls() as calls:
        compiled(x)
    [(generated, _, _)] = calls
    assert generated([x])[0].tolist() == [-1, -2]


@pytest.mark.parametrize(
    ("name", "compiles"),
    [
        ("torch._foreach_copy_", True),
        ("torch._subclasses.fake_tensor.FakeTensorMode", False),
        ("torch._inductor.standalone_compile", False),
        ("torch._inductor.runtime.cache_dir_utils.default_cache_dir", False),
        ("torch._inductor.lowering.fallbacks", False),
    ],
)
def test_training_matches_the_plain_loop_on_a_torch_without(name, compiles, monkeypatch):
    batches, model, expected = micro_batches([4] * 3), small_cnn(), small_cnn()
    plain_loop(expected, sgd(expected), batches)
    monkeypatch.delattr(name)
    trainer = Trainer(model, F.cross_entropy, sgd(model), Plan(4, precision="64.64", compile="on"))
    trainer.run(batches)
    assert trainer.compiled == compiles
    assert_match(model, expected)
