"""RNN, GRU and LSTM. Standard configurations use torch's fused kernels, and the rest a Python loop over time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.onnx.operators.indexing import reverse_sequence
from treadle.onnx.registry import operator

_Activation = Callable[[Tensor], Tensor]
_State = Sequence[Tensor]
# Each activation, with the defaults of its alpha and beta, if it takes them.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[float, ...]]] = {
    "relu": (torch.relu, ()),
    "tanh": (torch.tanh, ()),
    "sigmoid": (torch.sigmoid, ()),
    "softsign": (F.softsign, ()),
    "softplus": (F.softplus, ()),
    "elu": (F.elu, (1.0,)),
    "leakyrelu": (F.leaky_relu, (0.01,)),
    "thresholdedrelu": (lambda x, alpha: x * (x >= alpha), (1.0,)),
    "affine": (lambda x, alpha, beta: alpha * x + beta, (1.0, 0.0)),
    "scaledtanh": (lambda x, alpha, beta: alpha * torch.tanh(beta * x), (1.0, 1.0)),
    "hardsigmoid": (lambda x, alpha, beta: (alpha * x + beta).clamp(0, 1), (0.2, 0.5)),
}


@dataclass(frozen=True)
class _Cell:
    """One direction of a layer. A step takes `x`, the input already projected by W and its bias, and the state."""

    r: Tensor
    bias: Tensor
    peepholes: Tensor | None
    activations: Sequence[_Activation]
    clip: float | None
    variant: bool
    """A GRU's `linear_before_reset`, or an LSTM's `input_forget`."""

    def gate(self, activation: int, x: Tensor) -> Tensor:
        return self.activations[activation](x if self.clip is None else x.clamp(-self.clip, self.clip))

    def rnn(self, x: Tensor, state: _State) -> _State:
        return [self.gate(0, x + F.linear(state[0], self.r, self.bias))]

    def gru(self, x: Tensor, state: _State) -> _State:
        [h], gates = state, 2 * self.r.shape[1]
        update, reset = self.gate(0, x[:, :gates] + F.linear(h, self.r[:gates], self.bias[:gates])).chunk(2, 1)
        linear = partial(F.linear, weight=self.r[gates:], bias=self.bias[gates:])
        new = self.gate(1, x[:, gates:] + (reset * linear(h) if self.variant else linear(reset * h)))
        return [(1 - update) * new + update * h]

    def lstm(self, x: Tensor, state: _State) -> _State:
        h, c = state
        input_gate, output, forget, new = (x + F.linear(h, self.r, self.bias)).chunk(4, 1)
        to_input, to_output, to_forget = (0, 0, 0) if self.peepholes is None else self.peepholes.chunk(3)
        input_gate = self.gate(0, input_gate + to_input * c)
        forget = 1 - input_gate if self.variant else self.gate(0, forget + to_forget * c)
        c = forget * c + input_gate * self.gate(1, new)
        return [self.gate(0, output + to_output * c) * self.activations[2](c), c]


def _register_layer(
    name: str,
    step: Callable[[_Cell, Tensor, _State], _State],
    standard: list[str],
    kernel: Callable[..., Any],
    torch_order: list[int],
) -> None:
    """Register an operator. The fused `kernel` has the activations `standard`, and takes the gates in `torch_order`."""

    @operator(name)
    def layer(
        x: Tensor,
        w: Tensor,
        r: Tensor,
        b: Tensor | None = None,
        lengths: Tensor | None = None,
        h: Tensor | None = None,
        c: Tensor | None = None,
        peepholes: Tensor | None = None,
        *,
        direction: Literal["forward", "reverse", "bidirectional"],
        hidden_size: int | None = None,
        layout: Literal[0, 1] = 0,
        activations: list[str] | None = None,
        activation_alpha: Sequence[float] = (),
        activation_beta: Sequence[float] = (),
        clip: float | None = None,
        linear_before_reset: int = 0,
        input_forget: int = 0,
        output_sequence: int = 0,
    ) -> tuple[Tensor, ...]:
        x, directions = x.transpose(0, 1) if layout else x, len(w)
        initial = [h, c] if name == "LSTM" else [h]
        zeros = x.new_zeros(directions, x.shape[1], r.shape[2])
        start = [zeros if part is None else part.transpose(0, 1) if layout else part for part in initial]
        biases = (w.new_zeros(directions, 2 * w.shape[1]) if b is None else b).chunk(2, 1)
        # torch's kernels check no shapes, and would read and write out of bounds.
        gates, expected = len(torch_order) * r.shape[2], 2 if direction == "bidirectional" else 1
        found = [x.shape[2:], w.shape, r.shape[:2], *(part.shape for part in (*biases, *start))]
        wanted = [w.shape[2:], (expected, gates, x.shape[2]), *[(expected, gates)] * 3, *[zeros.shape] * len(start)]
        if found != wanted or r.ndim != 3:
            raise ValueError("the shapes of its input, weights and initial state do not match")
        needed = len(standard) * directions
        names = [activation.lower() for activation in activations or standard * directions][:needed]
        if len(names) < needed:
            raise ValueError(f"it names {len(names)} activations, and needs {needed}")
        variant = bool(linear_before_reset or input_forget)
        fused = lengths is None and peepholes is None and clip is None and variant == (name == "GRU")
        if fused and names == standard * directions and direction != "reverse":
            weights = [_reordered(part[d], torch_order) for d in range(directions) for part in (w, r, *biases)]
            # Under autocast, a float32 initial state would promote every step of a GRU to float32.
            start = [part.to(x.dtype).contiguous() for part in start]
            hidden = start if name == "LSTM" else start[0]
            y, *end = kernel(x, hidden, weights, True, 1, 0.0, torch.is_grad_enabled(), directions == 2, False)
            y = y.unflatten(2, (directions, -1)).transpose(1, 2)
        else:
            functions, results = _activations(names, iter(activation_alpha), iter(activation_beta)), []
            for d in range(directions):
                gate_fns = [next(functions) for _ in standard]
                peephole = None if peepholes is None else peepholes[d]
                cell = _Cell(r[d], biases[1][d], peephole, gate_fns, clip, variant)
                projected, backwards = F.linear(x, w[d], biases[0][d]), d == 1 or direction == "reverse"
                results.append(_unrolled(partial(step, cell), projected, [s[d] for s in start], lengths, backwards))
            y, *end = (torch.stack(parts).to(projected.dtype) for parts in zip(*results, strict=True))
            y = y.transpose(0, 1)
        return (y.permute(2, 0, 1, 3), *(part.transpose(0, 1) for part in end)) if layout else (y, *end)


def _reordered(gates: Tensor, order: list[int]) -> Tensor:
    parts = gates.chunk(len(order))
    return torch.cat([parts[index] for index in order])


def _activations(names: list[str], *settings: Iterator[float]) -> Iterator[_Activation]:
    """Yield the named activations. Each takes the next alpha and beta from `settings`, if it has such parameters."""
    for name in names:
        function, defaults = _ACTIVATIONS[name]
        values = [next(given, default) for given, default in zip(settings, defaults, strict=False)]
        yield partial(lambda function, values, x: function(x, *values), function, values)


def _unrolled(
    step: Callable[[Tensor, _State], _State], projected: Tensor, state: _State, lengths: Tensor | None, backwards: bool
) -> tuple[Tensor, ...]:
    """Return every step's output, which is zero past a sample's length, and the last state."""

    def maybe_reversed(x: Tensor) -> Tensor:
        if not backwards:
            return x
        return x.flip(0) if lengths is None else reverse_sequence(x, lengths, batch_axis=1, time_axis=0)

    outputs = []
    for time, x_gates in enumerate(maybe_reversed(projected).unbind()):
        new = step(x_gates, state)
        if lengths is None:
            state = new
            outputs.append(new[0])
        else:
            active = time < lengths[:, None]
            state = [after.where(active, before) for after, before in zip(new, state, strict=True)]
            outputs.append(new[0] * active)
    # As in ONNX Runtime, a sequence of length 0 ends with a zero state, whatever its initial state.
    final = state if lengths is None else [part * (lengths[:, None] > 0) for part in state]
    return maybe_reversed(torch.stack(outputs)), *final


_register_layer("RNN", _Cell.rnn, ["tanh"], torch.rnn_tanh, [0])
_register_layer("GRU", _Cell.gru, ["sigmoid", "tanh"], torch.gru, [1, 0, 2])
_register_layer("LSTM", _Cell.lstm, ["sigmoid", "tanh", "tanh"], torch.lstm, [0, 2, 3, 1])
