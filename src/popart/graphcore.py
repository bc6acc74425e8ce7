"""`builder.aiGraphcore`: the signatures of Graphcore's own operators."""

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from onnx import AttributeProto

from popart.enums import DataType, ReductionType, ScatterReduction
from popart.errors import popart_exception
from popart.kernels import DOMAIN
from popart.opsets import REQUIRED, bind, check_inputs
from popart.tensor_info import type_code
from treadle.errors import nearest

if TYPE_CHECKING:
    from popart.builder import Builder


class _Signature(NamedTuple):
    op_type: str
    inputs: tuple[int, int] = (1, 1)
    """The least and the most."""
    parameters: Mapping[str, Any] = {}
    outputs: int = 1


_MEAN = {"reduction": ReductionType.Mean}
_REGION = {"axes": REQUIRED, "sizes": REQUIRED}
_WINDOWS = ("dilations", "inDilations", "pads", "outPads", "strides")
MULTICONV_HINTS = (
    *("availableMemoryProportions", "partialsTypes", "planType"),
    *("perConvReservedTiles", "cycleBackOff", "enableConvDithering"),
)
SIGNATURES = {
    **{name.lower(): _Signature(name) for name in ("Detach", "Expm1", "Gelu", "GeluErf", "Log1p", "Nop", "Swish")},
    "atan2": _Signature("Atan2", (2, 2)),
    "call": _Signature("Call", (0, 2**31), {"num_outputs": REQUIRED, "callee": REQUIRED}),
    "dynamicadd": _Signature("DynamicAdd", (3, 3), _REGION),
    "dynamicslice": _Signature("DynamicSlice", (2, 2), _REGION | {"noOverlap": 0}),
    "dynamicupdate": _Signature("DynamicUpdate", (3, 3), _REGION | {"noOverlap": 0}),
    "dynamiczero": _Signature("DynamicZero", (2, 2), _REGION),
    "groupedgather": _Signature("GroupedGather", (2, 2), {"axis": 0, "group_size": 1}),
    "groupnormalization": _Signature("GroupNormalization", (3, 3), {"num_groups": REQUIRED, "epsilon": 1e-5}, 3),
    "identityloss": _Signature("IdentityLoss", (1, 1), _MEAN),
    "init": _Signature(
        "Init", (0, 0), dict.fromkeys(["shape", "data_type", "init_type"], REQUIRED) | {"batch_axis": -1}
    ),
    "l1loss": _Signature("L1", (1, 1), {"lambda": REQUIRED} | _MEAN),
    "multiconv": _Signature("MultiConv", (3, 2**31), dict.fromkeys([*_WINDOWS, *MULTICONV_HINTS])),
    "nllloss": _Signature("Nll", (2, 2), _MEAN | {"ignoreIndex": None, "inputIsLogProbability": False}),
    "printtensor": _Signature("PrintTensor", (1, 1), {"print_gradient": 1, "debugContext": "", "title": ""}),
    "reducemedian": _Signature("ReduceMedian", (1, 1), {"axes": None, "keepdims": 1}, 2),
    "scale": _Signature("Scale", (1, 1), {"scale": REQUIRED}),
    "scaledadd": _Signature("ScaledAdd", (2, 4), {"scale0": 1.0, "scale1": 1.0}),
    "scatterreduce": _Signature(
        "ScatterReduce", (2, 3), {"axis_size": REQUIRED, "axis": -1, "reduction": ScatterReduction.Sum}
    ),
}
_KINDS = dict.fromkeys(["epsilon", "lambda", "scale", "scale0", "scale1"], AttributeProto.FLOAT)
_KINDS |= dict.fromkeys(["axes", "shape", "sizes", *_WINDOWS], AttributeProto.INTS)


class AiGraphcore:
    version = 1

    def __init__(self, builder: "Builder") -> None:
        self._builder = builder

    def __dir__(self) -> list[str]:
        return sorted(SIGNATURES)

    def __getattr__(self, method: str) -> Callable[..., Any]:
        if method not in SIGNATURES:
            raise AttributeError(f"aiGraphcore.{method} is not supported{nearest(method, SIGNATURES)}")
        return functools.partial(self._add, method, SIGNATURES[method])

    def _add(self, method: str, signature: _Signature, /, *values: Any, **named: Any) -> Any:
        parameters = ({"args": REQUIRED} if signature.inputs[1] else {}) | dict(signature.parameters)
        if method == "init" and len(values) > 3 and isinstance(values[3], str):
            del parameters["batch_axis"]
        attributes = bind(method, parameters, values, named)
        name, args = str(attributes.pop("debugContext")), attributes.pop("args", [])
        count = attributes.pop("num_outputs", signature.outputs)
        if method == "multiconv":
            count, (args, attributes) = len(args), _flattened(args, attributes)
        inputs = check_inputs(signature.op_type, args, *signature.inputs)
        if method == "printtensor":
            attributes["title"] = attributes["title"] or inputs[0]
        attributes = {key: _plain(key, value) for key, value in attributes.items()}
        outputs = self._builder._add_node(signature.op_type, inputs, count, attributes, name, DOMAIN, _KINDS)
        return outputs if method in ("call", "multiconv") or count > 1 else outputs[0]


def _plain(key: str, value: Any) -> Any:
    if isinstance(value, (ReductionType, ScatterReduction)):
        name = value.name.replace("NoReduction", "None")
        return name if isinstance(value, ReductionType) else name.lower()
    if key == "reduction":
        raise TypeError(f"reduction takes a ReductionType or a ScatterReduction, not {value!r}")
    return (
        type_code(value)
        if key == "data_type" and (isinstance(value, DataType) or not isinstance(value, int))
        else value
    )


def _flattened(convolutions: Any, settings: Mapping[str, Any]) -> tuple[list[str], dict[str, list[int]]]:
    """Return three inputs for each convolution, and each setting's lists end to end."""
    inputs = [name for own in convolutions for name in [*check_inputs("MultiConv", own, 2, 3), ""][:3]]
    given = {key: settings[key] for key in _WINDOWS if settings[key]}
    for key, lists in given.items():
        if len(lists) != len(convolutions) or not all(map(len, lists)):
            raise popart_exception(f"MultiConv has {len(convolutions)} convolutions, so {key} needs as many lists")
    return inputs, {key: [value for own in lists for value in own] for key, lists in given.items()}
