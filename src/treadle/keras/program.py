"""A Keras model as an engine program."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import keras
import torch
from keras import tree
from keras.src.random.seed_generator import global_seed_generator
from torch import Tensor

from treadle.engine.core import HALF_DTYPES, Frame, Guarded, PooledNorm, Program, Stage, Tensors
from treadle.errors import InputError, UnsupportedError
from treadle.keras import layers, precision
from treadle.keras.context import POOLED, Context, carried_states, seeded_starts
from treadle.keras.graph import Call, Graph, Ref, fill, functional_of, refs_in
from treadle.keras.stages import check_stages, stages_from_splits

_BASE_ATTRIBUTES = {*vars(keras.Model(name="blank")), "_torch_params"}
_FIT_ATTRIBUTES = {"history", "loss", "optimizer", "stop_evaluating", "stop_predicting", "stop_training"}


def lower(model: keras.Model, *, logits: bool = False) -> Program:
    """Return a built Keras model as a program that `treadle.Trainer` takes in place of a torch module.

    The program shares the model's weights, so `model.parameters()` is what the optimizer takes, and the
    model is current after every update. Regularizers and `add_loss` terms join the loss.

    Args:
        model: A Sequential, functional or subclassed model.
        logits: Leave out the softmax that ends each output, for a loss that takes logits.
    """
    program = KerasProgram(model, logits=logits)
    for name, variable in program.variables.items():
        if variable.constraint is not None:
            raise InputError(f"{name} has a constraint, which a torch optimizer would not apply")
    if program.carried_states:
        raise InputError(f"{model.name} has a stateful RNN, whose state a checkpoint would not hold; use accelerate")
    return program


class _Instruction(NamedTuple):
    call: Call
    position: int
    """The call's place in the uncut graph. It picks the random draws, so that stages do not change them."""
    inputs: list[Ref]
    lowering: Callable[[Any, Any, Context], Tensor] | None
    logits: bool
    seeded: dict[int, int]


class KerasProgram(Program):
    """Walks the model's graph. Each layer's output is a named tensor.

    Args:
        logits: As for `lower`.
        stages: The stage of each of the graph's calls, in place of a plan's splits.
        for_fit: Run as in Keras's own `fit`, and leave the penalties to `compute_loss`. Return (output, the
            Keras mask of each of its tensors): a mask is only an attribute of its tensor, and would be
            lost when the engine casts or splits that.
    """

    def __init__(
        self, model: keras.Model, *, logits: bool = False, stages: Sequence[int] = (), for_fit: bool = False
    ) -> None:
        if not model.built:
            raise InputError(f"{model.name} is not built; give it an Input, or call it once")
        self._model = model
        self._stages = stages
        self._for_fit = for_fit
        self._layers = list(model._flatten_layers())
        self.variables = _named(model.weights)
        self.carried_states = [state for layer in self._layers for state in carried_states(layer)]
        self._tallies = {f"tally {n}": v for n, v in enumerate([*self.carried_states, *model.metrics_variables])}
        self._names = {id(variable): name for name, variable in (self.variables | self._tallies).items()}
        self._dtype = torch.float32
        global_seed_generator()  # Making it draws from Python's generator, which a trace must not do.

        functional = functional_of(model)
        self._graph = functional and Graph(functional)
        if logits and not self._graph:
            raise InputError(f"logits=True needs a functional or Sequential model, and {model.name} is neither")
        self._instructions = _instructions(self._graph, logits) if self._graph else []
        self.names = [step.call.operation.name for step in self._instructions if len(step.call.outputs) == 1]
        self.pooled_norms = {}
        for layer in self._layers:
            if getattr(layer, POOLED, False):
                mean, variance = self._names[id(layer.moving_mean)], self._names[id(layer.moving_variance)]
                self.pooled_norms[mean] = PooledNorm(mean, variance, layer.momentum)

    def make_stages(self, splits: Sequence[str]) -> list[Stage]:
        if self._graph is None:
            if splits:
                raise UnsupportedError(
                    f"splits need a functional or Sequential model, and {self._model.name} has a `call` of its own"
                )
            return [self._run_whole]
        numbers = self._stages or stages_from_splits(self._graph.calls, splits)
        check_stages(self._graph.calls, numbers)
        ordered = sorted(self._instructions, key=lambda step: numbers[step.position])
        last_use = {ref: step.position for step in ordered for ref in step.inputs}
        kept = set(refs_in(self._graph.outputs))
        stages: list[list[tuple[_Instruction, list[Ref]]]] = [[] for _ in range(max(numbers, default=0) + 1)]
        for step in ordered:
            finished = [ref for ref in set(step.inputs) - kept if last_use[ref] == step.position]
            stages[numbers[step.position]].append((step, finished))
        return [
            partial(self._run_stage, self._graph, steps, steps is stages[0], steps is stages[-1]) for steps in stages
        ]

    def layer_names(self, inputs: Any) -> list[str]:
        if self._graph is None:
            return [self._model.name]
        return list(dict.fromkeys(call.operation.name for call in self._graph.calls))

    def place(self, device: torch.device, dtype: torch.dtype) -> None:
        precision.check_weights(self.variables, dtype)
        self._dtype = dtype
        precision.widen_statistics(self._layers)
        for variable in (self.variables | self._tallies).values():
            variable.value.data = variable.value.data.to(device)
        for step in self._instructions:
            if step.lowering and type(step.call.operation) is keras.layers.Conv2D:
                # The shape stays Keras's. In memory the kernel becomes what the convolution reads, so that
                # no step has to transpose it or its gradient.
                kernel = step.call.operation.kernel.value
                kernel.data = kernel.data.permute(3, 0, 1, 2).contiguous().permute(1, 2, 3, 0)

    def weights(self) -> Tensors:
        return {name: variable._value for name, variable in self.variables.items() if variable.trainable}

    def state(self) -> Tensors:
        return {name: variable._value for name, variable in self.variables.items() if not variable.trainable}

    def metric_state(self) -> Tensors:
        return {name: variable._value for name, variable in self._tallies.items()}

    def guarded(self) -> list[Guarded]:
        rules = {name: variable.regularizer for name, variable in self.variables.items()}
        rules |= {layer.name: layer.activity_regularizer for layer in self._layers}
        return [
            *(Guarded(layer.name, layer, partial(_is_bookkeeping, layer)) for layer in self._layers),
            *(Guarded(name, rule) for name, rule in rules.items() if hasattr(rule, "__dict__")),
        ]

    @contextmanager
    def bind(self, frame: Frame) -> Iterator[None]:
        with keras.device(str(frame.rng.key.device)), precision.allowing(self._dtype):
            yield

    def stateless(self, user: str, frame: Frame) -> Any:
        """Return a context in which Keras code outside the layers, such as a loss, works on the frame."""
        context = Context(frame, self._names, self._dtype, frame.training)
        stream = len(self._instructions) + 1 + (frame.replica or 0)
        return context.stateless(user, (self.variables | self._tallies).values(), stream)

    def _run_whole(self, inputs: Any, frame: Frame) -> Any:
        context = Context(frame, self._names, self._dtype, frame.training, seeded=next(seeded_starts([self._model])))
        # Keras's `fit` tells a model that it is training only if its `call` asks.
        kwargs = {"training": None} if self._for_fit and not self._model._call_has_training_arg else {}
        return self._finish(context.call(self._model, (inputs,), kwargs, stream=0), frame)

    def _run_stage(
        self,
        graph: Graph,
        steps: list[tuple[_Instruction, list[Ref]]],
        first: bool,
        last: bool,
        given: Any,
        frame: Frame,
    ) -> Any:
        """Between two stages go all tensors that a later one reads."""
        if first:
            self._model._assert_input_compatibility(given)
        values = graph.feed(given) if first else dict(given)
        autocast = torch.is_autocast_enabled(frame.rng.key.device.type)
        for step, finished in steps:
            call, name = step.call, step.call.operation.name
            frame.rng.count = step.position << 16
            output = self._run_call(step, values, frame, autocast)
            values.update(zip(call.outputs, tree.flatten(output), strict=True))
            if frame.checks:
                frame.checks.after(name, output)
            if name in frame.requested:
                frame.named[name] = values[call.outputs[0]]
            for ref in finished:
                del values[ref]
        frame.rng.count = len(self._instructions) << 16
        return self._finish(fill(graph.outputs, values), frame) if last else values

    def _run_call(self, step: _Instruction, values: dict[Ref, Any], frame: Frame, autocast: bool) -> Any:
        operation = step.call.operation
        training = step.call.kwargs.get("training", frame.training)
        if step.lowering and all(_is_plain(values[ref]) for ref in step.inputs):
            dtype = getattr(torch, operation.compute_dtype)
            # Under a plan's mixed precision, a float32 layer takes the narrow tensors as they come.
            if dtype in HALF_DTYPES or not autocast:
                values = {ref: values[ref].to(dtype) for ref in step.inputs}
            context = Context(frame, self._names, dtype, training, step.logits)
            inputs = fill(step.call.args[0], values)
            try:
                return step.lowering(operation, inputs, context)
            except RuntimeError:
                operation._assert_input_compatibility(inputs)  # If a shape is the cause, Keras names the layer.
                raise
        if step.logits:
            raise InputError(f"logits=True does not work with the masked input of {operation.name}")
        args, kwargs = fill((step.call.args, step.call.kwargs), values)
        context = Context(frame, self._names, self._dtype, training, seeded=step.seeded)
        return context.call(operation, args, kwargs, step.position)

    def _finish(self, output: Any, frame: Frame) -> Any:
        if self._for_fit:
            return output, [_mask_of(tensor) for tensor in tree.flatten(output)]
        frame.penalties += [term.sum() for _, term in frame.layer_losses]
        for name, variable in self.variables.items():
            if variable.regularizer is not None and variable.trainable:
                weight = frame.weights[name]
                frame.penalties.append(variable.regularizer(weight.float() if weight.dtype in HALF_DTYPES else weight))
        return output


def _is_bookkeeping(layer: Any, name: str) -> bool:
    if name in _FIT_ATTRIBUTES:
        return isinstance(layer, keras.Model)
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
    instructions, starts = [], seeded_starts(call.operation for call in graph.calls)
    for position, call in enumerate(graph.calls):
        simple = len(call.args) == 1 and not call.kwargs.keys() - {"training"}
        final = logits and not outputs.isdisjoint(call.outputs)
        if final and not (simple and layers.ends_in_softmax(call.operation) and read.isdisjoint(call.outputs)):
            raise InputError(f"logits=True needs outputs that end in a softmax; {call.operation.name} does not")
        lowering = layers.find(call.operation) if simple else None
        instructions.append(_Instruction(call, position, call.inputs, lowering, final, next(starts)))
    return instructions


def _mask_of(value: Any) -> Tensor | None:
    return getattr(value, "_keras_mask", None)


def _is_plain(value: Any) -> bool:
    """Masks, and the cast of integers to floats, are Keras's business."""
    return isinstance(value, Tensor) and value.is_floating_point() and _mask_of(value) is None
