"""`treadle evaluate`, and what the commands that use a trained model share.

Imports are made where they are needed, so that `predict` on an exported file starts nearly as fast as ONNX Runtime.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from treadle.cli import tables
from treadle.errors import printable


def evaluate(arguments: argparse.Namespace) -> int:
    from treadle.vision import evaluation
    from treadle.vision.inference.predictor import Predictor
    from treadle.vision.reporting.progress import format_scores
    from treadle.vision.run_files.directory import output_file
    from treadle.vision.scoring.records import scores_in

    model = model_file(arguments)
    report = output_file(arguments.report, ".html", model) if arguments.report else None
    predictor = Predictor(model, trust=arguments.trust_code)
    found = evaluation.select_images(predictor, data_options(arguments), arguments.split)
    result, scores = evaluation.score(predictor, found, report, str(model))
    if arguments.format == "table":
        name, task = "training" if found.split == "train" else found.split, predictor.task
        lines = format_scores(scores_in(result), name, task, task.default_metric)
        tables.print_scores([f"{model} on {found.data.description}", *found.data.notes, *lines], scores)
        return 0
    for note in found.data.notes:
        warn(note)
    if arguments.format == "json":
        print(json.dumps(result, indent=2))
    else:
        tables.print_per_image_csv(found.images.names(), scores)
    return 0


def data_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the flags that say which labelled images to read, and how."""
    names = ("dataset-path", "image-dir", "label-column", "path-column", "group-column", "group-pattern")
    return {name: getattr(arguments, name.replace("-", "_")) for name in (*names, "skip-unreadable")}


def model_file(arguments: argparse.Namespace) -> Path:
    if (path := Path(arguments.run).expanduser()).is_file() and not arguments.best:
        return path
    from treadle.vision.run_files.directory import model_in

    return model_in(path, best=arguments.best)


def warn(text: object) -> None:
    print("treadle:", printable(str(text)), file=sys.stderr)
