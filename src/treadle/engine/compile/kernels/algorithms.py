"""Chooses the kernel for an operator. The choice follows from shapes and the CPU, so that runs repeat to the bit."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from treadle.engine import hardware
from treadle.engine.compile.kernels import native
from treadle.engine.compile.kernels.build import Target


def choose(
    direction: str, output: Tensor, weight_shape: Sequence[int], stride: int, inputs: int, *, fused: bool = False
) -> tuple[Target | None, str]:
    """Return the library and the kernel's name. `direction` is "", "_backward_input" or "_backward_weight".

    `output` is the convolution's output or its gradient. `fused` says that the input has a `scale` and `shift`.
    """
    outputs, per_filter, *window = weight_shape
    both = native.target_for(output.dtype, outputs, inputs)
    if per_filter != inputs:
        return both, f"depthwise{direction}"
    if both and window == [3, 3] and stride == 1 and winograd_wins(both, output.shape, inputs):
        return both, f"winograd{direction}"
    target = both if fused or direction == "_backward_input" else native.target_for(output.dtype, outputs)
    return target, f"conv2d{direction}"


def winograd_wins(target: Target, output_shape: Sequence[int], inputs: int) -> bool:
    """Transforming the weights needs enough 4x4 tiles to pay off, and tiles that overhang the image are wasted."""
    images, outputs, height, width = output_shape
    tiles = images * math.ceil(height / 4) * math.ceil(width / 4)
    if target.amx:
        return False
    if target.bf16:  # The direct kernel is twice as fast as in float32, but Winograd's arithmetic stays float32.
        return tiles >= 512 and min(inputs, outputs) >= 64
    return tiles >= 16 and 16 * tiles <= 2 * images * height * width


def linear_arithmetic(x: Tensor, outputs: int, *, inference: bool, quantise: bool = False) -> torch.dtype | None:
    """Return the dtype in which the native linear layer multiplies, or None if torch's matrix product is as fast.

    In inference, weights are packed once and more is fused. `quantise` allows int16 in place of float32.
    """
    if not _is_large(x, outputs) or not (target := native.target_for(x.dtype, x.shape[1], outputs)):
        return None
    if quantise and torch.int16 in native.dtypes_of(target):
        return torch.int16
    return x.dtype if inference or _beats_blas(x) else None


def weight_gradient_wins(left: Tensor, right: Tensor) -> bool:
    paired = left.dtype == torch.float32 or len(right) % 2 == 0  # The bfloat16 kernel sums two rows at a time.
    suits = _is_large(left, right.shape[1]) and paired and _beats_blas(left)
    return suits and native.target_for(left.dtype, len(left), right.shape[1]) is not None


def attention_wins(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """The kernel needs a head for each thread, and a head's keys and values should fit the L2 cache."""
    samples, heads, queries, channels = query.shape
    same = key.shape == value.shape and (*key.shape[:2], key.shape[3]) == (samples, heads, channels)
    sized = samples * heads >= torch.get_num_threads() and queries >= 16 and 0 < key.shape[2] * channels <= 1 << 17
    return same and sized and query.is_cpu and native.target_for(query.dtype, channels) is not None


def gelu_wins(x: Tensor) -> bool:
    """For a tensor whose last axis has the channels."""
    large = x.is_cpu and x.ndim > 1 and x.numel() >= 1 << 13
    return large and x.is_contiguous() and native.target_for(x.dtype, x.shape[-1]) is not None


def _is_large(left: Tensor, columns: int) -> bool:
    return left.is_cpu and left.is_floating_point() and min(*left.shape, columns) >= 64


def _beats_blas(x: Tensor) -> bool:
    """In float32, torch's MKL is near the peak rate on Intel's CPUs, but far from it on AMD's."""
    return x.dtype == torch.bfloat16 or hardware.is_amd()
