"""A rewritten graph gives the results of the function that was traced, and has the expected fusions."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from benchmarks.native import BasicBlock, InvertedResidual
from treadle import Plan, Trainer
from treadle.engine.compile import kernels, policy
from treadle.engine.compile.interpreter import interpret
from treadle.engine.compile.kernels import batch_norm, build, native

CONV_AND_POOL = "conv2d", "conv2d_backward_input", "conv2d_backward_weight", "max_pool2d", "max_pool2d_backward"


def images(*shape, dtype=torch.float32):
    values = torch.randn(shape).to(dtype)
    return values.contiguous(memory_format=torch.channels_last) if len(shape) == 4 else values


def trace(function, *inputs, inductor=False):
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        table = kernels.decompositions(symbolic=False, inductor=inductor)
        return make_fx(function, table)(*map(mode.from_tensor, inputs))


def with_gradients(function):
    def step(*tensors):
        result = function(*tensors)
        weights = torch.arange(result.numel()).view(result.shape).cos()
        return result.detach(), *torch.autograd.grad((result * weights).sum(), tensors)

    return step


def check_rewrite(function, *inputs):
    """Check results and gradients against float64, and return the number of calls of each operator."""
    step, inputs = with_gradients(function), [x.clone().requires_grad_() for x in inputs]
    kernels.rewrite(module := trace(step, *inputs))
    counts = Counter(str(node.target).split(".")[1] for node in module.graph.nodes if "." in str(node.target))
    exact = step(*(x.detach().double().requires_grad_() for x in inputs))
    for ours, plain, expected in zip(interpret(module)(inputs), step(*inputs), exact, strict=True):
        assert (ours.dtype, ours.shape) == (plain.dtype, plain.shape)
        assert (ours - expected).norm() <= 2 * (plain - expected).norm() + 1e-5 * expected.norm()
    return counts


def bn(x):
    return F.batch_norm(x, None, None, training=True)


def keras_block(x, first, second, third):
    """Images are [N, H, W, C] between layers, and padding is a layer of its own."""

    def nchw(function, images):
        return function(images.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)

    def layer(images, weights, *options):
        return nchw(bn, nchw(lambda x: F.conv2d(x, weights.to(x.dtype), None, *options), images))

    x = nchw(lambda x: F.max_pool2d(x, 3, 2), F.pad(F.relu(layer(x, first, 1, 1)), (0, 0, 1, 1, 1, 1)))
    inner = F.relu(layer(F.pad(x, (0, 0, 0, 2, 1, 1)), second))
    return F.relu(x + layer(inner, third, 1, 1))


def module_block(x, *weights):
    first, second, third = (tensor.to(x.dtype) for tensor in weights)
    x = F.max_pool2d(bn(F.conv2d(x, first, padding=1)).relu_(), 3, 2, 1)
    out = bn(F.conv2d(bn(F.conv2d(x, second, padding=1)).relu_(), third, padding=1))
    out += x
    return out.relu_()


@pytest.mark.parametrize(("block", "axes"), [(keras_block, (0, 2, 3, 1)), (module_block, (0, 1, 2, 3))])
def test_a_residual_block_stores_only_the_relu_at_its_end(block, axes, dtype):
    weights = [images(16, 16, 3, 3) for _ in range(3)]
    counts = check_rewrite(block, images(4, 16, 16, 16, dtype=dtype).permute(axes), *weights)
    assert [counts[name] for name in CONV_AND_POOL] == [3, 3, 3, 1, 1]
    assert counts["scale_shift_add"] == 1 + 3
    assert not any(counts[name] for name in ("affine", "relu", "relu_", "constant_pad_nd", "convolution_backward"))


@pytest.mark.parametrize("activation", [F.silu, F.relu6, F.hardswish])
@pytest.mark.parametrize("inplace", [False, True])
def test_a_depthwise_block_with_squeeze_and_excitation_stores_no_activation(activation, inplace, dtype):
    def block(x, widen, depthwise, excite, narrow):
        x = activation(bn(F.conv2d(x, widen)), inplace=inplace)
        x = activation(bn(F.conv2d(x, depthwise, None, 2, 2, groups=24)), inplace=inplace)
        return F.conv2d(x * F.conv2d(F.adaptive_avg_pool2d(x, 1), excite).sigmoid(), narrow)

    shapes = (3, 8, 9, 9), (24, 8, 1, 1), (24, 1, 5, 5), (24, 24, 1, 1), (8, 24, 1, 1)
    counts = check_rewrite(block, *(images(*shape, dtype=dtype) for shape in shapes))
    assert [counts[name] for name in ("scale_shift_add", "pixel_sums", "apply_gate", "finish_gradient")] == [2, 2, 1, 1]
    assert not any(name.startswith(("silu", "hardtanh", "hardswish")) for name in counts)


@pytest.mark.parametrize("frozen", [False, True])
def test_training_with_the_kernels_matches_a_plain_loop_and_needs_no_compiler(frozen, monkeypatch, dtype):
    def train(precision, mode):
        torch.manual_seed(0)
        stem = torch.nn.Conv2d(3, 16, 3), torch.nn.BatchNorm2d(16).train(not frozen), torch.nn.SiLU(inplace=True)
        head = torch.nn.Conv2d(16, 32, 3), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten()
        model = torch.nn.Sequential(*stem, InvertedResidual(16, 16, 3, 3, 1), *head)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        trainer = Trainer(model, F.cross_entropy, optimizer, Plan(4, precision=precision, compile=mode), device="cpu")
        trainer.run([(torch.randn(4, 3, 20, 20), torch.arange(4)) for _ in range(3)])
        return torch.cat([tensor.flatten().double() for tensor in model.state_dict().values()])

    called, call, precision = set(), native.call, "32.32" if dtype == torch.float32 else "bf16.32"
    monkeypatch.setattr(native, "call", lambda target, name, *rest: (called.add(name), call(target, name, *rest)))
    monkeypatch.setenv("CXX", "no-compiler")
    ours, plain, exact = train(precision, "on"), train(precision, "off"), train("64.64", "off")
    assert {"conv2d", "depthwise", "depthwise_backward_weight", "apply_gate"} <= called
    assert (ours - exact).norm() <= 2 * (plain - exact).norm() + 1e-6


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


@pytest.mark.parametrize("name", EDGE_CASES)
def test_the_rewrite_keeps_the_results_in_unsupported_and_edge_cases(name, dtype):
    check_rewrite(EDGE_CASES[name], images(2, 16, 8, 8, dtype=dtype), images(16, 16, 3, 3, dtype=dtype))


def written_through_a_view(x, w):
    y = F.conv2d(x, w)
    y[:, 0] += 100
    return bn(y)


def written_after_an_activation_is_read(x, w):
    y = F.conv2d(x, w, padding=1)
    activated = F.relu(bn(y))
    y.mul_(2)
    return F.conv2d(activated, w, padding=1) + y


def written_under_a_view(x, w):
    y = bn(F.conv2d(x, w))
    view = y[:, :4]
    y.relu_()
    return view + F.conv2d(y, w[:8], padding=1)[:, :4]


def written_copy(x, w):
    y = F.conv2d(x, w)
    copy = y.clone()
    copy[0] = 1
    return y + copy


@pytest.mark.parametrize(
    "function", [written_through_a_view, written_after_an_activation_is_read, written_under_a_view, written_copy]
)
def test_a_write_reaches_exactly_the_reads_after_it(function):
    inputs = images(2, 16, 8, 8), images(16, 16, 3, 3)
    kernels.rewrite(module := trace(function, *inputs))
    torch.testing.assert_close(module(*inputs), function(*inputs), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize(
    ("function", "operators"),
    [
        (lambda x: (torch.ones_like(x) * (x.mean() + 0)).expand([]).sin(), 1),
        (lambda x: ((x + 0).add_(1) * x).sin(), 4),
        (lambda x: (torch.ones_like(x).add_(1) * x).sin(), 4),
        (lambda x: (torch.ones_like(x, dtype=torch.float64) * x).sin(), 3),
        (lambda x: (x.new_ones(3) * x).mean().sin(), 4),
        (lambda x: x + 0, 1),
    ],
)
def test_the_interpreter_skips_only_scalar_steps_that_change_nothing(function, operators):
    x = torch.tensor(0.5)
    [result] = interpret(module := trace(lambda x: [function(x)], x))([x])
    torch.testing.assert_close(result, function(torch.tensor(0.5)), rtol=0, atol=0)
    assert result is not x
    assert sum(node.op == "call_function" for node in module.graph.nodes) == operators


def test_a_batch_norm_whose_output_is_unused_still_updates_its_running_statistics():
    def function(x, w, mean, variance):
        y = F.conv2d(x, w)
        F.batch_norm(y.mean((2, 3)), mean, variance, training=True)
        F.batch_norm(y, mean, variance, training=True)
        return (y,)

    inputs = images(2, 16, 8, 8), images(16, 16, 3, 3)
    actual, expected = ([torch.zeros(16), torch.ones(16)] for _ in "ab")
    kernels.rewrite(module := trace(function, *inputs, *actual))
    interpret(module)([*inputs, *actual])
    function(*inputs, *expected)
    torch.testing.assert_close(actual, expected)


def test_pooling_channels_first_down_to_one_pixel_keeps_the_gradients_layout(dtype):
    def function(x, others, w):
        return F.max_pool2d(x.view(2, 16, 8, 8), 8) + F.conv2d(others, w)

    check_rewrite(function, *(images(*shape, dtype=dtype) for shape in ((2, 1024), (2, 16, 3, 3), (16, 16, 3, 3))))


def test_a_batch_norm_with_scales_in_the_images_dtype(dtype):
    def function(x, w, scale, shift):
        return torch._native_batch_norm_legit(F.conv2d(x, w), scale, shift, True, 0.1, 1e-5)[0] * x[:, :, 2:, 2:]

    check_rewrite(function, *(images(*shape, dtype=dtype) for shape in ((2, 16, 8, 8), (16, 16, 3, 3), (16,), (16,))))


@pytest.mark.parametrize(("dtype", "replaced"), [(torch.float32, True), (torch.float64, False)])
def test_a_batch_norm_with_float64_scales_is_left_to_aten(dtype, replaced):
    x, vectors = images(2, 16, 4, 4, dtype=torch.bfloat16), images(2, 16, dtype=dtype)
    assert (batch_norm.forward(True, x, *vectors, None, None, True, 0.1, 1e-5) is not NotImplemented) == replaced


@pytest.mark.parametrize(("width", "blas_calls"), [(8, 0), (128, 3)])
def test_only_large_matmuls_stay_blas_calls_for_inductor(width, blas_calls):
    inputs = (torch.randn(shape, requires_grad=True) for shape in ((16, width), (width, width), (width,)))
    module = trace(with_gradients(F.linear), *inputs, inductor=True)
    products = torch.ops.aten.mm.default, torch.ops.aten.addmm.default
    assert sum(node.target in products for node in module.graph.nodes) == blas_calls


@pytest.fixture
def nothing_prebuilt(monkeypatch, tmp_path):
    monkeypatch.setattr(build, "PREBUILT", tmp_path / "prebuilt")
    monkeypatch.setattr(native.platformdirs, "user_cache_path", lambda _: tmp_path)
    monkeypatch.setattr(native, "_library", native._library.__wrapped__)
    monkeypatch.setattr(native, "target_for", native.target_for.__wrapped__)


@pytest.mark.usefixtures("nothing_prebuilt")
@pytest.mark.parametrize("script", [None, r"printf 'erreur \351' >&2; exit 1"], ids=["missing", "failing in Latin-1"])
def test_without_a_library_or_a_working_compiler_atens_operators_stay(script, monkeypatch, tmp_path):
    import torch._inductor.config  # noqa: F401  # Import it first: it would keep the fake CXX for later tests.

    compiler = tmp_path / "c++"
    if script:
        compiler.write_text(f"#!/bin/sh\n{script}\n")
        compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    counts = check_rewrite(lambda x, w: bn(F.conv2d(x, w)) * x[:, :, 2:, 2:], images(2, 16, 8, 8), images(16, 16, 3, 3))
    assert (counts["convolution"], counts["conv2d"]) == (1, 0)


@pytest.mark.usefixtures("nothing_prebuilt")
def test_a_damaged_cached_library_is_rebuilt(monkeypatch, tmp_path):
    (tmp_path / "cpp").mkdir()
    (tmp_path / "cpp" / "library.cpp").write_text(
        'extern "C" [[gnu::visibility("default")]] int lanes() { return TREADLE_LANES; }'
    )
    monkeypatch.setattr(build, "SOURCES", tmp_path / "cpp")
    target = build.targets_for_this_machine()[-1]
    library = build.build(target, tmp_path / "kernels")
    library.write_bytes(library.read_bytes()[:2000])
    assert native._library(target).lanes() == target.lanes
    assert build.is_intact(library)


@pytest.mark.parametrize("rows", [64, 72])
@pytest.mark.parametrize(
    "layer",
    [
        F.linear,
        lambda x, w, b: torch.addmm(b, x, w.t().contiguous()),
        lambda x, w, b: (x.t().contiguous().t() @ w.t().contiguous()) * b,
    ],
)
def test_a_linear_layer_and_its_gradients(layer, rows, monkeypatch):
    if not native.target_for(torch.float32):
        pytest.skip("this CPU has no kernels")
    monkeypatch.setattr("treadle.engine.hardware.is_amd", lambda: True)
    assert check_rewrite(layer, images(rows, 80), images(96, 80), images(96))["linear"] >= 1


def through_unbind(x, w):
    x = x.clone()
    for channel in x.unbind(1):
        channel.sub_(0.5).div_(0.25)
    return F.conv2d(x, w)


def through_a_chunk(x, w):
    result = F.conv2d(x, w)
    result.chunk(2, 1)[0].sigmoid_()
    return result


def behind_chunks(x, w):
    result = F.conv2d(x, w)
    first, second = result.chunk(2, 1)
    result.relu_()
    return torch.cat([second, first], 1)


def reshaping_an_alias(x, w):
    alias = w.detach()
    alias.unsqueeze_(0)
    return F.conv2d(x, w) + alias.sum()


def with_rounded_weights(x, w):
    return F.conv2d(x, w.bfloat16().float())


@pytest.mark.parametrize(
    "function", [through_unbind, through_a_chunk, behind_chunks, reshaping_an_alias, with_rounded_weights]
)
@torch.no_grad()
def test_writes_through_views_and_a_models_own_casts_are_kept(function):
    inputs = images(2, 16, 8, 8), images(16, 16, 3, 3)
    kernels.rewrite(module := trace(function, *inputs))
    torch.testing.assert_close(interpret(module)(inputs), function(*inputs), atol=5e-4, rtol=0)


def test_auto_does_not_count_on_inductor_for_work_that_the_kernels_fuse(monkeypatch):
    def break_even():
        with policy.OpCounter() as counter:
            BasicBlock(32, 32)(images(16, 32, 32, 32)).sum().backward()
        return counter.break_even(1)

    if not native.target_for(torch.float32):
        pytest.skip("this CPU has no kernels")
    with_kernels = break_even()
    monkeypatch.setattr(policy, "target_for", lambda *_: None)
    assert with_kernels.inductor > 3 * break_even().inductor


@pytest.mark.parametrize(("inputs", "left_out"), [(2048, True), (16, False)])
def test_a_pass_that_is_nearly_all_matrix_products_is_left_out_of_inductor(inputs, left_out):
    module = trace(lambda x, w: (x @ w).tanh(), torch.empty(512, inputs), torch.empty(inputs, 512))
    assert kernels.is_mostly_native(module.graph) == left_out
