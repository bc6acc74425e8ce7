"""`treadle train DATA` against a linear probe: python -m benchmarks.default_run SET...

A set is a folder with train/ and val/ in it, or LIST.csv:COLUMN for a list with the columns id, split and COLUMN,
beside images/ID.jpg. treadle gets the training images alone, with no flag and an empty feature cache, and the
validation images are scored afterwards. Then ten labels are changed, and a new run is timed to its first model.
"""

import argparse
import csv
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from huggingface_hub import constants

CHANGED_LABELS = 10


def copy_dataset(name: str, folder: Path) -> None:
    """Copy a set into class folders under train/ and val/."""
    if Path(name).is_dir():
        for split in ("train", "val"):
            shutil.copytree(Path(name, split), folder / split, copy_function=shutil.copyfile)
        for path in (folder, *folder.rglob("*/")):
            path.chmod(0o755)
        return
    table, _, column = name.rpartition(":")
    with Path(table).open(encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            (destination := folder / row["split"] / row[column]).mkdir(parents=True, exist_ok=True)
            shutil.copyfile(Path(table).parent / "images" / f"{row['id']}.jpg", destination / f"{row['id']}.jpg")


def timed_run(folder: Path, *arguments: object) -> tuple[float, str]:
    """Return the seconds and stdout of `python -m`. The feature cache is under `folder`; hub downloads are shared."""
    variables = os.environ | {"XDG_CACHE_HOME": str(folder / "cache"), "HF_HOME": constants.HF_HOME}
    start = time.perf_counter()
    command = [sys.executable, "-m", *map(str, arguments)]
    result = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
    if result.returncode:
        raise SystemExit(result.stderr)
    return time.perf_counter() - start, result.stdout


def train_and_score(folder: Path, run: str, *flags: str) -> tuple[float, float, int]:
    """Return the total seconds, the seconds to the first model, and the number of validation errors."""
    seconds, _ = timed_run(folder, "treadle", "train", folder / "train", "--run-dir", folder / run, *flags)
    _, text = timed_run(folder, "treadle", "evaluate", folder / run, "--dataset-path", folder / "val", "--format=json")
    scores, summary = json.loads(text), json.loads((folder / run / "summary.json").read_bytes())
    errors = round((1 - scores["validation_accuracy"]) * scores["validation_samples"])
    return seconds, summary["seconds_to_first_model"], errors


def relabel(training: Path) -> None:
    classes, images = sorted(training.iterdir()), sorted(training.glob("*/*"))
    for path in images[:: len(images) // CHANGED_LABELS][:CHANGED_LABELS]:
        path.rename(classes[classes.index(path.parent) - 1] / f"moved-{path.name}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="+", metavar="SET")
    parser.add_argument("--time-limit", help="Also run with this limit, from an empty cache.")
    arguments, totals = parser.parse_args(), [0, 0]
    for name in arguments.sets:
        with tempfile.TemporaryDirectory() as scratch:
            copy_dataset(name, folder := Path(scratch))
            probe, text = timed_run(folder, "benchmarks.linear_probe", folder)
            probe_errors = json.loads(text)["errors"]
            total, first, errors = train_and_score(folder, "run")
            totals = [totals[0] + errors, totals[1] + probe_errors]
            print(f"{name}, {len([*folder.glob('val/*/*')])} validation images")
            print(f"  probe        {probe_errors:4} errors  {probe:6.1f} s")
            print(f"  treadle      {errors:4} errors  {total:6.1f} s  {total / probe:.2f}x")
            print(f"  first model               {first:6.1f} s  {first / probe:.2f}x", flush=True)
            if arguments.time_limit:
                total, _, errors = train_and_score(
                    folder, "limited", f"--time-limit={arguments.time_limit}", "--feature-cache-mib=0"
                )
                print(f"  in {arguments.time_limit:9} {errors:4} errors  {total:6.1f} s")
            relabel(folder / "train")
            first = train_and_score(folder, "again", "--freeze-backbone")[1]  # Only the first model is timed.
            print(f"  first model, relabelled   {first:6.1f} s  {first / probe:.2f}x", flush=True)
    print(f"errors in all: {totals[0]} against {totals[1]}, {totals[0] / max(totals[1], 1):.2f}x")


if __name__ == "__main__":
    main()
