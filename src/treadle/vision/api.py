"""`treadle.train` and `treadle.load`."""

import json
import os
import signal
import time
from collections.abc import Iterable, Mapping
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from treadle.errors import InputError, UnsupportedError
from treadle.vision import evaluation, launch
from treadle.vision.data.dataset import Item
from treadle.vision.data.formats import folders
from treadle.vision.data.loading import decode
from treadle.vision.options.recipe import ALIASES
from treadle.vision.runs.directory import model_in, output_file

if TYPE_CHECKING:
    from treadle.vision.scoring.task import Prediction

Place = str | os.PathLike[str]
Picture = Place | Image.Image | NDArray[np.uint8]


class Model:
    """A trained model. An image is a path, a PIL image, or uint8 pixels with the channels last.

    Methods take a list of images, a single one, or a folder of them.
    """

    def __init__(self, path: Place, *, best: bool = False, trust_code: bool = False) -> None:
        self.path = Path(path).expanduser().absolute()
        """The run directory, or the model's file."""
        self._file = model_in(self.path, best=best)
        from treadle.vision.inference import Predictor

        self._predictor = Predictor(self._file, trust=trust_code)
        self.classes = self._predictor.card.class_names

    def __repr__(self) -> str:
        return f"<treadle model {self._predictor.card.model_name}, {len(self.classes):,} classes, from {self.path}>"

    def predict(self, images: Picture | Iterable[Picture]) -> "list[Prediction]":
        """Return an answer for each image, in order."""
        items = _items(images, self._predictor.card.white_level)
        return [self._predictor.task.prediction(row) for _, row in self._predictor.predict(items)]

    def embed(self, images: Picture | Iterable[Picture]) -> NDArray[np.float32]:
        """Return the features that the head reads, in a row for each image."""
        return self._predictor.embed(_items(images, self._predictor.card.white_level))

    def evaluate(
        self, data: Place | None = None, *, split: str | None = None, skip_unreadable: bool = False
    ) -> dict[str, Any]:
        """Return the scores of `treadle evaluate --format json`, on labelled images or on the run's held-out ones."""
        found = evaluation.find(self._predictor, data, split, skip_unreadable=skip_unreadable)
        return evaluation.score(self._predictor, found, None, str(self._file))[0]

    def export(self, path: Place) -> Path:
        """Write an ONNX file."""
        from treadle.vision import export  # Loads ONNX.

        export.write(self._predictor, target := output_file(path, ".onnx", self._file))
        return target


def load(path: Place, *, best: bool = False, trust_code: bool = False) -> Model:
    """Open a run directory, or a model file that treadle has written."""
    return Model(path, best=best, trust_code=trust_code)


def train(
    data: Place | None = None,
    *,
    config: Place | None = None,
    config_path: Place | None = None,
    resume: Place | bool | None = None,
    **flags: Any,
) -> Model:
    """Do what `treadle train` does, with its flags as keywords, and return the model.

    Raises:
        InputError: An option or the data cannot be used.
        KeyboardInterrupt: The run was stopped. It has saved what it had, and `resume` goes on with it.
    """
    started = time.time()
    named = {key.replace("_", "-"): value for key, value in flags.items() if value is not None}
    options = {ALIASES.get(key, key): value for key, value in named.items()}
    if data is not None:
        if not isinstance(data, (str, os.PathLike)) or "dataset-path" in options:
            raise InputError("give the data once, as the path of a folder or a list of images")
        options["dataset-path"] = os.fspath(data)
    for name in ("dry-run", "compile-only"):
        if options.pop(name, False):
            raise UnsupportedError(f"{name} makes no model to return; use it on the command line")
    places = {"config": config, "config-path": config_path, "resume": resume or None}
    given: dict[str, Any] = {key: x if x is None or x is True else os.fspath(x) for key, x in places.items()}
    words = ["train", *(word for name, value in (options | given).items() for word in _words(name, value))]
    status, directory = launch.train(launch.Request(options, *given.values(), words, started))  # type: ignore[call-arg]
    if status == 128 + signal.SIGINT:
        raise KeyboardInterrupt
    if status == 128 + signal.SIGTERM:
        raise SystemExit(status)
    if status or directory is None:
        raise ChildProcessError(f"a training process has ended with status {status}; it has printed why")
    return Model(directory.path)


def _words(name: str, value: Any) -> list[str]:
    if value is None or value is True:
        return [f"--{name}"] if value else []
    if isinstance(value, (list, tuple)):
        return [f"--{name}", *map(str, value)]
    if isinstance(value, timedelta):
        value = f"{value.total_seconds():f}s"
    return [f"--{name}={json.dumps(value) if isinstance(value, Mapping) else value}"]


def _items(images: Any, white_level: int) -> list[Item]:
    if isinstance(images, (str, os.PathLike)) and Path(images).expanduser().is_dir():
        return [*folders.list_images(Path(images).expanduser(), [])]
    single = isinstance(images, (str, os.PathLike, Image.Image)) or getattr(images, "ndim", 0) == 2
    single = single or (getattr(images, "ndim", 0) == 3 and images.shape[2] <= 4)
    return [_item(image, white_level) for image in ([images] if single else images)]


def _item(image: Any, white_level: int) -> Item:
    if isinstance(image, (str, os.PathLike)):
        return str(Path(image).expanduser())
    if not isinstance(image, Image.Image):
        pixels = np.asarray(image)
        if (
            pixels.dtype != np.uint8
            or pixels.ndim not in (2, 3)
            or pixels.shape[2:] not in ((), (1,), (3,), (4,))
            or not pixels.size
        ):
            raise InputError(
                "an image is a path, a PIL image, or a uint8 array of shape [height, width] or [height, width, "
                f"channels]; this is a {type(image).__name__} of {pixels.dtype}, of shape {list(pixels.shape)}"
            )
        image = Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
    try:
        return np.atleast_3d(np.asarray(decode.as_shown(image, white_level)))
    except (OSError, ValueError) as error:
        raise InputError(f"a PIL image cannot be read: {error}") from None
