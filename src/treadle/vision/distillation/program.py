"""A student's program, with a linear projection from its features to the teacher's that exists only in training."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from treadle.engine.core import Frame, Guarded, Program, Stage, Tensors
from treadle.vision.networks.adapters.torch_model import TorchNetwork
from treadle.vision.networks.checkpoint_weights import PROJECTION_PREFIX
from treadle.vision.networks.network import Network

_INITIAL_STD = 0.01

_Tap = Callable[[Stage, Any, Frame], tuple[Tensor, Tensor]]
"""Runs a whole model's stage, and returns its output and its head's input."""


class ProjectingProgram(Program):
    """In training, the output has `width` further columns: the projected features. The network needs a linear head."""

    def __init__(self, network: Network, width: int, seed: int) -> None:
        self._inner, head = network.program, network.linear_head()
        assert head
        self.names, self.pooled_norms, self.uses_rng = self._inner.names, self._inner.pooled_norms, self._inner.uses_rng
        weight = torch.randn(width, head.weight.shape[1], generator=torch.Generator().manual_seed(seed)) * _INITIAL_STD
        parts = {"weight": weight, "bias": torch.zeros(width)}
        self.projection = {PROJECTION_PREFIX + name: nn.Parameter(x) for name, x in parts.items()}
        self._tap = _tap_for(network)

    def make_stages(self, splits: Sequence[str]) -> list[Stage]:
        [stage] = self._inner.make_stages(splits)
        return [partial(self._run, stage)]

    def _run(self, stage: Stage, inputs: Any, frame: Frame) -> Tensor:
        if not frame.training:
            return stage(inputs, frame)
        outputs, features = self._tap(stage, inputs, frame)
        projected = F.linear(features[: len(outputs)].flatten(1), *(frame.weights[name] for name in self.projection))
        return torch.cat([outputs, projected.to(outputs.dtype)], 1)

    def place(self, device: torch.device, dtype: torch.dtype) -> None:
        self._inner.place(device, dtype)
        for weight in self.projection.values():
            weight.data = weight.data.to(device, dtype)

    def weights(self) -> Tensors:
        return self._inner.weights() | self.projection

    def state(self) -> Tensors:
        return self._inner.state()

    def metric_state(self) -> Tensors:
        return self._inner.metric_state()

    def guarded(self) -> list[Guarded]:
        return self._inner.guarded()

    def module_call(self, inputs: Any) -> Callable[[], Any] | None:
        return self._inner.module_call(inputs)

    def refresh(self) -> bool:
        return self._inner.refresh()

    def mode(self, training: bool) -> AbstractContextManager[None]:
        return self._inner.mode(training)

    def bind(self, frame: Frame) -> AbstractContextManager[None]:
        return self._inner.bind(frame)


def _tap_for(network: Network) -> _Tap:
    if isinstance(network, TorchNetwork):
        layers = network.module.modules()
        return partial(_hooked, next(x for x in layers if getattr(x, "weight", None) is network.head[0]))
    from treadle.keras.graph import producer_of
    from treadle.vision.networks.adapters.keras_model import KerasNetwork

    assert isinstance(network, KerasNetwork)
    _, [features] = producer_of(network.model.outputs[0])
    return partial(_requested, producer_of(features)[0].name)


def _hooked(head: nn.Module, stage: Stage, inputs: Any, frame: Frame) -> tuple[Tensor, Tensor]:
    seen: list[Tensor] = []
    with head.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[0])):
        return stage(inputs, frame), seen[-1]


def _requested(layer: str, stage: Stage, inputs: Any, frame: Frame) -> tuple[Tensor, Tensor]:
    before, frame.requested = frame.requested, [*frame.requested, layer]
    outputs = stage(inputs, frame)
    frame.requested = before
    return outputs, frame.named[layer]
