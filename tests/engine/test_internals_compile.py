"""Each test is named after the private part of torch that guards and symbolic sizes rely on.

`test_proofs.py` covers what is read from Dynamo's trace: its side effects, graph inputs and kinds of node.
"""

import pytest
import torch
from torch import nn

from treadle.engine.compile import torch_internals


def test_module_tables_and_global_hooks():
    module = nn.Linear(1, 1)
    module.register_forward_hook(max)
    module.register_forward_pre_hook(sum)
    module.register_full_backward_hook(min)
    module.register_full_backward_pre_hook(any)
    module.register_buffer("count", torch.ones(1))
    module.child = nn.ReLU()
    assert all(vars(module)[table] for table in torch_internals.MODULE_TABLES)

    assert not any(torch_internals.global_module_hooks())
    with nn.modules.module.register_module_forward_hook(max):
        assert any(torch_internals.global_module_hooks())


def test_schema_is_mutable():
    assert torch_internals.is_mutating(torch.ops.aten.add_.Tensor)
    assert not torch_internals.is_mutating(torch.ops.aten.add.Tensor)


def test_update_flat_weights():
    rnn = nn.RNN(1, 1)
    rnn._parameters["weight_ih_l0"] = weight = torch.ones(1, 1)
    torch_internals.refresh_rnn_weights([rnn, None])
    assert rnn._flat_weights[0] is weight


@pytest.mark.parametrize("name", torch_internals._DYNAMO_SETTINGS)
def test_dynamo_config(name):
    from torch._dynamo import config

    with torch_internals.dynamo_tracing():
        assert getattr(config, name) == torch_internals._DYNAMO_SETTINGS[name]


def test_dynamo_run():
    assert torch_internals.dynamo_run_only(lambda: torch.compiler.is_dynamo_compiling())() is False


def test_shape_env_symbolic_context_and_produce_guards_expression():
    mode = torch_internals.fake_tensor_mode(symbolic=True)
    fake = torch_internals.to_fake(mode, torch.empty(4, 7, 3), [1, 2])
    with mode, torch_internals.python_dispatcher():
        assert (fake @ torch.empty(3, 2)).shape[1] > 5
    assert [torch_internals.is_specialized(size) for size in fake.shape] == [True, False, True]
    holds = torch_internals.shape_guard([fake])
    shapes = (4, 9, 3), (4, 5, 3), (4, 9, 2), (5, 9, 3)
    assert [holds([torch.empty(shape)]) for shape in shapes] == [True, False, False, False]
    assert not holds([torch.empty(4, 3, 9).mT])
