"""One test for each private name of torch that recomputation and split modules use."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode

from treadle import UnsupportedError
from treadle.engine.nn.torch_internals import is_view
from treadle.engine.pipelining.torch_internals import become
from treadle.engine.step import disable_torch_function, is_random, written_tensors

aten = torch.ops.aten


def test_disable_torch_function():
    class Failing(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            raise AssertionError

    with Failing(), disable_torch_function():
        assert torch.ones(1).item() == 1


def test_schema_and_alias_info():
    x, mean, variance = torch.ones(2, 1), torch.zeros(1), torch.ones(1)
    assert written_tensors(aten.add.Tensor, (x, x), {}) == []
    assert written_tensors(aten.add.out, (x, x), {"out": mean}) == [mean]
    for training in (False, True):
        arguments = x, None, None, mean, variance, training, 0.1, 1e-5
        for operator in (aten.native_batch_norm.default, aten.cudnn_batch_norm.default):
            assert written_tensors(operator, arguments, {}) == [mean, variance] * training


@pytest.mark.parametrize(
    ("operator", "name"),
    [
        (aten._scaled_dot_product_flash_attention.default, "dropout_p"),
        (aten._scaled_dot_product_efficient_attention.default, "dropout_p"),
        (aten._scaled_dot_product_cudnn_attention.default, "dropout_p"),
        (aten._cudnn_rnn.default, "dropout"),
    ],
)
def test_the_schemas_of_gpu_kernels_with_dropout(operator, name):
    before = [None] * [argument.name for argument in operator._schema.arguments].index(name)
    assert [is_random(operator, [*before, rate], {}) for rate in (0.0, 0.1)] == [False, True]


def test_is_view():
    assert [is_view(x) for x in (torch.ones(2), torch.ones(2)[:1])] == [False, True]


def test_swap_tensor_impl(monkeypatch):
    def replace_a_view(old, new):
        view, _ = (old * 2).chunk(2)
        become(view, new.clone())
        return view * 3

    old, new = torch.zeros(2, requires_grad=True), torch.ones(1, requires_grad=True)
    assert torch.autograd.grad(replace_a_view(old, new), [old, new], allow_unused=True) == (None, 3)
    assert make_fx(replace_a_view, tracing_mode="fake")(old, new)(old, new + 1) == 6
    monkeypatch.delattr(torch._C, "_swap_tensor_impl")
    with pytest.raises(UnsupportedError, match="cannot be split across processes on torch"):
        replace_a_view(old, new)
