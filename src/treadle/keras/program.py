"""A Keras model as an engine program."""

import re
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

import keras
import torch
from keras import tree
from keras.src.random.seed_generator import global_seed_generator
from torch import Tensor

from treadle.engine.program import Frame, PooledNorm, Program, Tensors
from treadle.engine.watch import Watched
from treadle.errors import InputError
from treadle.keras import layers
from treadle.keras.context import POOLED, Context
from treadle.keras.graph import Call, Graph, Ref, fill, functional_of, refs_in

_BASE_ATTRIBUTES = {*vars(keras.Model(name="blank")), "_torch_params"}


def lower(model: keras.Model, *, logits: bool = False) -> Program:
    """Return a built Keras model as a program that `treadle.Trainer` takes in place of a torch module.

    The program shares the model's weights, so `model.parameters()` is what the optimizer takes, and the
    model is current after every update. Regularizers and `add_loss` terms join the loss.

    Args:
        model: A Sequential, functional or subclassed model.
        logits: Leave out the softmax that ends each output, for a loss that takes logits.
    """
    return KerasProgram(model, logits)


class _Instruction(NamedTuple):
    call: Call
    lowering: Callable[[Any, Any, Context], Tensor] | None
    logits: bool
    finished: list[Ref]


class KerasProgram(Program):
    """Walks the model's graph. Each layer's output is a named tensor."""

    def __init__(self, model: keras.Model, logits: bool) -> None:
        if not model.built:
            raise InputError(f"{model.name} is not built; give it an Input, or call it once")
        self._model = model
        self._variables = _named(model.weights)
        self._names = {id(variable): name for name, variable in self._variables.items()}
        for name, variable in self._variables.items():
            if variable.constraint is not None:
                raise InputError(f"{name} has a constraint, which a torch optimizer would not apply")
        self._layers = list(model._flatten_layers())
        self._dtype = torch.float32
        global_seed_generator()  # Making it draws from Python's generator, which a trace must not do.

        functional = functional_of(model)
        self._graph = functional and Graph(functional)
        if logits and not self._graph:
            raise InputError(f"logits=True needs a functional or Sequential model, and {model.name} is neither")
        self._instructions = _instructions(self._graph, logits) if self._graph else []
        self.stages = [self._forward]
        self.names = [step.call.operation.name for step in self._instructions if len(step.call.outputs) == 1]
        self.pooled_norms = {}
        for layer in self._layers:
            if getattr(layer, POOLED, False):
                mean, variance = self._names[id(layer.moving_mean)], self._names[id(layer.moving_variance)]
                self.pooled_norms[mean] = PooledNorm(mean, variance, layer.momentum)

    def place(self, device: torch.device, dtype: torch.dtype) -> None:
        for name, variable in self._variables.items():
            if variable.value.is_floating_point() and variable.value.dtype != dtype:
                raise InputError(
                    f"{name} is {variable.dtype}, but the plan's weights are {dtype}; "
                    "build the model under the matching Keras dtype policy"
                )
        self._dtype = dtype
        for variable in self._variables.values():
            variable.value.data = variable.value.data.to(device)
        for step in self._instructions:
            if step.lowering and type(step.call.operation) is keras.layers.Conv2D:
                # The shape stays Keras's. In memory the kernel becomes what the convolution reads, so that
                # no step has to transpose it or its gradient.
                kernel = step.call.operation.kernel.value
                kernel.data = kernel.data.permute(3, 0, 1, 2).contiguous().permute(1, 2, 3, 0)

    def weights(self) -> Tensors:
        return {name: variable.value for name, variable in self._variables.items() if variable.trainable}

    def state(self) -> Tensors:
        return {name: variable.value for name, variable in self._variables.items() if not variable.trainable}

    def layers(self) -> list[Watched]:
        return [Watched(layer.name, layer, partial(_is_bookkeeping, layer)) for layer in self._layers]

    def bind(self, frame: Frame) -> AbstractContextManager[None]:
        return keras.device(str(frame.key.device))

    def _forward(self, inputs: Any, frame: Frame) -> Any:
        context = Context(frame, self._names, self._dtype, frame.training, logits=False)
        for variable in self._variables.values():
            if variable.regularizer is not None and variable.trainable:
                frame.penalties.append(variable.regularizer(context.value(variable)))
        if self._graph is None:
            return _call_in_keras(self._model, (inputs,), {}, context, index=0)

        values = self._graph.feed(inputs)
        for index, (call, lowering, logits, finished) in enumerate(self._instructions):
            args, kwargs = fill((call.args, call.kwargs), values)
            context = Context(frame, self._names, self._dtype, kwargs.get("training", frame.training), logits)
            if lowering and all(_is_plain(values[ref]) for ref in call.inputs):
                output = lowering(call.operation, args[0], context)
            elif logits:
                raise InputError(f"logits=True does not work with the masked input of {call.operation.name}")
            else:
                output = _call_in_keras(call.operation, args, kwargs, context, index)
            values.update(zip(call.outputs, tree.flatten(output), strict=True))
            if call.operation.name in frame.wanted:
                frame.named[call.operation.name] = values[call.outputs[0]]
            for ref in finished:
                del values[ref]
        return fill(self._graph.outputs, values)


def _is_bookkeeping(layer: Any, name: str) -> bool:
    stock = type(layer).__module__.startswith("keras.")
    return name.startswith("_") and name != "_trainable" and (stock or name in _BASE_ATTRIBUTES)


def _named(variables: list[Any]) -> dict[str, Any]:
    """Name each variable by its path, in a way that is the same each time the model is built.

    The number in `dense_35` counts the layers that the process has made, so the order stands in for it.
    """
    named, seen = {}, Counter[str]()
    for variable in variables:
        name = re.sub(r"_\d+(?=/|$)", "", variable.path)
        named[f"{name}#{seen[name]}" if seen[name] else name] = variable
        seen[name] += 1
    return named


def _instructions(graph: Graph, logits: bool) -> list[_Instruction]:
    outputs = set(refs_in(graph.outputs))
    read = {ref for call in graph.calls for ref in call.inputs}
    instructions = []
    for call, finished in zip(graph.calls, graph.last_uses(), strict=True):
        simple = len(call.args) == 1 and not call.kwargs.keys() - {"training"}
        final = logits and not outputs.isdisjoint(call.outputs)
        if final and not (simple and layers.ends_in_softmax(call.operation) and read.isdisjoint(call.outputs)):
            raise InputError(f"logits=True needs outputs that end in a softmax; {call.operation.name} does not")
        instructions.append(_Instruction(call, layers.find(call.operation) if simple else None, final, finished))
    return instructions


def _is_plain(value: Any) -> bool:
    """Masks, and the cast of integers to floats, are Keras's business."""
    return isinstance(value, Tensor) and value.is_floating_point() and getattr(value, "_keras_mask", None) is None


def _call_in_keras(operation: Any, args: Any, kwargs: dict[str, Any], context: Context, index: int) -> Any:
    """Run an operation's own `call` on the frame's tensors, and pass on the state and losses that it leaves."""
    if not isinstance(operation, keras.Layer):
        return operation(*args, **kwargs)
    variables = [(v, context.value(v)) for v in operation.weights if id(v) in context.names]
    # Keras's seed generators restart from the frame's key, at a different point for each of them.
    weights = set(map(id, operation.weights))
    generators = [v for v in operation.variables if id(v) not in weights] + [global_seed_generator().state]
    seeds = [
        (state, ((context.frame.key + (index << 20) + (number << 10)) % 2**30).int())
        for number, state in enumerate(generators)
    ]
    with keras.StatelessScope(variables + seeds, collect_losses=True) as scope:
        before = dict(scope.state_mapping)
        output = operation(*args, **kwargs | {"training": context.training})
    if len(operation.weights) != len(variables):
        raise InputError(f"{operation.name} made weights on its first call; call the model once before lowering it")
    if scope.state_mapping.keys() != before.keys():
        raise NotImplementedError(f"{operation.name} keeps state outside its weights, as stateful RNNs and metrics do")
    for variable, _ in variables:
        if (value := scope.get_current_value(variable)) is not before[id(variable)]:
            context.assign(variable, value)
    context.frame.penalties.extend(loss.sum() for loss in scope.losses)
    return output
