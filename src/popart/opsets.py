"""`builder.aiOnnx`: a method for each operator, with the signature that PopART derives from its schema."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto

from popart.attributes import is_empty
from popart.enums import DataType
from popart.errors import popart_exception
from popart.graph_builder import GraphBuilder
from popart.model import INT32_OUTPUTS
from popart.tensor_info import type_code
from treadle.errors import did_you_mean

REQUIRED: Any = object()
_LOGICAL = {"And", "If", "Not", "Or", "Xor"}
# PopART has these operators in opsets where ONNX's checker rejects them, so the builder emits their replacements.
_SUCCESSORS = {("Scatter", 11): "ScatterElements", ("Upsample", 10): "Resize"}
_WINDOWED = {"AveragePool", "Conv", "ConvTranspose", "LpPool", "MaxPool"}
_PER_AXIS = {"dilations": 1, "kernel_shape": 1, "pads": 2, "strides": 1}
_NEWEST_OF_POPART = 11


def bind(method: str, parameters: Mapping[str, Any], values: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any]:
    """Bind arguments like `inspect.Signature.bind`, which cannot be used because a parameter may be named `lambda`."""
    parameters = {**parameters, "debugContext": ""}
    if len(values) > len(parameters):
        raise TypeError(f"{method}() takes at most {len(parameters)} arguments: {', '.join(parameters)}")
    positional = dict(zip(parameters, values, strict=False))
    for name in named:
        if name in positional:
            raise TypeError(f"{method}() got {name!r} twice")
        if name not in parameters:
            raise TypeError(f"{method}() has no argument {name!r}{did_you_mean(name, parameters)}")
    bound = parameters | positional | dict(named)
    if missing := [name for name, value in bound.items() if value is REQUIRED]:
        raise TypeError(f"{method}() needs {', '.join(missing)}")
    return bound


def check_inputs(op_type: str, args: Any, least: int, most: int) -> list[str]:
    if isinstance(args, str) or not all(isinstance(name, str) for name in args):
        raise TypeError(f"{op_type} takes a list of tensor ids, not {args!r}")
    if not least <= len(args) <= most:
        wanted = least if least == most else f"at least {least}" if most > 1000 else f"{least} to {most}"
        raise popart_exception(f"{op_type} has invalid number of inputs {len(args)}; it takes {wanted}")
    return list(args)


def onnx_type(dtype: Any) -> int:
    """Return the ONNX type code. A plain int is one already, but `DataType` is numbered differently."""
    return int(dtype) if isinstance(dtype, (int, np.integer)) and not isinstance(dtype, DataType) else type_code(dtype)


@functools.cache
def _schemas(version: int) -> dict[str, Any]:
    names = {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}
    schemas = [onnx.defs.get_schema(name, version) for name in names if onnx.defs.has(name, version)]
    return {
        ("logical_" if schema.name in _LOGICAL else "") + schema.name.lower(): schema
        for schema in schemas
        if not schema.deprecated or (schema.name, version) in _SUCCESSORS
    }


@functools.cache
def _parameters(method: str, version: int) -> dict[str, Any]:
    schema = _schemas(version)[method]
    if schema.name == "Constant":
        return {"value": REQUIRED} | ({"is_value_sparse": False} if version >= 11 else {})
    parameters = {"args": REQUIRED} if schema.max_input else {}
    if schema.min_output != schema.max_output:
        parameters["num_outputs"] = REQUIRED
    for attr in sorted(schema.attributes.values(), key=lambda attr: (not attr.required, attr.name)):
        if attr.name != "auto_pad":
            parameters.setdefault(attr.name, REQUIRED if attr.required else None)
    return parameters


class AiOnnx:
    def __init__(self, builder: GraphBuilder, version: int) -> None:
        self._builder = builder
        self.version = version

    def __dir__(self) -> list[str]:
        return sorted(_schemas(self.version))

    def __getattr__(self, method: str) -> Callable[..., Any]:
        if method.startswith("_"):
            raise AttributeError(method)
        if method not in _schemas(self.version):
            raise AttributeError(f"opset {self.version} has no operator {method!r}{did_you_mean(method, dir(self))}")
        return functools.partial(self._add, method)

    def _add(self, method: str, /, *values: Any, **named: Any) -> Any:
        schema, bound = _schemas(self.version)[method], {}
        # Graphcore's signatures have no `auto_pad`, so it is keyword-only.
        if "auto_pad" in named and "auto_pad" in schema.attributes:
            bound["auto_pad"] = named.pop("auto_pad")
        bound |= bind(method, _parameters(method, self.version), values, named)
        name, count = str(bound.pop("debugContext")), bound.pop("num_outputs", schema.max_output)
        inputs = check_inputs(schema.name, bound.pop("args", []), schema.min_input, schema.max_input)
        if not max(schema.min_output, 1) <= count <= schema.max_output:
            raise popart_exception(f"{schema.name} cannot have {count} outputs")
        if isinstance(sparse := bound.pop("is_value_sparse", False), str):
            name = sparse
        elif sparse:
            raise popart_exception("a sparse constant is not supported")

        attributes = _node_attributes(schema, bound)
        if schema.name == "Split" and self.version >= 18 and len(inputs) == 1:
            attributes["num_outputs"] = count
        if schema.name in _WINDOWED:
            self._check_window(schema.name, inputs, attributes)
        if schema.name.startswith("Reduce") and is_empty(bound.get("axes")) and self.version <= _NEWEST_OF_POPART:
            # Empty axes mean no reduction in PopART but all axes in ONNX, so reduce a new axis of size 1 instead.
            inputs, attributes = [self._with_new_axis(inputs[0])], {"axes": [0], "keepdims": 0}

        kinds = {key: int(found.type) for key, found in schema.attributes.items()}
        op_type = _SUCCESSORS.get((schema.name, self.version), schema.name)
        outputs = self._builder._add_node(op_type, inputs, count, attributes, name, kinds=kinds, stem=schema.name)
        if schema.name in INT32_OUTPUTS:
            self._builder._cast_last_output(INT32_OUTPUTS[schema.name], TensorProto.INT32)
        return outputs[0] if schema.max_output == 1 else outputs

    def _with_new_axis(self, name: str) -> str:
        return self._builder._add_node("Unsqueeze", [name], 1, {"axes": [0]}, stem="NewAxis")[0]

    def _check_window(self, op_type: str, inputs: list[str], attributes: Mapping[str, Any]) -> None:
        """Check the lengths of `pads`, `strides` and so on now, as PopART does. Other errors wait for the session."""
        ranks = [info.rank() - 2 for info in map(self._builder._shapes.find_declared, inputs[:2]) if info is not None]
        axes = ranks[0] if ranks else len(attributes.get("kernel_shape", ()))
        for key, each in _PER_AXIS.items():
            if axes > 0 and key in attributes and (found := len(attributes[key])) != each * axes:
                raise popart_exception(
                    f"{op_type} has {axes} spatial axes, so {key} needs {each * axes} values, not {found}"
                )


def _node_attributes(schema: Any, bound: Mapping[str, Any]) -> dict[str, Any]:
    attributes = {}
    for key, value in bound.items():
        if value is None or (is_empty(value) and key != "value" and not schema.attributes[key].required):
            continue
        if key in ("to", "dtype"):
            value = onnx_type(value)
        elif schema.name == "ConstantOfShape":
            value = np.reshape(value, -1)
        attributes[key] = value
    return attributes
