"""Seconds from the command to the end of its first compiled update, with a warm cache: python -m benchmarks.start_up

Both sides train cifar_resnet20 on a synthetic batch of 128. `treadle train` also writes its run directory.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks import turns

BASELINE_SCRIPT = """
import sys
from benchmarks.contenders import tuned_pytorch
from benchmarks.training_step import WORKLOADS

train = tuned_pytorch(WORKLOADS["cifar_resnet20"], keep_memory=False)
with open(sys.argv[1] + "/metrics.jsonl", "w") as file:
    print(train(1), file=file)
"""
FLAGS = "--model-name cifar_resnet20 --dataset cifar10 --synthetic-data host --batch-size 128 --compile on"
UPDATES_PER_EPOCH = 50_000 // 128


def treadle_command(folder: str) -> list[str]:
    return ["-m", "treadle", "train", *FLAGS.split(), f"--logs-per-epoch={UPDATES_PER_EPOCH}", f"--run-dir={folder}"]


def baseline_command(folder: str) -> list[str]:
    return ["-c", BASELINE_SCRIPT, folder]


def seconds(arguments: Callable[[str], list[str]]) -> float:
    """Return how long the command takes to log an update."""
    with tempfile.TemporaryDirectory() as folder:
        log, start = Path(folder, "metrics.jsonl"), time.perf_counter()
        with subprocess.Popen([sys.executable, *arguments(folder)], stdout=subprocess.DEVNULL) as process:
            while not (log.exists() and log.stat().st_size):
                if process.poll():
                    raise subprocess.CalledProcessError(process.returncode, process.args)
                time.sleep(0.02)
            process.kill()
            return time.perf_counter() - start


def main() -> None:
    rounds = turns.parser(__doc__).parse_args().rounds
    # The first round only fills the compilation caches.
    times = [(seconds(treadle_command), seconds(baseline_command)) for _ in range(1 + rounds)][1:]
    low, median, high = statistics.quantiles([theirs / ours for ours, theirs in times], n=4, method="inclusive")
    ours, theirs = map(statistics.median, zip(*times, strict=True))
    print(f"treadle {ours:.1f} s, tuned PyTorch {theirs:.1f} s: {median:.2f} ({low:.2f} to {high:.2f}) times as fast")


if __name__ == "__main__":
    main()
