"""Subgraphs, which run as Python loops and branches. With known conditions and lengths, they can be traced."""

import itertools
from collections.abc import Sequence
from functools import partial

import torch

from treadle.errors import UnsupportedError
from treadle.onnx.graph import Graph
from treadle.onnx.registry import operator
from treadle.onnx.run import Run
from treadle.onnx.tensors import dtype_of
from treadle.onnx.values import Known, Value, form_of, numbers_of, on_host


@operator("Identity")
def identity(x: Value, *, run: Run) -> tuple[Value]:
    return (x,)


@operator("If")
def branch(condition: bool, *, then_branch: Graph, else_branch: Graph, run: Run) -> tuple[Value, ...]:
    return tuple(run.call(then_branch if condition else else_branch, []))


@operator("Loop")
def loop(trips: int | None = None, going: Value = None, *carried: Value, body: Graph, run: Run) -> tuple[Value, ...]:
    if trips is None and going is None:
        raise ValueError("with neither a trip count nor a condition, it would never end")
    counted, going = going is None, Known.of(True, torch.bool) if going is None else going
    state, steps = list(carried), []
    for trip in itertools.count() if trips is None else range(trips):
        if not counted and not numbers_of(going)[0]:
            break
        going, *results = run.call(body, [Known.of(trip, torch.int64), going, *state])
        state = results[: len(carried)]
        steps.append(results[len(carried) :])
    scanned = body.outputs[1 + len(carried) :]
    return (*state, *(_stack([step[k] for step in steps], 0, body, name, run) for k, name in enumerate(scanned)))


@operator("Scan", since=9)
def scan(
    *inputs: Value,
    body: Graph,
    num_scan_inputs: int,
    scan_input_axes: list[int] | None = None,
    scan_input_directions: list[int] | None = None,
    scan_output_axes: list[int] | None = None,
    scan_output_directions: list[int] | None = None,
    run: Run,
) -> tuple[Value, ...]:
    states = len(inputs) - num_scan_inputs
    state, steps, zeros = list(inputs[:states]), [], itertools.repeat(0)
    rows = [
        _unstack(x, axis, run)[:: -1 if backwards else 1]
        for x, axis, backwards in zip(
            inputs[states:], scan_input_axes or zeros, scan_input_directions or zeros, strict=False
        )
    ]
    for row in zip(*rows, strict=True):
        results = run.call(body, [*state, *row])
        state = results[:states]
        steps.append(results[states:])
    scanned = zip(body.outputs[states:], scan_output_axes or zeros, scan_output_directions or zeros, strict=False)
    stacks = [
        _stack([step[k] for step in steps][:: -1 if backwards else 1], axis, body, name, run)
        for k, (name, axis, backwards) in enumerate(scanned)
    ]
    return (*state, *stacks)


@operator("Scan", since=8)
def scan_each_sample(
    lengths: list[int] | None,
    *inputs: Value,
    body: Graph,
    num_scan_inputs: int,
    directions: list[int] | None = None,
    run: Run,
) -> tuple[Value, ...]:
    if lengths is not None and set(lengths) != {form_of(inputs[-1])[0][1]}:
        raise UnsupportedError("in opset 8, Scan is supported on sequences of full length only")
    one = partial(scan, body=body, num_scan_inputs=num_scan_inputs, scan_input_directions=directions, run=run)
    samples = [one(*sample) for sample in zip(*(_unstack(x, 0, run) for x in inputs), strict=True)]
    return tuple(run.apply(torch.stack, list(results)) for results in zip(*samples, strict=True))


def _unstack(x: Value, axis: int, run: Run) -> list[Value]:
    return run.apply(lambda tensor: list(tensor.unbind(axis)), x)


def _stack(steps: Sequence[Value], axis: int, body: Graph, name: str, run: Run) -> Value:
    if steps:
        return run.apply(partial(torch.stack, dim=axis), list(steps))
    # With no step to look at, only the body's declaration tells the form.
    declared = body.declared[name].type.tensor_type
    shape = [0, *(dimension.dim_value for dimension in declared.shape.dim)]
    with on_host():
        dtype = dtype_of(declared.elem_type) if declared.elem_type else torch.float32
        return Known(torch.empty(shape, dtype=dtype).movedim(0, axis))
