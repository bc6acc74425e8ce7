"""Checks a call's inputs against the file's declarations, and decides when the batch size is lifted."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from treadle.errors import DimensionError, InputError, nearest
from treadle.onnx.graph import Graph
from treadle.onnx.run import Run
from treadle.onnx.tensors import dtype_of, from_numpy
from treadle.onnx.values import Stacked, Value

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
        self.really_one = False
        """Whether a batch size that the file calls symbolic has turned out to be fixed at 1."""

    def feed(self, run: Run, positional: Sequence[Any], named: Mapping[str, Any]) -> None:
        inputs = {name: self._checked(name, x, run) for name, x in self._by_name(positional, named).items()}
        run.values.update(inputs)
        firsts = {name: len(x) for name, x in inputs.items() if isinstance(x, Tensor) and self._shapes.get(name)}
        other = [name for name, length in firsts.items() if self._batch(name) not in (None, length)]
        if not other:
            return
        samples, fixed = firsts[other[0]], self._batch(other[0]) or 1
        run.samples = samples
        for name in other:
            if (firsts[name], self._batch(name)) != (samples, fixed):
                raise DimensionError(self._misfit(name, inputs[name]) + f", while {other[0]!r} has {samples} samples")
        if samples and samples % fixed == 0:
            run.stacks = samples // fixed
            for name, length in firsts.items():
                if length == samples and self._batch(name) in (None, fixed):
                    run.values[name] = Stacked(inputs[name].unflatten(0, (run.stacks, fixed)))

    def take(self, run: Run, name: str) -> Any:
        """Return a value of the graph as the caller is to see it."""
        value = run.values[name]
        if isinstance(value, list):
            return [self._tensor(run, name, item) for item in value]
        return self._tensor(run, name, value)

    def _tensor(self, run: Run, name: str, value: Value) -> Any:
        if isinstance(value, Stacked):
            shape = value.tensor.shape[1:]
            if shape and shape[0] * len(value.tensor) == run.samples:
                return value.tensor.flatten(0, 1).contiguous()
        elif not isinstance(value, Tensor):
            return pytree.tree_map_only(Tensor, Tensor.clone, run.operand(value))
        elif run.samples is None or run.stacks or value.shape[:1] == (run.samples,):
            return value.contiguous()
        else:
            shape = value.shape
        maker = self._graph.makers.get(name, "the graph")
        raise DimensionError(
            f"the file's batch size cannot be changed to {run.samples}: {maker} gives "
            f"{name!r} the shape {list(shape)}, whose first axis is not the batch; load the model with other outputs"
        )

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
