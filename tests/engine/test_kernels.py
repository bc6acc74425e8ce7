"""The native operators and the rewrite, against ATen. Small whole numbers make every sum exact, in any order."""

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
from treadle.engine.compile.kernels import native, norm, operators


@pytest.fixture
def _native():
    if not native.available():
        pytest.skip("needs AVX-512 BF16 without AMX, and a C++ compiler")
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)


needs_native = pytest.mark.usefixtures("_native")


def whole(*shape, dtype=torch.bfloat16):
    values = torch.randint(-2, 3, shape).to(dtype)
    return values.contiguous(memory_format=torch.channels_last) if len(shape) == 4 else values


def per_channel(vector):
    return vector[:, None, None]


def padded(x, padding, value=0.0):
    return F.pad(x, (*padding[2:], *padding[:2]), value=value)


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected.to(found.dtype), rtol=0, atol=0, equal_nan=True)


def assert_sums(found, first, second):
    expected = torch.stack([first.double().sum((0, 2, 3)), second.double().sum((0, 2, 3))])
    torch.testing.assert_close(found.double(), expected, rtol=1e-5, atol=0)


class Case:
    """An input, perhaps behind a batch norm and a ReLU, and a window on it."""

    def __init__(self, seed, channels):
        self.draw = draw = random.Random(seed)
        torch.set_num_threads(draw.choice([1, 2, 3]))
        self.size = draw.choice([(1, 1), (3, 3), (draw.randint(1, 5), draw.randint(1, 5))])
        self.stride, self.padding = draw.choice([1, 1, 2, 3]), [draw.choice([0, 0, 1, 2]) for _ in range(4)]
        channels = draw.choice(channels)
        sides = [extent + draw.randint(0, 36 if channels <= 16 else 12) for extent in self.size]
        self.x = whole(draw.randint(1, 5), channels, *sides)
        activated = channels % 16 == 0 and draw.random() < 0.5
        self.affine = [whole(channels, dtype=torch.float32) if activated else None for _ in "ab"]
        self.seen = self.x.float()
        if activated:
            self.seen = F.relu(self.seen * per_channel(self.affine[0]) + per_channel(self.affine[1]))
        self.seen.requires_grad_()

    def check_gradient(self, operator, *leading):
        addend, gate, normed = (whole(*self.x.shape) if self.draw.random() < 0.6 else None for _ in "abc")
        mean, expected = whole(self.x.shape[1], dtype=torch.float32), self.seen.grad
        if addend is not None:
            expected = expected + addend
        if self.affine[0] is not None:
            gate, expected = self.x, expected * (self.seen > 0)
        elif gate is not None:
            expected = expected * (gate > 0)
        found, sums = operator(*leading, self.stride, self.padding, addend, gate, *self.affine, normed, mean)
        assert_equal(found, expected)
        if normed is not None:
            assert_sums(sums, found, found * (normed - per_channel(mean)))


@needs_native
@pytest.mark.parametrize("seed", range(40))
def test_a_convolution_and_its_gradients_equal_atens(seed):
    case = Case(seed, [1, 3, 6, 16, 16, 32, 48, 64, 80, 128])
    filters = case.draw.choice([16, 32, 48, 64, 80, 256])
    weights = whole(filters, case.x.shape[1], *case.size, dtype=torch.float32).requires_grad_()
    bias = whole(filters, dtype=torch.float32) if seed % 2 else None
    expected = F.conv2d(padded(case.seen, case.padding), weights, bias, case.stride)
    incoming, window = whole(*expected.shape), (case.stride, case.padding)
    expected.backward(incoming.float())

    with torch.no_grad():
        found, sums = operators.convolve(case.x, weights, *window, bias, *case.affine)
        assert_equal(found, expected)
        assert_sums(sums, found, found.float() ** 2)
        assert_equal(operators.to_weights(case.x, weights.shape, incoming, *window, *case.affine), weights.grad)
        if case.x.shape[1] % 16 == 0:
            case.check_gradient(operators.to_input, incoming, case.x.shape, weights)


@needs_native
@pytest.mark.parametrize("seed", range(12))
def test_max_pooling_and_its_gradient_equal_atens_with_ties(seed):
    case, fill = Case(seed, [16, 48]), [0.0, -math.inf][seed % 2]
    expected = F.max_pool2d(padded(case.seen, case.padding, fill), case.size, case.stride)
    incoming = whole(*expected.shape)
    expected.backward(incoming.float())
    found, choices = operators.max_pool(case.x, case.size, case.stride, case.padding, fill, *case.affine)
    assert_equal(found, expected.detach())
    case.check_gradient(operators.unpool, incoming, case.x.shape, choices, case.size)


@needs_native
def test_a_padded_window_of_minus_infinity_keeps_its_gradient():
    x = whole(2, 16, 6, 6)
    x[:, :, :2], x[:, :, :, :2] = -math.inf, -math.inf
    seen, incoming = x.float().contiguous().requires_grad_(), whole(2, 16, 3, 3)
    F.max_pool2d(seen, 3, 2, 1).backward(incoming.float())
    _, choices = operators.max_pool(x, [3, 3], 2, [1] * 4, -math.inf)
    assert_equal(operators.unpool(incoming, x.shape, choices, [3, 3], 2, [1] * 4)[0], seen.grad)


@needs_native
@pytest.mark.parametrize("seed", range(12))
def test_combining_equals_its_formula(seed):
    x, rectify = Case(seed, [16, 48, 80]).x, seed % 2 == 0
    other, (gain, offset, other_gain) = whole(*x.shape), whole(3, x.shape[1], dtype=torch.float32)
    last, term = [((None, None), 0), ((other, None), other), ((other, other_gain), other * per_channel(other_gain))][
        seed % 3
    ]
    expected = x * per_channel(gain) + per_channel(offset) + term
    assert_equal(operators.combine(x, gain, offset, *last, rectify), F.relu(expected) if rectify else expected)


@needs_native
def test_nan_passes_through_a_fused_relu_and_a_pool():
    x, weights, ones = whole(2, 16, 6, 6), whole(16, 16, 3, 3, dtype=torch.float32), torch.ones(16)
    x[1, 3, 2, 2] = math.nan
    seen = F.relu(x.float() + 1)
    assert_equal(operators.convolve(x, weights, 1, [0] * 4, None, ones, ones)[0], F.conv2d(seen, weights))
    assert_equal(operators.max_pool(x, [2, 2], 2, [0] * 4, 0.0, ones, ones)[0], F.max_pool2d(seen, 2))


@needs_native
def test_sums_repeat_to_the_bit_on_several_threads():
    torch.set_num_threads(3)
    x, weights = torch.randn(9, 32, 24, 24).bfloat16(), torch.randn(32, 32, 3, 3)

    def sums():
        result, moments = operators.convolve(x, weights, 1, [1] * 4)
        return moments, operators.to_weights(x, weights.shape, result, 1, [1] * 4)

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


def rewritten(function, *inputs):
    """Check that the rewrite changes results by rounding only, and return how often each operator is left."""
    module = traced(function, *inputs)
    expected = module(*inputs)
    kernels.rewrite(module)
    for ours, theirs in zip(module(*inputs), expected, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert (ours.float() - theirs.float()).norm() <= 0.02 * theirs.float().norm()
    return Counter(str(node.target).split(".")[1] for node in module.graph.nodes if "." in str(node.target))


def normed(x):
    return F.batch_norm(x, None, None, training=True)


def keras_block(x, first, second, third):
    """Images are [N, H, W, C] between layers, and padding is a layer of its own."""

    def nchw(function, images):
        return function(images.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)

    def layer(images, weights, *options):
        return nchw(normed, nchw(lambda x: F.conv2d(x, weights.bfloat16(), None, *options), images))

    x = nchw(lambda x: F.max_pool2d(x, 3, 2), F.pad(F.relu(layer(x, first, 1, 1)), (0, 0, 1, 1, 1, 1)))
    inner = F.relu(layer(F.pad(x, (0, 0, 0, 2, 1, 1)), second))
    return F.relu(x + layer(inner, third, 1, 1))


def module_block(x, *weights):
    first, second, third = (tensor.to(x.dtype) for tensor in weights)
    x = F.max_pool2d(normed(F.conv2d(x, first, padding=1)).relu_(), 3, 2, 1)
    out = normed(F.conv2d(normed(F.conv2d(x, second, padding=1)).relu_(), third, padding=1))
    out += x
    return out.relu_()


@needs_native
@pytest.mark.parametrize(("block", "axes"), [(keras_block, (0, 2, 3, 1)), (module_block, (0, 1, 2, 3))])
def test_a_residual_block_stores_only_the_relu_at_its_end(block, axes):
    weights = [whole(16, 16, 3, 3, dtype=torch.float32) for _ in range(3)]
    left = rewritten(block, whole(4, 16, 16, 16).permute(axes), *weights)
    assert [left[name] for name in ("convolve", "to_input", "to_weights", "max_pool", "unpool")] == [3, 3, 3, 1, 1]
    assert [left[name] for name in ("combine", "threshold_backward", "gradient_sums")] == [1 + 3, 1, 1]
    assert not any(left[name] for name in ("moments", "affine", "relu", "constant_pad_nd", "convolution_backward"))


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = torch.nn.ParameterList(whole(16, 16, 3, 3, dtype=torch.float32) for _ in range(3))

    def forward(self, x):
        return module_block(x, *self.weights)


@needs_native
@pytest.mark.long
def test_a_compiled_blocks_gradients_are_as_accurate_as_the_plain_paths(monkeypatch):
    called, call = set(), native.call
    monkeypatch.setattr(native, "call", lambda name, *rest: (called.add(name), call(name, *rest)))
    batch, gradients = (whole(4, 16, 16, 16, dtype=torch.float32), torch.zeros(4, 16, 8, 8)), {}
    for name, precision, mode in ("ours", "bf16.32", "on"), ("plain", "bf16.32", "off"), ("exact", "32.32", "off"):
        torch.manual_seed(0)
        model = Block()
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        Trainer(model, F.mse_loss, optimizer, Plan(4, precision=precision, compile=mode)).run([batch])
        gradients[name] = [optimizer.state[weight]["momentum_buffer"] for weight in model.weights]
    assert called == {"convolve", "to_input", "to_weights", "max_pool", "unpool", "combine"}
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


AWKWARD = {
    "changed in place": changed_in_place,
    "read twice": read_twice,
    "indices wanted": pooled_with_indices,
    "two norms": lambda x, w: F.relu(normed(F.conv2d(x, w) + 1) + normed(F.conv2d(x * x, w))),
    "bias": lambda x, w: F.conv2d(x, w, w[:, 0, 0, 0]),
    "dilation": lambda x, w: F.conv2d(x, w, dilation=2),
    "groups": lambda x, w: F.conv2d(x, w[:, :8], groups=2),
    "transposed": lambda x, w: F.conv_transpose2d(x, w),
    "two strides": lambda x, w: F.max_pool2d(F.conv2d(x, w, stride=(1, 2)), 2, (2, 1)),
    "few filters": lambda x, w: F.conv2d(x, w[:10]),
    "few channels": lambda x, w: F.conv2d(F.relu(normed(x[:, :3] * 1)), w[:, :3]),
    "channels first": lambda x, w: F.conv2d(x.contiguous(), w.contiguous()).view(2, -1),
    "padded with ones": lambda x, w: F.conv2d(F.pad(x, (1, 1, 1, 1), value=1), w),
    "padded channels": lambda x, w: F.conv2d(F.pad(x[:, :8], (0, 0, 1, 0, 0, 8)), w),
    "cropped": lambda x, w: F.conv2d(F.pad(x, (-1, 1, 0, -2)), w),
    "padded twice": lambda x, w: F.max_pool2d(F.pad(F.conv2d(x, w), (1, 0, 0, 1), value=9), 3, 2, 1),
    "rounded up": lambda x, w: F.max_pool2d(F.conv2d(x, w), 3, 2, ceil_mode=True),
    "turned": lambda x, w: F.conv2d(F.relu(normed(F.conv2d(x, w).permute(0, 1, 3, 2)).permute(0, 1, 3, 2)), w),
    "norm of the width": lambda x, w: F.conv2d(F.relu(normed(x.permute(0, 3, 1, 2))).permute(0, 2, 3, 1), w),
}


@needs_native
@pytest.mark.parametrize("name", AWKWARD)
def test_the_rewrite_keeps_the_results_of_what_it_does_not_cover(name):
    rewritten(AWKWARD[name], whole(2, 16, 8, 8), whole(16, 16, 3, 3))


@pytest.mark.parametrize("script", [None, r"printf 'erreur \351' >&2; exit 1"], ids=["missing", "failing in Latin-1"])
def test_without_a_working_compiler_atens_operators_stay(script, monkeypatch, tmp_path):
    import torch._inductor.config  # noqa: F401  # It keeps the CXX that it finds on import, for all later tests.

    compiler = tmp_path / "c++"
    if script:
        compiler.write_text(f"#!/bin/sh\n{script}\n")
        compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setattr(native, "_library", native._library.__wrapped__)
    monkeypatch.setattr(native, "available", native.available.__wrapped__)
    left = rewritten(lambda x, w: normed(F.conv2d(x, w)) * x[:, :, 2:, 2:], whole(2, 16, 8, 8), whole(16, 16, 3, 3))
    assert (left["convolution"], left["convolve"]) == (1, 0)


def forward_only(function, *inputs):
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        module = make_fx(function, kernels.DECOMPOSITIONS)(*map(mode.from_tensor, inputs))
    kernels.rewrite(module)
    return module


@needs_native
def test_a_write_through_a_flatter_view_reaches_the_batch_norm():
    def function(x, w):
        y = F.conv2d(x, w)
        y[:, 0] += 100
        return normed(y)

    inputs = whole(2, 16, 8, 8), whole(16, 16, 3, 3)
    torch.testing.assert_close(forward_only(function, *inputs)(*inputs), function(*inputs), atol=0.05, rtol=0)


@needs_native
def test_a_batch_norm_whose_output_is_unused_still_moves_its_statistics():
    def function(x, w, mean, variance):
        y = F.conv2d(x, w)
        F.batch_norm(y.float().mean((2, 3)), mean, variance, training=True)
        return y

    inputs = whole(2, 16, 8, 8), whole(16, 16, 3, 3)
    found, expected = ([torch.zeros(16), torch.ones(16)] for _ in "ab")
    forward_only(function, *inputs, *found)(*inputs, *found)
    function(*inputs, *expected)
    torch.testing.assert_close(found, expected)


@needs_native
def test_a_convolutions_variance_survives_a_large_mean():
    x, weights = torch.randn(8, 16, 32, 32).bfloat16(), torch.randn(16, 16, 1, 1) / 4
    result, sums = operators.convolve(x, weights, 1, [0] * 4, torch.full((16,), 30.0))
    mean, square = sums.double() / (8 * 32 * 32)
    torch.testing.assert_close(square - mean**2, result.double().var((0, 2, 3), correction=0), rtol=2e-3, atol=0)


@needs_native
def test_pooling_channels_first_down_to_one_pixel_keeps_the_gradients_layout():
    def function(x, images, w):
        return F.max_pool2d(x.view(2, 16, 8, 8), 8) + F.conv2d(images, w)

    rewritten(function, whole(2, 1024), whole(2, 16, 3, 3), whole(16, 16, 3, 3))


@needs_native
def test_a_batch_norm_with_bfloat16_moments_is_left_to_aten():
    def function(x, w, scale, shift):
        return torch._native_batch_norm_legit(F.conv2d(x, w), scale, shift, True, 0.1, 1e-5)[0] * x[:, :, 2:, 2:]

    assert not rewritten(function, whole(2, 16, 8, 8), whole(16, 16, 3, 3), whole(16), whole(16))["combine"]


@pytest.mark.parametrize(("dtype", "replaced"), [(torch.float32, True), (torch.float64, False)])
def test_a_batch_norm_with_float64_scales_is_left_to_aten(dtype, replaced):
    vectors = whole(2, 16, dtype=dtype)
    assert (norm.forward(whole(2, 16, 4, 4), *vectors, None, None, True, 0.1, 1e-5) is not NotImplemented) == replaced


@pytest.mark.parametrize(("width", "library_calls"), [(8, 0), (128, 3)])
def test_a_trace_keeps_the_library_for_large_products_only(width, library_calls):
    module = traced(F.linear, torch.randn(16, width), torch.randn(width, width), torch.randn(width))
    products = torch.ops.aten.mm.default, torch.ops.aten.addmm.default
    assert sum(node.target in products for node in module.graph.nodes) == library_calls
