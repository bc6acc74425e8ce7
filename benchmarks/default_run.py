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


def lay_out(name: str, folder: Path) -> None:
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
            (place := folder / row["split"] / row[column]).mkdir(parents=True, exist_ok=True)
            shutil.copyfile(Path(table).parent / "images" / f"{row['id']}.jpg", place / f"{row['id']}.jpg")


def timed(folder: Path, *arguments: object) -> tuple[float, str]:
    """Run a module with a feature cache of the folder's own, and the user's downloaded models."""
    variables = os.environ | {"XDG_CACHE_HOME": str(folder / "cache"), "HF_HOME": constants.HF_HOME}
    start = time.perf_counter()
    command = [sys.executable, "-m", *map(str, arguments)]
    done = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
    if done.returncode:
        raise SystemExit(done.stderr)
    return time.perf_counter() - start, done.stdout


def trained(folder: Path, run: str, *flags: str) -> tuple[float, float, int]:
    """Return the seconds in all and to the first model, and the errors."""
    seconds, _ = timed(folder, "treadle", "train", folder / "train", "--run-dir", folder / run, *flags)
    _, text = timed(folder, "treadle", "evaluate", folder / run, "--dataset-path", folder / "val", "--format", "json")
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
            lay_out(name, folder := Path(scratch))
            probe, text = timed(folder, "benchmarks.linear_probe", folder / "train", folder / "val")
            whole, first, errors = trained(folder, "run")
            totals = [totals[0] + errors, totals[1] + int(text)]
            print(f"{name}, {len([*folder.glob('val/*/*')])} validation images")
            print(f"  probe        {int(text):4} errors  {probe:6.1f} s")
            print(f"  treadle      {errors:4} errors  {whole:6.1f} s  {whole / probe:.2f}x")
            print(f"  first model               {first:6.1f} s  {first / probe:.2f}x", flush=True)
            if arguments.time_limit:
                whole, _, errors = trained(
                    folder, "limited", f"--time-limit={arguments.time_limit}", "--feature-cache-mib=0"
                )
                print(f"  in {arguments.time_limit:9} {errors:4} errors  {whole:6.1f} s")
            relabel(folder / "train")
            first = trained(folder, "again", "--freeze-backbone")[1]  # What follows the first model is not timed.
            print(f"  first model, relabelled   {first:6.1f} s  {first / probe:.2f}x", flush=True)
    print(f"errors in all: {totals[0]} against {totals[1]}, {totals[0] / max(totals[1], 1):.2f}x")


if __name__ == "__main__":
    main()
