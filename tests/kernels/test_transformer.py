"""Linear layers and attention against float64 torch, on random shapes, for each instruction set that can run here."""

import math
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from treadle.engine.compile.kernels import native, transformer
from treadle.engine.compile.kernels.operators import Activation

GELUS = {0: lambda x: x, Activation.GELU: F.gelu, Activation.TANH_GELU: partial(F.gelu, approximate="tanh")}
TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 2e-2, torch.int16: 1e-3}


def seeded(seed):
    torch.manual_seed(seed)
    torch.set_num_threads(seed % 3 + 1)
    return random.Random(seed)


def close(actual, expected, arithmetic):
    tolerance = TOLERANCES[arithmetic] * max(expected.abs().max().item(), 1)
    torch.testing.assert_close(actual.double(), expected.detach(), rtol=0, atol=tolerance)


def test_a_linear_layer_with_any_of_its_fused_steps(target):
    for seed in range(60):
        choose = seeded(seed)
        arithmetic, stored = choose.choice(native.dtypes_of(target)), native.dtypes_of(target)[0]
        inputs, outputs = (choose.choice([1, 2, 3, 4, 5, 7, 12]) * target.lanes for _ in "ab")
        rows = choose.choice([1, 5, 6, 7, choose.randint(8, 700)])
        weight = torch.randn(outputs, inputs) if seed % 2 else torch.randn(inputs, outputs).T
        shapes = [outputs], [2, inputs], [outputs], [rows, outputs]
        bias, norm, scale, residual = (torch.randn(shape) if choose.random() < 0.5 else None for shape in shapes)
        x = torch.randn(rows, inputs) + 1
        x, activation = x.to(stored) if norm is None and seed % 3 else x, choose.choice([*GELUS])

        expected = x.double() if norm is None else F.layer_norm(x.double(), [inputs], *norm.double(), 0.1)
        expected = GELUS[activation](expected @ weight.double().T + (0 if bias is None else bias))
        expected = expected * (1 if scale is None else scale) + (0 if residual is None else residual)
        packed, norm = transformer.pack_weight(weight, arithmetic), [None, None] if norm is None else norm
        actual = transformer.linear(x, packed, arithmetic, bias, *norm, 0.1, activation, scale, residual)
        assert actual.dtype == (stored if residual is None else torch.float32)
        close(actual, expected, arithmetic)


def test_a_linear_layers_weight_gradient(target):
    for seed in range(10):
        choose, dtype = seeded(seed), native.dtypes_of(target)[0]
        rows = choose.choice([1, 2, 16, 48, choose.randint(3, 700)])
        grad_output, x = (torch.randn(rows, choose.randint(1, 9) * target.lanes).to(dtype) for _ in "ab")
        close(transformer.linear_backward_weight(grad_output, x), grad_output.double().T @ x.double(), torch.float32)


def test_int16_cannot_overflow_and_keeps_each_rows_own_scale(target):
    if torch.int16 not in native.dtypes_of(target):
        pytest.skip("this library has no int16 arithmetic")
    rows = torch.cat([torch.ones(2, 4096), torch.eye(4, 4096), torch.randn(9, 4096), torch.zeros(1, 4096)])
    rows = rows * torch.logspace(-8, 8, 16)[:, None] * torch.tensor([1, -1] * 8)[:, None]
    actual = transformer.linear(rows, transformer.pack_weight(rows, torch.int16), torch.int16)
    lengths = rows.double().norm(dim=1)
    assert ((actual - rows.double() @ rows.double().T).abs() <= 2e-3 * lengths.outer(lengths)).all()


def test_a_row_with_a_nan_or_infinity_has_no_finite_result(target):
    x, weight = torch.randn(3, 32), torch.randn(32, 32)
    x[0, 5], x[1, 7] = math.nan, math.inf
    for arithmetic in native.dtypes_of(target):
        result = transformer.linear(x, transformer.pack_weight(weight, arithmetic), arithmetic)
        assert result.isfinite().sum(1).tolist() == [0, 0, 32]


@pytest.mark.parametrize("activation", [Activation.GELU, Activation.TANH_GELU])
def test_gelu_is_right_over_its_whole_range(target, activation):
    dtype = native.dtypes_of(target)[0]
    x = torch.cat([torch.linspace(-12, 12, 1596), torch.tensor([1e30, -1e30, 1e-20, 0])]).view(-1, 16).to(dtype)
    actual = transformer.linear(x, transformer.pack_weight(torch.eye(16), dtype), dtype, *[None] * 3, 0.0, activation)
    torch.testing.assert_close(actual.double(), GELUS[activation](x.double()), atol=5e-7, rtol=TOLERANCES[dtype] / 4)


@pytest.mark.parametrize("activation", [Activation.GELU, Activation.TANH_GELU])
def test_gelu_alone_and_its_gradient(target, activation):
    for seed in range(6):
        choose, dtype = seeded(seed), native.dtypes_of(target)[0]
        x, grad_output = (torch.randn(2, choose.randint(1, 100), choose.randint(1, 5) * target.lanes) * 4).to(dtype)
        x[0, :4] = torch.tensor([0, 1e-20, 1e4, -1e4])
        expected = GELUS[activation](exact := x.double().requires_grad_())
        torch.testing.assert_close(
            transformer.gelu(x, activation).double(), expected.detach(), atol=5e-7, rtol=TOLERANCES[dtype] / 4
        )
        gradient, sums = transformer.gelu_backward(grad_output, x, activation)
        close(gradient, torch.autograd.grad(expected, exact, grad_output.double())[0], dtype)
        close(sums, gradient.double().sum(0), torch.float32)


def test_attention_and_its_gradients(target):
    for seed in range(24):
        choose, dtype = seeded(seed), native.dtypes_of(target)[0]
        samples, heads, channels = choose.randint(1, 2), choose.randint(1, 3), choose.randint(1, 5) * target.lanes
        queries, keys = (choose.choice([1, 16, 17, 96, 97, choose.randint(2, 220)]) for _ in "ab")
        tensors = [
            torch.randn(samples, n, heads, channels).to(dtype).transpose(1, 2) for n in (queries, keys, keys, queries)
        ]
        *inputs, grad_output = (choose.choice([x, x.contiguous(), x.mT.contiguous().mT]) for x in tensors)
        scale, exact = choose.choice([0.01, 0.125, 1.0]), [x.double().requires_grad_() for x in inputs]

        scores = exact[0] @ exact[1].mT * scale
        expected = scores.softmax(-1) @ exact[2]
        output, logsumexp = transformer.attention(*inputs, scale)
        close(output, expected, dtype)
        close(logsumexp, scores.logsumexp(-1), dtype)
        gradients = transformer.attention_backward(grad_output, *inputs, output, logsumexp, scale)
        for ours, theirs in zip(gradients, torch.autograd.grad(expected, exact, grad_output.double()), strict=True):
            close(ours / 4, theirs / 4, dtype)


def test_attention_with_scores_far_from_zero(target):
    dtype = native.dtypes_of(target)[0]
    query, value = torch.full((1, 2, 17, 16), 64.0, dtype=dtype), torch.randn(1, 2, 17, 16).to(dtype)
    for key in (query, -query):
        output, logsumexp = transformer.attention(query, key, value, 1.0)
        close(output, value.double().mean(2, keepdim=True).expand_as(output), dtype)
        gradients = transformer.attention_backward(value, query, key, value, output, logsumexp, 1.0)
        assert all(gradient.isfinite().all() for gradient in gradients)
