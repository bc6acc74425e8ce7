"""Scripts that must give the same results on any number of processes.

Under torchrun, `python -m tests.scale.scenarios FOLDER [NAME...]` runs the scenarios registered for that number of
processes, and each process saves its results in the folder.
"""

import importlib
import os
import sys
from functools import partial
from pathlib import Path

import torch

SCENARIOS = {}


def scenario(*counts, **variants):
    """Register a function that takes a folder. Each variant is (numbers of processes, keyword arguments)."""

    def register(function):
        for variant, (variant_counts, options) in (variants or {"": (counts, {})}).items():
            SCENARIOS[f"{function.__name__}-{variant}".rstrip("-")] = variant_counts, partial(function, **options)
        return function

    return register


def rank():
    return int(os.environ.get("RANK", "0"))


def load():
    for name in ("on_torch", "on_split_modules", "on_ordinary_code", "on_keras", "on_onnx", "on_sharding"):
        importlib.import_module(f"tests.scale.{name}")
    return importlib.import_module("tests.scale.scenarios").SCENARIOS


def results_file(folder, count, rank):
    return Path(folder, f"results-{count}-{rank}.pt")


if __name__ == "__main__":
    os.environ["KERAS_BACKEND"] = "torch"
    folder, count, results = Path(sys.argv[1]), int(os.environ["WORLD_SIZE"]), {}
    for name, (counts, run) in load().items():
        if count in counts and (not sys.argv[2:] or name.startswith(tuple(sys.argv[2:]))):
            print(f"process {rank()} starts {name}", flush=True)
            results[name] = run(folder)
    torch.save(results, results_file(folder, count, rank()))
