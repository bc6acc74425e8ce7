"""Finds where a network looked: each position's activations times their gradients, in the last layer with positions.

That is HiResCAM, which equals Grad-CAM for a head that averages the positions. The layer is found by watching torch's
calls, so it works alike for torch modules, Keras models and ONNX graphs, with feature maps or with patch tokens.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.overrides import TorchFunctionMode

from treadle.engine.core import backend_flags
from treadle.vision.networks.network import Network

Grid = tuple[int, int]
_MAX_PREFIX_TOKENS = 8
"""Class, register and distillation tokens come before the patches."""
_MIN_MERGED_SIDE = 4
_PIXELS_IN_BATCH = 4 * 224 * 224


def compute(
    network: Network, pixels: NDArray[np.uint8], outputs: Sequence[int] | None = None
) -> NDArray[np.float32] | None:
    """Return a coarse map from 0 to 1 for each image, or None if the network has no convolution or no gradients.

    Each map explains that image's entry of `outputs`. The default is the likeliest class or label, or the first target.
    """
    size, maps = max(_PIXELS_IN_BATCH // math.prod(pixels.shape[1:3]), 1), []
    for part in (slice(start, start + size) for start in range(0, len(pixels), size)):
        try:
            evidence = _evidence(network, pixels[part], outputs[part] if outputs else None)
        except RuntimeError:  # An operator has no gradient, or changes its input in place.
            return None
        if evidence is None:
            return None
        maps.append(np.nan_to_num(evidence.cpu().numpy(), posinf=0, neginf=0))
    if len({each.shape[1:] for each in maps}) != 1:
        return None
    # The head's bias can cancel any constant, so only the differences between positions mean something.
    above = ((joined := np.concatenate(maps)) - np.median(joined, (1, 2), keepdims=True)).clip(min=0)
    return above / above.max((1, 2), keepdims=True).clip(min=np.finfo(np.float32).tiny)


@torch.enable_grad()
@backend_flags("32.32")
def _evidence(network: Network, pixels: NDArray[np.uint8], outputs: Sequence[int] | None) -> Tensor | None:
    images, task = torch.tensor(pixels, dtype=torch.float32, device=network.head[0].device), network.card.task
    with _Recorder() as recorder:
        logits = network.logits(images.requires_grad_()).float()
    if task == "single-label":  # A softmax ignores what all the classes share.
        logits = logits - logits.mean(1, keepdim=True)
    chosen = [*outputs] if outputs else logits.argmax(1) * (task != "regression")
    score = logits[range(len(logits)), chosen].sum()
    for activations, to_grid in recorder.last_first() if score.requires_grad else ():
        if len(activations) in (len(images), max(len(images), 2)):  # An adapter may double a batch of one.
            (gradient,) = torch.autograd.grad(score, activations, retain_graph=True, allow_unused=True)
            # With only a class token in the head, the last block's patches have no gradient.
            if gradient is not None and to_grid(gradient.abs()).any():
                return to_grid(gradient.float() * activations.detach())[: len(images)]
    return None


class _Recorder(TorchFunctionMode):
    """Keeps the tensors that may have a value for each position, and the size of the last convolution's output."""

    def __init__(self) -> None:
        super().__init__()
        self._tensors: list[tuple[Tensor, Grid]] = []
        self._grid: Grid | None = None

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and result.requires_grad and result.ndim in (3, 4):
            if "conv" in getattr(func, "__name__", "") and result.ndim == 4 and math.prod(result.shape[2:]) > 1:
                self._grid = result.shape[2], result.shape[3]
            if self._grid:
                self._tensors.append((result, self._grid))
        return result

    def last_first(self) -> Iterator[tuple[Tensor, Callable[[Tensor], Tensor]]]:
        """Yield each tensor with positions, and a function that sums its channels into [batch, height, width]."""
        for tensor, grid in reversed(self._tensors):
            if to_grid := next(filter(None, (_layout(tensor.shape[1:], each) for each in _merged(grid))), None):
                yield tensor, to_grid


def _merged(grid: Grid) -> Iterator[Grid]:
    """Yield the grid, and those that pooling or Swin's patch merging makes of it."""
    yield grid
    while min(grid := (math.ceil(grid[0] / 2), math.ceil(grid[1] / 2))) >= _MIN_MERGED_SIDE:
        yield grid


def _layout(shape: Sequence[int], grid: Grid) -> Callable[[Tensor], Tensor] | None:
    count = math.prod(grid)
    if len(shape) == 2:
        return (
            (lambda x: x[:, -count:].sum(2).unflatten(1, grid)) if 0 <= shape[0] - count <= _MAX_PREFIX_TOKENS else None
        )
    if tuple(shape[1:]) == grid:
        return lambda x: x.sum(1)
    return (lambda x: x.sum(3)) if tuple(shape[:2]) == grid else None
