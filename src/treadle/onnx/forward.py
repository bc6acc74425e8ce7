"""The forward pass of a loaded model, as one call or in the steps that pipeline stages need."""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treadle.engine.core import RetryPass, Tensors, active_frame, pytree
from treadle.errors import DimensionError, InputError
from treadle.onnx.graph import Node
from treadle.onnx.graph_io import GraphIO
from treadle.onnx.interpreter import Interpreter
from treadle.onnx.loaded_model import LoadedModel

log = logging.getLogger("treadle")


class ModuleState(NamedTuple):
    """Everything that a forward pass reads from the `Module`."""

    tensors: Tensors
    """The weights and statistics."""
    training: bool
    frozen: Collection[str]
    dtype_markers: Mapping[torch.dtype, Tensor]
    """For each float dtype in the file, an empty tensor that `module.to()` converts and moves like the weights."""


class ForwardPass:
    def __init__(self, loaded: LoadedModel) -> None:
        self.graph = loaded.graph
        self.io = GraphIO(loaded.graph)
        self.node_hook: Callable[[Node, Interpreter], None] | None = None
        self._loaded = loaded
        self._may_be_fixed = loaded.batch_one_reshape is not None

    def run(self, state: ModuleState, inputs: Sequence[Any], named: Mapping[str, Any]) -> tuple[Any, Tensors]:
        """Return the outputs, and the batch norm statistics that were updated."""
        interp = self.start(state, inputs, named)
        interp.run_nodes(self.graph, self.graph.nodes)
        return self.outputs(interp), self.new_statistics(interp, state)

    def start(self, state: ModuleState, inputs: Sequence[Any], named: Mapping[str, Any]) -> Interpreter:
        """Return an interpreter that holds the inputs, ready to run the first node."""
        interp = self.new_interpreter(state)
        samples = self.io.feed(interp, inputs, named)
        if self._may_be_fixed and samples > 1 and interp.chunks is None:
            self._probe_batch_size(state._replace(training=False), inputs, named)
            return self.start(state, inputs, named)
        if interp.chunks and samples % (size := self.io.chunk_size) and state.training and self._loaded.batch_norms:
            raise DimensionError(
                f"the file fixes the batch size at {size}, so its batch norms train on multiples of that, "
                f"not on {samples} samples"
            )
        return interp

    def new_interpreter(self, state: ModuleState) -> Interpreter:
        values: dict[str, Any] = self._loaded.constants | state.tensors
        dtypes = {dtype: marker.dtype for dtype, marker in state.dtype_markers.items()}
        device = state.dtype_markers[torch.float32].device
        return Interpreter(values, device, dtypes, state.training, frozenset(state.frozen), node_hook=self.node_hook)

    def outputs(self, interp: Interpreter) -> Any:
        outputs = tuple(self.io.output(interp, name) for name in self.graph.outputs)
        return outputs[0] if len(outputs) == 1 else outputs

    def new_statistics(self, interp: Interpreter, state: ModuleState) -> Tensors:
        values: dict[str, Any] = {name: interp.values[name] for name in self._loaded.statistics}
        return {name: value for name, value in values.items() if value is not state.tensors[name]}

    def _probe_batch_size(self, state: ModuleState, inputs: Sequence[Any], named: Mapping[str, Any]) -> None:
        """Find out if a symbolic batch size is really fixed at 1, by running the batch whole and then sample by sample.

        People often edit the declared size but leave a 1 in a Reshape. Such a 1 can also be correct, hence the trial.
        """

        def works(*, lifted: bool) -> bool:
            self.io.fixed_at_one = lifted
            try:
                with torch.no_grad():
                    outputs = pytree.tree_leaves(self.run(state, inputs, named)[0])
            except InputError:
                return False
            return not all(isinstance(output, Tensor) and output.shape[:1] == (1,) for output in outputs)

        self._may_be_fixed, node_hook, self.node_hook = False, self.node_hook, None
        self.io.fixed_at_one = not works(lifted=False) and works(lifted=True)
        self.node_hook = node_hook
        if self.io.fixed_at_one:
            reshape = self._loaded.batch_one_reshape
            log.warning("%s fixes the batch size at 1 despite its declaration; mapping over samples", reshape)
        if active_frame() is not None:
            raise RetryPass  # Restart, because the trials may have consumed random numbers and must not be traced.
