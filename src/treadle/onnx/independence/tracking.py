"""Follows the inputs' first axis through a graph, to prove that it is a batch or find the node that shows otherwise.

The graph runs once on placeholders, which gives every shape. The verdict then follows from the operators, the shapes
and the constants. It never depends on the data or the weights, so it is the same before and after training.

An axis of length 1 has no samples to mix, and a Reshape can hide it. There the test is turned round: the axis is a
batch unless it reaches an operator such as LSTM as the sequence.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from treadle.engine.core import pytree, tensors_in
from treadle.onnx.graph import Graph, Node
from treadle.onnx.independence.axis_maps import AxisMap, Call, axis_maps, output_axis
from treadle.onnx.interpreter import Interpreter, NodeError
from treadle.onnx.values import Static, Value, is_static, outside_trace, shape_and_dtype

_SEQUENCE_OPERATORS = {"Attention", "CumProd", "CumSum", "GRU", "LogSoftmax", "LSTM", "RNN", "Softmax"}
_PRODUCTS = {"Einsum", "Gemm", "MatMul"}


class _Place(NamedTuple):
    """Where the samples lie in a tensor: index `i` along `axis` belongs to sample `i // stride % size`.

    The stride is above 1 after a Reshape has merged the batch with a later axis, such as attention heads.
    """

    axis: int
    stride: int = 1


_Places = frozenset[_Place]
"""One place or, for a size of 1, each place that is possible."""


class _Stop(Exception):
    """Ends the run. Its argument is the reason why the axis is not a batch, or None if none was found."""


def find_dependence(
    graph: Graph,
    stored: Mapping[str, Value],
    inputs: Mapping[str, Any],
    batched: Collection[str],
    size: int,
) -> str | None:
    """Return why the first axis of the `batched` inputs may not be a batch, or None if it is one.

    Args:
        stored: The constants, and the weights and statistics. Only the shapes of the last two are read.
        inputs: All inputs. Only their shapes and dtypes are read.
        size: The length of that axis in the graph.
    """
    with outside_trace(), torch.random.fork_rng(devices=[]):
        values = {name: _unequal(x.shape) if isinstance(x, Tensor) else x for name, x in stored.items()}
        # Run in float32, whatever the file's types. CPUs emulate float16 slowly.
        dtypes = dict.fromkeys([torch.float16, torch.bfloat16, torch.float64], torch.float32)
        interp = _Tracker(values, torch.device("cpu"), dtypes, training=False, size=size)
        for name, value in inputs.items():
            values[name] = pytree.tree_map_only(Tensor, _placeholder, value)
            if name in batched:
                values[name] = x = _placeholder(value, size)
                interp.places[x] = frozenset([_Place(0)])
            else:
                interp.fed.update(dict.fromkeys(tensors_in(values[name])))
        try:
            interp.run_nodes(graph, graph.nodes)
        except _Stop as stop:
            return stop.args[0]
        except NodeError as error:
            return f"treadle could not follow it, as {error}" if size > 1 else None
        return _check_outputs(graph, interp, batched) if size > 1 else None


def _check_outputs(graph: Graph, interp: "_Tracker", batched: Collection[str]) -> str | None:
    downstream = set(batched)
    for node in graph.nodes:
        downstream.update(() if downstream.isdisjoint(node.reads) else node.outputs)
    for name in filter(downstream.__contains__, graph.outputs):
        for x in filter(lambda leaf: leaf is not None, pytree.tree_leaves(interp.values[name])):
            if not (places := interp.places_of(x)):
                return f"the output {name!r} follows from its length, and not from the samples"
            if places != {_Place(0)} and len(x) == interp.size:  # Lifting itself refuses any other length.
                return f"the output {name!r} has it on another axis"
    return None


def _placeholder(like: Tensor, length: int | None = None) -> Tensor:
    shape = [int(n) for n in (like.shape if length is None else (length, *like.shape[1:]))]
    return torch.zeros(shape, dtype=torch.float32 if like.is_floating_point() else like.dtype, device="cpu")


def _unequal(shape: Sequence[int]) -> Tensor:
    """Stand in for a weight. Its elements differ, because those that are equal now need not be after training."""
    shape = [int(n) for n in shape]
    return torch.linspace(0.01, 0.1, math.prod(shape), dtype=torch.float32, device="cpu").view(shape)


@dataclass
class _Tracker(Interpreter):
    size: int = 1
    places: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)
    """The `_Places` of each tensor that depends on the samples."""
    fed: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)
    """The tensors that depend on the other inputs, so that their values here mean nothing."""
    running: list[Node] = field(default_factory=list)
    """The current node, after the nodes whose subgraphs it is in."""

    def evaluate(self, node: Node, inputs: list[Value]) -> tuple[Any, ...]:
        operator = node.operator
        if operator and any(operator.is_python_argument(k) and self.places_of(x) for k, x in enumerate(inputs)):
            self._stop(f"{node} takes a size or a condition from the samples")
        if node.op_type == "Scan" and node.opset > 8:
            self._check_scan(node, inputs)
        self.running.append(node)
        results = super().evaluate(node, inputs)
        self.running.pop()
        # Control flow and ONNX's function definitions pass tensors on, or compute them by `evaluate` and `apply`.
        if operator is None or "interp" in operator.injected:
            return results
        operands = pytree.tree_leaves(inputs) if node.op_type == "ConcatFromSequence" else inputs
        if operator.random and node.op_type != "Dropout":  # Random values differ, but have one distribution.
            results = tuple(map(torch.zeros_like, results))
        # An operator may return its input itself, and a view of it can have places of its own.
        results = pytree.tree_map_only(Tensor, Tensor.detach, results)
        if any(map(self.places_of, operands)):
            self._follow(node, operands, results[: len(node.outputs)])
        elif any(x in self.fed for x in tensors_in(operands)):
            self.fed.update(dict.fromkeys(tensors_in(results)))
        return results

    def call(self, graph: Graph, inputs: Sequence[Value]) -> list[Value]:
        results = super().call(graph, inputs)
        if (node := self.running[-1]).op_type == "Loop" and not is_static(results[0]):
            self._stop(f"the number of iterations of {node} depends on the data")  # On zeros it might never end.
        return results

    def apply(self, function: Callable[..., Any], *inputs: Any) -> Any:
        """`function` only stacks, splits or casts, so running it on the samples' numbers shows where they go."""
        results = super().apply(function, *inputs)
        operands = pytree.tree_leaves(inputs)
        if any(x in self.fed for x in tensors_in(operands)):
            self.fed.update(dict.fromkeys(tensors_in(results)))
        if self.size == 1 or not (sources := [place for x in operands for place in self.places_of(x)]):
            return results

        def numbered(x: Tensor | Static) -> Tensor:
            shape, places = shape_and_dtype(x)[0], self.places_of(x)
            return self._sample_numbers(shape, *places) if places else torch.full(shape, -1)

        moved = function(*pytree.tree_map_only((Tensor, Static), numbered, inputs))
        for result, numbers in zip(tensors_in(results), tensors_in(moved), strict=True):
            candidates = (_Place(axis, sources[0].stride) for axis in range(result.ndim))
            whole = (each for each in candidates if result.shape[each.axis] % (each.stride * self.size) == 0)
            found = [each for each in whole if (numbers == self._sample_numbers(result.shape, each)).all()]
            if not found:
                self._stop(f"{self.running[-1]} works along it")
            self.places[result] = frozenset(found[:1])
        return results

    def _follow(self, node: Node, operands: list[Value], results: Sequence[Any]) -> None:
        """Record the places of the results of a node that reads the samples."""
        shape, maps = results[0].shape, []
        if node.op_type in ("Flatten", "Reshape"):
            options = [self._reshaped(operands[0], shape)]
        else:
            maps = axis_maps(Call(node, operands, len(shape)))
            options = [
                self._mapped(x, axes, shape) for x, axes in zip(operands, maps, strict=True) if self.places_of(x)
            ]
        places = frozenset.intersection(*options)
        if self.size == 1 and not places:
            self._check_sequence(node, operands, options)
        elif not places:
            self._stop(f"{node} {'combines different samples' if all(options) else 'works along it'}")
        elif self.size > 1:
            [place] = places
            for position, axes in enumerate(maps):
                x = operands[position]
                if x is not None and not self.places_of(x) and not self._is_shared(x, axes, place):
                    self._stop(f"{node} gives each position along it other values of its input {position}")
        for index, result in enumerate(results):
            moved = [(output_axis(node, index, axis), stride) for axis, stride in places]
            if isinstance(result, Tensor) and node.outputs[index]:
                self.places[result] = frozenset(_Place(axis, stride) for axis, stride in moved if axis is not None)
                if self.size > 1 and not self.places[result] and node.op_type != "BatchNormalization":
                    self._stop(f"the indices from {node} count along it")

    def _mapped(self, x: Value, axes: AxisMap, shape: Sequence[int]) -> _Places:
        before = shape_and_dtype(x)[0]
        kept = (place for place in self.places_of(x) if place.axis in axes)
        return frozenset(_Place(axes[axis], stride) for axis, stride in kept if shape[axes[axis]] == before[axis])

    def _reshaped(self, x: Value, shape: Sequence[int]) -> _Places:
        if shape_and_dtype(x)[0] == tuple(shape):
            return self.places_of(x)
        found = set()
        for place in self.places_of(x):
            flat_stride = place.stride * math.prod(shape_and_dtype(x)[0][place.axis + 1 :])
            for axis, length in enumerate(shape if math.prod(shape) else ()):
                stride, remainder = divmod(flat_stride, math.prod(shape[axis + 1 :]))
                if not remainder and length % (stride * self.size) == 0:
                    found.add(_Place(axis, stride))
        return frozenset({place for place in found if shape[place.axis] == 1} or found)

    def _is_shared(self, x: Value, axes: AxisMap, place: _Place) -> bool:
        """Whether an operand that does not depend on the samples is the same for all of them."""
        axis = next((source for source, target in axes.items() if target == place.axis), None)
        if axis is None or shape_and_dtype(x)[0][axis] == 1:
            return True
        if isinstance(x, Tensor) and x in self.fed:
            return x.stride(axis) == 0
        by_sample = self.materialize(x).movedim(axis, 0).unflatten(0, (-1, self.size, place.stride))
        return bool((by_sample == by_sample[:, :1]).all())

    def _check_sequence(self, node: Node, operands: list[Value], options: list[_Places]) -> None:
        """An axis of length 1 has no place in the node's result. Stop if that is because it is a sequence's."""
        lengths = [shape_and_dtype(x)[0][axis] for x in operands for axis, _ in self.places_of(x)]
        pairs_up = node.op_type in _PRODUCTS and all(options)
        if set(lengths) == {1} and (pairs_up or (node.op_type in _SEQUENCE_OPERATORS and not options[0])):
            raise _Stop(f"{node} {'combines different samples' if pairs_up else 'works along it'}")

    def _check_scan(self, node: Node, inputs: list[Value]) -> None:
        scanned = inputs[-node.attributes["num_scan_inputs"] :]
        for x, axis in zip(scanned, node.attributes.get("scan_input_axes") or [0] * len(scanned), strict=True):
            shape = shape_and_dtype(x)[0]
            if shape[axis] == self.size and self.places_of(x) == {_Place(axis % len(shape))}:
                raise _Stop(f"{node} works along it")

    def places_of(self, x: Value) -> _Places:
        return self.places.get(x, frozenset()) if isinstance(x, Tensor) else frozenset()

    def _sample_numbers(self, shape: Sequence[int], place: _Place) -> Tensor:
        numbers = torch.arange(shape[place.axis]) // place.stride % self.size
        return numbers.view(-1, *[1] * (len(shape) - place.axis - 1)).expand(tuple(shape))

    def _stop(self, reason: str) -> None:
        """End a run that cannot prove independence. That counts against the axis only if it has several samples."""
        raise _Stop(reason if self.size > 1 else None)
