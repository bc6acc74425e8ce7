"""An LSTM gradient that can be traced."""

from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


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


def backward(*arguments: Any) -> Any:
    return tuple(_lstm_gradients(list(arguments[:7]), list(arguments[10:13]), *arguments[13:18]))
