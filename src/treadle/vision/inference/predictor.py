"""`Predictor`: decodes and batches images for a backend, to get predictions, embeddings and scores."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from itertools import repeat
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from treadle.errors import UnsupportedError
from treadle.vision.data.dataset import Dataset, ImageSet, Item
from treadle.vision.data.loading.decode import UnreadableImage
from treadle.vision.data.loading.decode_pool import DecodePool
from treadle.vision.data.loading.reader import ImageReader, evaluation_chunks
from treadle.vision.inference.backend import Backend
from treadle.vision.networks.overlay import overlay
from treadle.vision.run_files.model_files import is_runs_model
from treadle.vision.scoring import label_matching
from treadle.vision.scoring.scores import Scores
from treadle.vision.scoring.task import BasePrediction, Task

if TYPE_CHECKING:
    from treadle.vision.inference.torch_backend import TorchBackend
    from treadle.vision.run_files.directory import FoldOutputs

_PIXELS_IN_BATCH = 16 * 224 * 224
_Item = TypeVar("_Item", bound=Item)
_Row = TypeVar("_Row")


class Answer(NamedTuple):
    activated: list[float]
    unfamiliarity: float | None = None

    @property
    def unfamiliar(self) -> bool | None:
        return None if self.unfamiliarity is None else not self.unfamiliarity <= 1

    def prediction(self, task: Task) -> BasePrediction:
        return replace(task.prediction(self.activated), unfamiliar=self.unfamiliar, unfamiliarity=self.unfamiliarity)


class Predictor:
    def __init__(self, path: Path, *, trust: bool) -> None:
        self.path, self._trust = path, trust
        self.backend: Backend = _as_export(path) or self.torch_backend
        self.card, self.task = self.backend.card, self.backend.card.make_task()
        self.batch_size = min(max(_PIXELS_IN_BATCH // (self.card.shape[0] * self.card.shape[1]), 1), 256)

    @cached_property
    def torch_backend(self) -> "TorchBackend":
        """The model in torch. An exported file is loaded there only for features, heat maps or another export."""
        from treadle.vision.inference.torch_backend import TorchBackend

        return TorchBackend(self.path, trust=self._trust)

    def predict(
        self, items: Sequence[_Item], on_unreadable: Callable[[UnreadableImage], None] | None = None
    ) -> Iterator[tuple[_Item, Answer]]:
        """Yield each item with its answer. An unreadable image raises, unless `on_unreadable` handles it."""
        run = self.backend.runner(len(items) // self.batch_size)

        def answers(pixels: NDArray[np.uint8]) -> Iterator[Answer]:
            _, activated, scores = run(pixels)
            return map(Answer, activated.tolist(), repeat(None) if scores is None else scores.tolist())

        return self._map_batches(items, answers, on_unreadable)

    def heat_maps(self, items: Sequence[Item]) -> Iterator[Image.Image]:
        """Yield each image as the model sees it, coloured where the evidence for its prediction lies."""

        def pictures(pixels: NDArray[np.uint8]) -> Iterator[Image.Image]:
            if (maps := self.torch_backend.heat_maps(pixels)) is None:
                raise UnsupportedError(
                    f"{self.card.model_name} has no heat maps; they need a convolution and gradients"
                )
            return map(overlay, pixels, maps)

        return (picture for _, picture in self._map_batches(items, pictures, None))

    def embed(self, items: Sequence[Item]) -> NDArray[np.float32]:
        embed = self.torch_backend.embedder(len(items) // self.batch_size)
        rows = [row for _, row in self._map_batches(items, embed, None)]
        return np.stack(rows) if rows else np.empty((0, 0), np.float32)

    @contextmanager
    def scored(
        self, data: Dataset, images: ImageSet, folds: "FoldOutputs | None" = None
    ) -> Iterator[tuple[Scores, ImageReader]]:
        """Score `images` with the model, or from `folds` if given. Classes are matched to the model's by name."""
        labels = label_matching.for_model(self.card.task, self.card.class_names, data, images.labels)
        with DecodePool() as decoders:
            reader = ImageReader(replace(images, labels=labels), self.card.preprocessing, decoders)
            scores = self.card.make_task(folds.thresholds if folds else None).scores()
            run = self.backend.runner(len(images) // self.batch_size)
            for chunk in evaluation_chunks(reader, self.batch_size):
                outputs = folds.outputs[chunk.indices] if folds else np.concatenate([run(x).outputs for x in chunk])
                scores.add(outputs, chunk.labels)
            yield scores, reader

    def _map_batches(
        self,
        items: Sequence[_Item],
        compute: Callable[[NDArray[np.uint8]], Iterable[_Row]],
        on_unreadable: Callable[[UnreadableImage], None] | None,
    ) -> Iterator[tuple[_Item, _Row]]:
        def read(item: _Item) -> NDArray[np.uint8] | UnreadableImage:
            try:
                return self.card.preprocessing.apply(item)
            except UnreadableImage as error:
                return error

        with DecodePool() as decoders:
            for start in range(0, len(items), self.batch_size):
                batch = items[start : start + self.batch_size]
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


def _as_export(path: Path) -> Backend | None:
    """Return the file in ONNX Runtime, or None if it is not an export.

    A run's own model.onnx, or a copy of it, may have a fixed batch size or operators that only treadle runs. For a
    damaged file, treadle's own reader gives the better message.
    """
    if path.suffix.lower() != ".onnx" or is_runs_model(path):
        return None
    from treadle.vision.inference.onnx_backend import OnnxBackend, OnnxRuntimeError

    with suppress(OnnxRuntimeError):
        return None if (backend := OnnxBackend(path)).has_fixed_batch else backend
    return None
