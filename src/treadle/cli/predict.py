"""`treadle predict`. Imports are made where they are needed, so that it starts nearly as fast as ONNX Runtime."""

import argparse
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from treadle.cli.model_commands import model_file, warn
from treadle.cli.prediction_formats import Printer, Row
from treadle.errors import InputError, UnsupportedError

if TYPE_CHECKING:
    from treadle.vision.inference.predictor import Predictor


def run(arguments: argparse.Namespace) -> int:
    if arguments.top_k is not None and arguments.top_k < 1:
        raise InputError(f"--top-k {arguments.top_k} is not valid; give 1 or more")
    if arguments.threshold is not None and not 0 <= arguments.threshold <= 1:
        raise InputError(f"--threshold {arguments.threshold:g} is not a probability; give a number from 0 to 1")
    folder = Path(arguments.heat_maps).expanduser() if arguments.heat_maps else None
    if folder and folder.is_file():
        raise InputError(f"--heat-maps {arguments.heat_maps} is a file; name a folder for the pictures")
    model, others = model_file(arguments), list[str]()
    paths = [path for name in arguments.paths for path in _image_paths(name, others)]
    if others:
        warn(f"skipping files without an image extension: {len(others):,}, such as {others[0]}")
    from treadle.vision.inference.predictor import Predictor

    predictor, skipped = Predictor(model, trust=arguments.trust_code), 0
    _check_flags(arguments, predictor)

    def on_unreadable(error: InputError) -> None:
        nonlocal skipped
        if not arguments.skip_unreadable:
            raise InputError(f"{error}; --skip-unreadable leaves it out")
        skipped += 1
        warn(error)

    rows: Iterable[Row] = itertools.starmap(Row, predictor.predict(paths, on_unreadable))
    if arguments.order == "uncertainty":
        rows = sorted(rows, key=lambda row: _certainty(row, predictor))
    if folder:
        rows = [*_with_heat_maps([*rows], predictor, folder)]
    printer = Printer(predictor.card, arguments.top_k, arguments.threshold, heat_maps=bool(arguments.heat_maps))
    printer.print(arguments.format, rows, paths)
    if skipped:
        warn(f"unreadable images were skipped: {skipped:,}")
    return 0


def _check_flags(arguments: argparse.Namespace, predictor: "Predictor") -> None:
    if predictor.card.task != "regression":
        return
    for flag, value in {"--top-k": arguments.top_k, "--threshold": arguments.threshold}.items():
        if value is not None:
            raise UnsupportedError(f"{flag} needs probabilities, and {predictor.path} predicts numbers; leave it out")
    if arguments.order == "uncertainty" and predictor.card.familiarity is None:
        raise UnsupportedError(f"{predictor.path} has neither probabilities nor unfamiliarity; leave out --order")


def _certainty(row: Row, predictor: "Predictor") -> tuple[float, float]:
    """Margin sampling: a label teaches most where the model is closest to another answer."""
    return float(predictor.task.margin(np.array([row.answer.activated]))[0]), -(row.answer.unfamiliarity or 0)


def _with_heat_maps(rows: Sequence[Row], predictor: "Predictor", folder: Path) -> Iterator[Row]:
    """Write a picture for each row. Images of one name, from different folders, get numbers."""
    from treadle import files

    taken, repeats = set[str](), dict[str, int]()
    for row, picture in zip(rows, predictor.heat_maps([row.path for row in rows]), strict=True):
        name = stem = Path(row.path).stem[:50]
        while name.casefold() in taken:
            repeats[stem] = repeats.get(stem, 1) + 1
            name = f"{stem}-{repeats[stem]}"
        taken.add(name.casefold())
        folder.mkdir(parents=True, exist_ok=True)
        with files.atomic_write(target := folder / f"{name}.heat-map.png") as scratch:
            picture.save(scratch, "png")
        yield row._replace(heat_map=str(target))


def _image_paths(name: str, others: list[str]) -> list[str]:
    """Return the image `name`, or the images in that folder. Files that are not images are appended to `others`."""
    if not (path := Path(name).expanduser()).exists():
        raise InputError(f"{name} does not exist")
    if not path.is_dir():
        return [str(path) if name.startswith("~") else name]
    from treadle.vision.data.formats import folders

    if not (images := folders.list_images(path, others)):
        raise InputError(f"{name} has no images")
    return images
