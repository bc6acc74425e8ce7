"""Passes through a loaded model, whole or in stages."""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treadle.engine.core import RetryPass, Tensors, active_frame, pytree
from treadle.errors import DimensionError, InputError
from treadle.onnx.content import Content
from treadle.onnx.graph import Node
from treadle.onnx.interface import Interface
from treadle.onnx.run import Run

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
        self._doubted = content.reshape_to_one is not None

    def whole(self, setting: Setting, inputs: Sequence[Any], named: Mapping[str, Any]) -> tuple[Any, Tensors]:
        """Return the outputs, and the statistics that have moved."""
        run = self.start(setting, inputs, named)
        run.advance(self.graph, self.graph.nodes)
        return self.outputs(run), self.moved(run, setting)

    def start(self, setting: Setting, inputs: Sequence[Any], named: Mapping[str, Any]) -> Run:
        """Return a run that has been fed."""
        run = self.begin(setting)
        samples = self.interface.feed(run, inputs, named)
        if self._doubted and samples > 1 and run.stacks is None:
            self._settle(setting._replace(training=False), inputs, named)
            return self.start(setting, inputs, named)
        if run.stacks and samples % (size := self.interface.size) and setting.training and self._content.norms:
            raise DimensionError(
                f"the file fixes the batch size at {size}, so its batch norms train on multiples of that, "
                f"not on {samples} samples"
            )
        return run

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

    def _settle(self, setting: Setting, inputs: Sequence[Any], named: Mapping[str, Any]) -> None:
        """Find out by trying whether a batch size that the file calls symbolic is really fixed at 1.

        Declarations are often edited that way, while a Reshape keeps the 1. Other graphs have good use for one.
        """

        def works(*, lifted: bool) -> bool:
            self.interface.really_one = lifted
            try:
                with torch.no_grad():
                    outputs = pytree.tree_leaves(self.whole(setting, inputs, named)[0])
            except InputError:
                return False
            return not all(isinstance(output, Tensor) and output.shape[:1] == (1,) for output in outputs)

        self._doubted, observer, self.observer = False, self.observer, None
        self.interface.really_one = not works(lifted=False) and works(lifted=True)
        self.observer = observer
        if self.interface.really_one:
            culprit = self._content.reshape_to_one
            log.warning("%s fixes the batch size at 1, though the file declares otherwise; it is lifted", culprit)
        if active_frame() is not None:
            raise RetryPass  # The tries may have used random draws, and must not be part of a trace.
