"""Gives a weight memory only while an operator needs it, so that a pass never holds the whole model."""

import weakref
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from treadle.engine.core import Tensors, TorchDispatchMode
from treadle.engine.distributed import TensorSpec, make_buckets
from treadle.engine.step import disable_dispatch_modes, disable_torch_function, operands, storage_of, written_tensors
from treadle.errors import UnsupportedError

_RESIDENT_BUCKETS = 2


class Pager(TorchDispatchMode):
    """Fills a bucket of weights when an operator takes one of them, and frees the least recently used bucket.

    As in FSDP, it resizes each weight's storage, which the views that autograd has saved share. Unlike FSDP's module
    hooks, it sees every use of a weight, in any front end.

    Args:
        stale: Storages that a weight has left, with its name. A pass that reads one would miss the weight's updates.
    """

    supports_higher_order_operators = False

    def __init__(
        self,
        weights: Tensors,
        specs: dict[str, TensorSpec],
        device: torch.device,
        stale: MutableMapping[UntypedStorage, str],
    ) -> None:
        super().__init__()
        self._weights, self._specs, self._device, self._stale = weights, specs, device, stale
        self.buckets = make_buckets(specs)
        self._bucket_of = {name: bucket for bucket, names in enumerate(self.buckets) for name in names}
        self._storages: dict[str, UntypedStorage] = {}
        self._names: dict[int, str] = {}
        self._resident: list[int] = []
        self._fetch: Callable[[int], None] | None = None

    @contextmanager
    def active(self, fetch: Callable[[int], None]) -> Iterator[None]:
        """Run a pass. `fetch` must fill the `pages` of the bucket that it is given."""
        before, self._fetch = {name: self._weights[name].data for name in self._specs}, fetch
        try:
            for name in self._specs:
                self._weights[name].data = self._empty(name)
                self._storages[name] = self._weights[name].untyped_storage().resize_(0)
            self._names = {id(storage): name for name, storage in self._storages.items()}
            with self:
                yield
        finally:
            for name, data in before.items():
                self._weights[name].data = data
            self._keep_viewed_storages()
        for bucket in sorted({self._bucket_of[name] for name in self._storages}):
            with disable_dispatch_modes():
                fetch(bucket)
        self._storages = {}

    def pages(self, bucket: int) -> Tensors:
        """Return the tensors to fill. If only another process has asked for the bucket, they are temporary."""
        return {name: self._page(name) for name in self.buckets[bucket]}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with disable_torch_function():
            if used := self._weights_in(operands(args, kwargs)):
                for name in self._weights_in(written_tensors(func, args, kwargs)):
                    raise UnsupportedError(f"the model changes {name} in its forward pass; use shard='optimizer'")
                self._load(list(dict.fromkeys(self._bucket_of[name] for name in used)))
            return func(*args, **kwargs)

    def _weights_in(self, tensors: list[Tensor]) -> list[str]:
        storages = [storage for storage in map(storage_of, tensors) if isinstance(storage, UntypedStorage)]
        for name in filter(None, map(self._stale.get, storages)):
            raise UnsupportedError(
                f"the model or the loss reads a view of {name} that was made before the pass; "
                "take the view in each pass, or use shard='optimizer'"
            )
        return [self._names[id(storage)] for storage in storages if id(storage) in self._names]

    def _empty(self, name: str) -> Tensor:
        spec = self._specs[name]
        return torch.empty_strided(spec.shape, spec.strides, dtype=spec.dtype, device=self._device)

    def _page(self, name: str) -> Tensor:
        storage, spec = self._storages.get(name), self._specs[name]
        if storage is None or not storage.nbytes():
            return self._empty(name)
        return torch.empty(0, dtype=spec.dtype, device=self._device).set_(storage, 0, spec.shape, spec.strides)

    def _load(self, buckets: list[int]) -> None:
        missing = [bucket for bucket in buckets if bucket not in self._resident]
        self._resident.sort(key=buckets.__contains__)
        while len(self._resident) > max(_RESIDENT_BUCKETS, len(buckets)) - len(missing):
            for name in self.buckets[self._resident.pop(0)]:
                self._resize(name, 0)
        for bucket in missing:
            assert self._fetch
            for name in self.buckets[bucket]:
                self._resize(name, self._specs[name].nbytes)
            self._resident.append(bucket)
            with disable_dispatch_modes():
                self._fetch(bucket)

    def _resize(self, name: str, nbytes: int) -> None:
        if self._storages[name].resizable():  # One that NumPy has seen stays full until the pass ends.
            self._storages[name].resize_(nbytes)

    def _keep_viewed_storages(self) -> None:
        """Free the pass's storages, but give memory to any that a view still holds, as reading it would crash."""
        references = {name: weakref.ref(storage) for name, storage in self._storages.items()}
        self._storages, self._names, self._resident, self._fetch = {}, {}, [], None
        for name, reference in references.items():
            if (storage := reference()) is not None:
                self._storages[name], self._stale[storage] = storage, name
                self._resize(name, self._specs[name].nbytes)
                self._page(name).fill_(torch.nan)
