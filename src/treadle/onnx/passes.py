"""Passes through a loaded model, whole or in stages."""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treadle.engine.frame import Tensors, active_frame
from treadle.engine.program import Restart
from treadle.errors import InputError
from treadle.onnx.content import Content
from treadle.onnx.graph import Node
from treadle.onnx.interface import Interface
from treadle.onnx.run import NodeError, Run

log = logging.getLogger("treadle")


class Setting(NamedTuple):
    """All that a pass takes from the module."""

    tensors: Tensors
    """The weights and statistics."""
    training: bool
    frozen: Collection[str]
    floats: Mapping[torch.dtype, Tensor]
    """For each of the file's float types, an empty tensor that has been converted and moved like the weights."""


class Passes:
    def __init__(self, content: Content) -> None:
        self.graph = content.graph
        self.interface = Interface(content.graph)
        self.observer: Callable[[Node, Run], None] | None = None
        self._content = content

    def whole(self, setting: Setting, inputs: Sequence[Any], named: Mapping[str, Any]) -> tuple[Any, Tensors]:
        """Return the outputs, and the statistics that have moved."""
        try:
            return self._attempt(setting, inputs, named)
        except NodeError as error:
            # Declarations are often edited to a symbolic batch size, while a Reshape still has the 1.
            if self.interface.really_one or (culprit := self._content.reshape_to_one) is None:
                raise
            self.interface.really_one = True
            try:
                result = self._attempt(setting, inputs, named)
            except InputError:
                self.interface.really_one = False
                raise error from error.__cause__
            log.warning("%s fixes the batch size at 1, though the file declares otherwise; it is lifted", culprit)
            if active_frame() is not None:
                raise Restart from error
            return result

    def begin(self, setting: Setting) -> Run:
        values: dict[str, Any] = self._content.constants | setting.tensors
        floats = {dtype: marker.dtype for dtype, marker in setting.floats.items()}
        device = setting.floats[torch.float32].device
        return Run(values, device, floats, setting.training, frozenset(setting.frozen), observe=self.observer)

    def outputs(self, run: Run) -> Any:
        outputs = tuple(self.interface.take(run, name) for name in self.graph.outputs)
        return outputs[0] if len(outputs) == 1 else outputs

    def moved(self, run: Run, setting: Setting) -> Tensors:
        values: dict[str, Any] = {name: run.values[name] for name in self._content.statistics}
        return {name: value for name, value in values.items() if value is not setting.tensors[name]}

    def _attempt(self, setting: Setting, inputs: Sequence[Any], named: Mapping[str, Any]) -> tuple[Any, Tensors]:
        run = self.begin(setting)
        self.interface.feed(run, inputs, named)
        run.advance(self.graph, self.graph.nodes)
        return self.outputs(run), self.moved(run, setting)
