"""The forward pass of a loaded model, as one call or in the steps that pipeline stages need."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treadle.engine.core import RetryPass, Tensors, active_frame, pytree, tensors_in
from treadle.errors import DimensionError, InputError, UnsupportedError
from treadle.onnx.graph import Node
from treadle.onnx.graph_io import GraphIO, NotABatch
from treadle.onnx.interpreter import Interpreter
from treadle.onnx.loaded_model import LoadedModel
from treadle.onnx.values import outside_trace


class ModuleState(NamedTuple):
    """Everything that a forward pass reads from the `Module`."""

    tensors: Tensors
    """The weights and statistics."""
    training: bool
    frozen: Collection[str]
    dtype_markers: Mapping[torch.dtype, Tensor]
    """For each float dtype in the file, an empty tensor that `module.to()` converts and moves like the weights."""


class ForwardPass:
    def __init__(self, loaded: LoadedModel, lift: bool | None) -> None:
        self.graph = loaded.graph
        self.io = GraphIO(loaded.graph, lift)
        self.node_hook: Callable[[Node, Interpreter], None] | None = None
        self._loaded = loaded
        self._lift = lift
        self._may_be_fixed = loaded.batch_one_reshape is not None and lift is not False

    def run(self, state: ModuleState, inputs: Sequence[Any], named: Mapping[str, Any]) -> tuple[Any, Tensors]:
        """Return the outputs, and the batch norm statistics that were updated."""
        interp = self.start(state, inputs, named)
        interp.run_nodes(self.graph, self.graph.nodes)
        return self.outputs(interp), self.new_statistics(interp, state)

    def start(self, state: ModuleState, inputs: Sequence[Any], named: Mapping[str, Any]) -> Interpreter:
        """Return an interpreter that holds the inputs, ready to run the first node."""
        interp = self.new_interpreter(state)
        for node in filter(interp.is_training, self._loaded.fixed_norms):
            names = ", ".join(map(repr, dict.fromkeys(node.inputs[3:])))
            raise UnsupportedError(
                f"{node} cannot update its running statistics, because the graph computes them or shares them with "
                f"another node; to train with it in eval mode, call freeze({names}) on the module"
            )
        samples = self.io.feed(interp, inputs, named)
        if self._may_be_fixed and samples > 1 and interp.chunks is None:
            self._probe_batch_size(state, inputs, named, samples)
            interp = self.new_interpreter(state)
            self.io.feed(interp, inputs, named)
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

    def _probe_batch_size(
        self, state: ModuleState, inputs: Sequence[Any], named: Mapping[str, Any], samples: int
    ) -> None:
        """Find out if a symbolic batch size is really fixed at 1.

        People often edit the declared size but leave a 1 in a Reshape. Such a 1 can also be correct, as when the axis
        is time, so the size counts as fixed only if the file does not work as it is declared.
        """
        outputs = self._trial(state, inputs, named, lifted=False)
        fixed = outputs is None
        if outputs is not None and all(x.shape[:1] == (1,) for x in tensors_in(outputs)):
            fixed = not self.io.is_as_declared(outputs, samples)
            if self._loaded.pruned and not fixed:
                fixed = self._lift or self._whole_file_fails(state, inputs, named, samples)
        if fixed and self._trial(state, inputs, named, lifted=True) is None and outputs is None:
            return  # It fails either way, so the inputs may be at fault. Decide at the next call.
        self._may_be_fixed, self.io.fixed_at_one = False, fixed
        if active_frame() is not None:
            raise RetryPass  # Restart, because the trials may have consumed random numbers and must not be traced.

    def _trial(
        self, state: ModuleState, inputs: Sequence[Any], named: Mapping[str, Any], *, lifted: bool
    ) -> list[Any] | None:
        """Return the outputs in eval mode, or None if the graph fails on these inputs."""
        interp = replace(self.new_interpreter(state), training=False, node_hook=None)
        self.io.fixed_at_one = lifted
        try:
            with torch.no_grad():
                self.io.feed(interp, inputs, named)
                interp.run_nodes(self.graph, self.graph.nodes)
                return [self.io.output(interp, name) for name in self.graph.outputs]
        except NotABatch:
            raise
        except InputError:
            return None
        finally:
            self.io.fixed_at_one = False

    def _whole_file_fails(
        self, state: ModuleState, inputs: Sequence[Any], named: Mapping[str, Any], samples: int
    ) -> bool:
        """Try the nodes that `outputs=` left out, since those after a Reshape show whether its 1 is wrong."""
        tensors: Tensors = {}
        try:
            with outside_trace():  # The weights' values do not matter, and under a trace there are none.
                zeros = {name: torch.zeros(tuple(x.shape), dtype=x.dtype) for name, x in state.tensors.items()}
                whole = ForwardPass(
                    LoadedModel(self._loaded.file_with(zeros, inference=False), None, (), tensors), False
                )
            whole.io.by_name(inputs, named)
        except InputError as error:
            raise NotABatch(
                f"{self._loaded.batch_one_reshape} may fix the batch size at 1, and the rest of the file cannot run to "
                f"show it: {error}. Load the file with lift=True to run each sample alone, or else lift=False"
            ) from error
        with outside_trace():
            blank = pytree.tree_map_only(Tensor, lambda x: torch.zeros(tuple(x.shape), dtype=x.dtype), (inputs, named))
            on_cpu = ModuleState(tensors, False, (), {torch.float32: torch.empty(0, dtype=torch.float32)})
            outputs = whole._trial(on_cpu, *blank, lifted=False)
        return outputs is None or not whole.io.is_as_declared(outputs, samples)
