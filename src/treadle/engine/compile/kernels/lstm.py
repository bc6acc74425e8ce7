"""A traceable replacement for `aten.mkldnn_rnn_layer_backward`."""

from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


@torch.library.custom_op("treadle::lstm_backward", mutates_args=())
def _lstm_backward(
    inputs: list[Tensor],
    grad_outputs: list[Tensor | None],
    reverse: bool,
    mode: int,
    hidden_size: int,
    num_layers: int,
    has_biases: bool,
) -> list[Tensor]:
    """Run oneDNN's LSTM backward. The forward is rerun for its workspace, whose size a trace cannot know."""
    with torch.enable_grad():
        *outputs, workspace = aten.mkldnn_rnn_layer(
            *inputs, reverse, [], mode, hidden_size, num_layers, has_biases, False, False, True
        )
    settings: tuple[object, ...] = reverse, mode, hidden_size, num_layers, has_biases, True, False, [], False
    gradients = aten.mkldnn_rnn_layer_backward(*inputs, *outputs, *grad_outputs, *settings, workspace)
    # Without biases, torch passes placeholders shaped like the weights. Their gradients are zero.
    pairs = zip(gradients, inputs, strict=True)
    return [g.to(x.dtype, copy=True).reshape(x.shape) if g.numel() == x.numel() else x * 0 for g, x in pairs]


_lstm_backward.register_fake(lambda inputs, *_: [x.new_empty(x.shape) for x in inputs])


def backward(*arguments: Any) -> Any:
    return tuple(_lstm_backward(list(arguments[:7]), list(arguments[10:13]), *arguments[13:18]))
