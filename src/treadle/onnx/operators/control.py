"""Control flow, run as Python loops and branches. It can be traced if the conditions and lengths are `Static`."""

import itertools
from collections.abc import Sequence
from functools import partial

import torch

from treadle.errors import UnsupportedError
from treadle.onnx.graph import Graph
from treadle.onnx.interpreter import Interpreter
from treadle.onnx.registry import operator
from treadle.onnx.tensors import dtype_of
from treadle.onnx.values import Static, Value, numbers_of, outside_trace, shape_and_dtype


@operator("Identity")
def identity(x: Value, *, interp: Interpreter) -> tuple[Value]:
    return (x,)


@operator("If")
def branch(condition: bool, *, then_branch: Graph, else_branch: Graph, interp: Interpreter) -> tuple[Value, ...]:
    return tuple(interp.call(then_branch if condition else else_branch, []))


@operator("Loop")
def loop(
    trips: int | None = None, condition: Value = None, *carried: Value, body: Graph, interp: Interpreter
) -> tuple[Value, ...]:
    if trips is None and condition is None:
        raise ValueError("with neither a trip count nor a condition, it would never end")
    count_only, condition = condition is None, Static.of(True, torch.bool) if condition is None else condition
    state, steps = list(carried), []
    for trip in itertools.count() if trips is None else range(trips):
        if not count_only and not numbers_of(condition)[0]:
            break
        condition, *results = interp.call(body, [Static.of(trip, torch.int64), condition, *state])
        state = results[: len(carried)]
        steps.append(results[len(carried) :])
    scanned = body.outputs[1 + len(carried) :]
    return (*state, *(_stack([step[k] for step in steps], 0, body, name, interp) for k, name in enumerate(scanned)))


@operator("Scan", since=9)
def scan(
    *inputs: Value,
    body: Graph,
    num_scan_inputs: int,
    scan_input_axes: list[int] | None = None,
    scan_input_directions: list[int] | None = None,
    scan_output_axes: list[int] | None = None,
    scan_output_directions: list[int] | None = None,
    interp: Interpreter,
) -> tuple[Value, ...]:
    states = len(inputs) - num_scan_inputs
    state, steps, zeros = list(inputs[:states]), [], itertools.repeat(0)
    scanned = zip(inputs[states:], scan_input_axes or zeros, scan_input_directions or zeros, strict=False)
    rows = [_unstack(x, axis, interp)[:: -1 if backwards else 1] for x, axis, backwards in scanned]
    for row in zip(*rows, strict=True):
        results = interp.call(body, [*state, *row])
        state = results[:states]
        steps.append(results[states:])
    outputs = zip(body.outputs[states:], scan_output_axes or zeros, scan_output_directions or zeros, strict=False)
    stacks = [
        _stack([step[k] for step in steps][:: -1 if backwards else 1], axis, body, name, interp)
        for k, (name, axis, backwards) in enumerate(outputs)
    ]
    return (*state, *stacks)


@operator("Scan", since=8)
def scan_each_sample(
    lengths: list[int] | None,
    *inputs: Value,
    body: Graph,
    num_scan_inputs: int,
    directions: list[int] | None = None,
    interp: Interpreter,
) -> tuple[Value, ...]:
    if lengths is not None and set(lengths) != {shape_and_dtype(inputs[-1])[0][1]}:
        raise UnsupportedError("in opset 8, Scan is supported on sequences of full length only")
    one = partial(scan, body=body, num_scan_inputs=num_scan_inputs, scan_input_directions=directions, interp=interp)
    samples = [one(*sample) for sample in zip(*(_unstack(x, 0, interp) for x in inputs), strict=True)]
    return tuple(interp.apply(torch.stack, list(results)) for results in zip(*samples, strict=True))


def _unstack(x: Value, axis: int, interp: Interpreter) -> list[Value]:
    return interp.apply(lambda tensor: list(tensor.unbind(axis)), x)


def _stack(steps: Sequence[Value], axis: int, body: Graph, name: str, interp: Interpreter) -> Value:
    if steps:
        return interp.apply(partial(torch.stack, dim=axis), list(steps))
    # After zero iterations, only the body's declaration gives the shape and dtype.
    declared = body.declared[name].type.tensor_type
    shape = [0, *(dimension.dim_value for dimension in declared.shape.dim)]
    with outside_trace():
        dtype = dtype_of(declared.elem_type) if declared.elem_type else torch.float32
        return Static(torch.empty(shape, dtype=dtype).movedim(0, axis))
