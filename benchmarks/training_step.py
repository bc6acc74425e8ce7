"""Training rate and peak memory: python -m benchmarks.training_step

Each contender has a process of its own, for its own allocator and peak memory. They take turns, one round
at a time, and a ratio is the median of the rounds' ratios, so that a drift in the machine's speed cancels.
"""

import argparse
import multiprocessing
import resource
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack

from benchmarks.contenders import CONTENDERS, PEER, Train, Work

WORKS = {
    "cifar_resnet20": Work("cifar_resnet20", "cifar10", side=32, classes=10, batch=128, updates_per_round=10),
    "resnet50": Work("resnet50", "imagenet", side=224, classes=1000, batch=16, updates_per_round=3),
}
_train: Train


def _start(contender: str, work: Work) -> None:
    global _train
    _train = CONTENDERS[contender](work)
    _train(3)


def _seconds(updates: int) -> float:
    start = time.perf_counter()
    _train(updates)
    return time.perf_counter() - start


def _peak_mib() -> float:
    """The GPU's memory if there is one, and else the process's."""
    import torch

    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated() / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def measure(work: Work, names: list[str], rounds: int) -> None:
    rates: dict[str, list[float]] = {name: [] for name in names}
    with ExitStack() as stack:
        workers = {}
        for name in names:
            print(f"{work.model}: warming up {name}", file=sys.stderr)
            workers[name] = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
            workers[name].submit(_start, name, work).result()
        for turn in range(rounds):
            for name in names if turn % 2 else reversed(names):
                seconds = workers[name].submit(_seconds, work.updates_per_round).result()
                rates[name].append(work.batch * work.updates_per_round / seconds)
        peaks = {name: worker.submit(_peak_mib).result() for name, worker in workers.items()}

    print(f"\n| {work.model}, batch {work.batch} | images/s | ratio (quartiles) | peak MiB | ratio |")
    print("|---|---|---|---|---|")
    for name in names:
        ratios = [ours / theirs for ours, theirs in zip(rates[name], rates[PEER], strict=True)]
        low, median, high = statistics.quantiles(ratios, n=4, method="inclusive")
        print(
            f"| {name} | {statistics.median(rates[name]):,.1f} | {median:.2f} ({low:.2f} to {high:.2f}) "
            f"| {peaks[name]:,.0f} | {peaks[name] / peaks[PEER]:.2f} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=WORKS, default=list(WORKS))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--batch", type=int, help="in place of each model's own")
    parser.add_argument("--rounds", type=int, default=11)
    arguments = parser.parse_args()
    if arguments.rounds < 2:
        parser.error("quartiles need two rounds or more")
    names = [name for name in CONTENDERS if name in arguments.contenders or name == PEER]
    for model in arguments.models:
        measure(WORKS[model]._replace(batch=arguments.batch or WORKS[model].batch), names, arguments.rounds)


if __name__ == "__main__":
    main()
