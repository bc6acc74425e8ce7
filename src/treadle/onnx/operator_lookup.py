"""Checks a node against ONNX's schema, and looks up the operator that runs it."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx
import torch
from onnx import AttributeProto, helper

from treadle.errors import InputError, UnsupportedError
from treadle.onnx import registry
from treadle.onnx.graph import Node
from treadle.onnx.tensors import decode, dtype_of
from treadle.onnx.values import Static


def bind_operator(node: Node, attrs: Mapping[str, AttributeProto], expansion: Callable[..., Any]) -> None:
    """Set the node's `operator` and `attributes`, and its `expand` if ONNX defines the operator as a function."""
    schema = _schema(node, attrs)
    defaults = {key: a.default_value for key, a in schema.attributes.items() if a.default_value.name} if schema else {}
    operator = registry.find(node.domain, node.op_type, node.opset)
    if schema and (schema.has_function or schema.has_context_dependent_function):
        node.expand = expansion(node, defaults | dict(attrs))
    if operator is None:
        if node.expand is None:
            raise UnsupportedError
        return
    for key, attribute in (defaults | dict(attrs)).items():
        if key not in operator.attributes:
            if key not in defaults or _value(attribute) != _value(defaults[key]):
                raise UnsupportedError(f"the attribute {key} is not supported")
        elif torch.dtype in operator.attributes[key]:
            node.attributes[key] = dtype_of(attribute.i) if attribute.i else None
        elif attribute.type != attribute.GRAPH:
            value = node.attributes[operator.renamed.get(key, key)] = _value(attribute)
            choices = [choice for choice in operator.attributes[key] if isinstance(choice, (int, str))]
            if choices and value not in choices:
                raise UnsupportedError(f"{key}={value!r} is not supported")
    node.operator = operator


def _schema(node: Node, attrs: Mapping[str, AttributeProto]) -> Any:
    """Return ONNX's definition of the node, if it has one, after checking the node against it."""
    newest = onnx.defs.onnx_opset_version()
    if not onnx.defs.has(node.op_type, node.opset, node.domain):
        if node.domain:
            return None
        raise UnsupportedError
    schema: Any = onnx.defs.get_schema(node.op_type, node.opset, node.domain)
    # A node from an opset before OLDEST_OPSET is accepted if its operator's definition is unchanged in OLDEST_OPSET.
    oldest = schema if node.domain else onnx.defs.get_schema(node.op_type, max(node.opset, registry.OLDEST_OPSET))
    if oldest.since_version > node.opset or (not node.domain and node.opset > newest):
        raise UnsupportedError(f"only opsets {registry.OLDEST_OPSET} to {newest} are read")
    if not schema.min_input <= len(node.inputs) <= schema.max_input or len(node.outputs) > schema.max_output:
        raise InputError(f"{node} cannot have {len(node.inputs)} inputs and {len(node.outputs)} outputs")
    for key, attribute in schema.attributes.items():
        if attribute.required and key not in attrs:
            raise InputError(f"{node} lacks its attribute {key}")
    for key, value in attrs.items():
        if key not in schema.attributes:
            raise UnsupportedError(f"ONNX defines no attribute {key}")
        if value.type != int(schema.attributes[key].type):
            raise InputError(f"the attribute {key} of {node} must be of type {schema.attributes[key].type.name}")
    return schema


def _value(attribute: AttributeProto) -> Any:
    def convert(item: Any) -> Any:
        if isinstance(item, float):
            # Take the float32's shortest decimal, so that an epsilon of 1e-5 is exactly 1e-5 in float64 too.
            return float(str(np.float32(item)))
        if isinstance(item, onnx.TensorProto):
            return Static(decode(item))
        return item.decode(errors="replace") if isinstance(item, bytes) else item

    value = helper.get_attribute_value(attribute)
    return list(map(convert, value)) if isinstance(value, list) else convert(value)
