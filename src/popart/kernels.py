"""The operators of the domain ai.graphcore."""

import math
import sys
from collections.abc import Callable
from functools import partial
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.onnx.operators import arithmetic, convolution, indexing, layout, normalization, windows
from treadle.onnx.registry import CALLS, operator

DOMAIN = "ai.graphcore"
graphcore = partial(operator, domain=DOMAIN)
CALLS[DOMAIN, "Call"] = "callee"
_Reduction = Literal["Sum", "Mean", "None"]

graphcore("Gelu")(arithmetic.unary(partial(F.gelu, approximate="tanh")))
graphcore("GeluErf")(arithmetic.unary(F.gelu))
graphcore("Swish")(arithmetic.unary(F.silu))
graphcore("Log1p")(arithmetic.unary(torch.log1p))
graphcore("Expm1")(arithmetic.unary(torch.expm1))
graphcore("Nop")(arithmetic.unary(lambda x: x))
graphcore("Detach", differentiable=False)(arithmetic.unary(Tensor.detach))
graphcore("Round", "NearbyInt")(arithmetic.unary(torch.round))
graphcore("BitwiseNot", differentiable=False)(arithmetic.unary(torch.bitwise_not))
graphcore("DepthToSpace")(layout.depth_to_space)
graphcore("Reshape")(layout.reshape)
graphcore("Slice")(layout.slice_axes)


def _binary(name: str, function: Callable[[Tensor, Tensor], Tensor]) -> None:
    @graphcore(name, differentiable=not name.startswith("Bitwise"))
    def apply(a: Tensor, b: Tensor) -> Tensor:
        return function(a, b)


_binary("Atan2", torch.atan2)
_binary("Fmod", torch.fmod)
_binary("Remainder", torch.remainder)
_binary("BitwiseAnd", torch.bitwise_and)
_binary("BitwiseOr", torch.bitwise_or)
_binary("BitwiseXor", torch.bitwise_xor)
_binary("BitwiseXnor", lambda a, b: ~(a ^ b))


@graphcore("IncrementMod")
def increment_mod(x: Tensor, *, increment: float, modulus: float) -> Tensor:
    step, limit = (increment, modulus) if x.is_floating_point() else (int(increment), int(modulus))
    return (x + step) % limit


@graphcore("Bucketize", differentiable=False)
def bucketize(x: Tensor, boundaries: Tensor, *, right: int = 0) -> Tensor:
    return torch.bucketize(x.contiguous(), boundaries.contiguous(), out_int32=True, right=bool(right))


@graphcore("Reverse")
def reverse(x: Tensor, *, dimensions: list[int]) -> Tensor:
    return x.flip(dimensions)


@graphcore("Subsample")
def subsample(x: Tensor, *, strides: list[int]) -> Tensor:
    return x[tuple(slice(None, None, stride) for stride in strides)]


@graphcore("ShapedDropout", random=True)
def shaped_dropout(x: Tensor, *, shape: list[int], ratio: float = 0.5, training: bool | None) -> Tensor:
    """Apply dropout with one mask of size `shape`, broadcast over the input."""
    if not 0 <= ratio < 1:
        raise ValueError(f"the ratio must be at least 0 and below 1, not {ratio}")
    return x * F.dropout(x.new_ones(shape), ratio, bool(training)).expand(x.shape)


@graphcore("Scale")
def scaled(x: Tensor, *, scale: float) -> Tensor:
    return (x * scale).to(x.dtype)


@graphcore("ScaledAdd")
def scaled_add(a: Tensor, b: Tensor, *tensor_scales: Tensor, scale0: float = 1, scale1: float = 1) -> Tensor:
    scales: list[Tensor | float] = [*tensor_scales, *[scale0, scale1][len(tensor_scales) :]]
    return (a * scales[0] + b * scales[1]).to(a.dtype)


@graphcore("PrintTensor", random=True)
def print_tensor(x: Tensor, *, title: str = "", print_gradient: int = 1) -> Tensor:
    """Print `x` and, optionally, its gradient. Registered as random so that constant folding never skips the print."""

    def show(label: str, tensor: Tensor) -> None:
        print(f"{label}: {tensor.detach().cpu().numpy()}", file=sys.stderr)

    show(title, x)
    same = x.view_as(x)
    if print_gradient and same.requires_grad:
        same.register_hook(partial(show, f"{title}_gradient"))
    return same


@graphcore("Init", differentiable=False)
def init(
    *, shape: list[int], data_type: torch.dtype, init_type: int, batch_axis: int = -1, device: torch.device
) -> Tensor:
    """Return zeros, even for `NoInit`. `batch_axis` is ignored, because batch serialization changes no result."""
    return torch.zeros(shape, dtype=data_type, device=device)


def _at_least_float32(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _reduced(losses: Tensor, reduction: _Reduction, count: Tensor | None = None) -> Tensor:
    if reduction == "None":
        return losses
    total = _at_least_float32(losses).sum() if losses.is_floating_point() else losses.long().sum()
    if reduction == "Mean":
        total = total / (losses.numel() if count is None else count)
    return total.to(losses.dtype)


@graphcore("IdentityLoss")
def identity_loss(x: Tensor, *, reduction: _Reduction) -> Tensor:
    return _reduced(x, reduction)


@graphcore("L1", renamed={"lambda": "factor"})
def l1_loss(x: Tensor, *, reduction: _Reduction, factor: float) -> Tensor:
    return _reduced(factor * x.abs(), reduction)


@graphcore("Nll")
def nll_loss(
    x: Tensor, labels: Tensor, *, reduction: _Reduction, ignoreIndex: int | None = None, inputIsLogProbability: int = 0
) -> Tensor:
    """Negative log likelihood. An out-of-range label picks the value 0 instead of raising, and gives no gradient."""
    picked = x.where(_one_hot(labels, x), 0).sum(-1)
    return _reduced_by_label(
        -picked if inputIsLogProbability else _negative_log(picked), labels, reduction, ignoreIndex
    )


@graphcore("SoftmaxNll")
def nll_loss_of_softmax(
    p: Tensor,
    labels: Tensor,
    logits: Tensor,
    *,
    reduction: _Reduction,
    ignoreIndex: int | None = None,
    axis: int,
    flattens: bool,
    anchored: bool,
) -> Tensor:
    """`nll_loss` of `p = softmax(logits)`, which gives the logits the gradient p - onehot however small p is.

    `axis` is the softmax's, and `flattens` says that it also spans the later axes. `anchored` says that the gradient of
    `p` is wanted. It is otherwise left out, because it can overflow float16.
    """
    axis = range(p.ndim)[axis]
    if not (math.prod(p.shape[axis:-1]) == 1 if flattens else axis == p.ndim - 1):  # Not a softmax over the classes.
        return nll_loss(p, labels, reduction=reduction, ignoreIndex=ignoreIndex)
    one_hot = _one_hot(labels, p)
    picked = (p if anchored else p.detach()).where(one_hot, 0).sum(-1)
    gradient = p.detach() - one_hot.to(p.dtype)
    if anchored:  # The gradient of `p` goes on to the logits, so add only the share that its floor cuts off.
        gradient = gradient * (1 - picked.detach() / _floors(p)[1]).clamp(min=0).unsqueeze(-1)
    zeros = (logits - logits.detach()).nan_to_num(0)  # A masked logit is -inf.
    return _reduced_by_label(_negative_log(picked) + (zeros * gradient).sum(-1), labels, reduction, ignoreIndex)


def _one_hot(labels: Tensor, x: Tensor) -> Tensor:
    """Return a mask of `x`. Gathering is avoided, because its gradient is a scatter, which the compiler cannot fuse."""
    if labels.shape != x.shape[:-1] or labels.is_floating_point():
        raise ValueError(f"the labels must be integers of shape {list(x.shape[:-1])}")
    return torch.arange(x.shape[-1], device=x.device) == labels.long().unsqueeze(-1)


def _floors(p: Tensor) -> tuple[float, float]:
    """Return the least probability that the loss uses for its value, and for its gradient."""
    return (6.104e-5, 6.104e-5) if p.dtype == torch.float16 else (1e-7, 1e-10)


def _negative_log(p: Tensor) -> Tensor:
    """Return -log(max(p, value_floor)), with the gradient -1 / max(p, gradient_floor)."""
    (value_floor, gradient_floor), detached = _floors(p), p.detach()
    value = -detached.clamp(min=value_floor).log()
    return value + (detached - p) / detached.clamp(min=gradient_floor) if p.requires_grad else value


def _reduced_by_label(losses: Tensor, labels: Tensor, reduction: _Reduction, ignored: int | None) -> Tensor:
    if ignored is None:
        return _reduced(losses, reduction)
    kept = labels.long() != ignored
    return _reduced(losses.where(kept, 0), reduction, kept.sum().clamp(min=1))


@graphcore("Ctc")
def ctc_loss(
    x: Tensor,
    targets: Tensor,
    lengths: Tensor,
    target_lengths: Tensor,
    *,
    reduction: _Reduction,
    blank: int = 0,
    outDataType: torch.dtype | None = None,
    zeroInfinity: int = 0,
) -> Tensor:
    """`x` has log probabilities, as [time, batch, classes]. The mean divides each loss by its target's length."""
    if ((targets.long() < 0) | (targets.long() >= x.shape[-1])).any():
        raise ValueError(f"the targets must be among its {x.shape[-1]} classes")
    integers = (targets.long(), lengths.long(), target_lengths.long())
    loss = F.ctc_loss(_at_least_float32(x), *integers, blank, reduction.lower(), bool(zeroInfinity))
    return loss.to(outDataType or x.dtype)


@graphcore("BatchNormalization")
def batch_norm(
    x: Tensor,
    scale: Tensor,
    shift: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training: bool | None,
    outputs: int,
) -> tuple[Tensor, ...]:
    """ONNX's operator, except that the running variance follows the batch's unbiased variance, as in PyTorch."""
    y, new_mean, new_variance, used_mean, used_variance = normalization.batch_norm(
        x, scale, shift, mean, variance, epsilon=epsilon, momentum=momentum, training=training, outputs=outputs
    )
    if training and (count := math.prod([len(x), *x.shape[2:]])) > 1:
        new_variance = new_variance + used_variance * ((1 - momentum) / (count - 1))
    return y, new_mean, new_variance, used_mean, used_variance


@graphcore("GroupNormalization")
def group_norm(
    x: Tensor, scale: Tensor, shift: Tensor, *, num_groups: int, epsilon: float = 1e-5, strided: int = 0
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the result, mean and inverse deviation. With `strided`, channel `c` is in group `c % num_groups`."""
    if x.shape[1] % num_groups:
        raise ValueError(f"{num_groups} groups do not divide its {x.shape[1]} channels")
    groups = _at_least_float32(x).unflatten(1, (-1, num_groups) if strided else (num_groups, -1))
    axes = [axis for axis in range(1, groups.ndim) if axis != 1 + strided]
    variance, mean = torch.var_mean(groups, axes, correction=0, keepdim=True)
    inverse, channels = (variance + epsilon).rsqrt(), (-1, *[1] * (x.ndim - 2))
    result = ((groups - mean) * inverse).flatten(1, 2) * scale.reshape(channels) + shift.reshape(channels)
    return result.to(x.dtype), mean.reshape(-1).to(x.dtype), inverse.reshape(-1).to(x.dtype)


def _slice_indices(x: Tensor, offsets: Tensor, axes: list[int], sizes: list[int]) -> Tensor:
    """Return a slice's flat indices into `x`, in the slice's shape. As on an IPU, a slice wraps around the end."""
    indices = torch.zeros([1] * x.ndim, dtype=torch.int64, device=x.device)
    if not len(axes) == len(sizes) == offsets.numel():
        raise ValueError(f"it has {len(axes)} axes, {len(sizes)} sizes and {offsets.numel()} offsets")
    starts = offsets.long().reshape(-1)
    chosen = {range(x.ndim)[axis]: (starts[index], sizes[index]) for index, axis in enumerate(axes)}
    for axis, length in enumerate(x.shape):
        start, size = chosen.get(axis, (0, length))
        steps = (start + torch.arange(size, device=x.device)) % length
        indices = indices * length + steps.reshape(-1, *[1] * (x.ndim - 1 - axis))
    return indices


@graphcore("DynamicSlice")
def dynamic_slice(
    x: Tensor, offsets: Tensor, buffer: Tensor | None = None, *, axes: list[int], sizes: list[int], noOverlap: int = 0
) -> Tensor:
    """Slice `x` at `offsets`. `noOverlap` and `buffer` are ignored, because they are only optimizations for an IPU.

    There, `noOverlap` lets gradients be overwritten instead of added, and `buffer` is the memory for the result.
    """
    return x.reshape(-1)[_slice_indices(x, offsets, axes, sizes)]


def _dynamic_write(name: str, write: Callable[[Tensor, Tensor, Tensor], Tensor]) -> None:
    @graphcore(name)
    def apply(
        x: Tensor, offsets: Tensor, part: Tensor | None = None, *, axes: list[int], sizes: list[int], noOverlap: int = 0
    ) -> Tensor:
        indices = _slice_indices(x, offsets, axes, sizes).reshape(-1)
        values = x.new_zeros(len(indices)) if part is None else part.reshape(indices.shape)
        return write(x.reshape(-1), indices, values).reshape(x.shape)


_dynamic_write("DynamicUpdate", lambda x, indices, values: x.scatter(0, indices, values))
_dynamic_write("DynamicZero", lambda x, indices, values: x.scatter(0, indices, values))
_dynamic_write("DynamicAdd", lambda x, indices, values: x.scatter_add(0, indices, values))


@graphcore("ReduceMedian")
def reduce_median(x: Tensor, *, axes: list[int] | None = None, keepdims: int = 1) -> tuple[Tensor, Tensor]:
    """Return the medians and their indices. An index counts along the reduced axes, flattened into one."""
    chosen = sorted({range(x.ndim)[axis] for axis in axes or range(x.ndim)})
    kept = [size for axis, size in enumerate(x.shape) if axis not in chosen]
    values, indices = x.movedim(chosen, list(range(len(kept), x.ndim))).reshape(*kept, -1).median(-1)
    shape = [1 if axis in chosen else size for axis, size in enumerate(x.shape)] if keepdims else kept
    return values.reshape(shape), indices.reshape(shape).int()


@graphcore("ScatterReduce")
def scatter_reduce(
    x: Tensor,
    indices: Tensor,
    initial: Tensor | None = None,
    *,
    axis_size: int,
    axis: int = -1,
    reduction: Literal["sum", "max", "min", "mul", "none"] = "sum",
) -> Tensor:
    """Reduce `x` into the positions `indices`. Other positions keep their value in `initial`, or are 0 without it."""
    axis = range(x.ndim)[axis]
    shape = (-1, *[1] * (x.ndim - 1 - axis)) if indices.ndim == 1 else (*indices.shape, *[1] * (x.ndim - indices.ndim))
    indices = indices.reshape(shape).long().expand(x.shape)
    start = x.new_zeros([*x.shape[:axis], axis_size, *x.shape[axis + 1 :]]) if initial is None else initial
    if reduction == "none":
        return start.scatter(axis, indices, x)
    name = {"sum": "sum", "max": "amax", "min": "amin", "mul": "prod"}[reduction]
    return start.scatter_reduce(axis, indices, x, name, include_self=initial is not None)


@graphcore("GroupedGather")
def grouped_gather(x: Tensor, indices: Tensor, *, axis: int = 0, group_size: int = 1) -> Tensor:
    """With several groups, axis 0 of `x` and `indices` is the group, and each group gathers from its own slice."""
    if group_size == 1:
        return indexing.gather(x, indices, axis=axis)
    axis = range(x.ndim)[axis]
    if not axis or not len(x) == len(indices) == group_size:
        raise ValueError(f"data and indices need a first axis of {group_size} groups, and axis must not be 0")
    return torch.stack([indexing.gather(part, index, axis=axis - 1) for part, index in zip(x, indices, strict=True)])


@graphcore("MultiConv")
def multi_conv(
    *inputs: Tensor | None,
    dilations: list[int] | None = None,
    inDilations: list[int] | None = None,
    pads: list[int] | None = None,
    outPads: list[int] | None = None,
    strides: list[int] | None = None,
) -> tuple[Tensor, ...]:
    """Each convolution takes three of the inputs, and its share of each concatenated attribute list."""
    settings = [iter(values or ()) for values in (dilations, inDilations, pads, outPads, strides)]
    axes = sum(x.ndim - 2 for x in inputs[::3] if x is not None)
    for values, each in ((dilations, 1), (inDilations, 1), (pads, 2), (outPads, 2), (strides, 1)):
        if values and len(values) != each * axes:
            raise ValueError(f"a setting has {len(values)} values, where {axes} spatial axes need {each * axes}")
    results = []
    for x, weight, bias in zip(inputs[::3], inputs[1::3], inputs[2::3], strict=True):
        assert x is not None
        assert weight is not None
        rank = x.ndim - 2
        all_defaults = ([1] * rank, [1] * rank, [0] * 2 * rank, [0] * 2 * rank, [1] * rank)
        taken = ([next(values, d) for d in defaults] for values, defaults in zip(settings, all_defaults, strict=True))
        gaps, in_dilations, before, after, steps = taken
        groups = x.shape[1] // weight.shape[1]
        x = windows.padded(_dilate(x, in_dilations), before[:rank], before[rank:])
        y = convolution.convolve(x, weight, auto_pad="NOTSET", group=groups, strides=steps, dilations=gaps)
        y = windows.padded(y, after[:rank], after[rank:])
        results.append(y if bias is None else y + bias.reshape(-1, *[1] * rank))
    return tuple(results)


def _dilate(x: Tensor, steps: list[int]) -> Tensor:
    """Put `step - 1` zeros between the elements of each spatial axis."""
    for axis, step in enumerate(steps, 2):
        if step > 1:
            shape = [*x.shape[:axis], (x.shape[axis] - 1) * step + 1, *x.shape[axis + 1 :]]
            x = x.new_zeros(shape).slice_scatter(x, axis, step=step)
    return x
