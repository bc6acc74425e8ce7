"""`treadle evaluate` and `predict`, which use a trained model.

Imports are made where they are needed, so that `predict` on an exported file starts nearly as fast as ONNX Runtime.
"""

import argparse
import json
import sys
from pathlib import Path

from treadle.cli import tables
from treadle.errors import InputError, printable


def evaluate(arguments: argparse.Namespace) -> int:
    from treadle.vision import evaluation
    from treadle.vision.inference.predictor import Predictor
    from treadle.vision.reporting.progress import format_scores
    from treadle.vision.run_files.directory import output_file
    from treadle.vision.scoring.records import scores_in

    model = model_file(arguments)
    report = output_file(arguments.report, ".html", model) if arguments.report else None
    predictor = Predictor(model, trust=arguments.trust_code)
    names = (
        "dataset-path",
        "image-dir",
        "label-column",
        "path-column",
        "group-column",
        "group-pattern",
        "skip-unreadable",
    )
    given = {name: getattr(arguments, name.replace("-", "_")) for name in names}
    found = evaluation.select_images(predictor, given, arguments.split)
    result, scores = evaluation.score(predictor, found, report, str(model))
    if arguments.format == "table":
        name, task = "training" if found.split == "train" else found.split, predictor.task
        lines = format_scores(scores_in(result), name, task, task.default_metric)
        tables.print_scores([f"{model} on {found.data.description}", *found.data.notes, *lines], scores)
        return 0
    for note in found.data.notes:
        _warn(note)
    if arguments.format == "json":
        print(json.dumps(result, indent=2))
    else:
        tables.print_per_image_csv(found.images.names(), scores)
    return 0


def predict(arguments: argparse.Namespace) -> int:
    model, others = model_file(arguments), list[str]()
    paths = [path for name in arguments.paths for path in _image_paths(name, others)]
    if others:
        _warn(f"skipping files without an image extension: {len(others):,}, such as {others[0]}")
    from treadle.vision.inference.predictor import Predictor

    skipped = 0

    def on_unreadable(error: InputError) -> None:
        nonlocal skipped
        if not arguments.skip_unreadable:
            raise InputError(f"{error}; --skip-unreadable leaves it out")
        skipped += 1
        _warn(error)

    predictor = Predictor(model, trust=arguments.trust_code)
    tables.PREDICTIONS[arguments.format](predictor.predict(paths, on_unreadable), predictor.task, paths)
    if skipped:
        _warn(f"unreadable images were skipped: {skipped:,}")
    return 0


def model_file(arguments: argparse.Namespace) -> Path:
    if (path := Path(arguments.run).expanduser()).is_file() and not arguments.best:
        return path
    from treadle.vision.run_files.directory import model_in

    return model_in(path, best=arguments.best)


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


def _warn(text: object) -> None:
    print("treadle:", printable(str(text)), file=sys.stderr)
