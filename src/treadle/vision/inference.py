"""Runs a trained model in float32, for predictions, embeddings and scores."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from treadle.engine import hardware
from treadle.engine.compile import FrozenFunction
from treadle.vision.data.dataset import Dataset, ImageSet, Item
from treadle.vision.data.loading.decode import UnreadableImage
from treadle.vision.data.loading.decode_pool import DecodePool
from treadle.vision.data.loading.loader import evaluation_chunks
from treadle.vision.data.loading.reader import ImageReader
from treadle.vision.networks import loading
from treadle.vision.run_files.directory import FoldOutputs
from treadle.vision.scoring import label_matching
from treadle.vision.scoring.scores import Scores

_PIXELS_IN_BATCH = 16 * 224 * 224
_Item = TypeVar("_Item", bound=Item)


class Predictor:
    def __init__(self, path: Path, *, trust: bool, device: torch.device | None = None) -> None:
        self.path = path
        self.network = loading.load(path, trust=trust)
        self._device = device or hardware.default_device()
        self.network.program.place(self._device, torch.float32)
        self.card, self.task = self.network.card, self.network.task
        self._batch_size = min(max(_PIXELS_IN_BATCH // (self.card.shape[0] * self.card.shape[1]), 1), 256)

    def predict(
        self, items: Sequence[_Item], on_unreadable: Callable[[UnreadableImage], None] | None = None
    ) -> Iterator[tuple[_Item, list[float]]]:
        """Yield each item with its activations. An unreadable image raises, unless `on_unreadable` handles it."""
        logits = self._for_images(self.network.logits, len(items))
        for item, row in self._map_batches(items, lambda x: self.task.activation(logits(x)), on_unreadable):
            yield item, row.tolist()

    def embed(self, items: Sequence[Item]) -> NDArray[np.float32]:
        rows = [row for _, row in self._map_batches(items, self._for_images(self.network.features, len(items)), None)]
        return torch.stack(rows).numpy() if rows else np.empty((0, 0), np.float32)

    def _map_batches(
        self,
        items: Sequence[_Item],
        compute: Callable[[NDArray[np.uint8]], Tensor],
        on_unreadable: Callable[[UnreadableImage], None] | None,
    ) -> Iterator[tuple[_Item, Tensor]]:
        def read(item: _Item) -> NDArray[np.uint8] | UnreadableImage:
            try:
                return self.card.preprocessing.apply(item)
            except UnreadableImage as error:
                return error

        with DecodePool() as decoders:
            for start in range(0, len(items), self._batch_size):
                batch = items[start : start + self._batch_size]
                images = list(decoders.map(read, batch))
                readable = [image for image in images if isinstance(image, np.ndarray)]
                rows = iter(compute(np.stack(readable)) if readable else ())
                for item, image in zip(batch, images, strict=True):
                    if not isinstance(image, UnreadableImage):
                        yield item, next(rows)
                    elif on_unreadable:
                        on_unreadable(image)
                    else:
                        raise image

    @contextmanager
    def scored(
        self, data: Dataset, images: ImageSet, folds: FoldOutputs | None = None
    ) -> Iterator[tuple[Scores, ImageReader]]:
        """Score `images` with the model, or from `folds` if given. Classes are matched to the model's by name."""
        labels = label_matching.for_model(self.card.task, self.card.class_names, data, images.labels)
        with DecodePool() as decoders:
            reader = ImageReader(replace(images, labels=labels), self.card.preprocessing, decoders)
            scores = self.card.make_task(folds.thresholds if folds else None).scores()
            logits = self._for_images(self.network.logits, len(images))
            for chunk in evaluation_chunks(reader, self._batch_size):
                stored = torch.tensor(folds.outputs[chunk.indices]) if folds else None
                scores.add(torch.cat([*map(logits, chunk)]) if stored is None else stored, chunk.labels)
            yield scores, reader

    @contextmanager
    def on_cpu(self) -> Iterator[None]:
        device, self._device = self._device, torch.device("cpu")
        try:
            self.network.program.place(self._device, torch.float32)
            yield
        finally:
            self._device = device
            self.network.program.place(device, torch.float32)

    def activations(self, pixels: NDArray[np.generic]) -> Tensor:
        return self.task.activation(self._run(self.network.logits, pixels))

    def _for_images(self, function: Callable[[Tensor], Tensor], count: int) -> Callable[[NDArray[np.generic]], Tensor]:
        """Return `function` for batches of pixels, as a graph with treadle's kernels if `count` images repay that."""
        batches = count // self._batch_size
        return partial(
            self._run, FrozenFunction(function, batches) if batches > 1 and self.network.is_traceable else function
        )

    def _run(self, function: Callable[[Tensor], Tensor], pixels: NDArray[np.generic]) -> Tensor:
        # Disable TF32, which would round a GPU's convolutions to 10 bits of mantissa.
        with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            return function(torch.tensor(pixels, dtype=torch.float32, device=self._device)).cpu()
