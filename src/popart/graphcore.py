"""`builder.aiGraphcore`: the signatures of Graphcore's own operators."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from onnx import AttributeProto

from popart.attributes import is_empty
from popart.enums import DataType, ReductionType, ScatterReduction
from popart.errors import popart_exception
from popart.graph_builder import GraphBuilder
from popart.kernels import DOMAIN
from popart.opsets import REQUIRED, bind, check_inputs, onnx_type
from treadle.errors import did_you_mean


class _Signature(NamedTuple):
    op_type: str
    inputs: tuple[int, int] = (1, 1)
    """The minimum and maximum number of inputs."""
    parameters: Mapping[str, Any] = {}
    outputs: int = 1


_MEAN = {"reduction": ReductionType.Mean}
_REGION = {"axes": REQUIRED, "sizes": REQUIRED}
_WINDOWS = ("dilations", "inDilations", "pads", "outPads", "strides")
MULTICONV_HINTS = (
    *("availableMemoryProportions", "partialsTypes", "planType"),
    *("perConvReservedTiles", "cycleBackOff", "enableConvDithering"),
)
_UNARY = ("BitwiseNot", "Detach", "Expm1", "Gelu", "GeluErf", "Log1p", "NearbyInt", "Nop", "Round", "Swish")
_BINARY = ("Atan2", "BitwiseAnd", "BitwiseOr", "BitwiseXnor", "BitwiseXor", "Fmod", "Remainder")
SIGNATURES = {
    **{name.lower(): _Signature(name) for name in _UNARY},
    **{name.lower(): _Signature(name, (2, 2)) for name in _BINARY},
    "batchnormalization": _Signature(
        "BatchNormalization", (5, 5), {"num_outputs": REQUIRED, "epsilon": 1e-5, "momentum": 0.9}
    ),
    "bucketize": _Signature("Bucketize", (2, 2), {"right": False}),
    "call": _Signature("Call", (0, 2**31), {"num_outputs": REQUIRED, "callee": REQUIRED}),
    "ctcloss": _Signature("Ctc", (4, 4), _MEAN | {"blank": 0, "outDataType": "UNDEFINED", "zeroInfinity": False}),
    "depthtospace": _Signature("DepthToSpace", (1, 1), {"blocksize": REQUIRED, "mode": "DCR"}),
    "dynamicadd": _Signature("DynamicAdd", (3, 3), _REGION),
    "dynamicslice": _Signature("DynamicSlice", (2, 3), _REGION | {"noOverlap": 0}),
    "dynamicupdate": _Signature("DynamicUpdate", (3, 3), _REGION | {"noOverlap": 0}),
    "dynamiczero": _Signature("DynamicZero", (2, 2), _REGION),
    "groupedgather": _Signature("GroupedGather", (2, 2), {"axis": 0, "group_size": 1}),
    "groupnormalization": _Signature("GroupNormalization", (3, 3), {"num_groups": REQUIRED, "epsilon": 1e-5}, 3),
    "identityloss": _Signature("IdentityLoss", (1, 1), _MEAN),
    "incrementmod": _Signature("IncrementMod", (1, 1), {"increment": REQUIRED, "modulus": REQUIRED}),
    "init": _Signature(
        "Init", (0, 0), dict.fromkeys(["shape", "data_type", "init_type"], REQUIRED) | {"batch_axis": -1}
    ),
    "l1loss": _Signature("L1", (1, 1), {"lambda": REQUIRED} | _MEAN),
    "multiconv": _Signature("MultiConv", (3, 2**31), dict.fromkeys([*_WINDOWS, *MULTICONV_HINTS])),
    "nllloss": _Signature("Nll", (2, 2), _MEAN | {"ignoreIndex": None, "inputIsLogProbability": False}),
    "printtensor": _Signature("PrintTensor", (1, 1), {"print_gradient": 1, "debugContext": "", "title": ""}),
    "reducemedian": _Signature("ReduceMedian", (1, 1), {"axes": None, "keepdims": 1}, 2),
    "reshape": _Signature("Reshape", (1, 1), {"shape": REQUIRED}),
    "reverse": _Signature("Reverse", (1, 1), {"dimensions": REQUIRED}),
    "scale": _Signature("Scale", (1, 1), {"scale": REQUIRED}),
    "scaledadd": _Signature("ScaledAdd", (2, 4), {"scale0": 1.0, "scale1": 1.0}),
    "scatterreduce": _Signature(
        "ScatterReduce", (2, 3), {"axis_size": REQUIRED, "axis": -1, "reduction": ScatterReduction.Sum}
    ),
    "shapeddropout": _Signature("ShapedDropout", (1, 1), {"shape": REQUIRED, "ratio": 0.5}),
    "slice": _Signature("Slice", (1, 1), {"ends": REQUIRED, "starts": REQUIRED, "axes": None}),
    "subsample": _Signature("Subsample", (1, 1), {"strides": REQUIRED}),
}
_FLOAT = ("epsilon", "increment", "lambda", "modulus", "momentum", "ratio", "scale", "scale0", "scale1")
_INTS = ("axes", "dimensions", "ends", "shape", "sizes", "starts", *_WINDOWS)
_KINDS = dict.fromkeys(_FLOAT, AttributeProto.FLOAT) | dict.fromkeys(_INTS, AttributeProto.INTS)


class AiGraphcore:
    version = 1

    def __init__(self, builder: GraphBuilder) -> None:
        self._builder = builder

    def __dir__(self) -> list[str]:
        return sorted(SIGNATURES)

    def __getattr__(self, method: str) -> Callable[..., Any]:
        if method not in SIGNATURES:
            raise AttributeError(f"aiGraphcore.{method} is not supported{did_you_mean(method, SIGNATURES)}")
        return functools.partial(self._add, method, SIGNATURES[method])

    def _add(self, method: str, signature: _Signature, /, *values: Any, **named: Any) -> Any:
        parameters = ({"args": REQUIRED} if signature.inputs[1] else {}) | dict(signature.parameters)
        if method == "init" and len(values) > 3 and isinstance(values[3], str):
            del parameters["batch_axis"]
        bound = bind(method, parameters, values, named)
        name, args = str(bound.pop("debugContext")), bound.pop("args", [])
        count = bound.pop("num_outputs", signature.outputs)
        if method == "multiconv":
            count = len(args)
            args, bound = _flatten_multiconv(args, bound)
        elif method == "reshape" and isinstance(args, str):
            # Only `reshape` takes a single id instead of a list.
            args = [args]
        inputs = check_inputs(signature.op_type, args, *signature.inputs)
        if method == "printtensor":
            bound["title"] = bound["title"] or inputs[0]
        if method == "ctcloss" and bound["outDataType"] == "UNDEFINED":
            del bound["outDataType"]
        if method == "batchnormalization" and not 1 <= count <= 5:
            raise popart_exception(f"BatchNormalization cannot have {count} outputs; use 1 to infer, or 5 to train")
        if method == "subsample" and min(bound["strides"], default=1) < 1:
            raise popart_exception(f"Subsample needs positive strides, not {bound['strides']}")
        attributes = {key: _attribute_value(method, key, value) for key, value in bound.items() if value is not None}
        outputs = self._builder._add_node(signature.op_type, inputs, count, attributes, name, DOMAIN, _KINDS)
        return outputs if method in ("batchnormalization", "call", "multiconv") or count > 1 else outputs[0]


def _attribute_value(method: str, key: str, value: Any) -> Any:
    if key in ("data_type", "outDataType"):
        return onnx_type(DataType(value) if key == "data_type" and isinstance(value, (int, np.integer)) else value)
    if key != "reduction":
        return value
    kind = ScatterReduction if method == "scatterreduce" else ReductionType
    if not isinstance(value, kind):
        raise TypeError(f"{method}() takes a {kind.__name__} as its reduction, not {value!r}")
    name = value.name.replace("NoReduction", "None")
    return name.lower() if kind is ScatterReduction else name


def _flatten_multiconv(convolutions: Any, settings: Mapping[str, Any]) -> tuple[list[str], dict[str, list[int]]]:
    """Return MultiConv's inputs, three per convolution, and each setting's per-convolution lists joined into one."""
    inputs = [name for group in convolutions for name in [*check_inputs("MultiConv", group, 2, 3), ""][:3]]
    flat = {}
    for key in _WINDOWS:
        lists = settings[key]
        if lists is None or all(map(is_empty, lists)):
            continue
        if len(lists) != len(convolutions) or any(map(is_empty, lists)):
            raise popart_exception(f"MultiConv has {len(convolutions)} convolutions, so {key} needs as many lists")
        flat[key] = [value for group in lists for value in group]
    return inputs, flat
