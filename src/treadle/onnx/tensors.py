"""Converts the tensors stored in an ONNX file to torch tensors and back."""

from dataclasses import dataclass

import numpy as np
import torch
from onnx import AttributeProto, NodeProto, SparseTensorProto, TensorProto, helper, numpy_helper
from torch import Tensor

from treadle.errors import InputError, UnsupportedError

DTYPES: dict[int, torch.dtype] = {
    TensorProto.BOOL: torch.bool,
    TensorProto.BFLOAT16: torch.bfloat16,
    TensorProto.FLOAT16: torch.float16,
    TensorProto.FLOAT: torch.float32,
    TensorProto.DOUBLE: torch.float64,
    TensorProto.INT8: torch.int8,
    TensorProto.INT16: torch.int16,
    TensorProto.INT32: torch.int32,
    TensorProto.INT64: torch.int64,
    TensorProto.UINT8: torch.uint8,
    TensorProto.UINT16: torch.uint16,
    TensorProto.UINT32: torch.uint32,
    TensorProto.UINT64: torch.uint64,
}
CODES = {dtype: code for code, dtype in DTYPES.items()}
_BFLOAT16 = helper.tensor_dtype_to_np_dtype(TensorProto.BFLOAT16)


def dtype_of(code: int) -> torch.dtype:
    if code not in DTYPES:
        name = TensorProto.DataType.Name(code) if code in TensorProto.DataType.values() else code
        raise UnsupportedError(f"the type {name} is not supported")
    return DTYPES[code]


def from_numpy(array: np.ndarray) -> Tensor:
    """Return a copy. torch cannot read NumPy's bfloat16, so that is reinterpreted through int16."""
    if array.dtype == _BFLOAT16:
        return from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.tensor(np.asarray(array, order="C"))


def to_numpy(tensor: Tensor) -> np.ndarray:
    if tensor.dtype == torch.bfloat16:
        return to_numpy(tensor.view(torch.int16)).view(_BFLOAT16)
    return tensor.numpy(force=True)


def decode(proto: TensorProto | SparseTensorProto) -> Tensor:
    if isinstance(proto, SparseTensorProto):
        values, indices = decode(proto.values), decode(proto.indices)
        dense = values.new_zeros(tuple(proto.dims))
        (dense.view(-1) if indices.ndim == 1 else dense).index_put_(tuple(torch.atleast_2d(indices.t())), values)
        return dense
    dtype_of(proto.data_type)
    if min(proto.dims, default=0) < 0:
        raise ValueError(f"its shape is {proto.dims}")
    return from_numpy(numpy_helper.to_array(proto))


@dataclass(frozen=True, eq=False)
class StoredTensor:
    """A reference to a tensor in a model's proto: an initializer, or a Constant node's attribute."""

    name: str
    proto: TensorProto | SparseTensorProto | AttributeProto
    is_constant_node: bool = False
    tied_by: NodeProto | None = None
    """The Identity node that the exporter wrote instead of this tensor. `proto` is then that node's input."""

    @classmethod
    def of_constant(cls, name: str, attribute: AttributeProto) -> "StoredTensor":
        wraps = attribute.type in (attribute.TENSOR, attribute.SPARSE_TENSOR)
        return cls(name, helper.get_attribute_value(attribute) if wraps else attribute, is_constant_node=True)

    @property
    def writable(self) -> bool:
        return not isinstance(self.proto, SparseTensorProto)

    def read(self) -> Tensor:
        try:
            if not isinstance(self.proto, AttributeProto):
                return decode(self.proto)
            if self.proto.type in (AttributeProto.STRING, AttributeProto.STRINGS):
                dtype_of(TensorProto.STRING)
            integer = self.proto.type in (AttributeProto.INT, AttributeProto.INTS)
            return torch.tensor(helper.get_attribute_value(self.proto), dtype=torch.int64 if integer else torch.float32)
        except UnsupportedError as error:
            raise UnsupportedError(f"tensor {self.name!r}: {error}") from None
        except (IndexError, RuntimeError, TypeError, ValueError) as error:
            raise InputError(f"tensor {self.name!r} is damaged: {error}") from error

    def write(self, tensor: Tensor) -> None:
        """Replace the values. The type, the name and the metadata stay as they are."""
        proto = self.proto
        if isinstance(proto, AttributeProto):
            if proto.type == AttributeProto.FLOAT:
                proto.f = tensor.item()
            else:
                proto.floats[:] = tensor.tolist()
            return
        assert isinstance(proto, TensorProto)
        cast = tensor.detach().to(DTYPES[proto.data_type])
        if cast.dtype != tensor.dtype and (cast.isinf() & tensor.isfinite()).any():
            raise InputError(f"{self.name!r} has values too large for the file's {cast.dtype}")
        array = to_numpy(cast)
        field = helper.tensor_dtype_to_field(proto.data_type)
        if proto.HasField("raw_data"):
            proto.raw_data = numpy_helper.from_array(array).raw_data
        else:
            getattr(proto, field)[:] = getattr(helper.make_tensor("", proto.data_type, array.shape, array), field)

    def release(self) -> None:
        """Free the proto's bytes, for a tensor that now lives in the module. `write` restores them."""
        if isinstance(self.proto, TensorProto) and self.proto.HasField("raw_data"):
            self.proto.raw_data = b""
