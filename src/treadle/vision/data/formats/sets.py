"""Puts together the training, validation and test sets that a reader has found."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from treadle.errors import InputError
from treadle.vision.data.dataset import Dataset, Images


class Unlabelled(InputError):
    """A test set has no labels, which is usual."""


class Part(NamedTuple):
    """One set of a dataset."""

    place: str
    """Which files it is, from the dataset's root."""
    images: Images


def dataset(
    description: str, class_names: tuple[str, ...], training: Part, validation: Part | None, notes: Sequence[str] = ()
) -> Dataset:
    places = {"train": training.place} | ({"validation": validation.place} if validation else {})
    held = validation.images if validation else None
    return Dataset(description, class_names, training.images, held, tuple(notes), places=places)


def with_test(data: Dataset, place: str, read: Callable[[], Images], *, optional: bool = False) -> Dataset:
    """Add the test set. Beside a validation set a run can do without it, so a fault only leaves it out."""
    try:
        return replace(data, test=read(), places={**data.places, "test": place})
    except (InputError, OSError) as error:
        if data.validation is None and not optional and not isinstance(error, Unlabelled):
            raise
        places = {name: text for name, text in data.places.items() if name != "test"}
        return replace(data, test=None, places=places).noting(f"the test set, {place}, is not used: {error}")
