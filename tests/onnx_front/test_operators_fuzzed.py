"""Nodes with randomly chosen opsets, attributes, shapes and types, against ONNX Runtime."""

import random

import numpy as np
import pytest

from tests.onnx_front.models import assert_like_runtime, one_node

SAMPLES = 40
NUMBERS = ["float32", "float32", "float64", "float16", "int32", "int64"]


class Sampler(random.Random):
    def of(self, *choices):
        return self.choice(choices)

    def ints(self, count, low, high):
        return [self.randint(low, high) for _ in range(count)]

    def array(self, *shape, dtype="float32"):
        generator = np.random.default_rng(self.getrandbits(32))
        if "float" in dtype:
            return generator.standard_normal(shape).astype(dtype)
        low, high = (np.iinfo(dtype).min, np.iinfo(dtype).max) if "8" in dtype else (-5, 5)
        return np.asarray(generator.integers(low, high, shape, endpoint=True)).astype(dtype)

    def tensor(self, ranks=(1, 4), least=1, dtypes=("float32",)):
        return self.array(*self.ints(self.randint(*ranks), least, 4), dtype=self.choice(dtypes))

    def axis(self, rank, opset=11):
        return self.randrange(-rank if opset >= 11 else 0, rank)

    def axes(self, rank, opset=11):
        return [a - rank * self.of(0, opset >= 11) for a in self.sample(range(rank), self.randint(1, rank))]

    def some(self, **attributes):
        return {name: value for name, value in attributes.items() if self.random() < 0.6}

    def window(self, dilated=True):
        """Return the sizes of an input, a kernel, and the other attributes."""
        rank = self.randint(1, 3)
        kernel, attributes = self.ints(rank, 1, 3), self.some(strides=self.ints(rank, 1, 3))
        if self.random() < 0.3:
            attributes["auto_pad"] = self.of("SAME_UPPER", "SAME_LOWER", "VALID")
            # ONNX Runtime's padding goes negative where a stride is longer than the kernel.
            attributes["strides"] = [self.randint(1, k) for k in kernel]
        else:
            pads = [self.randrange(k) for k in kernel * 2]
            attributes |= self.some(pads=self.of(pads, pads[:rank] * 2))
            attributes |= self.some(dilations=self.ints(rank, 1, 2)) if dilated else {}
        return self.ints(rank, 5, 8), kernel, attributes


def attributes_or_inputs(op_type, opset, since, *inputs, outputs=1, attributes=None, **lists):
    """A node whose `lists` are attributes before the opset `since`, and inputs from then on."""
    if opset >= since:
        inputs, lists = [*inputs, *(np.array(x, np.int64) for x in lists.values() if x is not None)], {}
    return one_node(op_type, opset, *inputs, outputs=outputs, **lists, **attributes or {})


def conv(d):
    (sizes, kernel, attributes), group = d.window(), d.of(1, 2)
    inputs = d.array(2, 2 * group, *sizes), d.array(3 * group, 2, *kernel), d.of(None, d.array(3 * group))
    return one_node("Conv", d.of(7, 11, 22), *inputs, group=group, **attributes)


def conv_transpose(d):
    (sizes, kernel, attributes), group = d.window(), d.of(1, 2)
    strides = attributes.get("strides", [1] * len(sizes))
    if d.random() < 0.3:
        attributes["output_shape"] = [
            (n - 1) * s + k - d.randint(0, 2) for n, s, k in zip(sizes, strides, kernel, strict=True)
        ]
    attributes |= d.some(output_padding=[d.randrange(step) for step in strides])
    inputs = d.array(2, 2 * group, *sizes), d.array(2 * group, 3, *kernel), d.of(None, d.array(3 * group))
    return one_node("ConvTranspose", d.of(7, 11, 22), *inputs, group=group, **attributes)


def pool(d):
    name, since = d.of(("MaxPool", 10), ("AveragePool", 19), ("LpPool", 18))
    opset = d.of(8, 12, 19, 22)
    sizes, kernel, attributes = d.window(dilated=opset >= since)
    if opset >= (18 if name == "LpPool" else 10) and "auto_pad" not in attributes:
        attributes |= d.some(ceil_mode=1)
    own = {"MaxPool": {"storage_order": 1}, "AveragePool": {"count_include_pad": 1}, "LpPool": {"p": d.of(1, 3)}}
    x = d.array(2, 2, *sizes, dtype=d.of("float32", "float32", "float16"))
    outputs = d.of(1, 2) if name == "MaxPool" else 1
    return one_node(name, opset, x, outputs=outputs, kernel_shape=kernel, **attributes, **d.some(**own[name]))


def resize(d):
    opset, mode = d.of(11, 13, 18, 19), d.of("nearest", "linear", "cubic")
    transforms = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_crop_and_resize"]
    transform = d.choice(transforms + {11: ["tf_half_pixel_for_nn"], 19: ["half_pixel_symmetric"]}.get(opset, []))
    x, none = d.array(1, 2, *d.ints(2, 2, 7)), np.zeros(0, np.float32)
    attributes = d.some(nearest_mode=d.of("floor", "ceil", "round_prefer_ceil"), extrapolation_value=3.0)
    if mode == "cubic":
        attributes |= d.some(cubic_coeff_a=-0.5, exclude_outside=1)
    if mode != "nearest" and opset >= 18 and transform == "half_pixel":
        attributes |= d.some(antialias=1)
    roi = np.float32([0, 0, d.uniform(-0.2, 0.4), 0.13, 1, 1, 0.87, d.uniform(0.6, 1.2)])
    scales = np.float32([1, 1, d.of(0.5, 0.75, 1.5, 2, 3), d.of(0.6, 1.7, 2, 4)])
    sizes = np.int64([1, 2, *(d.choice([n for n in range(1, 12) if n != old]) for old in x.shape[2:])])
    target = [none if opset == 11 else None, sizes] if "crop" in transform or d.of(0, 1) else [scales]
    return one_node("Resize", opset, x, roi, *target, mode=mode, coordinate_transformation_mode=transform, **attributes)


def old_resize(d):
    opset, x, mode = d.of(7, 9, 10), d.array(1, 2, *d.ints(2, 2, 7)), d.of("nearest", "linear")
    scales = [1.0, 1.0, *(d.of(1.0, 1.5, 2.0, 2.3, 3.0, *[0.5, 0.7] * (opset == 10)) for _ in range(2))]
    if opset == 7:
        return one_node("Upsample", 7, x, scales=scales, mode=mode)
    return one_node("Upsample" if opset == 9 else "Resize", opset, x, np.float32(scales), mode=mode)


def recurrent(d):
    name, gates, functions = d.of(("RNN", 1, 1), ("GRU", 3, 2), ("LSTM", 4, 3))
    direction = d.of("forward", "reverse", "bidirectional")
    sides, rows, usual = 1 + (direction == "bidirectional"), 3 * gates, d.random() < 0.3
    lengths = None if usual else d.of(None, np.int32(d.ints(2, 0, 4)))
    optional = [d.array(sides, 2 * rows), lengths, d.array(sides, 2, 3)]
    optional += [d.array(sides, 2, 3), None if usual else d.array(sides, 9)] if name == "LSTM" else []
    attributes = d.some(**{"GRU": {"linear_before_reset": 1}, "LSTM": {"input_forget": 1}}.get(name, {}))
    if not usual:
        attributes |= d.some(clip=0.8)
    if not usual and d.of(0, 1):
        both = d.of(True, False)
        names = ["HardSigmoid", "ScaledTanh", "Affine"] if both else ["Tanh", "Sigmoid", "Softsign", "Relu"]
        attributes["activations"] = d.choices(names, k=functions * sides)
        for key in ("activation_alpha", "activation_beta") * both:
            attributes[key] = [d.uniform(0.1, 0.6) for _ in range(functions * sides)]
    inputs = d.array(4, 2, 5), d.array(sides, rows, 5) / 2, d.array(sides, rows, 3) / 2
    inputs += tuple(d.of(x, x, None) for x in optional)
    outputs = 2 + (name == "LSTM")
    return one_node(name, d.of(7, 14), *inputs, outputs=outputs, hidden_size=3, direction=direction, **attributes)


def cut(d):
    x, opset = d.tensor(least=0, dtypes=NUMBERS), d.of(9, 10, 13)
    axes = d.axes(x.ndim, opset)
    starts, ends = ([d.of(*range(-6, 7), -(2**63), 2**63 - 2, -(2**31)) for _ in axes] for _ in range(2))
    steps = [d.of(1, 2, -1, -2, -7, 2**40) for _ in axes] if opset > 9 else None
    return attributes_or_inputs("Slice", opset, 10, x, starts=starts, ends=ends, axes=axes, steps=steps)


def pad(d):
    opset, mode = d.of((7, "constant"), (7, "edge"), (11, "reflect"), (13, "constant"), (13, "edge"), (19, "wrap"))
    x = d.tensor(least=3, dtypes=NUMBERS if opset > 7 else NUMBERS[:1])
    pads = d.ints(2 * x.ndim, -1 if mode in ("constant", "edge") else 0, 2)
    if opset == 7:
        return one_node("Pad", 7, x, pads=pads, mode=mode, **d.some(value=1.5))
    return one_node("Pad", opset, x, np.int64(pads), d.of(None, np.array(2, x.dtype)), mode=mode)


def reshaping(d):
    x, opset = d.tensor(least=0, dtypes=NUMBERS), d.of(7, 11, 13)
    axis = d.axis(x.ndim, opset)
    first, ones = d.randint(0, x.shape[axis]), [a for a, n in enumerate(x.shape) if n == 1]
    return d.of(
        attributes_or_inputs(
            "Split", opset, 13, x, outputs=2, attributes={"axis": axis}, split=[first, x.shape[axis] - first]
        ),
        attributes_or_inputs("Squeeze", opset, 13, x, axes=d.of(None, ones[:1] or None)),
        attributes_or_inputs("Unsqueeze", opset, 13, x, axes=d.sample(range(x.ndim + 2), 2)),
        one_node("Flatten", 13, x, axis=d.of(axis, x.ndim)),
        one_node("Concat", opset, x, x, axis=axis),
        one_node("Tile", 13, x, np.int64(d.ints(x.ndim, 0, 2))),
        one_node("Expand", 13, x, np.int64([2, *[1] * x.ndim])),
        one_node("Transpose", opset, x, **d.some(perm=d.sample(range(x.ndim), x.ndim))),
    )


def reduction(d):
    name = d.of("Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSum", "LogSumExp")
    opset, x = d.of(7, 11, 13, 18), d.tensor((0, 3), dtypes=NUMBERS[:4] if "Log" in name else NUMBERS[:5])
    since, axes = 13 if name == "Sum" else 18, d.of(None, d.axes(x.ndim, opset)) if x.ndim else None
    attributes = d.some(keepdims=0) | (d.some(noop_with_empty_axes=1) if opset >= since else {})
    x = np.sign(x) if name == "Prod" and x.dtype.kind == "i" else np.abs(x) if name == "LogSum" else x
    return attributes_or_inputs(f"Reduce{name}", opset, since, x, attributes=attributes, axes=axes)


def along_an_axis(d):
    x, opset = d.tensor(), d.of(7, 10, 11, 13)
    axis, tied = d.axis(x.ndim, opset), x.round()
    k = d.randint(1, x.shape[axis])
    top = {"axis": axis} | (d.some(largest=0) if opset > 10 else {})
    return d.of(
        one_node(d.of("Softmax", "LogSoftmax", "Hardmax"), opset, x, axis=axis),
        one_node("TopK", opset, tied, *[np.int64([k])] * (opset > 9), outputs=2, k=k if opset < 10 else None, **top),
        one_node(d.of("ArgMax", "ArgMin"), 13, tied, axis=axis, **d.some(keepdims=0, select_last_index=1)),
        one_node("CumSum", 14, x, np.int32(axis), **d.some(exclusive=1, reverse=1)),
        one_node("LpNormalization", 13, tied, axis=axis, p=d.of(1, 2)),
        one_node("Unique", 11, tied, outputs=4, sorted=d.of(0, 1), **d.some(axis=axis)),
    )


def indexing(d):
    x = d.tensor(dtypes=("float32", "int64"))
    axis, depth = d.axis(x.ndim), d.randint(1, x.ndim)
    n, name = x.shape[axis], x.dtype.name
    free, alike = d.tensor((0, 2), 0, ["int64"]) % (2 * n) - n, d.array(*x.shape, dtype="int32") % (2 * n) - n
    rows = np.int64([[d.randrange(-n, n) for n in x.shape[:depth]] for _ in range(3)])
    reduction = d.of("add", "mul", "max", "min")
    return d.of(
        one_node("Gather", 13, x, free, axis=axis),
        one_node("GatherElements", 13, x, alike, axis=axis),
        one_node("GatherND", 13, x, rows),
        one_node("ScatterElements", 18, x, alike, d.array(*x.shape, dtype=name), axis=axis, reduction=reduction),
        one_node("ScatterND", 18, x, rows, d.array(3, *x.shape[depth:], dtype=name), reduction=reduction),
        one_node("OneHot", 11, alike.astype(np.int64), np.int64(3), np.float32([-1, 2]), axis=axis),
        one_node("Compress", 11, x, d.array(d.randint(1, n)) > 0, axis=axis),
    )


def elementwise(d):
    x = d.tensor((0, 3), 0, NUMBERS)
    y = d.array(*(d.of(1, n) for n in x.shape[d.randint(0, x.ndim) :]), dtype=x.dtype.name)
    y, real, bound = np.where(y == 0, np.ones_like(y), y), x.astype(np.float32), d.array(dtype=x.dtype.name)
    return d.of(
        one_node(d.of("Add", "Sub", "Mul", "Div", "Max", "Min", "Less", "Equal", "GreaterOrEqual"), 16, x, y),
        one_node("Mod", 13, x, y, fmod=int(x.dtype.kind == "f" or d.of(0, 1))),
        one_node("Pow", 15, x, np.array(d.of(0, 2, 3), d.of("float32", "int64"))),
        one_node("Clip", 13, x, d.of(None, bound), d.of(None, np.ones_like(bound))),
        one_node("Clip", 7, real, **d.some(min=-0.5, max=0.3)),
        one_node("Cast", 13, x, to=d.of(1, 6, 7, 9, 10, 11)),
        one_node(d.of("Abs", "Neg", "Sign"), 13, x),
        one_node(d.of("Elu", "Selu", "LeakyRelu", "HardSigmoid", "ThresholdedRelu"), 10, real, **d.some(alpha=0.3)),
        one_node("PRelu", d.of(7, 16), real, y.astype(np.float32)),
        one_node("Dropout", d.of(7, 10, 13), real),
    )


def normalization(d):
    x = d.tensor((3, 5), 2)
    vectors, axis = [np.abs(d.array(x.shape[1])) + 0.1 for _ in range(4)], d.axis(x.ndim)
    scale, each = d.array(*x.shape[axis:]), [np.abs(d.array(*x.shape[1:])) + 0.1 for _ in range(4)]
    return d.of(
        one_node("BatchNormalization", d.of(7, 9, 15), x, *vectors, **d.some(epsilon=0.1)),
        one_node("BatchNormalization", 7, x, *each, spatial=0),
        one_node("BatchNormalization", 15, x, *vectors, outputs=3, training_mode=1, **d.some(momentum=0.7)),
        one_node("InstanceNormalization", 7, x, *vectors[:2], epsilon=0.01),
        one_node("LayerNormalization", 17, x, scale, d.of(None, scale), outputs=d.of(1, 3), axis=axis, epsilon=0.01),
        one_node("LRN", 13, d.array(2, 5, 3, 2), size=d.of(1, 3, 7), alpha=0.4),
        one_node("MeanVarianceNormalization", d.of(9, 13), d.array(2, 3, 4, 2), **d.some(axes=[2, 3])),
    )


def regions(d):
    x, corners = d.array(2, 2, 6, 7), d.array(3, 2) * 3 + 3
    boxes, opset = np.hstack([corners, corners + np.abs(d.array(3, 2)) * 4]), d.of(10, 16)
    attributes = d.some(mode="max", output_height=2, output_width=3, sampling_ratio=2, spatial_scale=0.5)
    limits = np.int64([d.randint(0, 5)]), np.float32([d.random() / 2]), np.float32([-0.5])
    sampling = {"mode": d.of("nearest", "bilinear", "bicubic"), "padding_mode": d.of("zeros", "border", "reflection")}
    found = np.abs(d.array(2, 8, 4)), d.array(2, 2, 8)
    return d.of(
        one_node("RoiAlign", opset, x, boxes, np.int64(d.ints(3, 0, 1)), **attributes),
        one_node("NonMaxSuppression", 11, *found, *limits[: d.randint(0, 3)], center_point_box=d.of(0, 1)),
        one_node("GridSample", 16, x, d.array(2, 3, 2, 2), align_corners=d.of(0, 1), **sampling),
    )


def quantization(d):
    dtype, x = d.of("uint8", "int8"), d.tensor((2, 4), 2)
    axis = d.axis(x.ndim)
    shape = d.of((), (x.shape[axis],))
    scale, zero = np.abs(d.array(*shape)) / 20, d.array(*shape, dtype=dtype)
    # ONNX Runtime's sums of products saturate on some CPUs, unless both sides are unsigned.
    (sizes, kernel, window), step, middle = d.window(), np.float32(1 / 64), d.array(dtype="uint8")
    image, weight = d.array(1, 2, *sizes, dtype="uint8"), d.array(3, 2, *kernel, dtype="uint8")
    a, b = d.array(2, 3, 4, dtype="uint8"), d.array(4, 3, dtype="uint8")
    target, bias = (np.float32(1 / 8), middle), d.array(3, dtype="int32")
    return d.of(
        one_node("QuantizeLinear", 13, x, scale, d.of(None, zero), axis=axis),
        one_node("DequantizeLinear", 13, d.array(*x.shape, dtype=dtype), scale, d.of(None, zero), axis=axis),
        one_node("DynamicQuantizeLinear", 11, d.of(x, np.abs(x), 0 * x), outputs=3),
        one_node("MatMulInteger", 10, a, b, middle, d.of(middle, d.array(3, dtype="uint8"))),
        one_node("QLinearMatMul", 10, a, step, middle, b, step, middle, *target),
        one_node("ConvInteger", 10, image, weight, middle, middle, **window),
        one_node("QLinearConv", 10, image, step, middle, weight, step, middle, *target, bias, **window),
    )


FAMILIES = [conv, conv_transpose, pool, resize, old_resize, recurrent, cut, pad, reshaping, reduction]
FAMILIES += [along_an_axis, indexing, elementwise, normalization, regions, quantization]


def check(model, inputs):
    assert_like_runtime(model, inputs, 1e-2 if any(x.dtype == np.float16 for x in inputs.values()) else 1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_gives_what_onnx_runtime_gives(family):
    for seed in range(SAMPLES):
        model, inputs = family(Sampler(seed))
        try:
            check(model, inputs)
        except Exception as error:
            error.add_note(f"seed {seed}, {model.opset_import[0]}{model.graph.node[0]}")
            raise
