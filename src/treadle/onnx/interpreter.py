"""Runs a graph node by node as torch operations, which autograd and tracing then record as usual."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from treadle.engine.core import pytree
from treadle.errors import InputError
from treadle.onnx import lifting
from treadle.onnx.graph import Graph, Node
from treadle.onnx.registry import UseExpansion
from treadle.onnx.values import Stacked, Static, Value, is_static, outside_trace, shape_and_dtype

_CPU = torch.device("cpu")
_UNSIGNED = {torch.uint16, torch.uint32}


class NodeError(InputError):
    """A node failed on its inputs."""


@dataclass
class Interpreter:
    """The state of one pass through a graph."""

    values: dict[str, Value]
    device: torch.device
    dtype_map: Mapping[torch.dtype, torch.dtype] = field(default_factory=dict)
    """The dtype to use for each of the file's float dtypes, after `module.double()` or the like."""
    training: bool | None = None
    """None leaves each node in the mode that the file gives it."""
    frozen: Collection[str] = ()
    """Frozen statistics. The batch norms that read them run in eval mode."""
    samples: int | None = None
    chunks: int | None = None
    """Set while a batch runs in chunks (see lifting.py): `samples` is its size, and `chunks` the number of chunks."""
    node_hook: Callable[[Node, "Interpreter"], None] | None = None
    """Called after each node, with its outputs in `values`."""

    def __init_subclass__(cls) -> None:
        _register_pytree(cls)

    def call(self, graph: Graph, inputs: Sequence[Value]) -> list[Value]:
        self.values.update(zip(graph.inputs, inputs, strict=True))
        self.run_nodes(graph, graph.nodes)
        return [self.values[name] for name in graph.outputs]

    def run_nodes(self, graph: Graph, nodes: Sequence[Node]) -> None:
        values = self.values
        for node in nodes:
            inputs = [values[name] if name else None for name in node.inputs]
            try:
                results = self.evaluate(node, inputs)
            except (NodeError, torch.OutOfMemoryError):
                raise
            except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
                raise self._node_error(node, inputs, error) from error
            values.update(zip(node.outputs, results, strict=False))
            for position, name in node.state_updates.items():
                if self.is_training(node):
                    values[name] = results[position]
            if self.node_hook:
                self.node_hook(node, self)
            for name in graph.dead_after[node]:
                del values[name]

    def apply(self, function: Callable[..., Any], *inputs: Any) -> Any:
        """Call a tensor function on `Value`s, folding constants and mapping over chunks. Used by `interp` operators."""
        if all(map(is_static, inputs)):
            return _fold(function, inputs)
        return self._compute(function, inputs)

    def materialize(self, value: Any) -> Any:
        """Turn a `Static` value into a tensor on the device, and map a dtype through `dtype_map`."""
        if isinstance(value, Static):
            return value.on(self.device, self.dtype_map.get(value.tensor.dtype, value.tensor.dtype))
        if isinstance(value, list):
            return list(map(self.materialize, value))
        return self.dtype_map.get(value, value) if isinstance(value, torch.dtype) else value

    def evaluate(self, node: Node, inputs: list[Value]) -> tuple[Any, ...]:
        try:
            return self._call_operator(node, inputs)
        except UseExpansion:
            return self._expand(node, inputs)
        except NotImplementedError:
            types = [shape_and_dtype(x)[1] if isinstance(x, (Tensor, Static, Stacked)) else None for x in inputs]
            if node.subgraphs or _UNSIGNED.isdisjoint(types):
                raise
            return self._call_as_int64(node, inputs, types)

    def _call_as_int64(self, node: Node, inputs: list[Value], types: list[Any]) -> tuple[Any, ...]:
        """torch has few kernels for uint16 and uint32, so compute in int64 and cast back."""
        unsigned = next(dtype for dtype in types if dtype in _UNSIGNED)
        signed = [
            self.apply(Tensor.long, x) if dtype in _UNSIGNED else x for x, dtype in zip(inputs, types, strict=True)
        ]
        first, *others = self._call_operator(node, signed)
        keeps_int64 = node.op_type in ("ArgMax", "ArgMin", "NonZero") or torch.int64 is types[0]
        if not keeps_int64 and shape_and_dtype(first)[1] == torch.int64:
            first = self.apply(lambda x: x.to(unsigned), first)
        return first, *others

    def _call_operator(self, node: Node, inputs: list[Value]) -> tuple[Any, ...]:
        operator = node.operator
        if operator is None:
            raise UseExpansion
        foldable = not operator.random and "interp" not in operator.injected and all(map(is_static, inputs))
        # Reuse the last results if the inputs are the same objects, as `Static` inputs are until a shape changes.
        if foldable and node.folded and node.folded[0] == (inputs, self.training):
            return node.folded[1]

        arguments = list(inputs)
        for position, convert in operator.converters.items():
            if position < len(inputs) and inputs[position] is not None:
                arguments[position] = convert(inputs[position])
        injected = {"device": _CPU if foldable else self.device, "outputs": len(node.outputs), "interp": self}
        keywords = {name: injected.get(name, self.is_training(node)) for name in operator.injected}
        if "interp" in keywords:
            return _as_tuple(operator.function(*arguments, **node.attributes, **keywords))
        keywords |= {key: (_tensors if foldable else self.materialize)(value) for key, value in node.attributes.items()}

        def function(*operands: Any) -> tuple[Any, ...]:
            return _as_tuple(operator.function(*operands, **keywords))

        if not foldable:
            return self._compute(function, arguments, node)
        results = _fold(function, arguments)
        node.folded = (inputs, self.training), results
        return results

    def _compute(self, function: Callable[..., Any], inputs: Sequence[Any], node: Node | None = None) -> Any:
        operands = list(map(self.materialize, inputs))
        return function(*operands) if self.chunks is None else lifting.apply(function, operands, self.chunks, node)

    def _expand(self, node: Node, inputs: list[Value]) -> tuple[Any, ...]:
        assert node.expand is not None
        graph, constants = node.expand(inputs)
        results = iter(replace(self, values=dict(constants), node_hook=None).call(graph, inputs))
        return tuple(next(results) if name else None for name in node.outputs)

    def is_training(self, node: Node) -> bool | None:
        return self.training and not any(name in self.frozen for name in node.inputs)

    def _node_error(self, node: Node, inputs: list[Value], error: Exception) -> NodeError:
        shapes = [str(list(shape_and_dtype(x)[0])) for x in inputs if isinstance(x, (Tensor, Static, Stacked))]
        cause = str(error).strip().partition("\n")[0]
        if not isinstance(error, InputError) and type(error) not in (RuntimeError, ValueError):
            cause = f"{type(error).__name__}: {cause}"
        lifted = "; it ran on several batches of the size that the file fixes" if self.chunks else ""
        return NodeError(f"{node} failed on inputs of shape {', '.join(shapes) or 'none'}: {cause}{lifted}")


def _as_tuple(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


def _fold(function: Callable[..., Any], inputs: Sequence[Any]) -> Any:
    with outside_trace():
        return pytree.tree_map_only(Tensor, Static, function(*map(_tensors, inputs)))


def _tensors(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_tensors, value))
    return value.tensor if isinstance(value, Static) else value


def _register_pytree(kind: type[Interpreter]) -> None:
    """Register `kind` as a pytree, so that the engine finds the tensors of an `Interpreter` passed between stages."""

    def flatten(interp: Interpreter) -> tuple[list[Any], Any]:
        leaves, structure = pytree.tree_flatten(interp.values)
        context = replace(interp, values={}, node_hook=None), structure, [isinstance(x, Stacked) for x in leaves]
        return [x.tensor if isinstance(x, Stacked) else x for x in leaves], context

    def unflatten(leaves: Any, context: Any) -> Interpreter:
        interp, structure, stacked = context
        values = (Stacked(x) if wrapped else x for x, wrapped in zip(leaves, stacked, strict=True))
        return replace(interp, values=structure.unflatten(values))

    pytree.register_pytree_node(kind, flatten, unflatten)


_register_pytree(Interpreter)
