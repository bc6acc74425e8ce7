"""The default run against a linear probe, on other labels than equal classes: python -m benchmarks.tasks

--labels and --targets take LIST.csv:A[,B], a list with the columns id and split beside images/ID.jpg, for a multi-label
and a regression run. Each is timed from an empty feature cache. --unequal takes a folder with train/ and val/. Three of
its classes are cut to six training images each, for each of three seeds, and balanced accuracy is measured on val/.
"""

import argparse
import json
import random
import tempfile
from pathlib import Path

from benchmarks.default_run import copy_dataset, timed_run

CUT_CLASSES, KEPT_IMAGES, SEEDS = 3, 6, 3


def compare(folder: Path, data: object, key: str, *flags: str) -> float:
    """Print the probe's and the default run's score and time, and return the difference of the scores."""
    probe_seconds, text = timed_run(folder, "benchmarks.linear_probe", data, *flags)
    seconds, _ = timed_run(folder, "treadle", "train", data, "--run-dir", folder / "run", *flags)
    probe, score = json.loads(text)[key], json.loads((folder / "run/summary.json").read_bytes())[f"validation_{key}"]
    print(f"  probe    {key} {probe:.3f}  {probe_seconds:6.1f} s")
    print(f"  treadle  {key} {score:.3f}  {seconds:6.1f} s  {seconds / probe_seconds:.2f}x", flush=True)
    return score - probe


def cut_classes(training: Path, seed: int) -> list[str]:
    generator = random.Random(seed)
    chosen = generator.sample(sorted(training.iterdir()), CUT_CLASSES)
    for paths in (sorted(folder.iterdir()) for folder in chosen):
        for path in generator.sample(paths, max(len(paths) - KEPT_IMAGES, 0)):
            path.unlink()
    return [folder.name for folder in chosen]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--labels", metavar="LIST.csv:A,B")
    parser.add_argument("--targets", metavar="LIST.csv:A")
    parser.add_argument("--unequal", metavar="FOLDER")
    arguments, gains = parser.parse_args(), []
    for name, task, key in ((arguments.labels, "multi-label", "macro_f1"), (arguments.targets, "regression", "mae")):
        if name:
            table, _, columns = name.rpartition(":")
            print(f"{name}, {task}")
            with tempfile.TemporaryDirectory() as scratch:
                compare(Path(scratch), table, key, "--task", task, "--label-column", columns)
    for seed in range(SEEDS) if arguments.unequal else ():
        with tempfile.TemporaryDirectory() as scratch:
            copy_dataset(arguments.unequal, data := Path(scratch, "data"))
            print(f"{arguments.unequal}, with {KEPT_IMAGES} images of {', '.join(cut_classes(data / 'train', seed))}")
            gains.append(compare(Path(scratch), data, "balanced_accuracy"))
    if gains:
        print(f"mean gain in balanced accuracy: {100 * sum(gains) / len(gains):.1f} points")


if __name__ == "__main__":
    main()
