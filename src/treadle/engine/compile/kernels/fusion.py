"""Moves casts, padding, batch norm, ReLU and residual sums into the native operators beside them.

Each saves a pass over memory. A ReLU that only those operators read is never stored, nor kept for the backward pass.
The rules read tensors at other times than the trace did, so they need a graph that changes no image in place.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from treadle.engine.compile.kernels import norm, operators
from treadle.engine.compile.kernels.nodes import (
    IN_ORDER,
    View,
    arguments,
    emit,
    emit_named,
    inverse,
    is_channels_last,
    is_images,
    item,
    readers,
    replace,
    value,
)

aten = torch.ops.aten

_GRADIENTS = operators.to_input, operators.unpool


def _update(node: Any, **changes: Any) -> None:
    node.args = tuple((arguments(node) | changes).values())


def _maker(view: View, *targets: Any) -> Any:
    """Return the call of one of these operators that has the view's node as its first result."""
    first = view.node.target is operator.getitem and view.node.args[1] == 0
    call: Any = view.node.args[0] if first else None
    return call if first and call.target in targets else None


def _margins(pad: View) -> list[int] | None:
    """Return what a padding node adds above, below, left and right, if it leaves the samples and channels alone."""
    widths = [*arguments(pad.node)["pad"], *[0] * 8]
    sides = [width for axis in pad.axes for width in widths[6 - 2 * axis : 8 - 2 * axis]]
    return None if any(sides[:4]) else sides[4:]


def _unrolled(image: View) -> tuple[fx.Node, Any, Any]:
    """Return an image as (x, gain, offset), where a gain says that it is a ReLU of a batch norm of x."""
    if image.node.target is aten.relu.default:
        normed = image.operand()
        if normed.node.target is norm.affine and normed.axes == IN_ORDER:
            return normed.node.args  # type: ignore[return-value]
    return image.emit(), None, None


def _uncast(node: Any) -> Any:
    """Return the float32 tensor that a node has narrowed and widened again, or else the node."""
    narrow = node.args[0]
    if narrow.target is aten._to_copy.default and is_images(narrow) and is_images(narrow.args[0], torch.float32):
        return narrow.args[0]
    return node


def _read_input(node: fx.Node) -> None:
    given = arguments(node)
    image = View(given["x"]).source()
    if image.node.target is aten.constant_pad_nd.default:
        margins, fill = _margins(image), float(arguments(image.node)["value"])
        same_fill = fill == given.get("fill", 0) or ("fill" in given and not any(given["padding"]))
        if margins and min(margins) >= 0 and same_fill:
            padding = [a + b for a, b in zip(given["padding"], margins, strict=True)]
            _update(node, padding=padding, **{"fill": fill} if "fill" in given else {})
            image = image.operand()
    if value(given["x"]).shape[1] % operators.LANES:
        _update(node, x=image.emit())
    else:
        x, gain, offset = _unrolled(image)
        _update(node, x=x, gain=gain, offset=offset)


def _read_weights(node: fx.Node) -> None:
    _update(node, weights=_uncast(arguments(node)["weights"]))


def _keep_wide(cast: fx.Node) -> None:
    if is_images(cast, torch.float32) and is_channels_last(value(cast)):
        wide = _uncast(cast)
        if wide.target is operators.to_weights:
            replace(cast, wide)


def _moments(node: Any) -> None:
    x = View(node.args[0]).source()
    if (call := _maker(x, operators.convolve)) and x.axes == IN_ORDER:
        replace(node, item(call, 1))


def _unfinished(node: fx.Node, index: int, *unused: str) -> tuple[Any, tuple[int, ...]]:
    """If an operand is a native gradient that nothing else reads, return its call and the axes that undo its view."""
    if not (is_images(node) and is_images(node.args[index])):
        return None, IN_ORDER
    operand = View(node).operand(index)
    call, axes = _maker(operand, *_GRADIENTS), inverse(operand.axes)
    free = call and list(readers(operand.node)) == [node] and not any(arguments(call)[name] for name in unused)
    return call if free and is_channels_last(value(node).permute(axes)) else None, axes


def _absorb(node: fx.Node, call: fx.Node, axes: tuple[int, ...], **changes: Any) -> None:
    replace(node, View(item(emit_named(call.target, arguments(call) | changes), 0), inverse(axes)).emit())


def _crop(node: fx.Node) -> None:
    call, axes = _unfinished(node, 0, "addend", "gate", "normed")
    if call and (margins := _margins(View(node, axes))) and max(margins) <= 0:
        padding = [a - b for a, b in zip(arguments(call)["padding"], margins, strict=True)]
        _absorb(node, call, axes, shape=list(value(node).permute(axes).shape), padding=padding)


def _alike(*nodes: Any) -> bool:
    return all(is_images(node) and value(node).shape == value(nodes[0]).shape for node in nodes)


def _is_sum(node: fx.Node) -> bool:
    return node.target is aten.add.Tensor and _alike(*node.args[:2]) and arguments(node)["alpha"] == 1


def _add(node: fx.Node) -> None:
    if _is_sum(node):
        for index in (1, 0):
            call, axes = _unfinished(node, index, "addend", "gate", "normed")
            if call:
                _absorb(node, call, axes, addend=View(node, axes).operand(1 - index).emit())
                return


def _gate(node: fx.Node) -> None:
    call, axes = _unfinished(node, 0, "gate", "normed")
    if call and _alike(*node.args[:2]) and node.args[2] == 0:
        gate, gain, offset = _unrolled(View(node, axes).operand(1))
        _absorb(node, call, axes, gate=gate, gain=gain, offset=offset)


def _gradient_sums(node: Any) -> None:
    gradient, (normed, mean) = View(node.args[0]).source(), node.args[1:]
    call = _maker(gradient, *_GRADIENTS)
    if call and gradient.axes == IN_ORDER and not arguments(call)["normed"] and normed < call and mean < call:
        _update(call, normed=normed, mean=mean)
        replace(node, item(call, 1))


def _activate(relu: fx.Node) -> None:
    """Store a ReLU that is still needed. Inductor would store it once for each operator that reads it."""
    if not is_images(relu) or not any(readers(relu)):
        return

    def terms(axes: tuple[int, ...]) -> list[View]:
        total = View(relu, axes).operand()
        found = [total.operand(0), total.operand(1)] if _is_sum(total.node) else [total]
        return sorted(found, key=lambda term: term.node.target is not norm.affine)

    axes = inverse(terms(IN_ORDER)[0].axes)
    (normed, *rest), result = terms(axes), value(relu).permute(axes)
    if normed.node.target is not norm.affine or result.shape[1] % operators.LANES or not is_channels_last(result):
        return
    (x, gain, offset), other, other_gain = normed.node.args, None, None
    for term in rest:
        if term.node.target is norm.affine and term.axes == IN_ORDER:
            other, other_gain, other_offset = term.node.args
            offset = emit(aten.add.Tensor, offset, other_offset)
        else:
            other = term.emit()
    replace(relu, View(emit(operators.combine, x, gain, offset, other, other_gain, True), inverse(axes)).emit())


FUSIONS: list[tuple[Any, Callable[[fx.Node], None]]] = [
    (operators.convolve, _read_input),
    (operators.to_weights, _read_input),
    (operators.max_pool, _read_input),
    (operators.convolve, _read_weights),
    (operators.to_input, _read_weights),
    (aten._to_copy.default, _keep_wide),
    (norm.moments, _moments),
    (aten.constant_pad_nd.default, _crop),
    (aten.add.Tensor, _add),
    (aten.threshold_backward.default, _gate),
    (norm.gradient_sums, _gradient_sums),
    (aten.relu.default, _activate),
]
"""In the order in which an operator does the work."""
