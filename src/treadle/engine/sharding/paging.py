"""Gives a weight memory only while an operator needs it, so that a pass never holds the whole model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from treadle.engine.core import Tensors, TorchDispatchMode
from treadle.engine.distributed import TensorSpec, make_buckets
from treadle.engine.step import disable_dispatch_modes, disable_torch_function, operands, storage_of, written_tensors
from treadle.errors import UnsupportedError

_RESIDENT_BUCKETS = 2


class Pager(TorchDispatchMode):
    """Fills a bucket of weights when an operator takes one of them, and frees the least recently used bucket.

    As in FSDP, it resizes each weight's storage, which the views that autograd has saved share. Unlike FSDP's module
    hooks, it sees every use of a weight, in any front end.
    """

    supports_higher_order_operators = False

    def __init__(self, weights: Tensors, specs: dict[str, TensorSpec], device: torch.device) -> None:
        super().__init__()
        self._weights, self._specs, self.buckets = weights, specs, make_buckets(specs)
        self._pages: Tensors = {}
        for name, spec in specs.items():
            self._pages[name] = torch.empty_strided(spec.shape, spec.strides, dtype=spec.dtype, device=device)
            self._pages[name].untyped_storage().resize_(0)
        self._storages = {name: page.untyped_storage() for name, page in self._pages.items()}
        self._owners = {id(self._storages[name]): (n, name) for n, names in enumerate(self.buckets) for name in names}
        self._resident: list[int] = []
        self._fetch: Callable[[int], None] | None = None

    @contextmanager
    def active(self, fetch: Callable[[int], None]) -> Iterator[None]:
        """Run a pass. `fetch` must fill the `pages` of the bucket that it is given."""
        before, self._fetch = {name: self._weights[name].data for name in self._pages}, fetch
        try:
            for name, page in self._pages.items():
                self._weights[name].data = page
            with self:
                yield
        finally:
            for name, data in before.items():
                self._weights[name].data = data
            self._evict(keep=0)
            self._fetch = None

    def pages(self, bucket: int) -> Tensors:
        """Return the tensors to fill. If only another process has asked for the bucket, they are temporary."""
        pages = {name: self._pages[name] for name in self.buckets[bucket]}
        return pages if bucket in self._resident else {name: x.new_empty(x.shape) for name, x in pages.items()}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with disable_torch_function():
            if used := self._owners_of(operands(args, kwargs)):
                for _, name in self._owners_of(written_tensors(func, args, kwargs)):
                    raise UnsupportedError(f"the model changes {name} in its forward pass; use shard='optimizer'")
                self._load(list(dict.fromkeys(bucket for bucket, _ in used)))
            return func(*args, **kwargs)

    def _owners_of(self, tensors: list[torch.Tensor]) -> list[tuple[int, str]]:
        return [owner for tensor in tensors if (owner := self._owners.get(id(storage_of(tensor))))]

    def _load(self, buckets: list[int]) -> None:
        missing = [bucket for bucket in buckets if bucket not in self._resident]
        self._resident.sort(key=buckets.__contains__)
        self._evict(keep=max(_RESIDENT_BUCKETS, len(buckets)) - len(missing))
        for bucket in missing:
            assert self._fetch
            for name in self.buckets[bucket]:
                self._storages[name].resize_(self._specs[name].nbytes)
            self._resident.append(bucket)
            with disable_dispatch_modes():
                self._fetch(bucket)

    def _evict(self, keep: int) -> None:
        while len(self._resident) > keep:
            for name in self.buckets[self._resident.pop(0)]:
                self._storages[name].resize_(0)
