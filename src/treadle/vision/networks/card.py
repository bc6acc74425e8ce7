"""What is stored inside a model file so that it can be used: its classes, and how images are prepared for it."""

import json
import math
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationError

from treadle.errors import DimensionError, InputError
from treadle.vision.data.catalog import Shape
from treadle.vision.data.dataset import WHITE_16_BIT
from treadle.vision.data.loading.decode import View
from treadle.vision.job import Job
from treadle.vision.networks.input_format import Habits
from treadle.vision.options.values import Count, Options, Part, Size

FORMAT_VERSION = 2

# ImageNet's means and standard deviations, by the number of channels.
_MOMENTS = {3: ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)), 1: ((0.449,), (0.226,))}
_Side = Annotated[Count, Field(le=4096)]


class BackboneSpec(Options):
    """What a library needs to build a backbone again, without its repository."""

    library: Literal["transformers", "timm"]
    config: dict[str, Any]
    pooled_blocks: Size = 0
    """The last blocks of a vision transformer whose tokens make the features. With 0, it is the model's own pooling."""


class Card(Options):
    format_version: int = FORMAT_VERSION
    model_name: str
    model_args: dict[str, Any] = Field(default_factory=dict)
    backbone: BackboneSpec | None = None
    task: Literal["single-label"] = "single-label"
    class_names: tuple[str, ...]
    input_shape: tuple[_Side, _Side, Literal[1, 3]]
    interpolation: Literal["bilinear", "bicubic", "nearest", "lanczos"]
    centre_crop: Part
    resize_mode: Literal["crop", "squash", "pad"] = "crop"
    pixel_mean: tuple[float, ...]
    pixel_std: tuple[float, ...]
    standardise_images: bool
    white_level: Annotated[Count, Field(le=WHITE_16_BIT)] = WHITE_16_BIT
    lineage: dict[str, str] | None = None
    """An encoded `Lineage`. Format 1 has none."""

    @classmethod
    def for_job(cls, job: Job, model_name: str, habits: Habits, stride: int = 1) -> "Card":
        """The recipe overrides the model's habits, which override what suits the data."""
        recipe, channels = job.recipe, habits.channels or job.data.shape[2]
        size = habits.size if habits.size and not recipe.image_size else job.data.shape[:2]
        if recipe.aspect_ratio or (recipe.image_size and recipe.time_limit and habits.size):
            # A planned size keeps the proportions that the model has.
            ratio = recipe.aspect_ratio or (habits.size[1] / habits.size[0] if habits.size else 1)
            size = sides(math.prod(size), ratio, stride) if ratio != 1 or size[0] != size[1] else size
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
            "resize_mode": recipe.resize_mode or habits.resize_mode or "crop",
            "pixel_mean": moments[0],
            "pixel_std": moments[1],
            "standardise_images": recipe.standardise_images or (habits.standardise and not stated),
            "white_level": job.data.white_level,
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
        padding = tuple(min(max(round(255 * mean), 0), 255) for mean in self.pixel_mean)
        return View(self.shape, self.interpolation, self.centre_crop, self.resize_mode, padding, self.white_level)

    def resized(self, area: float, ratio: float, stride: int) -> "Card":
        """Return the card for an input of about this many pixels, and this width over its height."""
        return self.model_copy(update={"input_shape": (*sides(area, ratio, stride), self.shape[2])})

    @property
    def habits(self) -> Habits:
        size, channels = self.shape[:2], self.shape[2]
        return Habits(size, channels, self.interpolation, self.centre_crop, *self._normalisation, self.resize_mode)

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

    def continued(self, job: Job, path: Path, stride: int = 1) -> "Card":
        """Return the card for training this model on. Its normalisation is part of it."""
        card = Card.for_job(job, self.model_name, self.habits, stride)
        if card._normalisation != self._normalisation:
            raise InputError(f"{path} normalises images itself; leave out pixel-mean, pixel-std and standardise-images")
        return card.model_copy(update={"model_args": self.model_args, "backbone": self.backbone})

    @classmethod
    def _checked(cls, fields: dict[str, Any], source: object) -> "Card":
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            first = error.errors()[0]
            raise InputError(f"{source} has {first['loc'][0]}={first['input']!r}: {first['msg']}") from None


def sides(area: float, ratio: float, stride: int) -> tuple[int, int]:
    """Return a height and a width that are multiples of `stride`."""
    height, width = (max(round(math.sqrt(area * r) / stride), 1) * stride for r in (1 / ratio, ratio))
    return height, width


def least_variance(values: int) -> float:
    """Return what is added to the variance of an image's pixels from 0 to 1 to standardise it, since it may be flat."""
    return 1 / (values * 255**2)
