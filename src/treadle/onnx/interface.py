"""Checks a call's inputs against the file's declarations, and decides when the batch size is lifted."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treadle.engine.core import pytree
from treadle.errors import DimensionError, InputError, nearest
from treadle.onnx.graph import Graph
from treadle.onnx.run import Run
from treadle.onnx.tensors import dtype_of, from_numpy
from treadle.onnx.values import Stacked, Value

log = logging.getLogger("treadle")
_Shape = list[int | str]


class Interface:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._needed = {*graph.outputs, *(name for node in graph.nodes for name in node.reads)}
        self._dtypes: dict[str, torch.dtype] = {}
        self._shapes: dict[str, _Shape] = {}
        for name, value in graph.declared.items():
            declared = value.type.tensor_type
            if declared.elem_type and name in self._needed and name in graph.inputs:
                self._dtypes[name] = dtype_of(declared.elem_type)
            if declared.HasField("shape"):
                self._shapes[name] = [
                    d.dim_value if d.dim_value > 0 else d.dim_param or "?" for d in declared.shape.dim
                ]
        self.size = 1
        """The fixed batch size that is being lifted."""
        self.really_one = False
        """Whether a batch size that the file calls symbolic has turned out to be fixed at 1."""

    def feed(self, run: Run, positional: Sequence[Any], named: Mapping[str, Any]) -> int:
        """Put the inputs into `run`, and return the number of samples, as far as the declarations tell."""
        inputs = {name: self._checked(name, x, run) for name, x in self._by_name(positional, named).items()}
        run.values.update(inputs)
        firsts = {name: len(x) for name, x in inputs.items() if isinstance(x, Tensor) and self._shapes.get(name)}
        other = [name for name, length in firsts.items() if self._batch(name) not in (None, length)]
        if not other:
            return next((length for name, length in firsts.items() if self._batch(name) is None), 0)
        samples, size = firsts[other[0]], self._batch(other[0]) or 1
        for name in other:
            if not samples or (firsts[name], self._batch(name)) != (samples, size):
                raise DimensionError(self._misfit(name, inputs[name]) + f", while {other[0]!r} has {samples} samples")
        if size != self.size:
            # Unlike a 1, such a size may be the length of a sequence.
            log.warning(
                "the file fixes the first axis of %r at %d, so it runs in independent parts of that size",
                other[0],
                size,
            )
        self.size, run.samples, run.stacks = size, samples, -(-samples // size)
        for name, length in firsts.items():
            if length == samples and self._batch(name) in (None, size):
                x = inputs[name]
                # Copies of the last sample fill the last part, and `take` drops them.
                x = torch.cat([x, x[-1:].expand(-samples % size, *x.shape[1:])]) if samples % size else x
                run.values[name] = Stacked(x.unflatten(0, (run.stacks, size)))
        return samples

    def take(self, run: Run, name: str) -> Any:
        """Return a value of the graph as the caller is to see it."""
        value = run.values[name]
        if isinstance(value, list):
            return [self._tensor(run, name, item) for item in value]
        return self._tensor(run, name, value)

    def _tensor(self, run: Run, name: str, value: Value) -> Any:
        if isinstance(value, Tensor):
            return value.contiguous()
        if not isinstance(value, Stacked):
            return pytree.tree_map_only(Tensor, Tensor.clone, run.operand(value))
        shape = value.tensor.shape[1:]
        if shape[:1] != (self.size,):
            maker = self._graph.makers.get(name, "the graph")
            raise DimensionError(
                f"the file's batch size cannot be changed to {run.samples}: {maker} gives {name!r} the shape "
                f"{list(shape)}, whose first axis is not the batch; load the model with other outputs"
            )
        return value.tensor.flatten(0, 1)[: run.samples].contiguous()

    def _batch(self, name: str) -> int | None:
        first = self._shapes[name][0]
        return first if isinstance(first, int) else 1 if self.really_one else None

    def _by_name(self, positional: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any]:
        """An input that the outputs do not need may be left out."""
        names = self._graph.inputs
        if len(positional) > len(names):
            raise InputError(f"the model takes {len(names)} inputs ({', '.join(names)}), but got {len(positional)}")
        inputs = dict(zip(names, positional, strict=False))
        for name in named:
            if name in inputs:
                raise InputError(f"the input {name!r} is given twice")
            if name not in names:
                raise InputError(f"the model has no input {name!r}{nearest(name, names) or f'; it has {names}'}")
        inputs |= named
        if missing := [name for name in names if name in self._needed and name not in inputs]:
            raise InputError(f"the model needs the input {', '.join(map(repr, missing))} too")
        return {name: x for name, x in inputs.items() if name in self._needed}

    def _checked(self, name: str, x: Any, run: Run) -> Any:
        if isinstance(x, (np.ndarray, np.generic)):
            x = from_numpy(np.asarray(x)).to(run.device)
        if name not in self._dtypes:
            return x
        dtype, shape = run.operand(self._dtypes[name]), self._shapes.get(name)
        if not isinstance(x, Tensor) or x.is_floating_point() != dtype.is_floating_point:
            found = x.dtype if isinstance(x, Tensor) else f"a {type(x).__name__}"
            raise InputError(f"the input {name!r} must be a tensor of {dtype}, but is {found}")
        if shape is not None:
            sizes = zip(shape[1:], x.shape[1:], strict=False)
            if len(shape) != x.ndim or any(isinstance(want, int) and want != have for want, have in sizes):
                raise DimensionError(self._misfit(name, x))
        return x.to(dtype)

    def _misfit(self, name: str, x: Tensor) -> str:
        declared = ", ".join(map(str, self._shapes[name]))
        return f"the input {name!r} has the shape {list(x.shape)}, but the file declares [{declared}]"
