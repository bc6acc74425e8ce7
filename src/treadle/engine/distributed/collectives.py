"""The processes of a job that `torchrun` started, and the few ways in which they talk."""

import atexit
import functools
import os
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
from torch.utils import _pytree as pytree

from treadle.engine.core import hardware
from treadle.engine.distributed.buckets import Form, Packing
from treadle.errors import InputError

BUCKET_BYTES = 25 << 20
TIMEOUT = timedelta(minutes=10)
"""How long a process waits for one that is silent. One that has ended is noticed at once."""

_Key = TypeVar("_Key")
_Result = TypeVar("_Result")
_GROUPS: list["Group"] = []
_WRITES = Counter[int]()
"""By the number of meetings before them."""


class WorkerLost(ConnectionError):
    """Another process of the job has ended or cannot be reached."""


@contextmanager
def talking() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not (isinstance(error, dist.DistError) or "gloo" in str(error)):
            raise
        raise WorkerLost(f"process {dist.get_rank()} has lost contact with another process of the job") from error


class Group:
    """Every member makes the same calls, in the same order. A group of one does nothing."""

    def __init__(self, handle: dist.ProcessGroup | None = None) -> None:
        self.handle = handle
        self.rank, self.size = (0, 1) if handle is None else (handle.rank(), handle.size())
        self.meetings = 0
        """How often the members have compared numbers, as they do in every update."""
        self._number = len(_GROUPS)
        _GROUPS.append(self)

    def gather(self, value: _Result) -> list[_Result]:
        """Return each member's value. Tensors arrive on the host."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        with talking():
            dist.all_gather_object(values, pytree.tree_map_only(Tensor, _Posted.of, value), self.handle)
        return _opened(values)

    def from_first(self, function: Callable[[], _Result]) -> _Result:
        """Call `function` on the first member alone. All get its result, or its complaint about their input."""
        if self.size == 1:
            return function()
        outcome: list[Any] = [None, None]
        if self.rank == 0:
            try:
                outcome[0] = function()
            except (InputError, OSError) as error:
                outcome[1] = error
        with talking():
            dist.broadcast_object_list(outcome, group=self.handle, group_src=0)
        if outcome[1] is not None:
            raise outcome[1]
        return outcome[0]

    def any(self, flag: bool) -> bool:
        return bool(self._largest([flag])[0])

    def total(self, tensors: Mapping[_Key, Tensor]) -> dict[_Key, Tensor]:
        """Add the members' tensors up by key, in a few large messages. A member need not have every key."""
        if self.size == 1:
            return dict(tensors)
        forms = {key: Form.of(tensor) for key, tensor in tensors.items()}
        digest = zlib.crc32(repr(forms).encode())
        if self._largest([digest, -digest]) != [digest, -digest]:
            forms = {key: form for others in self.gather(forms) for key, form in others.items()}
        sums: dict[_Key, Tensor] = {}
        if sparse := [key for key, form in forms.items() if form.sparse]:
            parts = self.gather({key: tensors[key] for key in sparse if key in tensors})
            for key in sparse:
                sums[key] = functools.reduce(torch.add, (p[key].to(forms[key].device) for p in parts if key in p))
        pending = []
        with talking():
            for bucket in _buckets({key: form for key, form in forms.items() if not form.sparse}):
                packing = Packing([forms[key] for key in bucket])
                flat = packing.pack([tensors.get(key) for key in bucket])
                pending.append(dist.all_reduce(flat.view(forms[bucket[0]].dtype), group=self.handle, async_op=True))
                sums.update(zip(bucket, packing.views(flat), strict=True))
            for work in pending:
                work.wait()
        return {key: sums[key] for key in forms}

    def broadcast(self, tensors: Sequence[Tensor], source: int = 0) -> None:
        """Overwrite the tensors with those of one member, wherever each member keeps them."""
        if self.size == 1:
            return
        device = hardware.default_device().type
        forms = {place: Form.like(tensor.shape, tensor.dtype, device) for place, tensor in enumerate(tensors)}
        for bucket in _buckets(forms):
            packing, own = Packing([forms[place] for place in bucket]), [tensors[place] for place in bucket]
            flat = packing.pack(own if self.rank == source else [None] * len(own))
            with talking():
                dist.broadcast(flat, group=self.handle, group_src=source)
            if self.rank != source:
                with torch.no_grad():
                    torch._foreach_copy_(own, packing.views(flat))

    def summed(self, tensor: Tensor, after: Tensor | None = None) -> Tensor:
        """Return the sum over the members, in a form that can be traced. A compiler keeps it behind `after`."""
        return tensor if self.size == 1 else _summed(tensor, self._number, after)

    def _largest(self, numbers: list[int]) -> list[int]:
        if self.size == 1:
            return numbers
        self.meetings += 1
        tensor = torch.tensor(numbers, dtype=torch.int64)
        with talking():
            dist.all_reduce(tensor, dist.ReduceOp.MAX, self.handle)
        return tensor.tolist()


ALONE = Group()


@torch.library.custom_op("treadle::summed", mutates_args=())
def _summed(tensor: Tensor, group: int, after: Tensor | None) -> Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)
    with talking():
        dist.all_reduce(total, group=_GROUPS[group].handle)
    return total


_summed.register_fake(lambda tensor, *_: tensor.new_empty(tensor.shape))


def world() -> Group:
    """Return all processes of the job, after joining it if the script has not done so itself."""
    if not (dist.is_initialized() or int(os.environ.get("WORLD_SIZE", "1")) > 1):
        return ALONE
    if not dist.is_initialized():
        _join()
    return _world(dist.group.WORLD)


def claim(device: torch.device | str | None) -> torch.device:
    """Return the device that this process is to work on. In a job, messages are then made on that GPU."""
    chosen = hardware.default_device() if device is None else torch.device(device)
    if chosen.type == "cuda" and world().size > 1:
        # Without a number, it would be the first GPU on the infeed's thread.
        chosen = hardware.default_device() if chosen == torch.device("cuda") else chosen
        torch.cuda.set_device(chosen)
    return chosen


def partition(members: Iterable[Iterable[int]]) -> Group:
    """Make groups of these ranks, and return the one that this process is in. Every process makes the same call."""
    groups = [_subgroup(dist.group.WORLD, tuple(ranks)) for ranks in members]
    return next((group for group in groups if group is not ALONE), ALONE)


def write_once(write: Callable[[], object]) -> None:
    """Have the first process write a file, and the others wait for it.

    The first waits for nobody, so a script may also make the call on that one alone. Calls are counted from
    the last meeting, so that such a call does not put later ones out of step.
    """
    if (everyone := world()).size == 1:
        write()
        return
    _WRITES[everyone.meetings] += 1
    store = dist.distributed_c10d._get_default_store()
    key, failure = f"treadle/written/{everyone.meetings}/{_WRITES[everyone.meetings]}", ""
    if everyone.rank != 0:
        with talking():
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
        with talking():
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
        return ALONE
    # gloo's threads need the GIL to let go of the last message, and abort the process if Python has gone by then.
    # They cannot be joined while any object holds their group.
    atexit.register(time.sleep, 0.1)
    return Group(default if "gloo" in dist.get_backend(default) else dist.new_group(backend=_backend()))


@functools.cache
def _subgroup(default: dist.ProcessGroup, ranks: tuple[int, ...]) -> Group:
    if len(ranks) in (1, default.size()):
        return ALONE if len(ranks) == 1 else _world(default)
    with talking():
        handle = dist.new_group(list(ranks), TIMEOUT, _backend())
    return Group(handle) if default.rank() in ranks else ALONE


def _buckets(forms: Mapping[_Key, Form]) -> list[list[_Key]]:
    """Each has one type and device."""
    buckets: dict[object, list[_Key]] = {}
    filled: dict[object, int] = {}
    for key, form in forms.items():
        kind = form.dtype, form.device
        buckets.setdefault((kind, filled.get(kind, 0) // BUCKET_BYTES), []).append(key)
        filled[kind] = filled.get(kind, 0) + form.nbytes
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
