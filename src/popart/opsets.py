"""`builder.aiOnnx`: a method for each operator, with the signature that PopART derives from its schema."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import onnx
from onnx import TensorProto

from popart.errors import popart_exception
from popart.tensor_info import type_code
from treadle.errors import nearest

if TYPE_CHECKING:
    from popart.builder import Builder

REQUIRED: Any = object()
_LOGICAL = {"And", "If", "Not", "Or", "Xor"}
# ONNX gives these indices as INT64, and PopART as INT32.
INT32_OUTPUTS = {"ArgMax": 0, "ArgMin": 0, "TopK": 1}


def bind(method: str, parameters: Mapping[str, Any], values: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any]:
    """Match arguments with parameters and their defaults. `inspect` would refuse one named `lambda`."""
    parameters = {**parameters, "debugContext": ""}
    if len(values) > len(parameters):
        raise TypeError(f"{method}() takes at most {len(parameters)} arguments: {', '.join(parameters)}")
    given = dict(zip(parameters, values, strict=False))
    for name in named:
        if name in given or name not in parameters:
            raise TypeError(
                f"{method}() got {name!r} twice"
                if name in given
                else f"{method}() has no argument {name!r}{nearest(name, parameters)}"
            )
    bound = parameters | given | dict(named)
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


@functools.cache
def _schemas(version: int) -> dict[str, Any]:
    names = {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}
    return {
        f"logical_{name.lower()}" if name in _LOGICAL else name.lower(): onnx.defs.get_schema(name, version)
        for name in names
        if onnx.defs.has(name, version)
    }


class AiOnnx:
    def __init__(self, builder: "Builder", version: int) -> None:
        self._builder = builder
        self.version = version

    def __dir__(self) -> list[str]:
        return sorted(_schemas(self.version))

    def __getattr__(self, method: str) -> Callable[..., Any]:
        if method.startswith("_") or method not in _schemas(self.version):
            raise AttributeError(
                method
                if method.startswith("_")
                else f"opset {self.version} has no operator {method!r}{nearest(method, dir(self))}"
            )
        return functools.partial(self._add, method, _schemas(self.version)[method])

    def _add(self, method: str, schema: Any, /, *values: Any, **named: Any) -> Any:
        several = schema.min_output != schema.max_output
        parameters = ({"args": REQUIRED} if schema.max_input else {}) | ({"num_outputs": REQUIRED} if several else {})
        if schema.name == "Constant":
            parameters = {"value": REQUIRED} | ({"is_value_sparse": False} if self.version >= 11 else {})
        else:
            ordered = sorted(schema.attributes.values(), key=lambda a: (not a.required, a.name))
            parameters |= {
                a.name: REQUIRED if a.required else None for a in ordered if a.name not in (*parameters, "auto_pad")
            }
        # Graphcore's API has no `auto_pad`, so here it can only come by name.
        attributes = (
            {"auto_pad": named.pop("auto_pad")} if "auto_pad" in named.keys() & schema.attributes.keys() else {}
        )
        attributes |= bind(method, parameters, values, named)
        name, args = str(attributes.pop("debugContext")), attributes.pop("args", [])
        count = attributes.pop("num_outputs", schema.max_output)
        if attributes.pop("is_value_sparse", False):
            raise popart_exception("a sparse constant is not supported")
        if not schema.min_output <= count <= schema.max_output:
            raise popart_exception(f"{schema.name} cannot have {count} outputs")
        if schema.name == "Split" and self.version >= 18 and len(args) == 1:
            attributes["num_outputs"] = count
        if isinstance(attributes.get("to"), str):
            attributes["to"] = type_code(attributes["to"])
        kinds = {key: int(attribute.type) for key, attribute in schema.attributes.items()}
        inputs = check_inputs(schema.name, args, schema.min_input, schema.max_input)
        outputs = self._builder._add_node(schema.name, inputs, count, attributes, name, kinds=kinds)
        if schema.name in INT32_OUTPUTS:
            self._builder._cast_last(INT32_OUTPUTS[schema.name], TensorProto.INT32)
        return outputs if several or count > 1 else outputs[0]
