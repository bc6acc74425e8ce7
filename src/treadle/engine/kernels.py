"""Forms of operators that suit Inductor on a CPU.

Inductor's own batch norm walks down one vector of channels at a time, through the whole of a channels-last
activation, and is slower than the uncompiled kernel. Here the sums are taken over blocks of rows that
stay in the cache, and the rest is one multiply-add that fuses with the ReLU and residual add next to it.

Each function stands in for an ATen operator during a trace, and declines what it is not meant for.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from treadle.engine.plan import divisors

aten = torch.ops.aten
_BLOCK_ROWS = 64


def _applies(x: Tensor, training: bool) -> bool:
    # The one-pass variance loses digits that only a bfloat16 input never had.
    channels_last = x.ndim == 4 and x.is_contiguous(memory_format=torch.channels_last)
    return training and x.device.type == "cpu" and x.dtype == torch.bfloat16 and channels_last


def _blocks(x: Tensor) -> Tensor:
    """Return [N, C, H, W] as float32 [blocks, rows, C]."""
    rows = max(d for d in divisors(x.numel() // x.shape[1]) if d <= _BLOCK_ROWS)
    return x.permute(0, 2, 3, 1).reshape(-1, rows, x.shape[1]).float()


def _like(x: Tensor, blocks: Tensor) -> Tensor:
    samples, channels, height, width = x.shape
    return blocks.to(x.dtype).view(samples, height, width, channels).permute(0, 3, 1, 2)


def _stored(vector: Tensor) -> Tensor:
    """Inductor would otherwise work a per-channel value out again for every pixel, square root and all."""
    from torch._inductor.inductor_prims import force_stride_order

    return force_stride_order(vector, (1,))


def _total(blocks: Tensor) -> Tensor:
    return blocks.sum(1).sum(0)


def _forward(
    x: Tensor,
    scale: Tensor | None,
    shift: Tensor | None,
    moving_mean: Tensor | None,
    moving_variance: Tensor | None,
    training: bool,
    momentum: float,
    epsilon: float,
) -> Any:
    if not _applies(x, training):
        return NotImplemented
    blocks, count = _blocks(x), x.numel() // x.shape[1]
    mean = _stored(_total(blocks) / count)
    variance = (_total(blocks * blocks) / count - mean * mean).clamp(min=0)
    inverse = torch.rsqrt(variance + epsilon)
    if moving_mean is not None and moving_variance is not None:
        moving_mean.copy_(momentum * mean + (1 - momentum) * moving_mean)
        moving_variance.copy_(momentum * count / (count - 1) * variance + (1 - momentum) * moving_variance)
    gain = inverse if scale is None else inverse * scale
    offset = -mean * gain if shift is None else shift - mean * gain
    normalised = x.float() * _stored(gain)[:, None, None] + _stored(offset)[:, None, None]
    return normalised.to(x.dtype), mean, inverse


def _backward(
    gradient: Tensor,
    x: Tensor,
    scale: Tensor | None,
    moving_mean: Tensor | None,
    moving_variance: Tensor | None,
    mean: Tensor,
    inverse: Tensor,
    training: bool,
    epsilon: float,
    needed: list[bool],
) -> Any:
    if not _applies(x, training):
        return NotImplemented
    incoming, centred, count = _blocks(gradient), _blocks(x) - mean, x.numel() // x.shape[1]
    to_shift = _total(incoming)
    to_scale = _total(incoming * centred) * inverse
    gain = inverse if scale is None else inverse * scale
    slope, offset = to_scale * inverse * gain / count, to_shift * gain / count
    to_x = incoming * _stored(gain) - centred * _stored(slope) - _stored(offset)
    return tuple(g if wanted else None for g, wanted in zip((_like(x, to_x), to_scale, to_shift), needed, strict=True))


@torch.library.custom_op("treadle::lstm_backward", mutates_args=())
def _lstm_gradients(
    operands: list[Tensor],
    gradients: list[Tensor | None],
    reverse: bool,
    mode: int,
    size: int,
    layers: int,
    biases: bool,
) -> list[Tensor]:
    """oneDNN's LSTM hands its backward pass a workspace whose size no trace can know, so that is made again here."""
    with torch.enable_grad():
        *results, workspace = aten.mkldnn_rnn_layer(
            *operands, reverse, [], mode, size, layers, biases, False, False, True
        )
    settings: tuple[object, ...] = reverse, mode, size, layers, biases, True, False, [], False
    found = aten.mkldnn_rnn_layer_backward(*operands, *results, *gradients, *settings, workspace)
    # Without biases, torch passes zeros in the shape of the weights.
    pairs = zip(found, operands, strict=True)
    return [g.to(x.dtype, copy=True).reshape(x.shape) if g.numel() == x.numel() else x * 0 for g, x in pairs]


_lstm_gradients.register_fake(lambda operands, *_: [x.new_empty(x.shape) for x in operands])


def _lstm_backward(*arguments: Any) -> Any:
    return tuple(_lstm_gradients(list(arguments[:7]), list(arguments[10:13]), *arguments[13:18]))


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.native_batch_norm.default: _forward,
    aten._native_batch_norm_legit.default: _forward,
    aten.native_batch_norm_backward.default: _backward,
    aten.mkldnn_rnn_layer_backward.default: _lstm_backward,
}
