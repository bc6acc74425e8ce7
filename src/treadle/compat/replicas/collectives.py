"""Graphcore's cross-replica operations and distributed batch norm, all built on one differentiable all-gather."""

import math
from typing import Any

import keras
import torch
import torch.nn.functional as F
from keras.src.backend.common.symbolic_scope import in_symbolic_scope
from torch import Tensor

from treadle.compat.names import find, provide
from treadle.compat.patching import Function, monkeypatch
from treadle.compat.replicas.lockstep import running_replica
from treadle.compat.tensors import convert
from treadle.errors import DimensionError, InputError, UnsupportedError
from treadle.ipu.config import system
from treadle.ipu.options import check_int
from treadle.keras.context import UNBIASED

_IPU = "tensorflow.python.ipu"


class _AllToAll(torch.autograd.Function):
    """Sends row `i` to replica `i` of a group of `len(rows)` neighbours. The gradient goes back the same way."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, name: str) -> Tensor:
        ctx.name, size, replica = name, len(rows), running_replica()
        if replica is None:
            return rows.clone()

        def exchange(sent: list[Tensor]) -> list[Tensor]:
            groups = [sent[start : start + size] for start in range(0, len(sent), size)]
            return [torch.stack([each[place] for each in group]) for group in groups for place in range(size)]

        return replica.collective(name, rows, exchange, (rows.shape, rows.dtype))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _AllToAll.apply(gradient, f"the gradient of {ctx.name}"), None


def replica_count(name: str) -> int:
    """Return the number of replicas that the operation `name` spans."""
    if replica := running_replica():
        return replica.count
    if (count := system().devices or 1) > 1 and not in_symbolic_scope():
        raise UnsupportedError(f"with auto_select_ipus={count}, {name} works only under strategy.run, not in `fit`")
    return count


def _group_size(name: str, argument: str, size: int | None) -> int:
    count = replica_count(name)
    if size is not None and count % check_int(size, argument, minimum=1):
        raise InputError(f"{name} has {argument}={size}, which does not divide the {count} replicas")
    return size or count


def _gather(x: Any, size: int, name: str) -> Tensor:
    x = convert(x)
    return _AllToAll.apply(x.expand(size, *x.shape), name)


def _reduce(rows: Tensor, *, mean: bool) -> Tensor:
    return find("tensorflow.reduce_mean" if mean else "tensorflow.reduce_sum")(rows, 0)


def _operation(module: str) -> Function:
    def declare(function: Function) -> Function:
        provide(function, f"{_IPU}.ops.{module}.{function.__name__}")
        provide(find(f"{_IPU}.ops.{module}"), f"{_IPU}.{module}")
        return function

    return declare


@_operation("replication_ops")
def replication_index(name: str | None = None) -> Tensor:
    replica_count("replication_index")
    return convert(replica.index if (replica := running_replica()) else 0)


@_operation("cross_replica_ops")
def cross_replica_sum(x: Any, replica_group_size: int | None = None, name: str | None = None) -> Tensor:
    size = _group_size("cross_replica_sum", "replica_group_size", replica_group_size)
    return _reduce(_gather(x, size, "cross_replica_sum"), mean=False)


@_operation("cross_replica_ops")
def cross_replica_mean(x: Any, replica_group_size: int | None = None, name: str | None = None) -> Tensor:
    size = _group_size("cross_replica_mean", "replica_group_size", replica_group_size)
    return _reduce(_gather(x, size, "cross_replica_mean"), mean=True)


@_operation("cross_replica_ops")
def assume_equal_across_replicas(tensors: Any, inplace: bool = False) -> Any:
    """Only Graphcore's compiler needs this promise. Here replicas that then take different paths get an error."""
    return tensors


@_operation("all_to_all_op")
def all_gather(x: Any, replication_factor: int, name: str | None = None) -> Any:
    """Return [replication_factor, *x.shape], or a list of those for a list."""
    if isinstance(x, (list, tuple)):
        return [all_gather(convert(each), replication_factor) for each in x]
    return _gather(x, _group_size("all_gather", "replication_factor", replication_factor), "all_gather")


@_operation("all_to_all_op")
def all_to_all(
    x: Any, split_dimension: int, concat_dimension: int, replication_factor: int, name: str | None = None
) -> Tensor:
    x, size = convert(x), _group_size("all_to_all", "replication_factor", replication_factor)
    if x.shape[split_dimension] % size:
        raise DimensionError(f"all_to_all cannot split axis {split_dimension} of {tuple(x.shape)} into {size} parts")
    received = _AllToAll.apply(torch.stack(x.chunk(size, split_dimension)), "all_to_all")
    return torch.cat(received.unbind(), concat_dimension)


@_operation("reduce_scatter_op")
def reduce_scatter(x: Any, replication_factor: int, op: str = "COLLECTIVE_OP_ADD", name: str | None = None) -> Any:
    """Reduce a vector over the replicas, pad it with zeros to equal parts, and return this replica's part."""
    if isinstance(x, (list, tuple)):
        return [reduce_scatter(convert(each), replication_factor, op) for each in x]
    if op not in ("COLLECTIVE_OP_ADD", "COLLECTIVE_OP_MEAN"):
        raise UnsupportedError(
            f"reduce_scatter does not support op={op!r}; use COLLECTIVE_OP_ADD or COLLECTIVE_OP_MEAN"
        )
    x, size = convert(x), _group_size("reduce_scatter", "replication_factor", replication_factor)
    if x.ndim != 1:
        raise DimensionError(f"reduce_scatter takes a vector; found the shape {tuple(x.shape)}")
    parts = F.pad(x, (0, -len(x) % size)).view(size, math.ceil(len(x) / size))
    return _reduce(_AllToAll.apply(parts, "reduce_scatter"), mean=op == "COLLECTIVE_OP_MEAN")


def norm_group_size(layer: Any) -> int:
    """Return how many replicas share a batch norm's statistics. Graphcore distributes only fused batch norms."""
    if running_replica() is None or not getattr(layer, UNBIASED, False):
        return 1
    return _group_size("IPUConfig", "distributed_batch_norm_replica_group_size", system().norm_group)


@monkeypatch(keras.layers.BatchNormalization, "_moments")
def _moments_of_the_group(moments: Function, self: Any, inputs: Tensor, mask: Any) -> Any:
    if (size := norm_group_size(self)) == 1:
        return moments(self, inputs, mask)
    means, variances = _gather(torch.stack(moments(self, inputs, mask)), size, f"batch norm {self.name}").unbind(1)
    mean = means.mean(0)
    return mean, (variances + (means - mean).square()).mean(0)
