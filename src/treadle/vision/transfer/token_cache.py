"""Caches the output of a vision transformer's frozen blocks in memory, so that fine-tuning runs only the others."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from treadle.vision.data.dataset import ImageSet
from treadle.vision.data.loading.loader import TrainingBatches
from treadle.vision.data.splits.sampling import Indices
from treadle.vision.job import Job
from treadle.vision.networks.model_card import ModelCard
from treadle.vision.networks.network import Network
from treadle.vision.networks.pretrained.backbones import VisionTransformer

PATCH_FRACTIONS = {"single-label": 0.6, "multi-label": 0.35, "regression": 0.6}
"""The fraction of an image's patches that an update sees. Dropping the rest saves time, and acts as augmentation."""
MAX_BYTES = 2 << 30


@dataclass
class _Store:
    filled: NDArray[np.bool_]
    values: Tensor | None = None


@dataclass(frozen=True)
class TokenCache:
    """The cached tokens of a set of images. It has `images` and `read`, so loaders accept it as an `InputSource`."""

    images: ImageSet
    prefix_tokens: int
    _store: _Store
    _rows: Indices

    @classmethod
    def empty(cls, images: ImageSet, prefix: int) -> "TokenCache":
        return cls(images, prefix, _Store(np.zeros(len(images), bool)), np.arange(len(images)))

    def select(self, chosen: Any) -> "TokenCache":
        """Return a view of some images, which shares this cache's storage."""
        return replace(self, images=self.images.select(chosen), _rows=self._rows[chosen])

    def missing(self) -> Indices:
        return np.flatnonzero(~self._store.filled[self._rows])

    def put(self, indices: Indices, tokens: Tensor) -> None:
        store = self._store
        if store.values is None:
            store.values = torch.empty(len(store.filled), *tokens.shape[1:], dtype=tokens.dtype)
        store.values[self._rows[indices]], store.filled[self._rows[indices]] = tokens.cpu(), True

    def read(self, indices: Indices) -> Any:
        assert self._store.values is not None
        return self._store.values[self._rows[indices]]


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
    count = card.shape[0] * card.shape[1] // transformer.stride**2 + transformer.prefix_tokens
    images = len(job.data.training) + len(job.data.validation or ())
    return transformer if 4 * images * count * transformer.model.config.hidden_size <= MAX_BYTES else None
