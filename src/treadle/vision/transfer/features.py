"""The backbone's pass over images. Processes share it, and what the cache has is not computed again."""

import hashlib
import math
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property

import numpy as np
import PIL
import torch
from torch import Tensor

from treadle.engine import hardware
from treadle.engine.distributed import world_group
from treadle.errors import InputError
from treadle.vision.data.dataset import Digests, Images
from treadle.vision.data.loading.decode import View
from treadle.vision.data.loading.decode_pool import Decoders
from treadle.vision.data.loading.reader import Reader
from treadle.vision.data.splits.sampling import Indices
from treadle.vision.job import Job
from treadle.vision.networks.adapters.backbone_model import BackboneNetwork
from treadle.vision.networks.network import Network, probe
from treadle.vision.transfer.feature_cache import FeatureCache
from treadle.vision.transfer.token_cache import Tokens

Progress = Callable[[int, int], None]
"""Is told the images done, and their total. It may raise to end the pass."""

_PIXELS_IN_BATCH = {"cpu": 8 * 224 * 224, "cuda": 64 * 224 * 224}
_MOST_IN_BATCH = {"cpu": 16, "cuda": 256}
_SECONDS_BETWEEN_WRITES = 3


class Extractor:
    """Every batch has one size, so an image's features do not depend on which others were in the cache."""

    def __init__(self, job: Job, network: Network, threads: Decoders) -> None:
        self._network = network
        self._threads = threads
        self._device = hardware.default_device()
        self._precision = job.plan.precision
        self._everyone = world_group()
        self._cache = FeatureCache(job.recipe.feature_cache_mib << 20)
        self._fingerprints: dict[View, bytes] = {}

    def features(
        self,
        view: View,
        images: Images,
        progress: Progress,
        *,
        cached: bool = True,
        tokens: Tokens | None = None,
        enough: Callable[[int], bool] = lambda _: False,
    ) -> Tensor:
        """Return a row for each image.

        Args:
            cached: Whether to use the cache.
            tokens: Keeps the tokens that are made on the way.
            enough: Is asked with the number of leading images that are done. If it agrees, only they are returned.
        """
        on_first = self._everyone.from_rank_zero
        keys = on_first(lambda: self._keys(view, images.digests)) if cached else []
        found = torch.empty(len(images), self._network.feature_widths[-1])
        stored = on_first(lambda: self._cache.read(keys))
        known = np.zeros(len(images), bool)
        for index, key in enumerate(keys):
            if key in stored:
                found.numpy()[index], known[index] = np.frombuffer(stored[key], np.float32), True
        del stored
        missing, fresh, written = np.flatnonzero(~known), dict[bytes, bytes](), time.monotonic()
        reader, step = Reader(images, view, self._threads), self.batch(view) * self._everyone.size
        try:
            for start in range(0, len(missing), step):
                if self._everyone.any(enough(int(missing[start]))):
                    return found[: missing[start]]
                part = missing[start : start + step]
                own = np.array_split(part, self._everyone.size)[self._everyone.rank]
                found[part] = torch.cat(self._everyone.all_gather(self._batch(reader, view, own, tokens)))
                if not found[part].isfinite().all():
                    raise InputError(
                        f"{self._network.card.model_name} gives NaN or infinity in precision {self._precision}"
                    )
                if keys and self._everyone.rank == 0:
                    fresh |= {keys[index]: found[index].numpy().tobytes() for index in part}
                if time.monotonic() - written > _SECONDS_BETWEEN_WRITES:
                    self._cache.write(fresh)
                    fresh, written = {}, time.monotonic()
                progress(start + len(part), len(missing))
        finally:
            self._cache.write(fresh)
        return found

    def complete(self, view: View, tokens: Tokens, progress: Progress) -> None:
        """Make the tokens that no pass has left behind. Each process needs all."""
        reader, size = Reader(tokens.images, view, self._threads), self.batch(view)
        missing = tokens.missing()
        # The processes check for a stop together, so all take as many steps.
        total = max(self._everyone.all_gather(len(missing)))
        for start in range(0, total, size):
            if len(part := missing[start : start + size]):
                with self._computing():
                    self._keep_tokens(self._padded(reader.plain(part), size), part, tokens)
            progress(min(start + size, total), total)

    def of_tokens(self, view: View, tokens: Tokens) -> Tensor:
        """Return the features that the model now gives."""
        parts = np.array_split(np.arange(len(tokens.images)), math.ceil(len(tokens.images) / self.batch(view)))
        return torch.cat([self.run(tokens.plain(part)) for part in parts])

    def run(self, inputs: Tensor) -> Tensor:
        with self._computing():
            return self._network.features(inputs.to(self._device)).float().cpu()

    def batch(self, view: View) -> int:
        kind = "cpu" if self._device.type == "cpu" else "cuda"
        return min(max(round(_PIXELS_IN_BATCH[kind] / math.prod(view.shape[:2])), 1), _MOST_IN_BATCH[kind])

    def _batch(self, reader: Reader, view: View, indices: Indices, tokens: Tokens | None) -> Tensor:
        if not len(indices):
            return torch.empty(0, self._network.feature_widths[-1])
        inputs = self._padded(reader.plain(indices), self.batch(view))
        if tokens is not None:
            with self._computing():
                inputs = self._keep_tokens(inputs, indices, tokens)
        return self.run(inputs)[: len(indices)]

    def _keep_tokens(self, pixels: Tensor, indices: Indices, tokens: Tokens) -> Tensor:
        assert isinstance(self._network, BackboneNetwork)
        made = self._network.tokens(pixels)
        tokens.keep(indices, made[: len(indices)])
        return made

    def _padded(self, pixels: np.ndarray, size: int) -> Tensor:
        return torch.from_numpy(pixels[np.arange(size) % len(pixels)]).to(self._device).float()

    def _keys(self, view: View, digests: Digests) -> list[bytes]:
        """The features of noise stand for all that the weights do not say: the code, the kernels and the device."""
        if view not in self._fingerprints:
            settings = view, self._checksum, self._precision, self.batch(view), torch.get_num_threads(), PIL.__version__
            behaviour = self.run(probe(view.shape, 1)).numpy().tobytes()
            self._fingerprints[view] = hashlib.sha256(repr(settings).encode() + behaviour).digest()[:16]
        return [self._fingerprints[view] + digest.to_bytes(8) for digest in digests.tolist()]

    @cached_property
    def _checksum(self) -> int:
        head, checksum = {id(weight) for weight in self._network.head}, 0
        for tensor in self._network.tensors().values():
            if id(tensor) not in head:
                checksum = zlib.crc32(tensor.detach().cpu().flatten().view(torch.uint8).numpy().data, checksum)
        return checksum

    @contextmanager
    def _computing(self) -> Iterator[None]:
        dtypes = hardware.dtypes(self._precision)
        mixed = dtypes.compute != dtypes.weights
        with torch.no_grad(), torch.autocast(self._device.type, dtypes.compute if mixed else None, enabled=mixed):
            yield
