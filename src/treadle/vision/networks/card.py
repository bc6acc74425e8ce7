"""What is stored inside a model file so that it can be used: its classes, and how images are prepared for it."""

import json
import math
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, ValidationError

from treadle.errors import DimensionError, InputError
from treadle.vision.data.decode import View
from treadle.vision.data.known import Shape
from treadle.vision.job import Job
from treadle.vision.values import Count, Options, Part

FORMAT_VERSION = 1
KEY = "treadle"
"""Of the card in the metadata of ONNX and safetensors files."""

# ImageNet's means and standard deviations, by the number of channels.
_MOMENTS = {3: ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)), 1: ((0.449,), (0.226,))}
_Side = Annotated[Count, Field(le=4096)]


class Habits(NamedTuple):
    """What a model that has been trained before says about its inputs."""

    size: tuple[int, int] | None = None
    channels: int | None = None
    interpolation: str | None = None
    centre_crop: float | None = None
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    standardise: bool = False

    @classmethod
    def of_timm(cls, config: dict[str, Any]) -> "Habits":
        channels, *size = config.get("input_size") or (3, 224, 224)
        moments = (tuple(config.get(key) or ()) for key in ("mean", "std"))
        return cls(tuple(size), channels, config.get("interpolation"), config.get("crop_pct"), *moments)  # type: ignore[arg-type]


class Card(Options):
    format_version: int = FORMAT_VERSION
    model_name: str
    model_args: dict[str, Any] = Field(default_factory=dict)
    class_names: tuple[str, ...]
    input_shape: tuple[_Side, _Side, Literal[1, 3]]
    interpolation: Literal["bilinear", "bicubic", "nearest", "lanczos"]
    centre_crop: Part
    pixel_mean: tuple[float, ...]
    pixel_std: tuple[float, ...]
    standardise_images: bool

    @classmethod
    def for_job(cls, job: Job, model_name: str, habits: Habits) -> "Card":
        """The recipe overrides the model's habits, which override what suits the data."""
        recipe, channels = job.recipe, habits.channels or job.data.shape[2]
        size = habits.size if habits.size and not recipe.image_size else job.data.shape[:2]
        if channels not in _MOMENTS:
            raise DimensionError(f"{model_name} takes {channels} channels; images have 1 or 3")
        moments = []
        for name, given, own, usual in zip(
            ("pixel-mean", "pixel-std"),
            (recipe.pixel_mean, recipe.pixel_std),
            (habits.mean, habits.std),
            _MOMENTS[channels],
            strict=True,
        ):
            if len(chosen := given or own or usual) not in (1, channels):
                raise DimensionError(f"{name} has {len(chosen)} values for images of {channels} channels")
            moments.append(chosen * (channels // len(chosen)))
        stated = bool(recipe.pixel_mean or recipe.pixel_std)
        fields = {
            "model_name": model_name,
            "model_args": recipe.model_args,
            "class_names": job.data.class_names,
            "input_shape": (*size, channels),
            "interpolation": recipe.interpolation or habits.interpolation or "bilinear",
            "centre_crop": recipe.centre_crop or habits.centre_crop or 1,
            "pixel_mean": moments[0],
            "pixel_std": moments[1],
            "standardise_images": recipe.standardise_images or (habits.standardise and not stated),
        }
        return cls._checked(fields, model_name)

    @classmethod
    def read(cls, text: str | bytes, path: Path) -> "Card":
        try:
            fields = json.loads(text)
            newer = fields["format_version"] > FORMAT_VERSION
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{path} is damaged: its card cannot be read: {error}") from None
        if newer:
            raise InputError(f"{path} has format version {fields['format_version']}; upgrade treadle")
        return cls._checked(fields, path)

    def to_json(self) -> str:
        return json.dumps(self.model_dump(), indent=1)

    @property
    def shape(self) -> Shape:
        return self.input_shape

    @property
    def view(self) -> View:
        return View(self.shape, self.interpolation, self.centre_crop)

    @property
    def habits(self) -> Habits:
        return Habits(self.shape[:2], self.shape[2], self.interpolation, self.centre_crop, *self._normalisation)

    @property
    def _normalisation(self) -> tuple[tuple[float, ...], tuple[float, ...], bool]:
        return self.pixel_mean, self.pixel_std, self.standardise_images

    @property
    def scale(self) -> list[float]:
        """With `offset`, what normalises pixels from 0 to 255."""
        return [1 / (255 * std) for std in self.pixel_std]

    @property
    def offset(self) -> list[float]:
        return [-mean / std for mean, std in zip(self.pixel_mean, self.pixel_std, strict=True)]

    @property
    def least_variance(self) -> float:
        """Added to the variance of pixels from 0 to 1 when an image is standardised, for the sake of flat images."""
        return 1 / (math.prod(self.shape) * 255**2)

    def continued(self, job: Job, path: Path) -> "Card":
        """Return the card for training this model on. Its normalisation is part of it."""
        card = Card.for_job(job, self.model_name, self.habits)
        if card._normalisation != self._normalisation:
            raise InputError(f"{path} normalises images itself; leave out pixel-mean, pixel-std and standardise-images")
        return card.model_copy(update={"model_args": self.model_args})

    @classmethod
    def _checked(cls, fields: dict[str, Any], source: object) -> "Card":
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            first = error.errors()[0]
            raise InputError(f"{source} has {first['loc'][0]}={first['input']!r}: {first['msg']}") from None
