"""Puts the native operators in the places of ATen's, one for one, where they cover the case."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from treadle.engine.compile.kernels import norm, operators
from treadle.engine.compile.kernels.nodes import (
    arguments,
    emit,
    is_channels_last,
    is_images,
    item,
    items,
    readers,
    replace,
    value,
)
from treadle.engine.compile.kernels.operators import LANES

aten = torch.ops.aten


def _pair(values: Sequence[int]) -> list[int]:
    return [values[0], values[-1]]


def _sides(padding: Sequence[int]) -> list[int]:
    return [padding[0], padding[0], padding[-1], padding[-1]]


def _cast(node: fx.Node, dtype: torch.dtype) -> fx.Node:
    return emit(aten._to_copy.default, node, dtype=dtype)


def _covers(given: dict[str, Any]) -> bool:
    plain = not given["transposed"] and given["groups"] == 1 and set(given["dilation"]) == {1}
    images = is_images(given["input"]) and is_images(given["weight"])
    return plain and images and len(set(given["stride"])) == 1 and len(value(given["weight"])) % LANES == 0


def _convolution(node: fx.Node) -> None:
    given = arguments(node)
    if _covers(given) and is_channels_last(value(node)):
        weights, bias = (given[name] and _cast(given[name], torch.float32) for name in ("weight", "bias"))
        stride, padding = given["stride"][0], _sides(given["padding"])
        replace(node, item(emit(operators.convolve, given["input"], weights, stride, padding, bias), 0))


def _convolution_backward(node: fx.Node) -> None:
    given = arguments(node)
    if not _covers(given) or not is_channels_last(value(given["input"])):
        return
    incoming, x, weights = given["grad_output"], given["input"], given["weight"]
    window = given["stride"][0], _sides(given["padding"])
    for old in items(node, 1) if given["output_mask"][1] else ():
        if is_channels_last(value(old)) and len(value(x)) > 1:  # The kernel takes images in pairs.
            wide = emit(operators.to_weights, x, list(value(weights).shape), incoming, *window)
            replace(old, _cast(wide, torch.bfloat16))
    for old in items(node, 0) if given["output_mask"][0] else ():
        if is_channels_last(value(old)) and value(x).shape[1] % LANES == 0:
            new = emit(operators.to_input, incoming, list(value(x).shape), _cast(weights, torch.float32), *window)
            replace(old, item(new, 0))
    for old in items(node, 2) if given["output_mask"][2] else ():
        replace(old, emit(aten.sum.dim_IntList, incoming, [0, 2, 3]))
    left = [wanted and bool(items(node, index)) for index, wanted in enumerate(given["output_mask"])]
    node.update_arg(len(node.args) - 1, left)


def _max_pool(node: fx.Node) -> None:
    given = arguments(node)
    x, size = given["self"], _pair(given["kernel_size"])
    strides, padding = set(given["stride"] or size), _sides(given["padding"])
    plain = len(strides) == 1 and set(given["dilation"]) == {1} and not given["ceil_mode"] and math.prod(size) <= 256
    laid_out = is_images(x) and is_channels_last(value(x)) and is_channels_last(value(node)[0])
    if not (plain and laid_out and value(x).shape[1] % LANES == 0):
        return
    backwards = [reader for indices in items(node, 1) for reader in readers(indices)]
    if any(reader.target is not aten.max_pool2d_with_indices_backward.default for reader in backwards):
        return
    window = size, strides.pop(), padding
    pool = emit(operators.max_pool, x, *window, -math.inf)
    choices = item(pool, 1)
    for old in items(node, 0):
        replace(old, item(pool, 0))
    for old in backwards:
        with node.graph.inserting_before(old):
            replace(old, item(emit(operators.unpool, old.args[0], list(value(x).shape), choices, *window), 0))


def _input_gradient(node: fx.Node) -> None:
    if is_images(node.args[3]) and is_images(node) and value(node).shape[1] % LANES == 0:
        replace(node, emit(operators.combine, *node.args, False))


LOWERINGS: dict[Any, Callable[[fx.Node], None]] = {
    aten.convolution.default: _convolution,
    aten.convolution_backward.default: _convolution_backward,
    aten.max_pool2d_with_indices.default: _max_pool,
    norm.input_gradient: _input_gradient,
}
