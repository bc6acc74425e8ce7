"""Replaces ATen operators one for one with our native (C++) `operators`, where those support the arguments."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from treadle.engine.compile.kernels import batch_norm, nodes, operators
from treadle.engine.compile.kernels.nodes import add_call, fake, getitem, is_channels_last, is_images, replace, results
from treadle.engine.compile.kernels.operators import LANES

aten = torch.ops.aten


def _four_sides(padding: Sequence[int]) -> list[int]:
    return [padding[0], padding[0], padding[-1], padding[-1]]


def _cast(node: fx.Node, dtype: torch.dtype = torch.float32) -> fx.Node:
    return add_call(aten._to_copy.default, node, dtype=dtype)


def _is_supported_conv(args: dict[str, Any]) -> bool:
    plain = not args["transposed"] and args["groups"] == 1 and set(args["dilation"]) == {1}
    images = is_images(args["input"]) and is_images(args["weight"])
    return plain and images and len(set(args["stride"])) == 1 and len(fake(args["weight"])) % LANES == 0


def _convolution(node: fx.Node) -> None:
    args = nodes.arguments(node)
    if _is_supported_conv(args) and is_channels_last(fake(node)):
        weight, bias = (args[name] and _cast(args[name]) for name in ("weight", "bias"))
        stride, padding = args["stride"][0], _four_sides(args["padding"])
        replace(node, getitem(add_call(operators.conv2d, args["input"], weight, stride, padding, bias), 0))


def _convolution_backward(node: fx.Node) -> None:
    args = nodes.arguments(node)
    if not _is_supported_conv(args) or not is_channels_last(fake(args["input"])):
        return
    grad, x, weight, needed = args["grad_output"], args["input"], args["weight"], args["output_mask"]
    window = args["stride"][0], _four_sides(args["padding"])
    for old in results(node, 1) if needed[1] else ():
        if is_channels_last(fake(old)) and len(fake(x)) > 1:  # The kernel works on two images at a time.
            new = add_call(operators.conv2d_backward_weight, x, list(fake(weight).shape), grad, *window)
            replace(old, _cast(new, torch.bfloat16))
    for old in results(node, 0) if needed[0] else ():
        if is_channels_last(fake(old)) and fake(x).shape[1] % LANES == 0:
            new = add_call(operators.conv2d_backward_input, grad, list(fake(x).shape), _cast(weight), *window)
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
    if not (plain and channels_last and fake(x).shape[1] % LANES == 0):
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


def _batch_norm_input_gradient(node: fx.Node) -> None:
    if is_images(node.args[3]) and is_images(node) and fake(node).shape[1] % LANES == 0:
        replace(node, add_call(operators.scale_shift_add, *node.args, False))


LOWERINGS: dict[Any, Callable[[fx.Node], None]] = {
    aten.convolution.default: _convolution,
    aten.convolution_backward.default: _convolution_backward,
    aten.max_pool2d_with_indices.default: _max_pool,
    batch_norm.input_gradient: _batch_norm_input_gradient,
}
