"""Caches the output of a vision transformer's frozen blocks, so that fine-tuning runs only the others."""

import os
import shutil
import tempfile
import threading
import weakref
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from treadle.engine.distributed import Group, world_group
from treadle.vision.data import cache
from treadle.vision.data.dataset import ImageSet
from treadle.vision.data.loading.loader import TrainingBatches
from treadle.vision.data.splits.sampling import Indices
from treadle.vision.job import Job
from treadle.vision.networks.model_card import ModelCard
from treadle.vision.networks.network import Network
from treadle.vision.networks.pretrained.backbones import VisionTransformer

PATCH_FRACTIONS = {"single-label": 0.6, "multi-label": 0.35, "regression": 0.6}
"""The fraction of an image's patches that an update sees. Dropping the rest saves time, and acts as augmentation."""
MAX_MIB_IN_MEMORY = 2048
"""A larger cache is kept on disk."""


class _MemoryStore:
    def __init__(self, count: int) -> None:
        self.filled = np.zeros(count, bool)
        self._values: Tensor | None = None

    def write(self, rows: Indices, tokens: Tensor) -> None:
        if self._values is None:
            self._values = torch.empty(len(self.filled), *tokens.shape[1:], dtype=tokens.dtype)
        self._values[rows] = tokens

    def read(self, rows: Indices) -> Tensor:
        assert self._values is not None
        return self._values[rows]


class _DiskStore:
    """A file without a name, which the system frees however the run ends. If mapped, a full disk would be a SIGBUS."""

    def __init__(self, count: int) -> None:
        self.filled = np.zeros(count, bool)
        cache.folder().mkdir(parents=True, exist_ok=True)
        self._file = tempfile.TemporaryFile(dir=cache.folder())  # noqa: SIM115
        self._lock = threading.Lock()  # The infeed's thread shares the file's position.
        weakref.finalize(self, self._file.close)

    def write(self, rows: Indices, tokens: Tensor) -> None:
        self._shape, self._dtype = tokens.shape[1:], tokens.dtype
        for row, content in zip(rows.tolist(), _as_bytes(tokens.contiguous()), strict=True):
            with self._lock:
                self._file.seek(row * len(content))
                self._file.write(content.data)
        self._file.flush()

    def read(self, rows: Indices) -> Tensor:
        tokens = torch.empty(len(rows), *self._shape, dtype=self._dtype)
        for row, content in zip(rows.tolist(), _as_bytes(tokens), strict=True):
            with self._lock:
                self._file.seek(row * len(content))
                self._file.readinto(content.data)
        return tokens


def _as_bytes(tokens: Tensor) -> NDArray[np.uint8]:
    return tokens.flatten(1).view(torch.uint8).numpy()


@dataclass(frozen=True)
class TokenCache:
    """The cached tokens of a set of images. It has `images` and `read`, so loaders accept it as an `InputSource`."""

    images: ImageSet
    prefix_tokens: int
    _store: _MemoryStore | _DiskStore
    _rows: Indices

    @classmethod
    def empty(cls, images: ImageSet, prefix: int, *, on_disk: bool) -> "TokenCache":
        return cls(images, prefix, (_DiskStore if on_disk else _MemoryStore)(len(images)), np.arange(len(images)))

    def select(self, chosen: Any) -> "TokenCache":
        """Return a view of some images, which shares this cache's storage."""
        return replace(self, images=self.images.select(chosen), _rows=self._rows[chosen])

    def missing(self) -> Indices:
        return np.flatnonzero(~self._store.filled[self._rows])

    def put(self, indices: Indices, tokens: Tensor) -> None:
        self._store.write(self._rows[indices], tokens.cpu())
        self._store.filled[self._rows[indices]] = True

    def read(self, indices: Indices) -> Any:
        return self._store.read(self._rows[indices])

    def exchange(self, group: Group, batch_size: int) -> None:
        """Give every process the tokens that any has. The lowest rank that has an image's tokens sends them."""
        filled = np.stack(group.all_gather(self._store.filled[self._rows]))
        wanted, senders = filled.any(0) & ~filled.all(0), filled.argmax(0)
        by_rank = [np.flatnonzero(wanted & (senders == rank)) for rank in range(group.size)]
        for start in range(0, max(map(len, by_rank)), batch_size):
            parts = [indices[start : start + batch_size] for indices in by_rank]
            received = group.all_gather(self.read(own) if len(own := parts[group.rank]) else None)
            for rank, (indices, tokens) in enumerate(zip(parts, received, strict=True)):
                if tokens is not None and rank != group.rank:
                    self.put(indices, tokens)


@dataclass(frozen=True)
class TokenBatches(TrainingBatches):
    patch_fraction: float = 1

    def _load_augmented(self, indices: Indices, uniforms: NDArray[np.float64]) -> Any:
        source: Any = self.reader
        tokens, prefix = source.read(indices), source.prefix_tokens
        patches = tokens.shape[1] - prefix
        orders = [np.random.default_rng(int(value * 2**53)).permutation(patches) for value in uniforms[:, 0]]
        kept = [[*range(prefix), *prefix + order[: max(round(self.patch_fraction * patches), 1)]] for order in orders]
        return tokens[torch.arange(len(tokens))[:, None], torch.tensor(kept)]


def cacheable_transformer(job: Job, network: Network, card: ModelCard) -> VisionTransformer | None:
    """Return the backbone if this job can fine-tune it from cached tokens, or else None."""
    transformer: VisionTransformer | None = getattr(network, "transformer", None)
    if transformer is None or job.recipe.augments or job.tune_depth == 1 or job.plan.stage_count > 1:
        return None
    return transformer if _size(job, transformer, card) <= job.recipe.token_cache_mib << 20 else None


def disk_bytes(job: Job, network: Network, card: ModelCard) -> int:
    """Return the disk space that each process needs for its tokens."""
    size = _size(job, transformer, card) if (transformer := cacheable_transformer(job, network, card)) else 0
    return size if job.has_probe and job.updates and size > MAX_MIB_IN_MEMORY << 20 else 0


def has_room(size: int) -> bool:
    """Whether `size` bytes for each process take at most half of the cache's free space, on every host."""
    free = 0
    with suppress(OSError):
        cache.folder().mkdir(parents=True, exist_ok=True)
        free = shutil.disk_usage(cache.folder()).free * os.access(cache.folder(), os.W_OK)
    return not world_group().any(2 * size * int(os.environ.get("LOCAL_WORLD_SIZE", "1")) > free)


def _size(job: Job, transformer: VisionTransformer, card: ModelCard) -> int:
    count = card.shape[0] * card.shape[1] // transformer.stride**2 + transformer.prefix_tokens
    images = len(job.data.training) + len(job.data.validation or ())
    return 4 * images * count * transformer.model.config.hidden_size
