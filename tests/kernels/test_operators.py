"""Each kernel and its gradients against float64 torch, on random shapes, for each instruction set that can run here."""

import math
import random

import pytest
import torch
import torch.nn.functional as F

from treadle.engine.compile.kernels import algorithms, operators

ACTIVATIONS = [lambda x: x, F.relu, F.relu6, F.silu, F.hardswish]


def per_channel(vector):
    return vector.double()[:, None, None]


def padded(x, padding, value=0.0):
    return F.pad(x, (*padding[2:], *padding[:2]), value=value)


class Case:
    """A random input and window. `read` is the input in float64, after the fused batch norm and activation, if any."""

    def __init__(self, target, seed, vectors, *, size=None, stride=None, channels=None):
        self.random = choose = random.Random(seed)
        torch.manual_seed(seed)
        torch.set_num_threads(choose.choice([1, 2, 3]))
        self.dtype, self.lanes = torch.bfloat16 if target.bf16 else torch.float32, target.lanes
        self.size = size or choose.choice([(1, 1), (3, 3), (5, 5), (choose.randint(1, 7), choose.randint(1, 7))])
        self.stride = stride or choose.choice([1, 1, 2, 3])
        self.padding = [choose.choice([0, 0, 1, 2, 3]) for _ in range(4)]
        self.channels = channels or choose.choice(vectors) * target.lanes
        sides = [extent + choose.randint(0, 30 if self.channels <= 2 * target.lanes else 9) for extent in self.size]
        self.x = self.images(choose.randint(1, 5), self.channels, *sides)
        self.fused, self.normalised = (None, None, 0), self.x.double().requires_grad_()
        if self.channels % target.lanes == 0 and choose.random() < 0.6:
            self.fused = (
                *(torch.randint(-8, 9, (2, self.channels)) / 4 + torch.tensor([[0], [0.01]])),
                choose.randint(1, 4),
            )
            self.normalised = (self.x * per_channel(self.fused[0]) + per_channel(self.fused[1])).requires_grad_()
        self.read = ACTIVATIONS[self.fused[2]](self.normalised)

    def images(self, *shape):
        """Multiples of 1/8, so that no value is within rounding of a kink or a tie without being on it."""
        return (torch.randint(-24, 25, shape) / 8).to(self.dtype, memory_format=torch.channels_last)

    def close(self, actual, expected):
        tolerance = 2e-2 if self.dtype == torch.bfloat16 else 1e-5
        scale = expected.detach().abs().max().item()
        torch.testing.assert_close(actual.double(), expected.detach().double(), rtol=0, atol=tolerance * scale + 1e-12)

    def check_sums(self, sums, result, second):
        terms = torch.stack([result.double(), result.double() * second])
        assert ((sums - terms.sum((1, 3, 4))).abs() <= 1e-5 * (terms.abs() + 1).sum((1, 3, 4))).all()

    def check_gradient(self, compute, output, grad_output):
        """`compute` takes the arguments from `residual_grad` on."""
        residual, bn_input = (self.images(*self.x.shape) if self.random.random() < 0.6 else None for _ in "ab")
        total = (output * grad_output).sum() + (0 if residual is None else (self.read * residual).sum())
        [expected], mean = torch.autograd.grad(total, self.normalised, retain_graph=True), torch.randn(self.channels)
        actual, sums = compute(residual, self.x if self.fused[2] else None, *self.fused, bn_input, mean)
        self.close(actual, expected)
        if bn_input is not None:
            self.check_sums(sums, actual, bn_input - per_channel(mean))

    def check_convolution(self, filters, groups=1):
        weights = self.images(filters, self.channels // groups, *self.size).float()
        weights = weights.contiguous() if (contiguous := self.random.random() < 0.5) else weights
        bias, exact = torch.randn(filters) if self.random.random() < 0.5 else None, weights.double().requires_grad_()
        expected = F.conv2d(padded(self.read, self.padding), exact, None, self.stride, groups=groups)
        grad_output, window = self.images(*expected.shape), (self.stride, self.padding)

        actual, sums = operators.conv2d(self.x, weights, *window, bias, *self.fused)
        self.close(actual, expected if bias is None else expected + per_channel(bias))
        self.check_sums(sums, actual, actual)
        gradient = operators.conv2d_backward_weight(
            self.x, weights.shape, grad_output, *window, *self.fused, contiguous
        )
        self.close(gradient, torch.autograd.grad(expected, exact, grad_output.double(), retain_graph=True)[0])
        if self.channels % self.lanes == 0:
            leading = grad_output, self.x.shape, weights, *window
            self.check_gradient(lambda *steps: operators.conv2d_backward_input(*leading, *steps), expected, grad_output)


def test_a_direct_convolution_and_its_gradients(target, monkeypatch):
    monkeypatch.setattr(algorithms, "winograd_wins", lambda *_: False)
    for seed in range(40):
        case = Case(target, seed, [1, 1, 2, 3, 4, 5, 8], channels=[1, 3, 6][seed % 3] if seed % 5 == 0 else None)
        case.check_convolution(case.random.choice([1, 2, 3, 4, 5, 8]) * target.lanes)


def test_a_winograd_convolution_and_its_gradients(target, monkeypatch):
    monkeypatch.setattr(algorithms, "winograd_wins", lambda *_: True)
    for seed in range(40):
        case = Case(target, seed, [1, 1, 2, 3, 4, 5, 8], size=(3, 3), stride=1)
        case.check_convolution(case.random.choice([1, 2, 3, 4, 5, 8, 16]) * target.lanes)


def test_a_depthwise_convolution_and_its_gradients(target):
    for seed in range(30):
        case = Case(target, seed, [1, 2, 3, 9])
        case.check_convolution(case.channels, groups=case.channels)


def test_max_pooling_and_its_gradient_even_with_ties(target):
    for seed in range(20):
        case, pad_value = Case(target, seed, [1, 3]), [0.0, -math.inf][seed % 2]
        if case.fused[2] > 2:  # After a swish, rounding decides between near ties.
            continue
        case.padding = [min(side, min(case.size) // 2) for side in case.padding]
        expected = F.max_pool2d(padded(case.read, case.padding, pad_value), case.size, case.stride)
        grad_output, window = case.images(*expected.shape), (case.size, case.stride, case.padding)
        actual, argmax = operators.max_pool2d(case.x, *window, pad_value, *case.fused)
        case.close(actual, expected)
        leading = grad_output, case.x.shape, argmax, *window
        case.check_gradient(lambda *steps: operators.max_pool2d_backward(*leading, *steps), expected, grad_output)  # noqa: B023


def test_the_elementwise_steps(target):
    for seed in range(15):
        case = Case(target, seed, [1, 3, 5])
        x, other, (scale, shift, other_scale) = case.x, case.images(*case.x.shape), torch.randn(3, case.channels)
        terms = [((None, None), 0), ((other, None), other), ((other, other_scale), other * per_channel(other_scale))]
        last, term = terms[seed % 3]
        expected = ACTIVATIONS[seed % 5](x * per_channel(scale) + per_channel(shift) + term)
        case.close(operators.scale_shift_add(x, scale, shift, *last, seed % 5), expected)
        case.check_sums(operators.channel_sums(x), x, x)
        case.check_sums(operators.channel_sums(x, other, shift), x, other - per_channel(shift))

        gate, offset = (case.images(*x.shape[:2], 1, 1) for _ in "ab")
        case.close(operators.apply_gate(x, *case.fused, gate), case.read * gate)
        case.close(operators.pixel_sums(x, *case.fused, None, 0.25), case.read.sum((2, 3)) / 4)
        case.close(operators.pixel_sums(x, *case.fused, other, 1.0), (case.read * other).sum((2, 3)))
        gradient = other.double() * gate + offset
        case.check_gradient(lambda *steps: operators.finish_gradient(other, *steps, gate, offset), case.read, gradient)  # noqa: B023


@pytest.mark.parametrize("activation", range(1, 5))
def test_activations_of_extreme_values_are_torchs(target, activation):
    values = torch.tensor([math.nan, math.inf, 1e30, -1e30, 90, -90, 30, -30, 6, 3, -3, 0, 1e-20, -0.5, 17, -17])
    x = values.view(1, 16, 1, 1).to(torch.bfloat16 if target.bf16 else torch.float32)
    actual = operators.scale_shift_add(x, torch.ones(16), torch.zeros(16), None, None, activation)
    torch.testing.assert_close(
        actual, ACTIVATIONS[activation](x), equal_nan=True, atol=1e-30, rtol=1e-2 if target.bf16 else 1e-6
    )


def test_a_padded_window_of_minus_infinity_keeps_its_gradient(target):
    case = Case(target, 0, [1])
    x, grad_output = case.images(2, 16, 6, 6), case.images(2, 16, 3, 3)
    x[:, :, :2], x[:, :, :, :2] = -math.inf, -math.inf
    exact = x.double().contiguous().requires_grad_()
    F.max_pool2d(exact, 3, 2, 1).backward(grad_output.double())
    _, argmax = operators.max_pool2d(x, [3, 3], 2, [1] * 4, -math.inf)
    case.close(operators.max_pool2d_backward(grad_output, x.shape, argmax, [3, 3], 2, [1] * 4)[0], exact.grad)


@pytest.mark.parametrize("window", [1, 3])
def test_a_convolutions_variance_survives_a_large_mean(target, window):
    x, weights = Case(target, 0, [1]).images(4, 16, 20, 20), torch.randn(16, 16, window, window) / 8
    result, sums = operators.conv2d(x, weights, 1, [0] * 4, torch.full((16,), 30.0 if target.bf16 else 3000.0))
    mean, square = sums / (result.numel() // 16)
    torch.testing.assert_close(square - mean**2, result.double().var((0, 2, 3), correction=0), rtol=1e-5, atol=0)


@pytest.mark.parametrize("shape", [(32, 32, 3, 3), (32, 32, 1, 1), (32, 1, 3, 3)])
def test_sums_are_bitwise_deterministic_on_several_threads(target, shape):
    x, weights = Case(target, 0, [1]).images(5, 32, 16, 16), torch.randn(shape)
    torch.set_num_threads(3)

    def sums():
        result, moments = operators.conv2d(x, weights, 1, [1] * 4)
        return moments, operators.conv2d_backward_weight(x, weights.shape, result, 1, [1] * 4)

    first = sums()
    for _ in range(3):
        torch.testing.assert_close(sums(), first, rtol=0, atol=0)


def test_batch_norms_vectors(target):
    for seed in range(4):
        case = Case(target, seed, [1, 3])
        x, grad, count = case.x.double().requires_grad_(), torch.randn(case.x.shape).double(), case.x[:, 0].numel()
        weight, bias = torch.randn(2, case.channels) if seed % 2 else (None, None)
        normalised = F.batch_norm(x, None, None, training=True, eps=0.1)
        expected = normalised if weight is None else normalised * per_channel(weight) + per_channel(bias)
        sums = torch.stack([x, x * x]).sum((1, 3, 4)).detach()
        mean, invstd, scale, shift, variance = operators.forward_vectors(sums, count, weight, bias, 0.1)
        case.close(x * per_channel(scale) + per_channel(shift), expected)
        case.close(variance, x.var((0, 2, 3)))
        sums = torch.stack([grad, grad * (x - per_channel(mean))]).sum((1, 3, 4)).detach()
        slope, shift, scale, *grads = operators.backward_vectors(sums, count, weight, mean, invstd)
        actual = x * per_channel(slope) + per_channel(shift) + grad * per_channel(scale)
        case.close(actual, torch.autograd.grad(expected, x, grad)[0])
        case.close(torch.stack(grads), torch.stack([grad * normalised, grad]).sum((1, 3, 4)))
