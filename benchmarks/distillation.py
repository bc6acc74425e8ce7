"""A distilled network against the same network without a teacher: python -m benchmarks.distillation FOLDER

FOLDER has train/ and val/ in it. The teacher is the default run, unless --teacher names one. The student is compared
with its starting weights under their default recipe, and under the student's recipe. Each is also exported in int8.
"""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks.default_run import timed_run
from treadle.vision.options import config


def accuracy(folder: Path, model: Path, data: str) -> float:
    _, text = timed_run(folder, "treadle", "evaluate", model, "--dataset-path", data, "--format=json")
    return 100 * json.loads(text)["validation_accuracy"]


def measure(folder: Path, name: str, data: str, *flags: object) -> float:
    """Train, print a line, and return the accuracy in float32."""
    run, exported = folder / name, folder / f"{name}.onnx"
    seconds, _ = timed_run(folder, "treadle", "train", data, "--run-dir", run, *flags)
    timed_run(folder, "treadle", "export", run, "--int8", "--to", exported)
    score, int8 = (accuracy(folder, model, data) for model in (run, exported))
    size = exported.stat().st_size / 1e6
    print(f"{name:15} {score:5.1f}%  {seconds:6.0f} s   int8: {int8:5.1f}%  {size:5.1f} MB", flush=True)
    return score


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", metavar="FOLDER")
    parser.add_argument("--teacher", metavar="RUN")
    parser.add_argument("--unlabelled", metavar="DIR")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder, data, seed = Path(scratch), arguments.data, f"--seed={arguments.seed}"
        if not arguments.teacher:
            measure(folder, "teacher", data, seed)
        more = ["--unlabelled", arguments.unlabelled] if arguments.unlabelled else []
        student = measure(folder, "student", data, seed, "--teacher", arguments.teacher or folder / "teacher", *more)
        options = config.read(folder / "student/config.yaml")
        default = measure(folder, "default-recipe", data, seed, "--weights", options["weights"])
        # The student takes these from its teacher.
        geometry = [
            f"--{name}={options[name]}" for name in ("resize-mode", "centre-crop", "aspect-ratio") if options[name]
        ]
        same = measure(folder, "same-recipe", data, seed, "--config=distil", *geometry)
    print(
        f"the student gains {student - default:.1f} points on the default recipe, and {student - same:.1f} on its own"
    )


if __name__ == "__main__":
    main()
