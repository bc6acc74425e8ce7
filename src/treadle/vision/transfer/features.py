"""Runs the backbone over images to get their features. The work is split across processes, and results are cached."""

import hashlib
import math
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, reduce

import numpy as np
import PIL
import torch
from torch import Tensor

from treadle.engine import hardware
from treadle.engine.compile import FrozenFunction, usable_targets
from treadle.engine.core import backend_flags
from treadle.engine.distributed import world_group
from treadle.errors import InputError
from treadle.vision.data.dataset import Digests, ImageSet
from treadle.vision.data.loading.decode import Preprocessing
from treadle.vision.data.loading.decode_pool import DecodePool
from treadle.vision.data.loading.reader import ImageReader
from treadle.vision.data.splits.sampling import Indices
from treadle.vision.job import Job
from treadle.vision.networks.adapters.backbone_model import BackboneNetwork
from treadle.vision.networks.network import Network, noise_images
from treadle.vision.transfer.feature_cache import FeatureCache
from treadle.vision.transfer.token_cache import TokenCache

Progress = Callable[[int, int], None]
"""Called with (images done, total). It may raise to stop the extraction."""

_PIXELS_IN_BATCH = {"cpu": 8 * 224 * 224, "cuda": 64 * 224 * 224}
_MAX_BATCH_SIZE = {"cpu": 16, "cuda": 256}
_SECONDS_BETWEEN_WRITES = 3
_MIN_TRACED_WEIGHTS = 1_000_000


class FeatureExtractor:
    """Computes features. Batches are padded to one size, so that results don't depend on which images were cached."""

    def __init__(self, job: Job, network: Network, decoders: DecodePool) -> None:
        self._network = network
        self._decoders = decoders
        self._device = hardware.device_for(job.plan.precision)
        self._precision, self._precision_name = job.plan.precision, job.precision_name
        self._world = world_group()
        self._cache = FeatureCache(job.recipe.feature_cache_mib << 20)
        self._fingerprints: dict[Preprocessing, bytes] = {}
        self._quantise = bool(job.recipe.int16_features)
        # Tracing never depends on the number of images, since features from the cache must equal fresh ones.
        self._traces = (
            network.is_traceable and sum(x.numel() for x in network.tensors().values()) >= _MIN_TRACED_WEIGHTS
        )
        self._functions = network.frozen_functions
        self._forget_weights()

    def features(
        self,
        preprocessing: Preprocessing,
        images: ImageSet,
        progress: Progress,
        *,
        cached: bool = True,
        tokens: TokenCache | None = None,
        stop_early: Callable[[int], bool] = lambda _: False,
    ) -> Tensor:
        """Return a row of features for each image.

        Args:
            tokens: A cache to fill with the frozen blocks' output as a side effect.
            stop_early: Called with n once the first n images are done. If it returns True, return only those n rows.
        """
        on_rank_zero = self._world.from_rank_zero
        keys = on_rank_zero(lambda: self._keys(preprocessing, images.digests)) if cached else []
        features = torch.empty(len(images), self._network.feature_widths[-1])
        stored = on_rank_zero(lambda: self._cache.read(keys))
        is_cached = np.zeros(len(images), bool)
        for index, key in enumerate(keys):
            if key in stored:
                features.numpy()[index], is_cached[index] = np.frombuffer(stored[key], np.float32), True
        del stored
        missing, unwritten, last_write = np.flatnonzero(~is_cached), dict[bytes, bytes](), time.monotonic()
        reader = ImageReader(images, preprocessing, self._decoders)
        step = self.batch_size(preprocessing) * self._world.size
        try:
            for start in range(0, len(missing), step):
                if self._world.any(stop_early(int(missing[start]))):
                    return features[: missing[start]]
                rows = missing[start : start + step]
                local = self._own_part(rows)
                features[rows] = torch.cat(self._world.all_gather(self._batch_features(reader, local, tokens)))
                if not features[rows].isfinite().all():
                    raise InputError(f"{self._network.card.model_name} gives NaN or infinity in {self._precision_name}")
                if keys and self._world.rank == 0:
                    unwritten |= {keys[index]: features[index].numpy().tobytes() for index in rows}
                if time.monotonic() - last_write > _SECONDS_BETWEEN_WRITES:
                    self._cache.write(unwritten)
                    unwritten, last_write = {}, time.monotonic()
                progress(start + len(rows), len(missing))
        finally:
            self._forget_weights()
            self._cache.write(unwritten)
        return features

    def fill_token_cache(self, preprocessing: Preprocessing, tokens: TokenCache, progress: Progress) -> None:
        """Divide the tokens that no process has among the processes, then give every process all of them."""
        reader, size = ImageReader(tokens.images, preprocessing, self._decoders), self.batch_size(preprocessing)
        missing, step = reduce(np.intersect1d, self._world.all_gather(tokens.missing())), size * self._world.size
        try:
            for start in range(0, len(missing), step):
                if len(rows := self._own_part(missing[start : start + step])):
                    self._cache_tokens(self._padded(reader, rows), rows, tokens)
                progress(min(start + step, len(missing)), len(missing))
        finally:
            self._forget_weights()
        tokens.exchange(self._world, size)

    def features_from_tokens(self, preprocessing: Preprocessing, tokens: TokenCache) -> Tensor:
        """Return the features for cached tokens, with the model's current weights."""
        rows, size = self._own_part(np.arange(len(tokens.images))), self.batch_size(preprocessing)
        batches = (rows[start : start + size] for start in range(0, len(rows), size))
        own = [self.run(tokens.read(np.resize(batch, size)))[: len(batch)] for batch in batches]
        self._forget_weights()
        return torch.cat([batch for batches in self._world.all_gather(own) for batch in batches])

    def run(self, inputs: Tensor) -> Tensor:
        """Return the features of a batch of `batch_size` images, or of their tokens."""
        return self._run_frozen(self._network.features, inputs).float().cpu()

    def batch_size(self, preprocessing: Preprocessing) -> int:
        kind = "cpu" if self._device.type == "cpu" else "cuda"
        return min(max(round(_PIXELS_IN_BATCH[kind] / math.prod(preprocessing.shape[:2])), 1), _MAX_BATCH_SIZE[kind])

    def _own_part(self, rows: Indices) -> Indices:
        return np.array_split(rows, self._world.size)[self._world.rank]

    def _batch_features(self, reader: ImageReader, indices: Indices, tokens: TokenCache | None) -> Tensor:
        if not len(indices):
            return torch.empty(0, self._network.feature_widths[-1])
        inputs = self._padded(reader, indices)
        if tokens is not None:
            inputs = self._cache_tokens(inputs, indices, tokens)
        return self.run(inputs)[: len(indices)]

    def _run_frozen(self, function: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        with self._inference_context():
            if not self._traces:
                return function(inputs.to(self._device))
            frozen = self._functions.setdefault(
                (function, self._precision, self._quantise), FrozenFunction(function, None, quantise=self._quantise)
            )
            transformer = getattr(self._network, "transformer", None)
            return frozen(inputs.to(self._device), variant=transformer and transformer.cached_blocks)

    def _forget_weights(self) -> None:
        for function in self._functions.values():
            function.forget_weights()

    def _cache_tokens(self, pixels: Tensor, indices: Indices, tokens: TokenCache) -> Tensor:
        assert isinstance(self._network, BackboneNetwork)
        computed = self._run_frozen(self._network.tokens, pixels)
        tokens.put(indices, computed[: len(indices)])
        return computed

    def _padded(self, reader: ImageReader, indices: Indices) -> Tensor:
        rows = np.arange(self.batch_size(reader.preprocessing)) % len(indices)
        return torch.from_numpy(reader.read(indices)[rows]).to(self._device).float()

    def _keys(self, preprocessing: Preprocessing, digests: Digests) -> list[bytes]:
        """Return a cache key per image. Keys cover a noise image's features, so new code, kernels or devices miss."""
        if preprocessing not in self._fingerprints:
            size, threads = self.batch_size(preprocessing), torch.get_num_threads()
            kernels = self._traces and (self._quantise, [target.file_name() for target in usable_targets()])
            settings = preprocessing, self._backbone_checksum, self._precision, size, threads, kernels, PIL.__version__
            with self._inference_context():
                noise = self._network.features(noise_images(preprocessing.shape, 1).to(self._device))
            noise_features = noise.float().cpu().numpy().tobytes()
            self._fingerprints[preprocessing] = hashlib.sha256(repr(settings).encode() + noise_features).digest()[:16]
        return [self._fingerprints[preprocessing] + digest.to_bytes(8) for digest in digests.tolist()]

    @cached_property
    def _backbone_checksum(self) -> int:
        head, checksum = {id(weight) for weight in self._network.head}, 0
        for tensor in self._network.tensors().values():
            if id(tensor) not in head:
                checksum = zlib.crc32(tensor.detach().cpu().flatten().view(torch.uint8).numpy().data, checksum)
        return checksum

    @contextmanager
    def _inference_context(self) -> Iterator[None]:
        dtypes = hardware.dtypes(self._precision)
        mixed = dtypes.compute != dtypes.weights
        autocast = torch.autocast(self._device.type, dtypes.compute if mixed else None, enabled=mixed)
        with torch.no_grad(), autocast, backend_flags(self._precision):
            yield
