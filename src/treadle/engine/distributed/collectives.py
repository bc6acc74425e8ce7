"""The processes of a job that `torchrun` started, and the few ways in which they talk."""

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
from torch._C._distributed_c10d import PrefixStore
from torch.distributed.rendezvous import rendezvous

from treadle.engine import hardware
from treadle.engine.core import HALF_DTYPES, pytree
from treadle.engine.distributed.buckets import FlatBuffer, TensorSpec
from treadle.errors import InputError, UnsupportedError

BUCKET_BYTES = 25 << 20
TIMEOUT = timedelta(minutes=10)
"""How long a process waits for one that is silent. One that has ended is noticed at once."""

_GLOO_DTYPES = {
    torch.bool,
    torch.uint8,
    torch.int8,
    torch.int32,
    torch.int64,
    torch.float32,
    torch.float64,
    *HALF_DTYPES,
}
_Key = TypeVar("_Key")
_Result = TypeVar("_Result")
_GROUPS: list["Group"] = []
_WRITES = Counter[int]()
"""By the number of meetings before them."""


class WorkerLost(ConnectionError):
    """Another process of the job has ended or cannot be reached."""


@contextmanager
def detect_lost_worker(device_type: str = "cpu") -> Iterator[None]:
    """Raise `WorkerLost` if the block fails. It must do nothing but communicate valid tensors on that type of device.

    NCCL and the store raise `DistError`. gloo raises a plain RuntimeError, as torch does for an unsupported device.
    """
    try:
        yield
    except RuntimeError as error:
        if not (isinstance(error, dist.DistError) or (type(error) is RuntimeError and device_type in ("cpu", "cuda"))):
            raise
        raise WorkerLost(f"process {dist.get_rank()} has lost contact with another process of the job") from error


class Group:
    """Every member makes the same calls, in the same order. A group of one does nothing."""

    def __init__(self, handle: dist.ProcessGroup | None = None) -> None:
        self.handle = handle
        self.rank, self.size = (0, 1) if handle is None else (handle.rank(), handle.size())
        self.sync_count = 0
        """How often the members have compared numbers, as they do in every update."""
        self._number = len(_GROUPS)
        _GROUPS.append(self)

    def all_gather(self, value: _Result) -> list[_Result]:
        """Return each member's value. Tensors arrive on the host."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        pickled = pickle.dumps(pytree.tree_map_only(Tensor, _Posted.of, value))
        with detect_lost_worker():
            dist.all_gather_object(values, pickled, self.handle)
        return _opened([pickle.loads(value) for value in values])

    def from_rank_zero(self, function: Callable[[], _Result]) -> _Result:
        """Call `function` on the first member alone. All get its result, or its complaint about their input."""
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
        return bool(self._largest([flag])[0])

    def all_reduce(self, tensors: Mapping[_Key, Tensor]) -> dict[_Key, Tensor]:
        """Add the members' tensors up by key, in a few large messages. A member need not have every key."""
        if self.size == 1:
            return dict(tensors)
        specs = {key: TensorSpec.of(tensor) for key, tensor in tensors.items()}
        digest = zlib.crc32(repr(specs).encode())
        if self._largest([digest, -digest]) != [digest, -digest]:
            specs = {key: spec for others in self.all_gather(specs) for key, spec in others.items()}
        sums: dict[_Key, Tensor] = {}
        if sparse := [key for key, spec in specs.items() if spec.sparse]:
            parts = self.all_gather({key: tensors[key] for key in sparse if key in tensors})
            for key in sparse:
                sums[key] = functools.reduce(torch.add, (p[key].to(specs[key].device) for p in parts if key in p))
        pending = []
        for bucket in _buckets({key: spec for key, spec in specs.items() if not spec.sparse}):
            buffer = FlatBuffer([specs[key] for key in bucket])
            flat, dtype = buffer.pack([tensors.get(key) for key in bucket]), specs[bucket[0]].dtype
            if flat.is_cpu and not (dtype in _GLOO_DTYPES or dtype.is_complex):
                raise UnsupportedError(f"{bucket[0]} has dtype {dtype}, which gloo cannot sum; use int32 or float32")
            with detect_lost_worker(flat.device.type):
                pending.append(dist.all_reduce(flat.view(dtype), group=self.handle, async_op=True))
            sums.update(zip(bucket, buffer.views(flat), strict=True))
        with detect_lost_worker():
            for work in pending:
                work.wait()
        return {key: sums[key] for key in specs}

    def broadcast(self, tensors: Sequence[Tensor], source: int = 0) -> None:
        """Overwrite the tensors with those of one member, wherever each member keeps them."""
        if self.size == 1:
            return
        device = hardware.default_device().type
        specs = {place: TensorSpec.like(tensor.shape, tensor.dtype, device) for place, tensor in enumerate(tensors)}
        for bucket in _buckets(specs):
            buffer, own = FlatBuffer([specs[place] for place in bucket]), [tensors[place] for place in bucket]
            flat = buffer.pack(own if self.rank == source else [None] * len(own))
            with detect_lost_worker():
                dist.broadcast(flat, group=self.handle, group_src=source)
            if self.rank != source:
                with torch.no_grad():
                    torch._foreach_copy_(own, buffer.views(flat))

    def traceable_all_reduce(self, tensor: Tensor, after: Tensor | None = None) -> Tensor:
        """Return the sum over the members, in a form that can be traced. A compiler keeps it behind `after`."""
        return tensor if self.size == 1 else _summed(tensor, self._number, after)

    def _largest(self, numbers: list[int]) -> list[int]:
        if self.size == 1:
            return numbers
        self.sync_count += 1
        tensor = torch.tensor(numbers, dtype=torch.int64)
        with detect_lost_worker():
            dist.all_reduce(tensor, dist.ReduceOp.MAX, self.handle)
        return tensor.tolist()


SINGLE_PROCESS = Group()


@torch.library.custom_op("treadle::summed", mutates_args=())
def _summed(tensor: Tensor, group: int, after: Tensor | None) -> Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)
    with detect_lost_worker(total.device.type):
        dist.all_reduce(total, group=_GROUPS[group].handle)
    return total


_summed.register_fake(lambda tensor, *_: tensor.new_empty(tensor.shape))


def world_group() -> Group:
    """Return all processes of the job, after joining it if the script has not done so itself."""
    if not (dist.is_initialized() or int(os.environ.get("WORLD_SIZE", "1")) > 1):
        return SINGLE_PROCESS
    if not dist.is_initialized():
        _join()
    return _world(dist.group.WORLD)


def select_device(device: torch.device | str | None) -> torch.device:
    """Return the device that this process is to work on. In a job, messages are then made on that GPU."""
    chosen = hardware.default_device() if device is None else torch.device(device)
    if chosen.type == "cuda" and world_group().size > 1:
        # Without a number, it would be the first GPU on the infeed's thread.
        chosen = hardware.default_device() if chosen == torch.device("cuda") else chosen
        torch.cuda.set_device(chosen)
    return chosen


def new_subgroups(members: Iterable[Iterable[int]]) -> Group:
    """Make groups of these ranks, and return the one that this process is in. Every process makes the same call."""
    groups = [_subgroup(dist.group.WORLD, tuple(ranks)) for ranks in members]
    return next((group for group in groups if group is not SINGLE_PROCESS), SINGLE_PROCESS)


def write_on_rank_zero(write: Callable[[], object]) -> None:
    """Have the first process write a file, and the others wait for it.

    The first waits for nobody, so a script may also make the call on that one alone. Calls are counted from
    the last meeting, so that such a call does not put later ones out of step.
    """
    if (group := world_group()).size == 1:
        write()
        return
    _WRITES[group.sync_count] += 1
    store = dist.distributed_c10d._get_default_store()
    key, failure = f"treadle/written/{group.sync_count}/{_WRITES[group.sync_count]}", ""
    if group.rank != 0:
        with detect_lost_worker():
            failure = store.get(key).decode()
        if failure:
            raise OSError(f"the first process could not write: {failure}")
        return
    try:
        write()
    except Exception as error:
        failure = f"{type(error).__name__}: {error}"
        raise
    finally:
        with detect_lost_worker():
            store.set(key, failure)


def _join() -> None:
    if (device := hardware.default_device()).type == "cuda":
        # With one visible device, the launcher may have given each process its own.
        if 1 < (gpus := torch.cuda.device_count()) < (here := int(os.environ.get("LOCAL_WORLD_SIZE", "1"))):
            raise InputError(f"this host has {here} processes but {gpus} GPUs; start at most one for each")
        torch.cuda.set_device(device)
    store, rank, size = next(rendezvous("env://", timeout=TIMEOUT))
    # torchrun's store outlives a restart, and still holds the addresses of the processes that are gone.
    attempt = (store.add("treadle/joined", 1) - 1) // size
    dist.init_process_group(
        _backend(), store=PrefixStore(f"treadle/{attempt}", store), rank=rank, world_size=size, timeout=TIMEOUT
    )
    atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)


def _backend() -> str:
    return "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"


@functools.cache
def _world(default: dist.ProcessGroup) -> Group:
    """A group that the script made may lack gloo, which carries the small messages."""
    if default.size() == 1:
        return SINGLE_PROCESS
    # gloo's threads need the GIL to let go of the last message, and abort the process if Python has gone by then.
    # They cannot be joined while any object holds their group.
    atexit.register(time.sleep, 0.1)
    return Group(default if "gloo" in dist.get_backend(default) else dist.new_group(backend=_backend()))


@functools.cache
def _subgroup(default: dist.ProcessGroup, ranks: tuple[int, ...]) -> Group:
    if len(ranks) in (1, default.size()):
        return SINGLE_PROCESS if len(ranks) == 1 else _world(default)
    with detect_lost_worker():
        handle = dist.new_group(list(ranks), TIMEOUT, _backend())
    return Group(handle) if default.rank() in ranks else SINGLE_PROCESS


def _buckets(specs: Mapping[_Key, TensorSpec]) -> list[list[_Key]]:
    """Each has one type and device."""
    buckets: dict[object, list[_Key]] = {}
    filled: dict[object, int] = {}
    for key, spec in specs.items():
        kind = spec.dtype, spec.device
        buckets.setdefault((kind, filled.get(kind, 0) // BUCKET_BYTES), []).append(key)
        filled[kind] = filled.get(kind, 0) + spec.nbytes
    return list(buckets.values())


class _Posted:
    """A dense tensor on its way. torch's own pickling takes ten times as long, and sends all of a view's storage."""

    def __init__(self, tensor: Tensor) -> None:
        self.shape, self.dtype = tuple(tensor.shape), tensor.dtype
        self.data = np.array(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy())

    @classmethod
    def of(cls, tensor: Tensor) -> "_Posted | Tensor":
        return tensor.cpu() if tensor.is_sparse or not tensor.numel() else cls(tensor)


def _opened(nest: Any) -> Any:
    return pytree.tree_map_only(_Posted, lambda x: torch.from_numpy(x.data).view(x.dtype).view(x.shape), nest)
