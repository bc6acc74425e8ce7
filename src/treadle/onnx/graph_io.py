"""Checks a call's inputs against the declared types and shapes, and chunks them if the batch size is fixed."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treadle.engine.core import pytree, tensors_in
from treadle.errors import DimensionError, InputError, did_you_mean
from treadle.onnx.graph import Graph
from treadle.onnx.independence import find_dependence
from treadle.onnx.interpreter import Interpreter
from treadle.onnx.tensors import dtype_of, from_numpy
from treadle.onnx.values import Stacked, Value

_Shape = list[int | str]


class NotABatch(DimensionError):
    """An input's first axis has another length than the file fixes, and the graph does not show it to be a batch."""


class GraphIO:
    """`lift` is as for `load`."""

    def __init__(self, graph: Graph, lift: bool | None) -> None:
        self._graph = graph
        self._lift = lift
        self._proven: set[object] = set()
        """The input shapes for which the first axis is known to be a batch."""
        self._needed = {*graph.outputs, *(name for node in graph.nodes for name in node.reads)}
        self._dtypes: dict[str, torch.dtype] = {}
        self._shapes: dict[str, _Shape] = {}
        for name, value in graph.declared.items():
            declared = value.type.tensor_type
            if declared.elem_type and name in self._needed and name in graph.inputs:
                self._dtypes[name] = dtype_of(declared.elem_type)
            if declared.HasField("shape"):
                dims = declared.shape.dim
                self._shapes[name] = [d.dim_value if d.dim_value > 0 else d.dim_param or "?" for d in dims]
        self.chunk_size = 1
        """The file's fixed batch size. Other batches run in chunks of this size; see lifting.py."""
        self.fixed_at_one = False
        """Whether the declared batch size is symbolic, but the graph turned out to work only with 1."""

    def feed(self, interp: Interpreter, positional: Sequence[Any], named: Mapping[str, Any]) -> int:
        """Put the inputs into `interp`. Return the number of samples, or 0 if the declarations do not show it."""
        stored = dict(interp.values)
        inputs = {name: self._checked(name, x, interp) for name, x in self.by_name(positional, named).items()}
        interp.values.update(inputs)
        lengths = {name: len(x) for name, x in inputs.items() if isinstance(x, Tensor) and self._shapes.get(name)}
        mismatched = [name for name, length in lengths.items() if self._fixed_batch_size(name) not in (None, length)]
        if not mismatched:
            return next((length for name, length in lengths.items() if self._fixed_batch_size(name) is None), 0)
        first = mismatched[0]
        samples, size = lengths[first], self._fixed_batch_size(first) or 1
        for name in mismatched:
            if not samples or (lengths[name], self._fixed_batch_size(name)) != (samples, size):
                raise DimensionError(f"{self._shape_error(name, inputs[name])}, while {first!r} has {samples} samples")
        if self._lift is False:
            raise DimensionError(f"{self._shape_error(first, inputs[first])}, and it was loaded with lift=False")
        batched = [name for name, n in lengths.items() if n == samples and self._fixed_batch_size(name) in (None, size)]
        if self._lift is None:
            self._require_batch_axis(stored, inputs, batched, size)
        self.chunk_size, interp.samples, interp.chunks = size, samples, -(-samples // size)
        for name in batched:
            x = inputs[name]
            # Pad the last chunk with copies of the last sample. `output` drops them.
            x = torch.cat([x, x[-1:].expand(-samples % size, *x.shape[1:])]) if samples % size else x
            interp.values[name] = Stacked(x.unflatten(0, (interp.chunks, size)))
        return samples

    def is_as_declared(self, outputs: Sequence[Any], samples: int) -> bool:
        """Whether the outputs for a batch of `samples` have the shapes that the file declares for them."""
        firsts = [self._shapes[name][0] for name in self._graph.inputs if self._shapes.get(name)]
        batch = {first: samples for first in firsts[:1] if isinstance(first, str) and first != "?"}
        for name, output in zip(self._graph.outputs, outputs, strict=True):
            if isinstance(output, Tensor) and len(shape := self._shapes.get(name, ())) == output.ndim:
                wanted = [batch.get(size, size) if isinstance(size, str) else size for size in shape]
                if any(isinstance(want, int) and want != have for want, have in zip(wanted, output.shape, strict=True)):
                    return False
        return True

    def output(self, interp: Interpreter, name: str) -> Any:
        """Return a value of the graph as plain tensors, with any chunks joined into one batch."""
        return self._output(interp, name, interp.values[name])

    def _output(self, interp: Interpreter, name: str, value: Value) -> Any:
        if isinstance(value, list):
            return [self._output(interp, name, item) for item in value]
        if isinstance(value, Tensor):
            return value.contiguous()
        if not isinstance(value, Stacked):
            return pytree.tree_map_only(Tensor, Tensor.clone, interp.materialize(value))
        shape = value.tensor.shape[1:]
        if shape[:1] != (self.chunk_size,):
            producer = self._graph.producers.get(name, "the graph")
            raise DimensionError(
                f"the file's batch size cannot be changed to {interp.samples}: {producer} gives {name!r} the shape "
                f"{list(shape)}, whose first axis is not the batch; load the model with other outputs"
            )
        return value.tensor.flatten(0, 1)[: interp.samples].contiguous()

    def _require_batch_axis(
        self, stored: Mapping[str, Value], inputs: Mapping[str, Any], batched: Sequence[str], size: int
    ) -> None:
        shapes = (
            (name, tuple(map(int, x.shape[name in batched :]))) for name in inputs for x in tensors_in(inputs[name])
        )
        if (key := (size, *batched, *shapes)) in self._proven:
            return
        if reason := find_dependence(self._graph, stored, inputs, batched, size):
            raise NotABatch(
                f"the file fixes the first axis of {batched[0]!r} at {size}, and it does not look like a batch: "
                f"{reason}. So it cannot take {len(inputs[batched[0]])} there. If that axis does hold independent "
                "samples, load the file with lift=True; for `treadle train`, export it with a symbolic batch size"
            )
        self._proven.add(key)

    def _fixed_batch_size(self, name: str) -> int | None:
        first = self._shapes[name][0]
        return first if isinstance(first, int) else 1 if self.fixed_at_one else None

    def by_name(self, positional: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any]:
        """Return the inputs by name. Those that no output depends on are optional, and are dropped."""
        names = self._graph.inputs
        if len(positional) > len(names):
            raise InputError(f"the model takes {len(names)} inputs ({', '.join(names)}), but got {len(positional)}")
        inputs = dict(zip(names, positional, strict=False))
        for name in named:
            if name in inputs:
                raise InputError(f"the input {name!r} is given twice")
            if name not in names:
                raise InputError(f"the model has no input {name!r}{did_you_mean(name, names) or f'; it has {names}'}")
        inputs |= named
        if missing := [name for name in names if name in self._needed and name not in inputs]:
            raise InputError(f"the model needs the input {', '.join(map(repr, missing))} too")
        return {name: x for name, x in inputs.items() if name in self._needed}

    def _checked(self, name: str, x: Any, interp: Interpreter) -> Any:
        if isinstance(x, (np.ndarray, np.generic)):
            x = from_numpy(np.asarray(x)).to(interp.device)
        if name not in self._dtypes:
            return x
        dtype, shape = interp.materialize(self._dtypes[name]), self._shapes.get(name)
        if not isinstance(x, Tensor) or x.is_floating_point() != dtype.is_floating_point:
            found = x.dtype if isinstance(x, Tensor) else f"a {type(x).__name__}"
            raise InputError(f"the input {name!r} must be a tensor of {dtype}, but is {found}")
        if shape is not None:
            sizes = zip(shape[1:], x.shape[1:], strict=False)
            if len(shape) != x.ndim or any(isinstance(want, int) and want != have for want, have in sizes):
                raise DimensionError(self._shape_error(name, x))
        return x.to(dtype)

    def _shape_error(self, name: str, x: Tensor) -> str:
        declared = ", ".join(map(str, self._shapes[name]))
        return f"the input {name!r} has the shape {list(x.shape)}, but the file declares [{declared}]"
