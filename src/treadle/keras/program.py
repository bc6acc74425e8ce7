"""A Keras model as an engine program."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import keras
import torch
from keras import tree
from keras.src.backend import config as backend_config
from keras.src.random.seed_generator import global_seed_generator
from torch import Tensor

from treadle.engine.core import HALF_DTYPES, Frame, Guarded, PooledNorm, Program, Stage, Tensors
from treadle.errors import InputError, UnsupportedError
from treadle.keras import lowerings, precision
from treadle.keras.context import POOLED, Context, rnn_states, seed_offsets
from treadle.keras.devices import CachedConstants
from treadle.keras.graph import Call, Graph, TensorRef, functional_of, refs_in, resolve_refs
from treadle.keras.stages import check_stages, stages_from_splits

_BASE_ATTRIBUTES = {*vars(keras.Model(name="blank")), "_torch_params"}
_FIT_ATTRIBUTES = {"history", "loss", "optimizer", "stop_evaluating", "stop_predicting", "stop_training"}


def lower(model: keras.Model, *, logits: bool = False) -> Program:
    """Return a built Keras model as a program that `treadle.Trainer` takes in place of a torch module.

    The program shares the model's weights, so give `model.parameters()` to the optimizer, and every update shows
    in the model at once. Regularizers and `add_loss` terms are added to the loss.

    Args:
        model: A Sequential, functional or subclassed model.
        logits: Leave out the softmax that ends each output, for a loss that takes logits.
    """
    program = KerasProgram(model, logits=logits)
    for name, variable in program.variables.items():
        if variable.constraint is not None:
            raise InputError(f"{name} has a constraint, which a torch optimizer would not apply")
    if program.rnn_states:
        raise InputError(f"{model.name} has a stateful RNN, whose state a checkpoint would not hold; use accelerate")
    return program


class _Instruction(NamedTuple):
    call: Call
    graph_index: int
    """The call's index in the whole graph. It selects the random stream, so pipeline splits change no values."""
    inputs: list[TensorRef]
    lowering: Callable[[Any, Any, Context], Tensor] | None
    logits: bool
    seed_offsets: dict[int, int]


_Steps = list[tuple[_Instruction, list[TensorRef]]]
"""A stage's instructions, each with the tensors that can be freed after it."""


class KerasProgram(Program):
    """Interprets the model's graph. Each layer's output can be requested as a named tensor.

    Args:
        logits: As for `lower`.
        stages: The pipeline stage of each call in the graph. It overrides the plan's splits.
        for_fit: Run as in Keras's `fit`, leaving regularization losses to `compute_loss`. The output is then
            (output, the Keras mask of each output tensor), since a mask is only an attribute of its tensor, and
            would be lost when the engine casts or splits that tensor.
    """

    def __init__(
        self, model: keras.Model, *, logits: bool = False, stages: Sequence[int] = (), for_fit: bool = False
    ) -> None:
        if not model.built and not for_fit:  # A model with its own `train_step` need not have a `call` to build.
            raise InputError(f"{model.name} is not built; give it an Input, or call it once")
        self._model = model
        self._stages = stages
        self._for_fit = for_fit
        self.in_place: dict[bool, bool] = {}
        """`Context.in_place` for training (True) and for inference (False)."""
        self._layers = list(model._flatten_layers())
        self.variables = _by_stable_name(model.weights)
        self.rnn_states = [state for layer in self._layers for state in rnn_states(layer)]
        self._metric_variables = {f"metric {n}": v for n, v in enumerate([*self.rnn_states, *model.metrics_variables])}
        self._names = {id(variable): name for name, variable in (self.variables | self._metric_variables).items()}
        self._dtype = torch.float32
        global_seed_generator()  # Create it now, because creating it uses Python's `random`, which tracing forbids.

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
                    f"splits need a functional or Sequential model, and {self._model.name} has a custom `call`"
                )
            return [self._run_unsplit]
        stage_of = self._stages or stages_from_splits(self._graph.calls, splits)
        check_stages(self._graph.calls, stage_of)
        ordered = sorted(self._instructions, key=lambda step: stage_of[step.graph_index])
        last_use = {ref: step.graph_index for step in ordered for ref in step.inputs}
        outputs = set(refs_in(self._graph.outputs))
        stages: list[_Steps] = [[] for _ in range(max(stage_of, default=0) + 1)]
        for step in ordered:
            dead_refs = [ref for ref in set(step.inputs) - outputs if last_use[ref] == step.graph_index]
            stages[stage_of[step.graph_index]].append((step, dead_refs))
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
        precision.upcast_moving_statistics(self._layers)
        for variable in (self.variables | self._metric_variables).values():
            variable.value.data = variable.value.data.to(device)
        for step in self._instructions:
            if step.lowering and type(step.call.operation) is keras.layers.Conv2D:
                # Keep Keras's HWIO shape, but store the kernel in the OHWI order that the convolution reads, so that
                # no step has to transpose the kernel or its gradient.
                kernel = step.call.operation.kernel.value
                kernel.data = kernel.data.permute(3, 0, 1, 2).contiguous().permute(1, 2, 3, 0)

    def weights(self) -> Tensors:
        return {name: variable._value for name, variable in self.variables.items() if variable.trainable}

    def state(self) -> Tensors:
        return {name: variable._value for name, variable in self.variables.items() if not variable.trainable}

    def metric_state(self) -> Tensors:
        return {name: variable._value for name, variable in self._metric_variables.items()}

    def guarded(self) -> list[Guarded]:
        functionals = [inner for layer in self._layers if (inner := functional_of(layer)) is not None]
        calls = [call for inner in functionals for call in Graph(inner).calls]
        layers = [*self._layers, *(layer for inner in functionals for layer in inner._flatten_layers())]
        operations = {id(each): each for each in (*layers, *(call.operation for call in calls))}.values()
        arguments = [(call.operation.name, leaf) for call in calls for leaf in tree.flatten((call.args, call.kwargs))]
        return [
            *(Guarded(each.name, each, partial(_is_bookkeeping, each)) for each in operations),
            *(Guarded(name, (leaf,)) for name, leaf in arguments if not isinstance(leaf, TensorRef)),
            *(Guarded(name, each, "_constraint".__eq__) for name, each in self.variables.items()),
            Guarded("keras.config", vars(backend_config), lambda name: not name.isupper()),
        ]

    @contextmanager
    def bind(self, frame: Frame) -> Iterator[None]:
        key = frame.rng.key
        with (
            keras.device(str(key.device)),
            precision.float64_mode(self._dtype),
            nullcontext() if key.is_cpu else CachedConstants(key),
        ):
            yield

    def stateless_scope(self, caller: str, frame: Frame) -> Any:
        """Return a scope in which Keras code outside the layers, such as a loss, uses the frame's tensors."""
        context = self._context(frame, self._dtype, frame.training)
        stream = len(self._instructions) + 1 + (frame.replica or 0)
        return context.stateless_scope(caller, (self.variables | self._metric_variables).values(), stream)

    def _context(self, frame: Frame, dtype: torch.dtype, training: bool, **fields: Any) -> Context:
        return Context(frame, self._names, dtype, training, in_place=self.in_place.get(frame.training), **fields)

    def _run_unsplit(self, inputs: Any, frame: Frame) -> Any:
        offsets = next(seed_offsets([self._model]))
        context = self._context(frame, self._dtype, frame.training, seed_offsets=offsets)
        # Keras's `fit` passes `training` to a model only if its `call` has that argument.
        kwargs = {"training": None} if self._for_fit and not self._model._call_has_training_arg else {}
        return self._finish_forward(context.call(self._model, (inputs,), kwargs, stream=0), frame)

    def _run_stage(self, graph: Graph, steps: _Steps, first: bool, last: bool, inputs: Any, frame: Frame) -> Any:
        """Run one stage. A stage passes on a dict of every tensor that any later stage reads."""
        if first:
            self._model._assert_input_compatibility(inputs)
        values = graph.bind_inputs(inputs) if first else dict(inputs)
        autocast = torch.is_autocast_enabled(frame.rng.key.device.type)
        for step, dead_refs in steps:
            call, name = step.call, step.call.operation.name
            frame.rng.count = step.graph_index << 16
            output = self._run_call(step, values, frame, autocast)
            values.update(zip(call.outputs, tree.flatten(output), strict=True))
            if frame.checks:
                frame.checks.after(name, output)
            if name in frame.requested:
                frame.named[name] = values[call.outputs[0]]
            for ref in dead_refs:
                del values[ref]
        frame.rng.count = len(self._instructions) << 16
        return self._finish_forward(resolve_refs(graph.outputs, values), frame) if last else values

    def _run_call(self, step: _Instruction, values: dict[TensorRef, Any], frame: Frame, autocast: bool) -> Any:
        operation = step.call.operation
        training = step.call.kwargs.get("training", frame.training)
        if step.lowering and all(_is_unmasked_float(values[ref]) for ref in step.inputs):
            dtype = getattr(torch, operation.compute_dtype)
            # Cast inputs to the layer's dtype, except that under autocast a float32 layer keeps 16-bit inputs.
            if dtype in HALF_DTYPES or not autocast:
                values = {ref: values[ref].to(dtype) for ref in step.inputs}
            context = self._context(frame, dtype, training, logits=step.logits)
            inputs = resolve_refs(step.call.args[0], values)
            try:
                return step.lowering(operation, inputs, context)
            except RuntimeError:
                operation._assert_input_compatibility(inputs)  # If a shape is wrong, raise Keras's clearer error.
                raise
        if step.logits:
            raise InputError(f"logits=True does not work with the masked input of {operation.name}")
        args, kwargs = resolve_refs((step.call.args, step.call.kwargs), values)
        context = self._context(frame, self._dtype, training, seed_offsets=step.seed_offsets)
        return context.call(operation, args, kwargs, step.graph_index)

    def _finish_forward(self, output: Any, frame: Frame) -> Any:
        if self._for_fit:
            return output, [_mask_of(tensor) for tensor in tree.flatten(output)]
        frame.penalties += [term.sum() for _, term in frame.layer_losses]
        for name, variable in self.variables.items():
            if variable.regularizer is not None and variable.trainable:
                weight = frame.weights[name]
                frame.penalties.append(variable.regularizer(weight.float() if weight.dtype in HALF_DTYPES else weight))
        return output


def _is_bookkeeping(layer: Any, name: str) -> bool:
    """Whether this attribute cannot change what a layer's call computes, so that the guards should ignore it."""
    if name in _FIT_ATTRIBUTES or name.endswith("_function"):
        return isinstance(layer, keras.Model)
    if name.endswith(("_initializer", "_constraint", "_dropout_mask")):
        return True
    if not name.startswith("_") or name in ("_trainable", "_dtype_policy"):
        return False
    # A private attribute is a setting if it is a plain value or a function. Any other is Keras's state, or a sublayer.
    value = vars(layer)[name]
    is_setting = isinstance(value, int | float | str | None) or (callable(value) and not isinstance(value, keras.Layer))
    return name in _BASE_ATTRIBUTES or not is_setting


def _by_stable_name(variables: list[Any]) -> dict[str, Any]:
    """Return variables by names that stay the same when the model is rebuilt.

    The suffix in `dense_35` counts all layers made in the process, so it is replaced by the order in the model.
    """
    named, seen = {}, Counter[str]()
    for variable in variables:
        name = re.sub(r"_\d+(?=/|$)", "", variable.path)
        named[f"{name}#{seen[name]}" if seen[name] else name] = variable
        seen[name] += 1
    return named


def _instructions(graph: Graph, logits: bool) -> list[_Instruction]:
    outputs = set(refs_in(graph.outputs))
    consumed = {ref for call in graph.calls for ref in call.inputs}
    instructions, offsets = [], seed_offsets(call.operation for call in graph.calls)
    for index, call in enumerate(graph.calls):
        single_input = len(call.args) == 1 and not call.kwargs.keys() - {"training"}
        skip_softmax = logits and not outputs.isdisjoint(call.outputs)
        can_skip = single_input and consumed.isdisjoint(call.outputs)
        if skip_softmax and not (can_skip and lowerings.ends_in_softmax(call.operation)):
            raise InputError(f"logits=True needs outputs that end in a softmax; {call.operation.name} does not")
        lowering = lowerings.find_lowering(call.operation) if single_input else None
        instructions.append(_Instruction(call, index, call.inputs, lowering, skip_softmax, next(offsets)))
    return instructions


def _mask_of(value: Any) -> Tensor | None:
    return getattr(value, "_keras_mask", None)


def _is_unmasked_float(value: Any) -> bool:
    """Whether a lowering can take `value`. Masked and integer tensors need Keras's own `call`."""
    return isinstance(value, Tensor) and value.is_floating_point() and _mask_of(value) is None
