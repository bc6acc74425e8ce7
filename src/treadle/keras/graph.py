"""A Keras model as a flat list of layer calls. This is the one file that reads Keras's graph internals."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import keras
from keras import tree
from keras.src.models.functional import Functional


@dataclass(frozen=True)
class Ref:
    """Stands for a tensor that is an input of the graph or an output of one of its calls."""

    index: int


class Site(NamedTuple):
    """One use of an operation in a model."""

    node: Any
    number: int
    """Tells apart the uses of a shared layer, in the order that they were written."""

    @property
    def operation(self) -> Any:
        return self.node.operation

    @property
    def sources(self) -> list[Any]:
        """The operations that make its inputs."""
        return [parent.operation for parent in self.node.parent_nodes]


@dataclass(frozen=True)
class Call:
    path: tuple[Site, ...]
    """The nested models that the call is in, from the outside in, and then the call itself."""
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: list[Ref]

    @property
    def operation(self) -> Any:
        """A layer, or a `keras.ops` operation that was applied to symbolic tensors."""
        return self.path[-1].operation

    @property
    def inputs(self) -> list[Ref]:
        return refs_in((self.args, self.kwargs))


def refs_in(nest: Any) -> list[Ref]:
    return [leaf for leaf in tree.flatten(nest) if isinstance(leaf, Ref)]


def fill(nest: Any, values: Mapping[Ref, Any]) -> Any:
    if isinstance(nest, Ref):
        return values[nest]
    return tree.map_structure(lambda leaf: values[leaf] if isinstance(leaf, Ref) else leaf, nest)


def functional_of(model: Any) -> Functional | None:
    """Return the graph of a functional or Sequential model, unless a `call` of its own stands in front."""
    if isinstance(model, keras.Sequential) and type(model).call is keras.Sequential.call:
        return model._functional
    return model if isinstance(model, Functional) and type(model).call is Functional.call else None


class Graph:
    """The calls of a functional model in Keras's own order, with nested models opened up."""

    def __init__(self, model: Functional) -> None:
        self._model = model
        self._count = 0
        self.inputs = self._new_refs(len(model.inputs))
        self.calls: list[Call] = []
        outputs = tree.pack_sequence_as(model._outputs_struct, self._add(model, self.inputs, {}, ()))
        self.outputs = outputs[0] if isinstance(outputs, (list, tuple)) and len(outputs) == 1 else outputs

    def feed(self, inputs: Any) -> dict[Ref, Any]:
        """Match the data with the model's inputs, and convert it, as Keras does."""
        return dict(zip(self.inputs, self._model._standardize_inputs(inputs), strict=True))

    def _add(
        self, model: Functional, inputs: list[Ref], inherited: dict[str, Any], path: tuple[Site, ...]
    ) -> list[Ref]:
        refs = {id(tensor): ref for tensor, ref in zip(model.inputs, inputs, strict=True)}
        for site in _sites(model):
            args, kwargs = site.node.arguments.fill_in(refs)
            call = Call((*path, site), tuple(args), dict(kwargs), [])
            if isinstance(call.operation, keras.Layer) and call.kwargs.get("training") is None:
                call.kwargs.pop("training", None)
                call.kwargs.update(inherited)
            refs |= zip(map(id, site.node.outputs), self._add_call(call, len(site.node.outputs)), strict=True)
        return [refs[id(tensor)] for tensor in model.outputs]

    def _add_call(self, call: Call, outputs: int) -> list[Ref]:
        inner = functional_of(call.operation)
        if inner is not None and call.operation.activity_regularizer is None and _feeds_plainly(call, inner):
            return self._add(inner, call.inputs, call.kwargs, call.path)
        self.calls.append(replace(call, outputs=self._new_refs(outputs)))
        return self.calls[-1].outputs

    def _new_refs(self, count: int) -> list[Ref]:
        self._count += count
        return [Ref(index) for index in range(self._count - count, self._count)]


def _sites(model: Functional) -> Iterator[Site]:
    """Yield a model's own calls by decreasing depth, which is the longest path to an output."""
    by_depth = model._nodes_by_depth
    nodes = [node for depth in sorted(by_depth, reverse=True) for node in by_depth[depth] if not node.is_input]
    uses = defaultdict(set)
    for node in nodes:
        uses[node.operation].add(node)
    numbers = {
        node: number
        for operation, own in uses.items()
        for number, node in enumerate(node for node in operation._inbound_nodes if node in own)
    }
    return (Site(node, numbers[node]) for node in nodes)


def _feeds_plainly(call: Call, inner: Functional) -> bool:
    """Whether a nested model takes its inputs as they are: in order, with no mask, cast or reshaping."""
    if len(call.args) != 1 or isinstance(call.args[0], dict) or call.kwargs.keys() - {"training"}:
        return False
    forms = [(len(tensor.shape), tensor.dtype) for tensor in inner.inputs]
    return len(call.inputs) == len(forms) and all(
        [(len(tensor.shape), tensor.dtype) for tensor in node.input_tensors] == forms
        for node in call.operation._inbound_nodes
        if node.input_tensors
    )


def maker_of(tensor: keras.KerasTensor) -> tuple[Any, list[keras.KerasTensor]]:
    """Return the operation that made a symbolic tensor, and the tensors that it was given."""
    operation, number, _ = tensor._keras_history
    return operation, list(operation._inbound_nodes[number].input_tensors)
