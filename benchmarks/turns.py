"""Times contenders against a baseline, and prints a table.

Each contender runs in its own process, so that allocators and peak memory are separate. Their rounds are interleaved,
and a reported ratio is the median of the per-round ratios, so that drift in the machine's speed cancels out.
"""

import argparse
import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack

Train = Callable[[int], object]
"""Trains for a number of updates."""

_train: Train


def parser(description: str) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description)
    result.add_argument("--rounds", type=int, default=11, choices=range(2, 1000), metavar="2..999")
    return result


def peak_mib(train: Train) -> float:
    """Return the peak GPU memory if there is a GPU, and otherwise the process's peak RSS."""
    import torch

    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated() / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def compare(
    title: str,
    contenders: Mapping[str, Callable[[], Train]],
    *,
    baseline: str | list[str],
    batch: int,
    updates_per_round: int,
    rounds: int,
    memory: tuple[str, Callable[[Train], float]] = ("peak MiB", peak_mib),
) -> None:
    """Of several baselines, the fastest is used."""
    names = list(contenders)
    rates: dict[str, list[float]] = {name: [] for name in names}
    with ExitStack() as stack:
        workers = {}
        for name in names:
            print(f"{title}: warming up {name}", file=sys.stderr)
            workers[name] = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
            workers[name].submit(_start, contenders[name]).result()
        for number in range(rounds):
            for name in names if number % 2 else reversed(names):
                seconds = workers[name].submit(_seconds, updates_per_round).result()
                rates[name].append(batch * updates_per_round / seconds)
        peaks = {name: worker.submit(_measure_memory, memory[1]).result() for name, worker in workers.items()}

    if isinstance(baseline, list):
        baseline = max(baseline, key=lambda name: statistics.median(rates[name]))
    print(f"\n| {title}, batch {batch} | samples/s | ratio (quartiles) | {memory[0]} | ratio |")
    print("|---|---|---|---|---|")
    for name in names:
        ratios = [ours / theirs for ours, theirs in zip(rates[name], rates[baseline], strict=True)]
        low, median, high = statistics.quantiles(ratios, n=4, method="inclusive")
        ratio = "1" if name == baseline else f"{median:.2f} ({low:.2f} to {high:.2f})"
        print(
            f"| {name} | {statistics.median(rates[name]):,.1f} | {ratio} "
            f"| {peaks[name]:,.0f} | {peaks[name] / peaks[baseline]:.2f} |",
            flush=True,
        )


def _start(contender: Callable[[], Train]) -> None:
    global _train
    _train = contender()
    _train(3)


def _seconds(updates: int) -> float:
    start = time.perf_counter()
    _train(updates)
    return time.perf_counter() - start


def _measure_memory(measure: Callable[[Train], float]) -> float:
    return measure(_train)
