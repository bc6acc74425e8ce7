"""Time per image and peak memory of `treadle train`, on a set of JPEGs and on one ten times as large."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from tests.datasets import encoded, write_records, write_tar

CLASSES = 10
IMAGES_PER_SHARD = 500
FORMATS = ("folders", "tars", "records")


def write(root: Path, kind: str, count: int) -> None:
    generator = np.random.default_rng(0)
    blobs = (Image.fromarray(generator.integers(0, 256, (30, 40, 3), np.uint8)) for _ in range(CLASSES))
    photos = [encoded(np.asarray(blob.resize((320, 240))), "jpeg") for blob in blobs]
    root.mkdir()
    for start in range(0, count, IMAGES_PER_SHARD):
        labels = {n: n % CLASSES for n in range(start, min(start + IMAGES_PER_SHARD, count))}
        if kind == "records":
            examples = ({"image/encoded": photos[label], "image/class/label": label + 1} for label in labels.values())
            write_records(root / f"{start}.tfrecord", examples)
        elif kind == "tars":
            images = {f"{n}.jpg": photos[label] for n, label in labels.items()}
            write_tar(root / f"{start}.tar", images | {f"{n}.cls": b"%d" % label for n, label in labels.items()})
        else:
            for n, label in labels.items():
                (root / str(label)).mkdir(exist_ok=True)
                (root / str(label) / f"{n}.jpg").write_bytes(photos[label])


def measure(data: Path) -> tuple[float, float]:
    """Return seconds per image and peak MiB. The model is tiny, so that the loader dominates the time."""
    with tempfile.TemporaryDirectory() as run:
        flags = ["--model-name=toy_model", "--image-size=64", "--epochs=2", "--compile=off", "--cache-mib=1"]
        command = [sys.executable, "-m", "treadle", "train", f"--dataset-path={data}", f"--run-dir={run}", *flags]
        process = subprocess.Popen(
            command, stdout=subprocess.DEVNULL, env=os.environ | {"XDG_CACHE_HOME": str(data.parent)}
        )
        _, _, usage = os.wait4(process.pid, 0)
        return 1 / json.loads(Path(run, "summary.json").read_text())["images_per_second"], usage.ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    arguments = parser.parse_args()
    for kind in arguments.formats:
        with tempfile.TemporaryDirectory() as scratch:
            small, large = Path(scratch, "small"), Path(scratch, "large")
            write(small, kind, arguments.images)
            write(large, kind, 10 * arguments.images)
            rounds = np.array([[measure(small), measure(large)] for _ in range(arguments.rounds)])
        (seconds, memory), ratios = np.median(rounds[:, 0], 0), np.median(rounds[:, 1] / rounds[:, 0], 0)
        scaled = f"ratios at ten times the size: {ratios[0]:.2f} and {ratios[1]:.2f}"
        print(f"{kind:8} {1e3 * seconds:.2f} ms, {memory:.0f} MiB; {scaled}", flush=True)


if __name__ == "__main__":
    main()
