"""Process groups and collectives for a job that `torchrun` started."""

import atexit
import functools
import os
import pickle
import time
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.rendezvous import rendezvous

from treadle.engine import hardware
from treadle.engine.core import copy_into, pytree
from treadle.engine.distributed.buckets import FlatBuffer, TensorSpec, make_buckets
from treadle.engine.distributed.restarts import agree_on_attempt
from treadle.errors import InputError, UnsupportedError

TIMEOUT = timedelta(minutes=10)
"""How long to wait for an unresponsive process. A process that has exited is noticed at once."""

_GLOO_DTYPES = {torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64}
_GLOO_DTYPES |= {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_RESTARTED = "treadle/restarted"
_Key = TypeVar("_Key")
_Result = TypeVar("_Result")
_GROUPS: list["Group"] = []  # An operator cannot take a Group as an argument, so it takes an index into this list.
_WRITES = Counter[int]()  # The number of `write_on_rank_zero` calls at each value of the world's `sync_count`.


class WorkerLost(ConnectionError):
    """Another process of the job has ended or cannot be reached."""


@contextmanager
def detect_lost_worker(device_type: str = "cpu") -> Iterator[None]:
    """Raise `WorkerLost` if the block fails. The block must only communicate, with tensors on `device_type`.

    NCCL and the store raise `DistError`, but gloo raises a plain RuntimeError, which any bug could raise too. So keep
    pickling and packing outside the block. On a device other than a CPU or CUDA GPU, a plain RuntimeError is re-raised,
    because there it means that torch has no backend for the device.
    """
    try:
        yield
    except RuntimeError as error:
        if not (isinstance(error, dist.DistError) or (type(error) is RuntimeError and device_type in ("cpu", "cuda"))):
            raise
        raise WorkerLost(f"process {dist.get_rank()} has lost contact with another process of the job") from error


class Group:
    """A process group. Every rank must make the same calls in the same order. A group of one never communicates."""

    def __init__(self, handle: dist.ProcessGroup | None = None) -> None:
        self.handle = handle
        self.rank, self.size = (0, 1) if handle is None else (handle.rank(), handle.size())
        self.sync_count = 0  # Counts `_all_reduce_max` calls (one or more per update), for `write_on_rank_zero`.
        self._index = len(_GROUPS)
        _GROUPS.append(self)

    def all_gather(self, value: _Result) -> list[_Result]:
        """Return every rank's value. Tensors arrive on the CPU."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        pickled = pickle.dumps(pytree.tree_map_only(Tensor, _TensorBytes.wrap, value))
        with detect_lost_worker():
            dist.all_gather_object(values, pickled, self.handle)
        return pytree.tree_map_only(_TensorBytes, _TensorBytes.unwrap, [pickle.loads(value) for value in values])

    def from_rank_zero(self, function: Callable[[], _Result]) -> _Result:
        """Call `function` on rank 0 only. Every rank returns its result, or raises its InputError or OSError."""
        if self.size == 1:
            return function()
        result: Any = None
        failure: Exception | None = None
        if self.rank == 0:
            try:
                result = function()
            except (InputError, OSError) as error:
                failure = error
        pickled = [pickle.dumps((result, failure))]
        with detect_lost_worker():
            dist.broadcast_object_list(pickled, group=self.handle, group_src=0)
        if self.rank != 0:
            result, failure = pickle.loads(pickled[0])
        if failure is not None:
            raise failure
        return result

    def any(self, flag: bool) -> bool:
        return bool(self._all_reduce_max([flag])[0])

    def all_reduce(self, tensors: Mapping[_Key, Tensor]) -> dict[_Key, Tensor]:
        """Sum the ranks' tensors by key, in a few large buckets. A rank need not have every key."""
        if self.size == 1:
            return dict(tensors)
        specs = {key: TensorSpec.of(tensor) for key, tensor in tensors.items()}
        digest = zlib.crc32(repr(specs).encode())
        if self._all_reduce_max([digest, -digest]) != [digest, -digest]:  # The ranks differ in their specs.
            specs = {key: spec for others in self.all_gather(specs) for key, spec in others.items()}
        sums: dict[_Key, Tensor] = {}
        if sparse := [key for key, spec in specs.items() if spec.sparse]:
            parts = self.all_gather({key: tensors[key] for key in sparse if key in tensors})
            for key in sparse:
                sums[key] = functools.reduce(torch.add, (p[key].to(specs[key].device_type) for p in parts if key in p))
        dense, left = {key: spec for key, spec in specs.items() if not spec.sparse}, dict(tensors)
        for wait in [self.start_all_reduce(left, {key: specs[key] for key in keys}) for keys in make_buckets(dense)]:
            sums |= wait()
        return {key: sums[key] for key in specs}

    def start_all_reduce(
        self, tensors: dict[_Key, Tensor], specs: Mapping[_Key, TensorSpec]
    ) -> Callable[[], dict[_Key, Tensor]]:
        """Start to sum a bucket, popping those of its `tensors` that this rank has. Return a function that waits."""
        buffer, (first, spec) = FlatBuffer(list(specs.values())), next(iter(specs.items()))
        flat, dtype = buffer.pack([tensors.pop(key, None) for key in specs]), spec.dtype
        if flat.is_cpu and not (dtype in _GLOO_DTYPES or dtype.is_complex):
            raise UnsupportedError(f"{first} has dtype {dtype}, which gloo cannot sum; use int32 or float32")
        with detect_lost_worker(flat.device.type):
            work = dist.all_reduce(flat.view(dtype), group=self.handle, async_op=True)

        def wait() -> dict[_Key, Tensor]:
            with detect_lost_worker():
                work.wait()
            return dict(zip(specs, buffer.views(flat), strict=True))

        return wait

    def broadcast(self, tensors: Sequence[Tensor], source: int = 0) -> None:
        """Overwrite the tensors with those of rank `source`. They may be on different devices on each rank."""
        if self.size == 1:
            return
        device = hardware.default_device().type
        local = {str(index): tensor for index, tensor in enumerate(tensors)}
        specs = {key: TensorSpec.contiguous(tensor.shape, tensor.dtype, device) for key, tensor in local.items()}
        for bucket in make_buckets(specs):
            buffer = FlatBuffer([specs[key] for key in bucket])
            flat = buffer.pack([local[key] if self.rank == source else None for key in bucket])
            with detect_lost_worker():
                dist.broadcast(flat, group=self.handle, group_src=source)
            if self.rank != source:
                copy_into(local, dict(zip(bucket, buffer.views(flat), strict=True)))

    def traceable_all_reduce(self, tensor: Tensor, after: Tensor | None = None) -> Tensor:
        """Sum over the ranks with a traceable operator. `after` only stops the compiler from running it earlier."""
        return tensor if self.size == 1 else _ordered_all_reduce(tensor, self._index, after)

    def _all_reduce_max(self, numbers: list[int]) -> list[int]:
        if self.size == 1:
            return numbers
        self.sync_count += 1
        tensor = torch.tensor(numbers, dtype=torch.int64)
        with detect_lost_worker():
            dist.all_reduce(tensor, dist.ReduceOp.MAX, self.handle)
        return tensor.tolist()


SINGLE_PROCESS = Group()


@torch.library.custom_op("treadle::ordered_all_reduce", mutates_args=())
def _ordered_all_reduce(tensor: Tensor, group: int, after: Tensor | None) -> Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)
    with detect_lost_worker(total.device.type):
        dist.all_reduce(total, group=_GROUPS[group].handle)
    return total


_ordered_all_reduce.register_fake(lambda tensor, *_: tensor.new_empty(tensor.shape))


def world_group() -> Group:
    """Return the group of all processes. Initialises torch.distributed if the script has not done so."""
    if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", "1")) > 1:
        _init_process_group()
    return _world(dist.group.WORLD) if dist.is_initialized() else SINGLE_PROCESS


def was_restarted() -> bool:
    """Return whether torchrun has restarted the job, after a failure on any host or a change of membership."""
    counted = world_group().any(int(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")) > 0)
    return counted or (dist.is_initialized() and dist.group.WORLD.get_group_store().check([_RESTARTED]))  # type: ignore[union-attr]


def select_device(device: torch.device | str | None) -> torch.device:
    """Return this process's device. With several processes, also make a GPU current, since collectives use that one."""
    chosen = hardware.default_device() if device is None else torch.device(device)
    if chosen.type == "cuda" and world_group().size > 1:
        # The current GPU is per thread, so a bare "cuda" would mean GPU 0 on the infeed's thread.
        chosen = hardware.default_device() if chosen == torch.device("cuda") else chosen
        torch.cuda.set_device(chosen)
    return chosen


def new_subgroups(rank_lists: Iterable[Iterable[int]]) -> Group:
    """Create a group for each list of ranks, and return the one with this process. Every process must call this."""
    groups = [_subgroup(dist.group.WORLD, tuple(ranks)) for ranks in rank_lists]
    return next((group for group in groups if group is not SINGLE_PROCESS), SINGLE_PROCESS)


def write_on_rank_zero(write: Callable[[], object]) -> None:
    """Call `write` on rank 0, while the other ranks wait for it to finish.

    Rank 0 does not wait, so a script may also call this on rank 0 alone. The ranks pair their calls by number, and the
    numbering restarts whenever `sync_count` changes, so such an unpaired call shifts the numbers only until then.
    """
    if (group := world_group()).size == 1:
        write()
        return
    _WRITES[group.sync_count] += 1
    store = dist.group.WORLD.get_group_store()  # type: ignore[union-attr]
    key, failure = f"treadle/written/{group.sync_count}/{_WRITES[group.sync_count]}", ""
    if group.rank != 0:
        with detect_lost_worker():
            failure = store.get(key).decode()
        if failure:
            raise OSError(f"process 0 could not write: {failure}")
        return
    try:
        write()
    except Exception as error:
        failure = f"{type(error).__name__}: {error}"
        raise
    finally:
        with detect_lost_worker():
            store.set(key, failure)


def _init_process_group() -> None:
    if (device := hardware.default_device()).type == "cuda":
        # One visible GPU is allowed, because the launcher may have given each process a different one.
        if 1 < (gpus := torch.cuda.device_count()) < (processes := int(os.environ.get("LOCAL_WORLD_SIZE", "1"))):
            raise InputError(f"this host has {processes} processes but {gpus} GPUs; start at most one process per GPU")
        torch.cuda.set_device(device)
    store, rank, size = next(rendezvous("env://", timeout=TIMEOUT))
    starts = agree_on_attempt(store, size, TIMEOUT)
    store = dist.PrefixStore(f"treadle/attempt/{starts}", store)  # type: ignore[attr-defined]
    dist.init_process_group(_backend(), store=store, rank=rank, world_size=size, timeout=TIMEOUT)
    if starts > size:
        dist.group.WORLD.get_group_store().set(_RESTARTED, "")  # type: ignore[union-attr]
    atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)


def _backend() -> str:
    return "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"


@functools.cache
def _world(default: dist.ProcessGroup) -> Group:
    """Wrap the default group, or create another if the script initialised it without gloo, which CPU tensors need."""
    if default.size() == 1:
        return SINGLE_PROCESS
    # gloo's threads need the GIL to free the last message, and abort the process if the interpreter has shut down.
    # They cannot be joined while any object refers to their group, so give them time at exit.
    atexit.register(time.sleep, 0.1)
    return Group(default if "gloo" in dist.get_backend(default) else dist.new_group(backend=_backend()))


@functools.cache
def _subgroup(default: dist.ProcessGroup, ranks: tuple[int, ...]) -> Group:
    if len(ranks) == 1:
        return SINGLE_PROCESS
    if len(ranks) == default.size():
        return _world(default)
    with detect_lost_worker():
        handle = dist.new_group(list(ranks), TIMEOUT, _backend())
    return Group(handle) if default.rank() in ranks else SINGLE_PROCESS


class _TensorBytes:
    """A tensor as bytes, for `all_gather`. Pickling a tensor is ten times slower, and sends a view's whole storage."""

    def __init__(self, tensor: Tensor) -> None:
        self.shape, self.dtype = tuple(tensor.shape), tensor.dtype
        self.data = np.array(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy())

    @classmethod
    def wrap(cls, tensor: Tensor) -> "_TensorBytes | Tensor":
        return tensor.cpu() if tensor.is_sparse or not tensor.numel() else cls(tensor)

    def unwrap(self) -> Tensor:
        return torch.from_numpy(self.data).view(self.dtype).view(self.shape)
