"""The model card: metadata in every model file, with its classes, preprocessing and the images it was trained on."""

import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, SupportsFloat

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, ValidationError, model_validator

from treadle.errors import DimensionError, InputError
from treadle.vision.data.catalog import Shape
from treadle.vision.data.dataset import WHITE_16_BIT, TaskName
from treadle.vision.data.loading.decode import Preprocessing
from treadle.vision.data.reading import Reading
from treadle.vision.networks.familiarity import Familiarity
from treadle.vision.networks.input_format import InputFormat
from treadle.vision.options.values import Count, NonNegative, NonNegativeInt, Options, PositiveFraction, split_columns
from treadle.vision.scoring import calibration, thresholds
from treadle.vision.scoring.multi_label import MultiLabel
from treadle.vision.scoring.regression import Regression, find_grades
from treadle.vision.scoring.single_label import SingleLabel
from treadle.vision.scoring.task import Task

if TYPE_CHECKING:  # Slow to import, and `predict` does not need it.
    from treadle.vision.job import Job

FORMAT_VERSION = 2

# Keyed by the number of channels.
_IMAGENET_MEAN_STD = {3: ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)), 1: ((0.449,), (0.226,))}
_PER_OUTPUT = {"thresholds": "multi-label"} | dict.fromkeys(
    ("target_mean", "target_std", "target_graded"), "regression"
)
"""The fields that have a value for each output, and the task that each belongs to."""
_MAX_RESCALING = 3
"""A target keeps an earlier run's mean and std, unless its values have moved or spread by this factor."""
_Side = Annotated[Count, Field(le=4096)]


class BackboneSpec(Options):
    """What transformers or timm needs to rebuild a backbone without its Hub repository."""

    library: Literal["transformers", "timm"]
    config: dict[str, Any]
    pooled_blocks: NonNegativeInt = 0
    """How many of a vision transformer's last blocks supply features. 0 uses the model's own pooled output."""


class ModelCard(Options):
    format_version: int = FORMAT_VERSION
    model_name: str
    model_args: dict[str, Any] = Field(default_factory=dict)
    backbone: BackboneSpec | None = None
    task: TaskName = "single-label"
    class_names: tuple[str, ...]
    """The names of the outputs: classes, labels or targets."""
    thresholds: tuple[Annotated[NonNegative, Field(le=1)], ...] = ()
    """With several labels, each is predicted if its probability is at least its threshold."""
    temperature: Annotated[float, Field(gt=0)] = 1
    """The logits are divided by this before the softmax or sigmoid. The thresholds apply after that."""
    target_mean: tuple[float, ...] = ()
    target_std: tuple[Annotated[float, Field(gt=0)], ...] = ()
    """In regression, a prediction is `output * target_std + target_mean`."""
    target_graded: tuple[bool, ...] = ()
    """Whether each target's predictions are then drawn towards whole numbers. See `Regression.activation`."""
    label_column: str | None = None
    path_column: str | None = None
    group_column: str | None = None
    group_pattern: str | None = None
    """The run's flags of these four names, which `evaluate` uses for other data too."""
    input_shape: tuple[_Side, _Side, Literal[1, 3]]
    interpolation: Literal["bilinear", "bicubic", "nearest", "lanczos"]
    centre_crop: PositiveFraction
    resize_mode: Literal["crop", "squash", "pad"] = "crop"
    pixel_mean: tuple[float, ...]
    pixel_std: tuple[float, ...]
    standardise_images: bool
    white_level: Annotated[Count, Field(le=WHITE_16_BIT)] = WHITE_16_BIT
    to_srgb: bool = False
    """Whether embedded colour profiles are applied. A card without this field was trained without them."""
    lineage: dict[str, str] | None = None
    """Digests of the images trained on or held out (`Lineage.to_dict()`). None if `format_version` is 1."""
    familiarity: Familiarity | None = None
    """Where the training images' features lie. None until a run has finished, or if the head is not linear."""

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        for name, task in _PER_OUTPUT.items():
            if len(getattr(self, name)) != (count := len(self.class_names) * (self.task == task)):
                raise ValueError(f"{name} needs {count} values")
        return self

    @classmethod
    def for_job(cls, job: "Job", model_name: str, input_format: InputFormat, stride: int = 1) -> "ModelCard":
        """Build a job's card. Each setting comes from the recipe, or else `input_format`, or else the data."""
        recipe, channels = job.recipe, input_format.channels or job.data.shape[2]
        size = input_format.size if input_format.size and not recipe.image_size else job.data.shape[:2]
        if recipe.aspect_ratio or (recipe.image_size and recipe.time_limit and input_format.size):
            # --time-limit may have chosen a square image size, so reshape it to the model's aspect ratio.
            ratio = recipe.aspect_ratio or (input_format.size[1] / input_format.size[0] if input_format.size else 1)
            size = _height_and_width(math.prod(size), ratio, stride) if ratio != 1 or size[0] != size[1] else size
        if channels not in _IMAGENET_MEAN_STD:
            raise DimensionError(f"{model_name} takes {channels} channels; images have 1 or 3")
        default_mean, default_std = _IMAGENET_MEAN_STD[channels]
        mean = _per_channel("pixel-mean", recipe.pixel_mean or input_format.mean or default_mean, channels)
        std = _per_channel("pixel-std", recipe.pixel_std or input_format.std or default_std, channels)
        has_mean_or_std = bool(recipe.pixel_mean or recipe.pixel_std)
        fields = {
            "model_name": model_name,
            "model_args": recipe.model_args,
            **_task_fields(job),
            "input_shape": (*size, channels),
            "interpolation": recipe.interpolation or input_format.interpolation or "bilinear",
            "centre_crop": recipe.centre_crop or input_format.centre_crop or 1,
            "resize_mode": recipe.resize_mode or input_format.resize_mode or "crop",
            "pixel_mean": mean,
            "pixel_std": std,
            "standardise_images": recipe.standardise_images or (input_format.standardise and not has_mean_or_std),
            "white_level": job.data.white_level,
            "to_srgb": job.data.to_srgb,
        }
        return cls._validated(fields, model_name)

    @classmethod
    def read(cls, text: str | bytes, path: Path) -> "ModelCard":
        try:
            fields = json.loads(text)
            newer = fields["format_version"] > FORMAT_VERSION
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{path} is damaged: its model card cannot be read: {error}") from None
        if newer:
            raise InputError(f"{path} has format version {fields['format_version']}; upgrade treadle")
        return cls._validated(fields, path)

    def to_json(self) -> str:
        return json.dumps(self.model_dump(), indent=1)

    def make_task(self, per_image: NDArray[np.float32] | None = None) -> Task:
        """`per_image` has a row of thresholds for each image to be scored, in place of the model's own."""
        if self.task == "multi-label":
            cuts = np.array(self.thresholds, np.float32)
            return MultiLabel(self.class_names, cuts, per_image, temperature=self.temperature)
        if self.task == "regression":
            return Regression(self.class_names, self.target_mean, self.target_std, self.target_graded)
        return SingleLabel(self.class_names, temperature=self.temperature)

    def reading(self, given: Reading) -> Reading:
        """Return how to read data for scoring this model: as `given`, and otherwise as its own data was read."""
        columns = split_columns(self.label_column), self.path_column, self.group_column, self.group_pattern
        return given.for_model(Reading(self.task, *columns), self.class_names)

    def with_thresholds(self, values: Iterable[SupportsFloat]) -> "ModelCard":
        return self.model_copy(update={"thresholds": tuple(map(float, values))})

    def calibrated(self, temperature: float, familiarity: Familiarity | None) -> "ModelCard":
        """Return a copy with these two fields, and thresholds that still choose the same labels."""
        card = self.model_copy(update={"temperature": temperature, "familiarity": familiarity})
        if temperature == self.temperature:
            return card
        cuts = np.array(self.thresholds, np.float32)
        return card.with_thresholds(calibration.tempered(cuts, temperature / self.temperature))

    def uncalibrated(self) -> "ModelCard":
        return self.calibrated(1, None)

    def names_for(self, task: TaskName) -> tuple[str, ...]:
        """Return the names of the head's outputs, or none if a model for `task` cannot reuse that head."""
        return self.class_names if task == self.task else ()

    def inheriting(self, old: "ModelCard", job: "Job") -> "ModelCard":
        """Return a copy with `old`'s `to_srgb`, and its thresholds and target scales for the outputs that both have.

        The calibration is kept only by a run that does not train.
        """
        old, calibrated = old.uncalibrated(), old
        fields = {name: [*getattr(self, name)] for name in _PER_OUTPUT}
        if job.recipe.training:  # The new labels tell which targets are grades.
            del fields["target_graded"]
        old_indices = {name: index for index, name in enumerate(old.names_for(self.task))}
        for index, before in enumerate(map(old_indices.get, self.class_names)):
            if before is None:
                continue
            if self.task == "regression" and job.recipe.training:
                spread = math.hypot(self.target_mean[index] - old.target_mean[before], self.target_std[index])
                if not 1 / _MAX_RESCALING < spread / old.target_std[before] < _MAX_RESCALING:
                    continue
            for name, values in fields.items():
                values[index : index + 1] = getattr(old, name)[before : before + 1]
        card = self.model_copy(update={name: tuple(x) for name, x in fields.items()} | {"to_srgb": old.to_srgb})
        if job.recipe.training or old_indices.keys().isdisjoint(self.class_names):
            return card
        familiarity = calibrated.familiarity if old.preprocessing == card.preprocessing else None
        return card.calibrated(calibrated.temperature, familiarity)

    @property
    def outputs_text(self) -> str:
        """The number of outputs in words, such as "10 classes" or "1 target"."""
        count, noun = len(self.class_names), {"multi-label": "label", "regression": "target"}.get(self.task)
        return f"{count:,} {noun + 's' * (count > 1) if noun else 'classes'}"

    @property
    def shape(self) -> Shape:
        return self.input_shape

    @property
    def preprocessing(self) -> Preprocessing:
        padding = tuple(min(max(round(255 * mean), 0), 255) for mean in self.pixel_mean)
        resizing = self.interpolation, self.centre_crop, self.resize_mode
        return Preprocessing(self.shape, *resizing, padding, self.white_level, self.to_srgb)

    def resized(self, area: float, ratio: float, stride: int) -> "ModelCard":
        """Return a copy whose input has about `area` pixels and a width / height of `ratio`."""
        return self.model_copy(update={"input_shape": (*_height_and_width(area, ratio, stride), self.shape[2])})

    @property
    def input_format(self) -> InputFormat:
        size, channels = self.shape[:2], self.shape[2]
        return InputFormat(size, channels, self.interpolation, self.centre_crop, *self._normalisation, self.resize_mode)

    @property
    def _normalisation(self) -> tuple[tuple[float, ...], tuple[float, ...], bool]:
        return self.pixel_mean, self.pixel_std, self.standardise_images

    @property
    def scale(self) -> list[float]:
        """`pixels * scale + offset` normalises pixels from 0 to 255."""
        return [1 / (255 * std) for std in self.pixel_std]

    @property
    def offset(self) -> list[float]:
        return [-mean / std for mean, std in zip(self.pixel_mean, self.pixel_std, strict=True)]

    def for_next_run(self, job: "Job", path: Path, stride: int = 1) -> "ModelCard":
        """Return the card for training this model further. Refuse a new normalisation, as the old one is built in."""
        card = ModelCard.for_job(job, self.model_name, self.input_format, stride)
        if card._normalisation != self._normalisation:
            raise InputError(f"{path} normalises images itself; leave out pixel-mean, pixel-std and standardise-images")
        return card.model_copy(update={"model_args": self.model_args, "backbone": self.backbone}).inheriting(self, job)

    @classmethod
    def _validated(cls, fields: dict[str, Any], source: object) -> "ModelCard":
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            first = error.errors()[0]
            found = f"{first['loc'][0]}={first['input']!r}" if first["loc"] else "a damaged model card"
            raise InputError(f"{source} has {found}: {first['msg']}") from None


def _task_fields(job: "Job") -> dict[str, Any]:
    data, count = job.data, len(job.data.class_names)
    fields: dict[str, Any] = {"task": data.task, "class_names": data.class_names}
    fields |= job.recipe.model_dump(include={"label_column", "path_column", "group_column", "group_pattern"})
    if data.task == "multi-label":
        fields["thresholds"] = [thresholds.DEFAULT] * count
    elif data.task == "regression" and not job.recipe.training:  # A model from elsewhere predicts in the data's units.
        fields |= {"target_mean": [0] * count, "target_std": [1] * count, "target_graded": [False] * count}
    elif data.task == "regression":
        labels = data.training.labels
        std = np.where((labels == labels[0]).all(0), 1, labels.std(0))
        fields |= {"target_mean": labels.mean(0).tolist(), "target_std": std.tolist()}
        fields["target_graded"] = find_grades(labels).tolist()
    return fields


def _per_channel(flag: str, values: tuple[float, ...], channels: int) -> tuple[float, ...]:
    if len(values) not in (1, channels):
        raise DimensionError(f"{flag} has {len(values)} values for images of {channels} channels")
    return values * (channels // len(values))


def _height_and_width(area: float, ratio: float, stride: int) -> tuple[int, int]:
    height, width = (max(round(math.sqrt(area * r) / stride), 1) * stride for r in (1 / ratio, ratio))
    return height, width


def standardise_epsilon(values: int) -> float:
    """Return the epsilon that keeps a flat image's variance nonzero. `values` is H * W * C, and pixels are 0 to 1."""
    return 1 / (values * 255**2)
