"""Uses a trained model: predictions, scores and export. All of it is in float32."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from treadle.engine import hardware
from treadle.errors import UnsupportedError
from treadle.vision.data import names
from treadle.vision.data.dataset import Dataset
from treadle.vision.data.decode import UnreadableImage
from treadle.vision.data.decoders import Decoders
from treadle.vision.data.reader import Reader
from treadle.vision.networks import origins
from treadle.vision.networks.network import probe
from treadle.vision.scores import Scores

_PIXELS_IN_BATCH = 16 * 224 * 224
_EXPORT_TOLERANCE = 1e-3


class Predictor:
    def __init__(self, path: Path, *, trust: bool, device: torch.device | None = None) -> None:
        self._network = origins.load(path, trust=trust)
        self._device = device or hardware.default_device()
        self._network.program.place(self._device, torch.float32)
        self.card = self._network.card
        self._batch = min(max(_PIXELS_IN_BATCH // (self.card.shape[0] * self.card.shape[1]), 1), 256)

    def predict(
        self, paths: Sequence[str], unreadable: Callable[[UnreadableImage], None]
    ) -> Iterator[tuple[str, list[float]]]:
        """Yield each image's probabilities. `unreadable` is called in its turn for one that has none."""

        def read(path: str) -> NDArray[np.uint8] | UnreadableImage:
            try:
                return self.card.view.centre(path)
            except UnreadableImage as error:
                return error

        with Decoders() as threads:
            for start in range(0, len(paths), self._batch):
                part = paths[start : start + self._batch]
                images = list(threads.map(read, part))
                good = [image for image in images if isinstance(image, np.ndarray)]
                rows = iter(self._logits(np.stack(good)).softmax(-1).tolist() if good else ())
                for path, image in zip(part, images, strict=True):
                    if isinstance(image, UnreadableImage):
                        unreadable(image)
                    else:
                        yield path, next(rows)

    @contextmanager
    def scored(self, data: Dataset) -> Iterator[tuple[Scores, Reader]]:
        """Score the validation set or, if there is none, all images. Classes are matched by name."""
        images, number = data.validation or data.training, names.Numbers(self.card.class_names, "the model")
        labels = np.zeros(len(data.class_names), np.int64)
        # Files that only number their classes mean the model's numbers.
        numbered = all(name.isascii() and name.isdigit() for name in data.class_names)
        numbered = numbered and not any(map(str.isdigit, self.card.class_names))
        for label in np.unique(images.labels):
            name = data.class_names[label]
            by_number = numbered and int(name) < len(self.card.class_names)
            labels[label] = int(name) if by_number else number(name, data.description)
        with Decoders() as threads:
            reader = Reader(replace(images, labels=labels[images.labels]), self.card.view, threads)
            yield Scores.of(lambda batches: torch.cat([*map(self._logits, batches)]), reader, self._batch), reader

    def export(self, path: Path) -> None:
        """Write an ONNX file, after checking it on a batch size that it was not made with."""
        from treadle import onnx
        from treadle.onnx import files
        from treadle.vision.networks.of_onnx import with_card

        model, images = with_card(self._network.to_onnx(), self.card), probe(self.card.shape, 3)
        expected = self._logits(images.numpy()).softmax(-1)
        try:
            with torch.no_grad():
                found = onnx.load(model).eval()(images)
        except UnsupportedError:  # It has an operator that other runtimes have, and treadle's has not.
            found = expected
        except (RuntimeError, ValueError):
            found = expected[:0]
        free = not model.graph.input[0].type.tensor_type.shape.dim[0].dim_value
        if not (free and found.shape == expected.shape and torch.allclose(found, expected, 0, _EXPORT_TOLERANCE)):
            raise UnsupportedError(f"{self.card.model_name} cannot be exported for any batch size: its own is built in")
        files.write(files.File(model, external=False), path)

    def _logits(self, pixels: NDArray[np.generic]) -> Tensor:
        # A GPU's convolutions would round to 10 bits.
        with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            return self._network.logits(torch.tensor(pixels, dtype=torch.float32, device=self._device)).cpu()
