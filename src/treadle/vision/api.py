"""`treadle.train` and `treadle.load`."""

import json
import os
import signal
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from treadle.errors import InputError, UnsupportedError
from treadle.vision import launch
from treadle.vision.data import copies, in_memory
from treadle.vision.data.dataset import Item
from treadle.vision.data.formats import folders
from treadle.vision.data.loading import decode
from treadle.vision.data.reading import Reading
from treadle.vision.options.config import Options
from treadle.vision.options.recipe import ALIASES, Recipe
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
        from treadle.vision.inference.predictor import Predictor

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
        items = _to_items(images, self._predictor.card.preprocessing)
        predictions: Any = [answer.prediction(self._predictor.task) for _, answer in self._predictor.predict(items)]
        return predictions

    def heat_maps(self, images: ImageLike | Iterable[ImageLike]) -> list[Image.Image]:
        """Return each image as the model sees it, coloured where the evidence for its prediction lies."""
        return [*self._predictor.heat_maps(_to_items(images, self._predictor.card.preprocessing))]

    def embed(self, images: ImageLike | Iterable[ImageLike]) -> NDArray[np.float32]:
        """Return the backbone's features (the head's input), one row for each image."""
        return self._predictor.embed(_to_items(images, self._predictor.card.preprocessing))

    def evaluate(
        self,
        data: Any = None,
        labels: Iterable[Any] | None = None,
        *,
        groups: Iterable[Any] | None = None,
        split: str | None = None,
        skip_unreadable: bool = False,
        label_column: str | Sequence[str] | None = None,
        path_column: str | None = None,
        group_column: str | None = None,
        group_pattern: str | None = None,
        image_dir: PathLike | None = None,
    ) -> dict[str, Any]:
        """Return the scores of `treadle evaluate --format json`, by default on the run's held-out images.

        `data`, `labels` and `groups` are as for `treadle.train`.
        """
        from treadle.vision import evaluation

        given = {"label-column": label_column, "path-column": path_column, "image-dir": image_dir}
        given |= {"group-column": group_column, "group-pattern": group_pattern}
        options: Options = {name: value for name, value in given.items() if value is not None}
        reading = self._predictor.card.reading(Recipe.from_options(options).reading)
        options["skip-unreadable"] = skip_unreadable
        with _as_files(data, labels, groups, options, reading, keep=False) as options:
            eval_set = evaluation.select_images(self._predictor, options, split)
            return evaluation.score(self._predictor, eval_set, None, str(self._file))[0]

    def export(
        self, path: PathLike, *, int8: bool = False, data: Any = None, labels: Iterable[Any] | None = None
    ) -> Path:
        """Do what `treadle export` does. `data` and `labels` are as for `treadle.train`, if the images have moved."""
        from treadle.vision.export import writing  # Loads torch and ONNX.

        target = output_file(path, ".onnx", self._file)
        with _as_files(data, labels, None, {}, self._predictor.card.reading(Reading()), keep=False) as options:
            writing.export(self._predictor, target, options, int8=int8)
        return target


def load(path: PathLike, *, best: bool = False, trust_code: bool = False) -> Model:
    """Open a run directory, or a model file that treadle has written."""
    return Model(path, best=best, trust_code=trust_code)


def train(
    data: Any = None,
    labels: Iterable[Any] | None = None,
    *,
    groups: Iterable[Any] | None = None,
    config: PathLike | None = None,
    config_path: PathLike | None = None,
    resume: PathLike | bool | None = None,
    **flags: Any,
) -> Model:
    """Do what `treadle train` does, with its flags as keywords, and return the model.

    Args:
        data: A path, a pandas frame, a Hugging Face dataset, a list of images, or a dict of those by set.
        labels: For a list of images, each one's class, list of labels, number or numbers.
        groups: For data in memory, each image's patient, plant or video.

    Raises:
        InputError: An option or the data cannot be used.
        KeyboardInterrupt: The run was stopped. Its progress is saved, and `resume` continues it.
    """
    started = time.time()
    named = {key.replace("_", "-"): value for key, value in flags.items() if value is not None}
    options = {ALIASES.get(key, key): value for key, value in named.items()}
    if "label-column" in options:
        options["label-column"] = join_columns(options["label-column"])
    for name in ("dry-run", "compile-only"):
        if options.pop(name, False):
            raise UnsupportedError(f"{name} produces no model to return; use it on the command line")
    paths = {"config": config, "config-path": config_path, "resume": resume or None}
    path_args: dict[str, Any] = {key: x if x is None or x is True else os.fspath(x) for key, x in paths.items()}
    with _as_files(data, labels, groups, options, Recipe.from_options(options).reading) as options:
        argv = ["train", *(arg for name, value in (options | path_args).items() for arg in _to_argv(name, value))]
        status, directory = launch.train(launch.Request(options, *path_args.values(), argv, started))  # type: ignore[call-arg]
    if status == 128 + signal.SIGINT:
        raise KeyboardInterrupt
    if status == 128 + signal.SIGTERM:
        raise SystemExit(status)
    if status or directory is None:
        raise ChildProcessError(f"a training process exited with status {status}; see its error above")
    return Model(directory.path)


@contextmanager
def _as_files(
    data: Any, labels: Any, groups: Any, options: Options, reading: Reading, *, keep: bool = True
) -> Iterator[Options]:
    """Yield the options with the data's path among them. Data in memory goes to the cache, and with `keep` stays."""
    if data is not None and "dataset-path" in options:
        raise InputError("give the data once, without dataset_path=")
    if data is None or isinstance(data, (str, os.PathLike)):
        if labels is not None or groups is not None:
            raise InputError("labels= and groups= are for a list of images; for a path, name its columns instead")
        yield options if data is None else options | {"dataset-path": os.fspath(data)}
        return
    if groups is not None and options.get("group-pattern"):
        raise InputError("groups= and group_pattern= set the same thing; give one")
    with ExitStack() as stack:
        scratch = None if keep else Path(stack.enter_context(TemporaryDirectory(dir=copies.folder(copies.IN_MEMORY))))
        listed = in_memory.to_list(data, labels, groups, reading, scratch)
        stack.enter_context(in_memory.errors_by_row(listed))
        if groups is not None:  # Named, so that groups 0 and 1 count too.
            options = {"group-column": in_memory.GROUP_HEADING} | options
        yield {name: value for name, value in options.items() if name != "image-dir"} | {"dataset-path": str(listed)}


def _to_argv(name: str, value: Any) -> list[str]:
    """Return the command-line arguments that set an option. Worker processes are started with them."""
    if value is None or value is True:
        return [f"--{name}"] if value else []
    if isinstance(value, (list, tuple)):
        return [f"--{name}", *map(str, value)]
    if isinstance(value, timedelta):
        value = f"{value.total_seconds():f}s"
    return [f"--{name}={json.dumps(value) if isinstance(value, Mapping) else value}"]


def _to_items(images: Any, preprocessing: decode.Preprocessing) -> list[Item]:
    if isinstance(images, (str, os.PathLike)) and Path(images).expanduser().is_dir():
        return [*folders.list_images(Path(images).expanduser(), [])]
    single = isinstance(images, (str, os.PathLike, Image.Image)) or getattr(images, "ndim", 0) == 2
    single = single or (getattr(images, "ndim", 0) == 3 and images.shape[2] <= 4)
    return [_to_item(image, preprocessing) for image in ([images] if single else images)]


def _to_item(image: Any, preprocessing: decode.Preprocessing) -> Item:
    if isinstance(image, (str, os.PathLike)):
        return str(Path(image).expanduser())
    image = in_memory.to_image(image)
    try:
        return np.atleast_3d(
            np.asarray(decode.to_display_image(image, preprocessing.white_level, to_srgb=preprocessing.to_srgb))
        )
    except (OSError, ValueError) as error:
        raise InputError(f"a PIL image cannot be read: {error}") from None
