"""Kills runs at random moments, and checks that they resume to the same bits as an unkilled run: python -m tests.soak

A kill is SIGKILL, at a random time after the command first writes to its run directory. In a job of two processes
it goes to one of them, or to all. A run is killed again and again until it finishes, and then another begins.
A kill that comes after the summary is written does not count.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from tests.datasets import write_tar
from tests.transfer.backbones import save_backbone, write_photos
from treadle.vision.networks import loading
from treadle.vision.run_files.directory import RunDirectory

EPOCHS = ["--model-name", "toy_model_bn", "--epochs", 12, "--batch-size", 8, "--flip", "--shift", 2, "--mixup", 0.2]
TIMINGS = ("images_per_second", "seconds", "peak_memory_mib")


def scenarios(folder):
    """Return each scenario's fraction of the kills, and its flags."""
    photos = write_photos(folder / "photos", 40, signal=25)
    for number in range(2):
        paths = sorted(photos.glob("*/*"))[number::2]
        members = {f"{n}.png": path.read_bytes() for n, path in enumerate(paths)}
        (folder / "shards").mkdir(exist_ok=True)
        labels = {f"{n}.cls": path.parent.name.encode() for n, path in enumerate(paths)}
        write_tar(folder / "shards" / f"train-{number}.tar", members | labels)
    backbone = save_backbone(folder / "backbone", side=160)
    return {
        "phases": (0.4, [photos, "--weights", backbone, "--epochs", 2, "--lr", 1e-3]),
        "two processes": (0.15, [photos, *EPOCHS, "--num-replicas", 2, "--processes", 2, "--compile", "off"]),
        "shards": (0.3, [folder / "shards", *EPOCHS, "--crop-area", 0.5, "--compile", "off"]),
        "compiled": (0.15, [photos, *EPOCHS, "--compile", "on"]),
    }


def attempt(run, flags, delay, rng):
    """Return the seconds from the first write to the summary, or None if the run was killed."""

    def changed():
        return run.path.stat().st_mtime_ns if run.path.exists() else None

    argv = ["--resume", run.path] if run.config_file.exists() else [*flags, "--run-dir", run.path]
    # Each run has its own feature cache, and all share the compiler's.
    variables = os.environ | {"OMP_NUM_THREADS": "1", "XDG_CACHE_HOME": f"{run.path}.cache"}
    command, before = [sys.executable, "-m", "treadle", "train", *map(str, argv)], changed()
    with Path(f"{run.path}.log").open("w+") as log, psutil.Popen(command, env=variables, stdout=log, stderr=log) as job:
        while job.poll() is None and changed() == before:
            time.sleep(0.002)
        start = time.time()
        with suppress(subprocess.TimeoutExpired, psutil.TimeoutExpired):
            if job.wait(delay):
                raise SystemExit(f"{' '.join(command)} has failed:\n{Path(log.name).read_text()}")
            return run.summary_file.stat().st_mtime - start
        family = [job, *job.children(recursive=True)]
        one_worker = "--processes" in flags and job.children() and rng.random() < 0.5
        for process in [rng.choice(job.children())] if one_worker else family:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        job.wait()
        psutil.wait_procs(family[1:], timeout=5)
    return None


def outcome(run):
    records = [{key: x for key, x in record.items() if key not in TIMINGS} for record in run.metrics.read()]
    scores = {key: x for key, x in json.loads(run.summary_file.read_bytes()).items() if key.startswith("validation")}
    tensors = {name: x.detach() for name, x in loading.load(run.existing_model()).tensors().items()}
    return tensors, (records, scores, (run.path / "split.csv").read_bytes())


def stage(run):
    if run.checkpoints():
        return "after a checkpoint"
    return "after the first model" if run.existing_model() else "before any model or checkpoint"


def soak(folder, flags, kills, seed):
    """Return the unkilled run, the killed runs, and the number of kills in each stage."""
    rng, runs, stages = random.Random(seed), [], Counter()
    if "on" in flags:  # The first run also fills the compiler's cache, which would make it a poor guide to the time.
        attempt(RunDirectory(folder.with_suffix(".warm")), flags, None, rng)
    seconds = attempt(reference := RunDirectory(folder), flags, None, rng)
    while stages.total() < kills:
        runs.append(run := RunDirectory(folder.with_suffix(f".{len(runs)}")))
        while not run.finished:
            delay = rng.uniform(0, 0.8 * seconds) if stages.total() < kills else None
            if attempt(run, flags, delay, rng) is None and not run.finished:
                stages[stage(run)] += 1
    return reference, runs, stages


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    arguments, total = parser.parse_args(), 0
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(os.cpu_count()) as pool:
        started = {
            name: pool.submit(soak, Path(scratch, f"run {name}"), flags, round(share * arguments.kills), arguments.seed)
            for name, (share, flags) in scenarios(Path(scratch)).items()
        }
        for name, future in started.items():
            reference, runs, stages = future.result()
            tensors, rest = outcome(reference)
            for found, others in map(outcome, runs):
                torch.testing.assert_close(found, tensors, atol=0, rtol=0)
                assert others == rest, name
            total += stages.total()
            print(f"{name}: {stages.total()} kills in {len(runs)} runs; {dict(stages)}", flush=True)
    print(f"all runs have ended with the same bits, after {total} kills")


if __name__ == "__main__":
    main()
