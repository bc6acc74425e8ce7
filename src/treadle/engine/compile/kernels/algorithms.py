"""Chooses the kernel for a convolution. The choice follows from shapes alone, so that runs repeat to the bit."""

import math
from collections.abc import Sequence

from torch import Tensor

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
    images, _, height, width = output_shape
    tiles = images * math.ceil(height / 4) * math.ceil(width / 4)
    return not target.bf16 and tiles > 8
