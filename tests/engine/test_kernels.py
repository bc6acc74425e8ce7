"""Compares the native operators and the graph rewrite with ATen. Small integers make every sum exact, in any order."""

import math
import random
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from treadle import Plan, Trainer
from treadle.engine.compile import kernels
from treadle.engine.compile.kernels import batch_norm, native, operators

CONV_AND_POOL = "conv2d", "conv2d_backward_input", "conv2d_backward_weight", "max_pool2d", "max_pool2d_backward"


@pytest.fixture
def _native():
    if not native.available():
        pytest.skip("needs AVX-512 BF16 without AMX, and a C++ compiler")
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)


needs_native = pytest.mark.usefixtures("_native")


def small_ints(*shape, dtype=torch.bfloat16):
    values = torch.randint(-2, 3, shape).to(dtype)
    return values.contiguous(memory_format=torch.channels_last) if len(shape) == 4 else values


def per_channel(vector):
    return vector[:, None, None]


def padded(x, padding, value=0.0):
    return F.pad(x, (*padding[2:], *padding[:2]), value=value)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected.to(actual.dtype), rtol=0, atol=0, equal_nan=True)


def assert_sums(actual, first, second):
    expected = torch.stack([first.double().sum((0, 2, 3)), second.double().sum((0, 2, 3))])
    torch.testing.assert_close(actual.double(), expected, rtol=1e-5, atol=0)


class Case:
    """A random input and window. `reference_input` is the input after the fused batch norm and ReLU, if any."""

    def __init__(self, seed, channels):
        self.rng = rng = random.Random(seed)
        torch.set_num_threads(rng.choice([1, 2, 3]))
        self.size = rng.choice([(1, 1), (3, 3), (rng.randint(1, 5), rng.randint(1, 5))])
        self.stride, self.padding = rng.choice([1, 1, 2, 3]), [rng.choice([0, 0, 1, 2]) for _ in range(4)]
        channels = rng.choice(channels)
        sides = [extent + rng.randint(0, 36 if channels <= 16 else 12) for extent in self.size]
        self.x = small_ints(rng.randint(1, 5), channels, *sides)
        activated = channels % 16 == 0 and rng.random() < 0.5
        self.affine = [small_ints(channels, dtype=torch.float32) if activated else None for _ in "ab"]
        self.reference_input = self.x.float()
        if activated:
            self.reference_input = F.relu(
                self.reference_input * per_channel(self.affine[0]) + per_channel(self.affine[1])
            )
        self.reference_input.requires_grad_()

    def check_gradient(self, operator, *leading):
        residual_grad, relu_input, bn_input = (
            small_ints(*self.x.shape) if self.rng.random() < 0.6 else None for _ in "abc"
        )
        mean, expected = small_ints(self.x.shape[1], dtype=torch.float32), self.reference_input.grad
        if residual_grad is not None:
            expected = expected + residual_grad
        if self.affine[0] is not None:
            relu_input, expected = self.x, expected * (self.reference_input > 0)
        elif relu_input is not None:
            expected = expected * (relu_input > 0)
        actual, sums = operator(
            *leading, self.stride, self.padding, residual_grad, relu_input, *self.affine, bn_input, mean
        )
        assert_equal(actual, expected)
        if bn_input is not None:
            assert_sums(sums, actual, actual * (bn_input - per_channel(mean)))


@needs_native
@pytest.mark.parametrize("seed", range(40))
def test_a_convolution_and_its_gradients_match_aten(seed):
    case = Case(seed, [1, 3, 6, 16, 16, 32, 48, 64, 80, 128])
    filters = case.rng.choice([16, 32, 48, 64, 80, 256])
    weights = small_ints(filters, case.x.shape[1], *case.size, dtype=torch.float32).requires_grad_()
    bias = small_ints(filters, dtype=torch.float32) if seed % 2 else None
    expected = F.conv2d(padded(case.reference_input, case.padding), weights, bias, case.stride)
    grad_output, window = small_ints(*expected.shape), (case.stride, case.padding)
    expected.backward(grad_output.float())

    with torch.no_grad():
        actual, sums = operators.conv2d(case.x, weights, *window, bias, *case.affine)
        assert_equal(actual, expected)
        assert_sums(sums, actual, actual.float() ** 2)
        assert_equal(
            operators.conv2d_backward_weight(case.x, weights.shape, grad_output, *window, *case.affine), weights.grad
        )
        if case.x.shape[1] % 16 == 0:
            case.check_gradient(operators.conv2d_backward_input, grad_output, case.x.shape, weights)


@needs_native
@pytest.mark.parametrize("seed", range(12))
def test_max_pooling_and_its_gradient_match_aten_even_with_ties(seed):
    case, pad_value = Case(seed, [16, 48]), [0.0, -math.inf][seed % 2]
    expected = F.max_pool2d(padded(case.reference_input, case.padding, pad_value), case.size, case.stride)
    grad_output = small_ints(*expected.shape)
    expected.backward(grad_output.float())
    actual, argmax = operators.max_pool2d(case.x, case.size, case.stride, case.padding, pad_value, *case.affine)
    assert_equal(actual, expected.detach())
    case.check_gradient(operators.max_pool2d_backward, grad_output, case.x.shape, argmax, case.size)


@needs_native
def test_a_padded_window_of_minus_infinity_keeps_its_gradient():
    x = small_ints(2, 16, 6, 6)
    x[:, :, :2], x[:, :, :, :2] = -math.inf, -math.inf
    reference_input, grad_output = x.float().contiguous().requires_grad_(), small_ints(2, 16, 3, 3)
    F.max_pool2d(reference_input, 3, 2, 1).backward(grad_output.float())
    _, argmax = operators.max_pool2d(x, [3, 3], 2, [1] * 4, -math.inf)
    assert_equal(
        operators.max_pool2d_backward(grad_output, x.shape, argmax, [3, 3], 2, [1] * 4)[0], reference_input.grad
    )


@needs_native
@pytest.mark.parametrize("seed", range(12))
def test_scale_shift_add_equals_its_formula(seed):
    x, relu = Case(seed, [16, 48, 80]).x, seed % 2 == 0
    other, (scale, shift, other_scale) = small_ints(*x.shape), small_ints(3, x.shape[1], dtype=torch.float32)
    last, term = [((None, None), 0), ((other, None), other), ((other, other_scale), other * per_channel(other_scale))][
        seed % 3
    ]
    expected = x * per_channel(scale) + per_channel(shift) + term
    assert_equal(operators.scale_shift_add(x, scale, shift, *last, relu), F.relu(expected) if relu else expected)


@needs_native
def test_nan_passes_through_a_fused_relu_and_a_pool():
    x, weights, ones = small_ints(2, 16, 6, 6), small_ints(16, 16, 3, 3, dtype=torch.float32), torch.ones(16)
    x[1, 3, 2, 2] = math.nan
    reference_input = F.relu(x.float() + 1)
    assert_equal(operators.conv2d(x, weights, 1, [0] * 4, None, ones, ones)[0], F.conv2d(reference_input, weights))
    assert_equal(operators.max_pool2d(x, [2, 2], 2, [0] * 4, 0.0, ones, ones)[0], F.max_pool2d(reference_input, 2))


@needs_native
def test_sums_are_bitwise_deterministic_on_several_threads():
    torch.set_num_threads(3)
    x, weights = torch.randn(9, 32, 24, 24).bfloat16(), torch.randn(32, 32, 3, 3)

    def sums():
        result, moments = operators.conv2d(x, weights, 1, [1] * 4)
        return moments, operators.conv2d_backward_weight(x, weights.shape, result, 1, [1] * 4)

    first = sums()
    for _ in range(5):
        torch.testing.assert_close(sums(), first, rtol=0, atol=0)


def traced(function, *inputs):
    """Return the graph of a function's result and gradients."""

    def step(*tensors):
        result = function(*tensors)
        return result, *torch.autograd.grad((result.float() ** 2).sum(), tensors)

    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        return make_fx(step, kernels.DECOMPOSITIONS)(*(mode.from_tensor(x.clone().requires_grad_()) for x in inputs))


def check_rewrite(function, *inputs):
    """Check that the rewrite changes results by rounding only, and return the number of calls of each operator."""
    module = traced(function, *inputs)
    expected = module(*inputs)
    kernels.rewrite(module)
    for ours, theirs in zip(module(*inputs), expected, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert (ours.float() - theirs.float()).norm() <= 0.02 * theirs.float().norm()
    return Counter(str(node.target).split(".")[1] for node in module.graph.nodes if "." in str(node.target))


def bn(x):
    return F.batch_norm(x, None, None, training=True)


def keras_block(x, first, second, third):
    """Images are [N, H, W, C] between layers, and padding is a layer of its own."""

    def nchw(function, images):
        return function(images.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)

    def layer(images, weights, *options):
        return nchw(bn, nchw(lambda x: F.conv2d(x, weights.bfloat16(), None, *options), images))

    x = nchw(lambda x: F.max_pool2d(x, 3, 2), F.pad(F.relu(layer(x, first, 1, 1)), (0, 0, 1, 1, 1, 1)))
    inner = F.relu(layer(F.pad(x, (0, 0, 0, 2, 1, 1)), second))
    return F.relu(x + layer(inner, third, 1, 1))


def module_block(x, *weights):
    first, second, third = (tensor.to(x.dtype) for tensor in weights)
    x = F.max_pool2d(bn(F.conv2d(x, first, padding=1)).relu_(), 3, 2, 1)
    out = bn(F.conv2d(bn(F.conv2d(x, second, padding=1)).relu_(), third, padding=1))
    out += x
    return out.relu_()


@needs_native
@pytest.mark.parametrize(("block", "axes"), [(keras_block, (0, 2, 3, 1)), (module_block, (0, 1, 2, 3))])
def test_a_residual_block_stores_only_the_relu_at_its_end(block, axes):
    weights = [small_ints(16, 16, 3, 3, dtype=torch.float32) for _ in range(3)]
    counts = check_rewrite(block, small_ints(4, 16, 16, 16).permute(axes), *weights)
    assert [counts[name] for name in CONV_AND_POOL] == [3, 3, 3, 1, 1]
    assert [counts[name] for name in ("scale_shift_add", "threshold_backward", "gradient_sums")] == [1 + 3, 1, 1]
    assert not any(
        counts[name] for name in ("moment_sums", "affine", "relu", "constant_pad_nd", "convolution_backward")
    )


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = torch.nn.ParameterList(small_ints(16, 16, 3, 3, dtype=torch.float32) for _ in range(3))

    def forward(self, x):
        return module_block(x, *self.weights)


@needs_native
@pytest.mark.long
def test_a_compiled_blocks_gradients_are_as_accurate_as_the_plain_paths(monkeypatch):
    called, call = set(), native.call
    monkeypatch.setattr(native, "call", lambda name, *rest: (called.add(name), call(name, *rest)))
    batch, gradients = (small_ints(4, 16, 16, 16, dtype=torch.float32), torch.zeros(4, 16, 8, 8)), {}
    for name, precision, mode in ("ours", "bf16.32", "on"), ("plain", "bf16.32", "off"), ("exact", "32.32", "off"):
        torch.manual_seed(0)
        model = Block()
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        Trainer(model, F.mse_loss, optimizer, Plan(4, precision=precision, compile=mode)).run([batch])
        gradients[name] = [optimizer.state[weight]["momentum_buffer"] for weight in model.weights]
    assert called == {*CONV_AND_POOL, "scale_shift_add"}
    for ours, plain, exact in zip(*gradients.values(), strict=True):
        assert (ours - exact).norm() <= 1.5 * (plain - exact).norm() < 0.3 * exact.norm()


def changed_in_place(x, w):
    x = x * 1
    before = F.pad(x, (1, 1, 1, 1))
    x[:, 0] = 7
    return F.conv2d(before, w) + x


def read_twice(x, w):
    x = x * 1
    return F.conv2d(x, w, padding=1) + F.conv2d(F.relu(x), w, padding=1) + x.transpose(2, 3)


def pooled_with_indices(x, w):
    pooled, indices = F.max_pool2d(F.conv2d(x, w), 2, return_indices=True)
    return pooled + indices


EDGE_CASES = {
    "changed in place": changed_in_place,
    "read twice": read_twice,
    "indices used": pooled_with_indices,
    "two norms": lambda x, w: F.relu(bn(F.conv2d(x, w) + 1) + bn(F.conv2d(x * x, w))),
    "bias": lambda x, w: F.conv2d(x, w, w[:, 0, 0, 0]),
    "dilation": lambda x, w: F.conv2d(x, w, dilation=2),
    "groups": lambda x, w: F.conv2d(x, w[:, :8], groups=2),
    "transposed": lambda x, w: F.conv_transpose2d(x, w),
    "two strides": lambda x, w: F.max_pool2d(F.conv2d(x, w, stride=(1, 2)), 2, (2, 1)),
    "few filters": lambda x, w: F.conv2d(x, w[:10]),
    "few channels": lambda x, w: F.conv2d(F.relu(bn(x[:, :3] * 1)), w[:, :3]),
    "channels first": lambda x, w: F.conv2d(x.contiguous(), w.contiguous()).view(2, -1),
    "padded with ones": lambda x, w: F.conv2d(F.pad(x, (1, 1, 1, 1), value=1), w),
    "padded channels": lambda x, w: F.conv2d(F.pad(x[:, :8], (0, 0, 1, 0, 0, 8)), w),
    "cropped": lambda x, w: F.conv2d(F.pad(x, (-1, 1, 0, -2)), w),
    "padded twice": lambda x, w: F.max_pool2d(F.pad(F.conv2d(x, w), (1, 0, 0, 1), value=9), 3, 2, 1),
    "ceil_mode": lambda x, w: F.max_pool2d(F.conv2d(x, w), 3, 2, ceil_mode=True),
    "height and width swapped": lambda x, w: F.conv2d(
        F.relu(bn(F.conv2d(x, w).permute(0, 1, 3, 2)).permute(0, 1, 3, 2)), w
    ),
    "norm of the width": lambda x, w: F.conv2d(F.relu(bn(x.permute(0, 3, 1, 2))).permute(0, 2, 3, 1), w),
}


@needs_native
@pytest.mark.parametrize("name", EDGE_CASES)
def test_the_rewrite_keeps_the_results_in_unsupported_and_edge_cases(name):
    check_rewrite(EDGE_CASES[name], small_ints(2, 16, 8, 8), small_ints(16, 16, 3, 3))


@pytest.mark.parametrize("script", [None, r"printf 'erreur \351' >&2; exit 1"], ids=["missing", "failing in Latin-1"])
def test_without_a_working_compiler_atens_operators_stay(script, monkeypatch, tmp_path):
    import torch._inductor.config  # noqa: F401  # Import it first: it would keep the fake CXX for later tests.

    compiler = tmp_path / "c++"
    if script:
        compiler.write_text(f"#!/bin/sh\n{script}\n")
        compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setattr(native, "_library", native._library.__wrapped__)
    monkeypatch.setattr(native, "available", native.available.__wrapped__)
    counts = check_rewrite(
        lambda x, w: bn(F.conv2d(x, w)) * x[:, :, 2:, 2:], small_ints(2, 16, 8, 8), small_ints(16, 16, 3, 3)
    )
    assert (counts["convolution"], counts["conv2d"]) == (1, 0)


def forward_only(function, *inputs):
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        module = make_fx(function, kernels.DECOMPOSITIONS)(*map(mode.from_tensor, inputs))
    kernels.rewrite(module)
    return module


@needs_native
def test_a_write_through_a_3d_view_reaches_the_batch_norm():
    def function(x, w):
        y = F.conv2d(x, w)
        y[:, 0] += 100
        return bn(y)

    inputs = small_ints(2, 16, 8, 8), small_ints(16, 16, 3, 3)
    torch.testing.assert_close(forward_only(function, *inputs)(*inputs), function(*inputs), atol=0.05, rtol=0)


@needs_native
def test_a_batch_norm_whose_output_is_unused_still_updates_its_running_statistics():
    def function(x, w, mean, variance):
        y = F.conv2d(x, w)
        F.batch_norm(y.float().mean((2, 3)), mean, variance, training=True)
        return y

    inputs = small_ints(2, 16, 8, 8), small_ints(16, 16, 3, 3)
    actual, expected = ([torch.zeros(16), torch.ones(16)] for _ in "ab")
    forward_only(function, *inputs, *actual)(*inputs, *actual)
    function(*inputs, *expected)
    torch.testing.assert_close(actual, expected)


@needs_native
def test_a_convolutions_variance_survives_a_large_mean():
    x, weights = torch.randn(8, 16, 32, 32).bfloat16(), torch.randn(16, 16, 1, 1) / 4
    result, sums = operators.conv2d(x, weights, 1, [0] * 4, torch.full((16,), 30.0))
    mean, square = sums.double() / (8 * 32 * 32)
    torch.testing.assert_close(square - mean**2, result.double().var((0, 2, 3), correction=0), rtol=2e-3, atol=0)


@needs_native
def test_pooling_channels_first_down_to_one_pixel_keeps_the_gradients_layout():
    def function(x, images, w):
        return F.max_pool2d(x.view(2, 16, 8, 8), 8) + F.conv2d(images, w)

    check_rewrite(function, small_ints(2, 1024), small_ints(2, 16, 3, 3), small_ints(16, 16, 3, 3))


@needs_native
def test_a_batch_norm_with_bfloat16_moments_is_left_to_aten():
    def function(x, w, scale, shift):
        return torch._native_batch_norm_legit(F.conv2d(x, w), scale, shift, True, 0.1, 1e-5)[0] * x[:, :, 2:, 2:]

    assert not check_rewrite(
        function, small_ints(2, 16, 8, 8), small_ints(16, 16, 3, 3), small_ints(16), small_ints(16)
    )["scale_shift_add"]


@pytest.mark.parametrize(("dtype", "replaced"), [(torch.float32, True), (torch.float64, False)])
def test_a_batch_norm_with_float64_scales_is_left_to_aten(dtype, replaced):
    vectors = small_ints(2, 16, dtype=dtype)
    assert (
        batch_norm.forward(small_ints(2, 16, 4, 4), *vectors, None, None, True, 0.1, 1e-5) is not NotImplemented
    ) == replaced


@pytest.mark.parametrize(("width", "blas_calls"), [(8, 0), (128, 3)])
def test_only_large_matmuls_stay_blas_calls(width, blas_calls):
    module = traced(F.linear, torch.randn(16, width), torch.randn(width, width), torch.randn(width))
    products = torch.ops.aten.mm.default, torch.ops.aten.addmm.default
    assert sum(node.target in products for node in module.graph.nodes) == blas_calls
