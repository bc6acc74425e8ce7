"""Flattens a functional Keras model into a list of layer calls. Uses of Keras's graph internals belong here."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import keras
from keras import tree
from keras.src.models.functional import Functional


@dataclass(frozen=True)
class TensorRef:
    """Identifies a tensor in the graph: a model input or the output of a call."""

    index: int


class CallSite(NamedTuple):
    """A Keras `Node`: one place in a model where a layer or operation is called."""

    node: Any
    node_index: int
    """Distinguishes the calls of a shared layer within one model, in the order that they were made."""

    @property
    def operation(self) -> Any:
        return self.node.operation

    @property
    def producers(self) -> list[Any]:
        """The operations that produce this call's inputs."""
        return [parent.operation for parent in self.node.parent_nodes]


@dataclass(frozen=True)
class Call:
    path: tuple[CallSite, ...]
    """The calls of the enclosing nested models, outermost first, followed by this call."""
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: list[TensorRef]

    @property
    def operation(self) -> Any:
        """A layer, or a `keras.ops` operation that was applied to symbolic tensors."""
        return self.path[-1].operation

    @property
    def inputs(self) -> list[TensorRef]:
        return refs_in((self.args, self.kwargs))


def refs_in(pytree: Any) -> list[TensorRef]:
    return [leaf for leaf in tree.flatten(pytree) if isinstance(leaf, TensorRef)]


def resolve_refs(pytree: Any, values: Mapping[TensorRef, Any]) -> Any:
    if isinstance(pytree, TensorRef):
        return values[pytree]
    return tree.map_structure(lambda leaf: values[leaf] if isinstance(leaf, TensorRef) else leaf, pytree)


def functional_of(model: Any) -> Functional | None:
    """Return the `Functional` behind a functional or Sequential model. None if it has none or overrides `call`."""
    if isinstance(model, keras.Sequential) and type(model).call is keras.Sequential.call:
        return model._functional
    return model if isinstance(model, Functional) and type(model).call is Functional.call else None


class Graph:
    """The calls of a functional model in Keras's own order, with nested models inlined."""

    def __init__(self, model: Functional) -> None:
        self._model = model
        self._count = 0
        self.inputs = self._new_refs(len(model.inputs))
        self.calls: list[Call] = []
        outputs = tree.pack_sequence_as(model._outputs_struct, self._add_model(model, self.inputs, {}, ()))
        self.outputs = outputs[0] if isinstance(outputs, (list, tuple)) and len(outputs) == 1 else outputs

    def bind_inputs(self, inputs: Any) -> dict[TensorRef, Any]:
        """Map each graph input to its tensor in `inputs`, standardized as Keras does."""
        return dict(zip(self.inputs, self._model._standardize_inputs(inputs), strict=True))

    def _add_model(
        self, model: Functional, inputs: list[TensorRef], outer_kwargs: dict[str, Any], path: tuple[CallSite, ...]
    ) -> list[TensorRef]:
        refs = {id(tensor): ref for tensor, ref in zip(model.inputs, inputs, strict=True)}
        for site in _call_sites(model):
            args, kwargs = site.node.arguments.fill_in(refs)
            call = Call((*path, site), tuple(args), dict(kwargs), [])
            if isinstance(call.operation, keras.Layer) and call.kwargs.get("training") is None:
                call.kwargs.pop("training", None)
                call.kwargs.update(outer_kwargs)
            refs |= zip(map(id, site.node.outputs), self._add_call(call, len(site.node.outputs)), strict=True)
        return [refs[id(tensor)] for tensor in model.outputs]

    def _add_call(self, call: Call, outputs: int) -> list[TensorRef]:
        inner = functional_of(call.operation)
        if inner is not None and call.operation.activity_regularizer is None and _can_inline(call, inner):
            return self._add_model(inner, call.inputs, call.kwargs, call.path)
        self.calls.append(replace(call, outputs=self._new_refs(outputs)))
        return self.calls[-1].outputs

    def _new_refs(self, count: int) -> list[TensorRef]:
        self._count += count
        return [TensorRef(index) for index in range(self._count - count, self._count)]


def _call_sites(model: Functional) -> Iterator[CallSite]:
    """Return a model's direct calls in Keras's execution order: by decreasing longest path to an output."""
    by_depth = model._nodes_by_depth
    nodes = [node for depth in sorted(by_depth, reverse=True) for node in by_depth[depth] if not node.is_input]
    in_model, indices = set(nodes), dict[Any, int]()
    for operation in {node.operation for node in nodes}:
        calls = [node for node in operation._inbound_nodes if node in in_model]
        indices |= {node: index for index, node in enumerate(calls)}
    return (CallSite(node, indices[node]) for node in nodes)


def _can_inline(call: Call, inner: Functional) -> bool:
    """Whether a nested model receives its inputs unchanged: in order, with no mask, cast or reshape."""
    if len(call.args) != 1 or isinstance(call.args[0], dict) or call.kwargs.keys() - {"training"}:
        return False
    specs = [(len(tensor.shape), tensor.dtype) for tensor in inner.inputs]
    return len(call.inputs) == len(specs) and all(
        [(len(tensor.shape), tensor.dtype) for tensor in node.input_tensors] == specs
        for node in call.operation._inbound_nodes
        if node.input_tensors
    )


def producer_of(tensor: keras.KerasTensor) -> tuple[Any, list[keras.KerasTensor]]:
    """Return the operation that produced a symbolic tensor, and that operation's input tensors."""
    operation, node_index, _ = tensor._keras_history
    return operation, list(operation._inbound_nodes[node_index].input_tensors)
