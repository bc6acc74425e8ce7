"""`treadle.train` and `treadle.load`."""

import json
import os
import signal
import time
from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from treadle.errors import InputError, UnsupportedError
from treadle.vision import launch
from treadle.vision.data.dataset import Item
from treadle.vision.data.formats import folders
from treadle.vision.data.loading import decode
from treadle.vision.options.recipe import ALIASES
from treadle.vision.options.values import join_columns
from treadle.vision.run_files.directory import model_in, output_file

if TYPE_CHECKING:
    from treadle.vision.scoring.multi_label import MultiLabelPrediction
    from treadle.vision.scoring.regression import RegressionPrediction
    from treadle.vision.scoring.single_label import Prediction

PathLike = str | os.PathLike[str]
ImageLike = PathLike | Image.Image | NDArray[np.uint8]


class Model:
    """A trained model. An image is a path, a PIL image, or uint8 pixels with the channels last.

    Methods take a list of images, a single one, or a folder of them.
    """

    def __init__(self, path: PathLike, *, best: bool = False, trust_code: bool = False) -> None:
        self.path = Path(path).expanduser().absolute()
        """The run directory, or the model's file."""
        self._file = model_in(self.path, best=best)
        from treadle.vision.inference import Predictor

        self._predictor = Predictor(self._file, trust=trust_code)
        self.classes = self._predictor.card.class_names
        """The names of the classes, the labels or the targets."""
        self.task = self._predictor.card.task
        self.thresholds = dict(zip(self.classes, self._predictor.card.thresholds, strict=False))
        """For a multi-label model, the probability from which each label is predicted."""

    def __repr__(self) -> str:
        return (
            f"<treadle model {self._predictor.card.model_name}, {self._predictor.card.outputs_text}, from {self.path}>"
        )

    def predict(
        self, images: ImageLike | Iterable[ImageLike]
    ) -> "list[Prediction] | list[MultiLabelPrediction] | list[RegressionPrediction]":
        """Return a prediction for each image, in order."""
        items = _to_items(images, self._predictor.card.white_level)
        return [self._predictor.task.prediction(row) for _, row in self._predictor.predict(items)]

    def embed(self, images: ImageLike | Iterable[ImageLike]) -> NDArray[np.float32]:
        """Return the backbone's features (the head's input), one row for each image."""
        return self._predictor.embed(_to_items(images, self._predictor.card.white_level))

    def evaluate(
        self,
        data: PathLike | None = None,
        *,
        split: str | None = None,
        skip_unreadable: bool = False,
        label_column: str | Sequence[str] | None = None,
        path_column: str | None = None,
    ) -> dict[str, Any]:
        """Return the scores of `treadle evaluate --format json` on `data`, by default the run's held-out images."""
        from treadle.vision import evaluation  # Loads torch.

        eval_set = evaluation.select_images(
            self._predictor,
            data,
            split,
            skip_unreadable=skip_unreadable,
            label_column=label_column,
            path_column=path_column,
        )
        return evaluation.score(self._predictor, eval_set, None, str(self._file))[0]

    def export(self, path: PathLike) -> Path:
        """Write an ONNX file."""
        from treadle.vision import export  # Loads ONNX.

        export.write(self._predictor, target := output_file(path, ".onnx", self._file))
        return target


def load(path: PathLike, *, best: bool = False, trust_code: bool = False) -> Model:
    """Open a run directory, or a model file that treadle has written."""
    return Model(path, best=best, trust_code=trust_code)


def train(
    data: PathLike | None = None,
    *,
    config: PathLike | None = None,
    config_path: PathLike | None = None,
    resume: PathLike | bool | None = None,
    **flags: Any,
) -> Model:
    """Do what `treadle train` does, with its flags as keywords, and return the model.

    Raises:
        InputError: An option or the data cannot be used.
        KeyboardInterrupt: The run was stopped. Its progress is saved, and `resume` continues it.
    """
    started = time.time()
    named = {key.replace("_", "-"): value for key, value in flags.items() if value is not None}
    options = {ALIASES.get(key, key): value for key, value in named.items()}
    if "label-column" in options:
        options["label-column"] = join_columns(options["label-column"])
    if data is not None:
        if not isinstance(data, (str, os.PathLike)) or "dataset-path" in options:
            raise InputError("give the data once, as the path of a folder or a list of images")
        options["dataset-path"] = os.fspath(data)
    for name in ("dry-run", "compile-only"):
        if options.pop(name, False):
            raise UnsupportedError(f"{name} produces no model to return; use it on the command line")
    paths = {"config": config, "config-path": config_path, "resume": resume or None}
    path_args: dict[str, Any] = {key: x if x is None or x is True else os.fspath(x) for key, x in paths.items()}
    argv = ["train", *(arg for name, value in (options | path_args).items() for arg in _to_argv(name, value))]
    status, directory = launch.train(launch.Request(options, *path_args.values(), argv, started))  # type: ignore[call-arg]
    if status == 128 + signal.SIGINT:
        raise KeyboardInterrupt
    if status == 128 + signal.SIGTERM:
        raise SystemExit(status)
    if status or directory is None:
        raise ChildProcessError(f"a training process exited with status {status}; see its error above")
    return Model(directory.path)


def _to_argv(name: str, value: Any) -> list[str]:
    """Return the command-line arguments that set an option. Worker processes are started with them."""
    if value is None or value is True:
        return [f"--{name}"] if value else []
    if isinstance(value, (list, tuple)):
        return [f"--{name}", *map(str, value)]
    if isinstance(value, timedelta):
        value = f"{value.total_seconds():f}s"
    return [f"--{name}={json.dumps(value) if isinstance(value, Mapping) else value}"]


def _to_items(images: Any, white_level: int) -> list[Item]:
    if isinstance(images, (str, os.PathLike)) and Path(images).expanduser().is_dir():
        return [*folders.list_images(Path(images).expanduser(), [])]
    single = isinstance(images, (str, os.PathLike, Image.Image)) or getattr(images, "ndim", 0) == 2
    single = single or (getattr(images, "ndim", 0) == 3 and images.shape[2] <= 4)
    return [_to_item(image, white_level) for image in ([images] if single else images)]


def _to_item(image: Any, white_level: int) -> Item:
    if isinstance(image, (str, os.PathLike)):
        return str(Path(image).expanduser())
    if not isinstance(image, Image.Image):
        pixels = np.asarray(image)
        is_image_shape = pixels.ndim in (2, 3) and pixels.shape[2:] in ((), (1,), (3,), (4,))
        if pixels.dtype != np.uint8 or not is_image_shape or not pixels.size:
            raise InputError(
                "an image is a path, a PIL image, or a uint8 array of shape [height, width] or [height, width, "
                f"channels]; this is a {type(image).__name__} of {pixels.dtype}, of shape {list(pixels.shape)}"
            )
        image = Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
    try:
        return np.atleast_3d(np.asarray(decode.to_display_image(image, white_level)))
    except (OSError, ValueError) as error:
        raise InputError(f"a PIL image cannot be read: {error}") from None
