"""Replaces ATen operators one for one with our native (C++) `operators`, where those support the arguments."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx

from treadle.engine.compile.kernels import batch_norm, native, operators
from treadle.engine.compile.kernels.rewriting import nodes
from treadle.engine.compile.kernels.rewriting.nodes import (
    add_call,
    cast,
    fake,
    getitem,
    is_channels_last,
    is_images,
    replace,
    results,
)

aten = torch.ops.aten


def _four_sides(padding: Sequence[int]) -> list[int]:
    return [padding[0], padding[0], padding[-1], padding[-1]]


def _is_supported_conv(args: dict[str, Any]) -> bool:
    if not (is_images(args["input"]) and is_images(args["weight"], fake(args["input"]).dtype)):
        return False
    x, filters = fake(args["input"]), len(fake(args["weight"]))
    plain = not args["transposed"] and set(args["dilation"]) == {1} and len(set(args["stride"])) == 1
    dense_or_depthwise = args["groups"] == 1 or args["groups"] == filters == x.shape[1]
    return plain and dense_or_depthwise and native.target_for(x.dtype, filters) is not None


def _convolution(node: fx.Node) -> None:
    args = nodes.arguments(node)
    if _is_supported_conv(args) and is_channels_last(fake(node)):
        weight, bias = (args[name] and cast(args[name]) for name in ("weight", "bias"))
        stride, padding = args["stride"][0], _four_sides(args["padding"])
        replace(node, getitem(add_call(operators.conv2d, args["input"], weight, stride, padding, bias), 0))


def _convolution_backward(node: fx.Node) -> None:
    args = nodes.arguments(node)
    if not _is_supported_conv(args) or not is_channels_last(fake(args["input"])):
        return
    grad, x, weight, needed = args["grad_output"], args["input"], args["weight"], args["output_mask"]
    window = args["stride"][0], _four_sides(args["padding"])
    for old in results(node, 1) if needed[1] else ():
        # The bfloat16 kernel works on two images at a time.
        if is_channels_last(fake(old)) and (len(fake(x)) > 1 or fake(x).dtype == torch.float32):
            new = add_call(operators.conv2d_backward_weight, x, list(fake(weight).shape), grad, *window)
            replace(old, cast(new, fake(old).dtype))
    for old in results(node, 0) if needed[0] else ():
        if is_channels_last(fake(old)) and nodes.is_native(fake(x)):
            new = add_call(operators.conv2d_backward_input, grad, list(fake(x).shape), cast(weight), *window)
            replace(old, getitem(new, 0))
    for old in results(node, 2) if needed[2] else ():
        replace(old, add_call(aten.sum.dim_IntList, grad, [0, 2, 3]))
    # ATen still computes the gradients that were not replaced.
    node.update_arg(len(node.args) - 1, [wanted and bool(results(node, index)) for index, wanted in enumerate(needed)])


def _max_pool(node: fx.Node) -> None:
    args = nodes.arguments(node)
    x, size = args["self"], [args["kernel_size"][0], args["kernel_size"][-1]]
    strides, padding = set(args["stride"] or size), _four_sides(args["padding"])
    plain = len(strides) == 1 and set(args["dilation"]) == {1} and not args["ceil_mode"] and math.prod(size) <= 256
    channels_last = is_images(x) and is_channels_last(fake(x)) and is_channels_last(fake(node)[0])
    if not (plain and channels_last and nodes.is_native(fake(x))):
        return
    backwards = [consumer for indices in results(node, 1) for consumer in nodes.consumers(indices)]
    if any(consumer.target is not aten.max_pool2d_with_indices_backward.default for consumer in backwards):
        return
    window = size, strides.pop(), padding
    pool = add_call(operators.max_pool2d, x, *window, -math.inf)
    argmax = getitem(pool, 1)
    for old in results(node, 0):
        replace(old, getitem(pool, 0))
    for old in backwards:
        with node.graph.inserting_before(old):
            new = add_call(operators.max_pool2d_backward, old.args[0], list(fake(x).shape), argmax, *window)
            replace(old, getitem(new, 0))


def _call(operator: Any, node: Any) -> None:
    x = fake(node.args[0])
    if nodes.is_native(x) and all(fake(arg).dtype == x.dtype for arg in node.args if fake(arg).ndim == 4):
        replace(node, add_call(operator, *node.args))


LOWERINGS: dict[Any, Callable[[fx.Node], None]] = {
    aten.convolution.default: _convolution,
    aten.convolution_backward.default: _convolution_backward,
    aten.max_pool2d_with_indices.default: _max_pool,
}
BATCH_NORM_LOWERINGS: dict[Any, Callable[[fx.Node], None]] = {
    **dict.fromkeys((batch_norm.moment_sums, batch_norm.gradient_sums), partial(_call, operators.channel_sums)),
    **dict.fromkeys((batch_norm.affine, batch_norm.input_gradient), partial(_call, operators.scale_shift_add)),
}
"""For the steps of batch norm that no fusion has taken."""
