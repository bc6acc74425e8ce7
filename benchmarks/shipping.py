"""What int8 costs and saves, and how soon `treadle predict` answers: python -m benchmarks.shipping RUN

The run is exported as float32.onnx and int8.onnx, and each export prints its held-out score. Then the two files take
turns on one image, and `treadle predict` on each takes turns with the tutorial's ONNX Runtime script.
"""

import csv
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import yaml

from benchmarks import turns

TUTORIAL = Path(__file__).parents[1] / "docs" / "tutorial.md"
TREADLE = [sys.executable, "-m", "treadle"]


def take_turns(title: str, ours: Callable[[], object], baseline: Callable[[], object], rounds: int) -> None:
    times: dict[object, list[float]] = {ours: [], baseline: []}
    for number in range(1 + rounds):
        for function in (ours, baseline) if number % 2 else (baseline, ours):
            start = time.perf_counter()
            function()
            times[function] += [time.perf_counter() - start] * (number > 0)  # The first round warms up.
    low, median, high = statistics.quantiles(np.divide(times[ours], times[baseline]), n=4, method="inclusive")
    first, second = (1e3 * statistics.median(times[each]) for each in (ours, baseline))
    print(f"{title}: {first:,.0f} ms against {second:,.0f} ms, {median:.2f} ({low:.2f} to {high:.2f})", flush=True)


def one_image(model: Path) -> Callable[[], object]:
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # Or idle threads slow the other session.
    session = onnxruntime.InferenceSession(model, options)
    pixels = np.random.default_rng(0).uniform(0, 255, (1, *session.get_inputs()[0].shape[1:])).astype(np.float32)
    return partial(session.run, None, {"images": pixels})


def start_up(model: Path, image: Path, rounds: int) -> None:
    """Both commands read the files under the names that the tutorial's script has."""
    script = next(x for x in re.findall(r"```py\n(.*?)```", TUTORIAL.read_text(), re.S) if "InferenceSession" in x)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "new-photos").mkdir()
        shutil.copy(image, Path(folder, "new-photos/1.jpg"))
        shutil.copy(model, Path(folder, "photos.onnx"))

        def command(argv: Sequence[str]) -> Callable[[], object]:
            return partial(subprocess.run, argv, cwd=folder, check=True, stdout=subprocess.DEVNULL)

        ours = command([*TREADLE, "predict", "photos.onnx", "new-photos/1.jpg"])
        take_turns(f"predict {model.name}, against the script", ours, command([sys.executable, "-c", script]), rounds)


def first_image(run: Path) -> Path:
    with (run / "split.csv").open(newline="") as file:
        name = next(csv.DictReader(file))["path"]
    data = Path(yaml.safe_load((run / "config.yaml").read_text())["dataset-path"])
    return (data if data.is_dir() else data.parent) / name


def main() -> None:
    parser = turns.parser(__doc__)
    parser.add_argument("run", type=Path, help="A run on image files.")
    parser.add_argument("--exports", type=Path, help="A folder that keeps the two exports, for the next time too.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        plain, small = ((arguments.exports or Path(scratch)) / name for name in ("float32.onnx", "int8.onnx"))
        for path, flags in {plain: [], small: ["--int8"]}.items():
            if not path.exists():
                subprocess.run([*TREADLE, "export", arguments.run, "--to", path, *flags], check=True)
        sizes = small.stat().st_size, plain.stat().st_size
        print(f"size, int8 against float32: {sizes[0] / 1e6:.2f} and {sizes[1] / 1e6:.2f} MB, {np.divide(*sizes):.3f}")
        take_turns("one image, int8 against float32", one_image(small), one_image(plain), 3 * arguments.rounds)
        for path in (plain, small):
            start_up(path, first_image(arguments.run), arguments.rounds)


if __name__ == "__main__":
    main()
