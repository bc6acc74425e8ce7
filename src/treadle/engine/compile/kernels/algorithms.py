"""Chooses the kernel for a convolution. The choice follows from shapes alone, so that runs repeat to the bit."""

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
    return both if fused or direction == "_backward_input" else native.target_for(
        output.dtype, outputs
    ), f"conv2d{direction}"


def winograd_wins(target: Target, output_shape: Sequence[int], inputs: int) -> bool:
    """Transforming the weights needs enough 4x4 tiles to pay off, and tiles that overhang the image are wasted."""
    images, outputs, height, width = output_shape
    tiles = images * math.ceil(height / 4) * math.ceil(width / 4)
    if target.bf16:  # The direct kernel is twice as fast as in float32, but Winograd's arithmetic stays float32.
        return tiles >= 512 and min(inputs, outputs) >= 64
    return tiles >= 16 and 16 * tiles <= 2 * images * height * width


def matmul_wins(left: Tensor, right: Tensor) -> bool:
    """Return whether to run a matrix product as a 1x1 convolution. On AMD's CPUs, torch's MKL is much slower."""
    if not (left.dtype == right.dtype == torch.float32 and left.is_cpu and min(*left.shape, right.shape[1]) >= 64):
        return False
    if left.is_contiguous():
        suits, channels = right.is_contiguous() or right.t().is_contiguous(), right.shape
    else:
        suits, channels = left.t().is_contiguous() and right.is_contiguous(), (len(left), right.shape[1])  # type: ignore[assignment]
    return suits and hardware.is_amd() and native.target_for(left.dtype, *channels) is not None
