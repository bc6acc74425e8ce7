"""Runs a graph's nodes. Autograd, and any trace, see the torch operations that they make."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from treadle.engine.core import pytree
from treadle.errors import InputError
from treadle.onnx import lifting
from treadle.onnx.graph import Graph, Node
from treadle.onnx.registry import Declined
from treadle.onnx.values import Known, Stacked, Value, form_of, is_known, on_host

_HOST = torch.device("cpu")
_UNSIGNED = {torch.uint16, torch.uint32}


class NodeError(InputError):
    """A node cannot take the values that it was given."""


@dataclass
class Run:
    """One pass through a graph."""

    values: dict[str, Value]
    device: torch.device
    floats: Mapping[torch.dtype, torch.dtype] = field(default_factory=dict)
    """What the file's float types stand for, after `module.double()` and its like."""
    training: bool | None = None
    """None leaves each node in the mode that the file gives it."""
    frozen: Collection[str] = ()
    """State that is to stay as it is. The nodes that would move it run in inference mode."""
    samples: int | None = None
    stacks: int | None = None
    """If the file's batch size is being lifted, the caller's, and the length of `Stacked` values."""
    observe: Callable[[Node, "Run"], None] | None = None
    """Called after each node, with its outputs in `values`."""

    def __init_subclass__(cls) -> None:
        _open_to_pipelines(cls)

    def call(self, graph: Graph, inputs: Sequence[Value]) -> list[Value]:
        self.values.update(zip(graph.inputs, inputs, strict=True))
        self.advance(graph, graph.nodes)
        return [self.values[name] for name in graph.outputs]

    def advance(self, graph: Graph, nodes: Sequence[Node]) -> None:
        """Run some of a graph's nodes."""
        values = self.values
        for node in nodes:
            inputs = [values[name] if name else None for name in node.inputs]
            try:
                results = self.evaluate(node, inputs)
            except (NodeError, torch.OutOfMemoryError):
                raise
            except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
                raise self._explained(node, inputs, error) from error
            values.update(zip(node.outputs, results, strict=False))
            for position, name in node.updates.items():
                if self.mode(node):
                    values[name] = results[position]
            if self.observe:
                self.observe(node, self)
            for name in graph.finished[node]:
                del values[name]

    def apply(self, function: Callable[..., Any], *inputs: Any) -> Any:
        """Call a function of tensors on values, for an operator that steers."""
        if all(map(is_known, inputs)):
            return _fold(function, inputs)
        return self._compute(function, inputs)

    def operand(self, value: Any) -> Any:
        """Return a known value as a tensor on the device, and a type as the one that it stands for."""
        if isinstance(value, Known):
            return value.on(self.device, self.floats.get(value.tensor.dtype, value.tensor.dtype))
        if isinstance(value, list):
            return list(map(self.operand, value))
        return self.floats.get(value, value) if isinstance(value, torch.dtype) else value

    def evaluate(self, node: Node, inputs: list[Value]) -> tuple[Any, ...]:
        try:
            return self._operate(node, inputs)
        except Declined:
            return self._expand(node, inputs)
        except NotImplementedError:
            types = [form_of(x)[1] if isinstance(x, (Tensor, Known, Stacked)) else None for x in inputs]
            if node.subgraphs or _UNSIGNED.isdisjoint(types):
                raise
            return self._operate_signed(node, inputs, types)

    def _operate_signed(self, node: Node, inputs: list[Value], types: list[Any]) -> tuple[Any, ...]:
        """torch has few kernels for uint16 and uint32, so int64 stands in for them."""
        unsigned = next(dtype for dtype in types if dtype in _UNSIGNED)
        wide = [self.apply(Tensor.long, x) if dtype in _UNSIGNED else x for x, dtype in zip(inputs, types, strict=True)]
        first, *others = self._operate(node, wide)
        counts = node.op_type in ("ArgMax", "ArgMin", "NonZero") or torch.int64 is types[0]
        return first if counts or form_of(first)[1] != torch.int64 else self.apply(
            lambda x: x.to(unsigned), first
        ), *others

    def _operate(self, node: Node, inputs: list[Value]) -> tuple[Any, ...]:
        operator = node.operator
        if operator is None:
            raise Declined
        foldable = not operator.random and "run" not in operator.supplied and all(map(is_known, inputs))
        # Shapes seldom change, and then each known value is the very object that it was in the last pass.
        if foldable and node.folded and node.folded[0] == (inputs, self.training):
            return node.folded[1]

        arguments = list(inputs)
        for position, read in operator.readers.items():
            if position < len(inputs) and inputs[position] is not None:
                arguments[position] = read(inputs[position])
        supplied = {"device": _HOST if foldable else self.device, "outputs": len(node.outputs), "run": self}
        keywords = {name: supplied.get(name, self.mode(node)) for name in operator.supplied}
        if "run" in keywords:
            return _several(operator.function(*arguments, **node.attributes, **keywords))
        keywords |= {key: (_tensors if foldable else self.operand)(value) for key, value in node.attributes.items()}

        def function(*operands: Any) -> tuple[Any, ...]:
            return _several(operator.function(*operands, **keywords))

        if not foldable:
            return self._compute(function, arguments, node)
        results = _fold(function, arguments)
        node.folded = (inputs, self.training), results
        return results

    def _compute(self, function: Callable[..., Any], inputs: Sequence[Any], node: Node | None = None) -> Any:
        operands = list(map(self.operand, inputs))
        return function(*operands) if self.stacks is None else lifting.apply(function, operands, self.stacks, node)

    def _expand(self, node: Node, inputs: list[Value]) -> tuple[Any, ...]:
        assert node.expand is not None
        graph, constants = node.expand(inputs)
        results = iter(replace(self, values=dict(constants), observe=None).call(graph, inputs))
        return tuple(next(results) if name else None for name in node.outputs)

    def mode(self, node: Node) -> bool | None:
        return self.training and not any(name in self.frozen for name in node.inputs)

    def _explained(self, node: Node, inputs: list[Value], error: Exception) -> NodeError:
        shapes = [str(list(form_of(x)[0])) for x in inputs if isinstance(x, (Tensor, Known, Stacked))]
        cause = str(error).strip().partition("\n")[0]
        if not isinstance(error, InputError) and type(error) not in (RuntimeError, ValueError):
            cause = f"{type(error).__name__}: {cause}"
        lifted = "; it ran on several batches of the size that the file fixes" if self.stacks else ""
        return NodeError(f"{node} failed on inputs of shape {', '.join(shapes) or 'none'}: {cause}{lifted}")


def _several(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


def _fold(function: Callable[..., Any], inputs: Sequence[Any]) -> Any:
    with on_host():
        return pytree.tree_map_only(Tensor, Known, function(*map(_tensors, inputs)))


def _tensors(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_tensors, value))
    return value.tensor if isinstance(value, Known) else value


def _open_to_pipelines(kind: type[Run]) -> None:
    """A run is what one stage hands to the next, so the engine has to find its tensors."""

    def flatten(run: Run) -> tuple[list[Any], Any]:
        leaves, structure = pytree.tree_flatten(run.values)
        context = replace(run, values={}, observe=None), structure, [isinstance(x, Stacked) for x in leaves]
        return [x.tensor if isinstance(x, Stacked) else x for x in leaves], context

    def unflatten(leaves: Any, context: Any) -> Run:
        run, structure, stacked = context
        values = (Stacked(x) if wrapped else x for x, wrapped in zip(leaves, stacked, strict=True))
        return replace(run, values=structure.unflatten(values))

    pytree.register_pytree_node(kind, flatten, unflatten)


_open_to_pipelines(Run)
