"""`treadle compare`: prints a `Comparison` as a table with a column for each model, as JSON or as CSV."""

import argparse
import csv
import json
import sys
from pathlib import Path
from typing import Any

from treadle.cli import tables
from treadle.cli.model_commands import data_options, warn
from treadle.errors import InputError, escape_csv_formula, printable
from treadle.vision.comparison import cost
from treadle.vision.comparison.comparing import Comparison, Entry, compare
from treadle.vision.run_files.directory import model_in


def run(arguments: argparse.Namespace) -> int:
    models = {name: model_in(Path(name).expanduser(), best=arguments.best) for name in arguments.runs}
    if len(models) < 2:
        raise InputError("give at least two runs or model files to compare; `treadle evaluate` scores one")
    result = compare(models, data_options(arguments), arguments.split, trust=arguments.trust_code)
    if arguments.format == "table":
        _print_table(result)
        return 0
    for note in result.images.data.notes:
        warn(note)
    (_print_json if arguments.format == "json" else _print_csv)(result)
    return 0


def _print_table(result: Comparison) -> None:
    images, main, entries = result.images, result.metrics[0], result.entries
    title = f"{len(images.images):,} images of {images.description}, in {images.data.description}"
    print(*map(printable, [title, *images.data.notes]), sep="\n", end="\n\n")
    scores = [[metric.title, *(metric.text(x.scores.get(metric.key)) for x in entries)] for metric in result.metrics]
    rows = [
        ["", *(x.name for x in entries)],
        scores[0],
        ["  difference (95% interval)", *(x.difference.text(main) if x.difference else "" for x in entries)],
        ["  against the first", *(x.difference.verdict(main) if x.difference else "" for x in entries)],
        *scores[1:],
        ["loss", *(f"{x.scores['loss']:.4f}" for x in entries)],
        ["size", *(cost.size_text(x.bytes) for x in entries)],
        ["one image", *(f"{cost.time_text(x.seconds_per_image)} in {x.runtime}" for x in entries)],
        *([f"--{name}", *(_option_text(x, name) for x in entries)] for name in result.option_names),
    ]
    widths = [tables.column_width(column) for column in zip(*rows, strict=True)]
    for row in rows:
        print(" ".join(map(tables.padded, row, widths)).rstrip())


def _print_json(result: Comparison) -> None:
    models = [_record(result, entry) | {"options": entry.options} for entry in result.entries]
    about = {"metric": result.metrics[0].key, "split": result.images.split, "images": result.images.description}
    print(json.dumps(about | {"samples": len(result.images.images), "models": models}, indent=2))


def _print_csv(result: Comparison) -> None:
    rows = [
        _record(result, entry) | {f"--{name}": _option_text(entry, name) for name in result.option_names}
        for entry in result.entries
    ]
    keys, writer = [*dict.fromkeys(key for row in rows for key in row)], csv.writer(sys.stdout)
    writer.writerow(key.replace("--", "option:", 1) for key in keys)
    for row in rows:
        writer.writerow(escape_csv_formula(x, "'") if isinstance(x, str) else x for x in map(row.get, keys))


def _record(result: Comparison, entry: Entry) -> dict[str, Any]:
    ends = dict(zip(("difference", "difference_low", "difference_high"), entry.difference or [None] * 3, strict=True))
    verdict = entry.difference and entry.difference.verdict(result.metrics[0])
    costs = {"bytes": entry.bytes, "seconds_per_image": entry.seconds_per_image, "runtime": entry.runtime}
    return {"model": entry.name, **ends, "verdict": verdict, **entry.scores, **costs}


def _option_text(entry: Entry, name: str) -> str:
    """An option that is unknown, as most are for an export, is blank."""
    value = entry.options.get(name, "")
    return value if isinstance(value, str) else "unset" if value is None else json.dumps(value, ensure_ascii=False)
