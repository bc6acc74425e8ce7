"""One test for each private name in `kernels/torch_internals.py`, and for what happens without it."""

from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch._inductor import inductor_prims

from tests.kernels.test_rewriting import bn, images, trace
from treadle.engine.compile import kernels
from treadle.engine.compile.kernels import torch_internals

aten = torch.ops.aten


def test_schema():
    schema = torch_internals.schema(aten.add_.Tensor)
    assert schema.is_mutable
    assert [(x.name, x.default_value, bool(x.alias_info and x.alias_info.is_write)) for x in schema.arguments] == [
        ("self", None, True),
        ("other", None, False),
        ("alpha", 1, False),
    ]
    assert [torch_internals.schema(target) for target in (aten.add_, len, "output")] == [None] * 3


def test_without_schema_atens_convolution_stays(monkeypatch):
    module = trace(F.conv2d, images(2, 16, 8, 8), images(16, 16, 3, 3))
    before = [node.target for node in module.graph.nodes]
    monkeypatch.delattr(aten.convolution.default, "_schema")
    kernels.rewrite(module)
    assert [node.target for node in module.graph.nodes] == before


def test_force_stride_order():
    strided = torch.arange(6.0)[::2]
    dense = torch_internals.force_stride_order()(strided, (1,))
    assert (dense.stride(), dense.tolist()) == ((1,), strided.tolist())


def test_without_force_stride_order_atens_batch_norm_stays(monkeypatch):
    monkeypatch.delattr(inductor_prims, "force_stride_order")
    module = trace(bn, images(2, 3, 8, 8, dtype=torch.bfloat16), inductor=True)
    assert aten.native_batch_norm.default in [node.target for node in module.graph.nodes]


def test_native_batch_norm_legit():
    public, private = (
        [x.name for x in torch_internals.schema(op).arguments] for op in torch_internals.batch_norm_overloads()
    )
    assert private == public


def test_without_native_batch_norm_legit_the_public_operator_is_still_decomposed(monkeypatch):
    monkeypatch.setattr(torch.ops, "aten", SimpleNamespace(native_batch_norm=aten.native_batch_norm))
    assert torch_internals.batch_norm_overloads() == [aten.native_batch_norm.default]


def test_unsafe_view():
    x = torch.zeros(4)
    assert [view(x, [2, 2]).data_ptr() for view in torch_internals.UNSAFE_VIEW] == [x.data_ptr()]


def test_scaled_dot_product_flash_attention_for_cpu():
    forward, backward = torch_internals.cpu_attention_overloads()
    query, key, value = torch.randn(3, 1, 2, 5, 8)
    torch.testing.assert_close(forward(query, key, value, scale=0.3)[1], (query @ key.mT * 0.3).logsumexp(-1))
    shared = {"query", "key", "value", "dropout_p", "is_causal", "attn_mask", "scale"}
    names = [{x.name for x in torch_internals.schema(op).arguments} for op in (forward, backward)]
    assert names == [shared, shared | {"grad_out", "out", "logsumexp"}]
