"""Splits tensors evenly over a group, as DTensors, and moves the parts in buckets.

DTensor takes a second to import, so only a sharded run loads it.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from treadle.engine import hardware
from treadle.engine.core import Tensors
from treadle.engine.distributed.buckets import TensorSpec, make_buckets
from treadle.engine.distributed.collectives import Group, detect_lost_worker

MIN_ELEMENTS = 8192
"""A smaller tensor stays whole on every process. This is also PopART's default limit."""


def is_dtensor(value: object) -> bool:
    return isinstance(value, Tensor) and hasattr(value, "full_tensor")


def unsharded(tensor: Any) -> Tensor:
    """Return a DTensor's whole value, which is a collective, or any other tensor as it is."""
    return tensor.full_tensor() if is_dtensor(tensor) else tensor


class Shards:
    """How tensors are split depends only on their shape, so a weight, its gradient and its state are split alike."""

    def __init__(self, group: Group, device: torch.device) -> None:
        from torch.distributed.device_mesh import DeviceMesh

        assert group.handle is not None
        self.group, self.device = group, device
        self._mesh = DeviceMesh.from_group(group.handle, device.type)
        self._mirrors: dict[int, tuple[Tensor, Any]] = {}

    def axis(self, shape: Sequence[int]) -> int | None:
        """Return the axis that splits most evenly and leaves no process without a part, or None to keep it whole."""
        size = self.group.size
        usable = [axis for axis, length in enumerate(shape) if (size - 1) * self._chunk(length) < length]
        if not usable or math.prod(shape) < MIN_ELEMENTS:
            return None
        return min(usable, key=lambda axis: self._chunk(shape[axis]) / shape[axis])

    def part(self, tensor: Tensor) -> Tensor:
        """Return a view of this process's part of a whole tensor."""
        axis = self.axis(tensor.shape)
        return tensor.detach() if axis is None else tensor.detach().chunk(self.group.size, axis)[self.group.rank]

    def local(self, tensor: Tensor, *, copy: bool) -> Tensor:
        """Return `part` on the device, and contiguous if it is split, since fused optimizers go by memory order."""
        if self.axis(tensor.shape) is None:
            return tensor.detach().to(self.device)
        return self.part(tensor).to(self.device, memory_format=torch.contiguous_format, copy=copy).contiguous()

    def wrap(self, part: Tensor, shape: Sequence[int]) -> Tensor:
        """Return the DTensor of this whole shape, whose local part shares its memory with `part`."""
        from torch.distributed.tensor import DTensor

        strides = part.stride() if self.axis(shape) is None else TensorSpec.contiguous(shape, part.dtype, "").strides
        return DTensor.from_local(part, self._mesh, self._placements(shape), shape=torch.Size(shape), stride=strides)

    def distribute(self, tensor: Any) -> Tensor:
        """Return a whole tensor, or a DTensor of any placement, as a DTensor that is split in the usual way."""
        if not is_dtensor(tensor):
            return self.wrap(self.local(tensor, copy=True), tensor.shape)
        placements = self._placements(tensor.shape)
        if tensor.placements == placements and tensor.device.type == self.device.type:
            return tensor
        return self.wrap(tensor.redistribute(placements=placements).to_local().to(self.device), tensor.shape)

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return self.wrap(torch.empty(self._part_shape(shape), dtype=dtype, device=self.device), shape)

    def mirror(self, tensor: Tensor) -> Tensor:
        """Return a DTensor that stands in for a front end's whole tensor, which waits on the host for `write_back`."""
        if id(tensor) not in self._mirrors:
            self._mirrors[id(tensor)] = tensor, self.wrap(self.local(tensor, copy=False), tensor.shape)
            tensor.data = tensor.data.to(self.device if self.axis(tensor.shape) is None else "cpu")
        return self._mirrors[id(tensor)][1]

    def write_back(self) -> None:
        pairs, self._mirrors = {str(index): pair for index, pair in enumerate(self._mirrors.values())}, {}
        parts = {key: mirror.to_local() for key, (_, mirror) in pairs.items()}
        self.all_gather(parts, {key: whole for key, (whole, _) in pairs.items()})

    def mixing(self) -> AbstractContextManager[None]:
        """In the block, a plain tensor that meets a DTensor counts as being the same on every process."""
        from torch.distributed.tensor.experimental import implicit_replication

        return implicit_replication()

    @torch.no_grad()
    def all_gather(self, parts: Mapping[str, Tensor], into: Mapping[str, Tensor]) -> None:
        """Overwrite each tensor of `into` with all processes' parts. One that is not split gets this process's."""
        specs = {name: TensorSpec.contiguous(x.shape, x.dtype, "") for name, x in into.items()}
        for name in [name for name, spec in specs.items() if self.axis(spec.shape) is None]:
            if parts[name].data_ptr() != into[name].data_ptr():
                into[name].copy_(parts[name])
            del specs[name]
        for names in make_buckets(specs):
            rows, slots = self._buffer({name: specs[name] for name in names})
            for name, slot in slots.items():
                self._own(slot[self.group.rank], specs[name].shape).copy_(parts[name])
            with detect_lost_worker(self.device.type):
                dist.all_gather(list(rows), rows[self.group.rank].clone(), self.group.handle)
            for name, slot in slots.items():
                for packed, whole in self._pairs(slot, into[name].detach()):
                    whole.copy_(packed)

    def start_reduce_scatter(self, tensors: Tensors, specs: Mapping[str, TensorSpec]) -> Callable[[], Tensors]:
        """Start to sum a bucket, popping its `tensors`. Return a function that waits for this process's parts."""
        rows, slots = self._buffer(specs)
        for name, slot in slots.items():
            for packed, whole in self._pairs(slot, tensors.pop(name)) if name in tensors else ():
                packed.copy_(whole)
        total, shapes = torch.empty_like(rows[0]), {name: slot.shape[1:] for name, slot in slots.items()}
        with detect_lost_worker(self.device.type):
            work = dist.reduce_scatter(total, list(rows), group=self.group.handle, async_op=True)

        def wait() -> Tensors:
            with detect_lost_worker(self.device.type):
                work.wait()
            sums = zip(shapes, total.split([shape.numel() for shape in shapes.values()]), strict=True)
            return {name: self._own(flat.view(shapes[name]), specs[name].shape).contiguous() for name, flat in sums}

        return wait

    def _chunk(self, length: int) -> int:
        return -(-length // self.group.size)

    def _part_shape(self, shape: Sequence[int]) -> torch.Size:
        return self.part(torch.empty(shape, device="meta")).shape

    def _placements(self, shape: Sequence[int]) -> tuple[Any]:
        from torch.distributed.tensor import Replicate, Shard

        return (Replicate() if (axis := self.axis(shape)) is None else Shard(axis),)

    def _buffer(self, specs: Mapping[str, TensorSpec]) -> tuple[Tensor, Tensors]:
        """Return zeros with a row for each rank, and each tensor's view of them: [ranks, split axis, other axes]."""
        if self.device.type == "cpu":  # Earlier buckets leave holes between the lasting parts, as large as the model.
            hardware.return_freed_memory()
        shapes = {}
        for name, spec in specs.items():
            others = list(spec.shape)
            shapes[name] = self._chunk(others.pop(self.axis(spec.shape) or 0)), *others
        widths, dtype = [*map(math.prod, shapes.values())], next(iter(specs.values())).dtype
        rows = torch.zeros(self.group.size, sum(widths), dtype=dtype, device=self.device)
        return rows, {name: x.unflatten(1, shapes[name]) for name, x in zip(shapes, rows.split(widths, 1), strict=True)}

    def _own(self, row: Tensor, shape: Sequence[int]) -> Tensor:
        """Return this rank's row of a tensor's slot, without its padding, and with the tensor's order of axes."""
        axis = self.axis(shape) or 0
        return row[: shape[axis] - self.group.rank * len(row)].movedim(0, axis)

    def _pairs(self, slot: Tensor, tensor: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield matching views of a slot and its whole tensor. Only the last rank's part can be short."""
        moved, (ranks, chunk) = tensor.movedim(self.axis(tensor.shape) or 0, 0), slot.shape[:2]
        full = (ranks - 1) * chunk
        yield slot[:-1], moved[:full].unflatten(0, (ranks - 1, chunk))
        yield slot[-1, : len(moved) - full], moved[full:]
