"""`treadle train`."""

import argparse
import gc
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from treadle import files
from treadle.cli import workers
from treadle.cli.progress import Display, say
from treadle.errors import InputError
from treadle.vision import config, trackers
from treadle.vision.job import Job, plans_by_processes, prepare, preview, spread
from treadle.vision.recipe import Recipe
from treadle.vision.run_directory import RunDirectory


def run(arguments: argparse.Namespace) -> int:
    """Return the exit status. In a job of several processes, the first makes the choices and has the files."""
    on_first: Callable[[Callable[[], Any]], Any] = lambda function: function()  # noqa: E731
    restarted = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")) > 0
    if (joined := workers.count_in_job()) > 1:
        workers.follow_parent()
        _check_gpus(workers.count_on_host())
        from treadle.engine import cluster

        on_first, restarted = cluster.world().from_first, cluster.world().any(restarted)
    options, base, run_dir, resume = on_first(lambda: _request(arguments, restarted=restarted))
    if arguments.dry_run:
        return on_first(lambda: _show(options, base))

    job = prepare(options, lambda: on_first(_fastest_precision), base)
    trackers.check_installed(job.recipe)
    if (directory := on_first(lambda: _directory(job, run_dir, resume=resume))) is None:
        return 0
    if joined > 1 and job.recipe.processes not in (None, joined):
        raise InputError(f"processes={job.recipe.processes}, but torchrun has started {joined}; leave it out")
    processes = joined if "WORLD_SIZE" in os.environ else job.recipe.processes or _gpus_that_fit(job)
    job = spread(job, processes)
    if processes > joined:
        _check_gpus(processes)
        return workers.start(processes, [*arguments.words, f"--run-dir={directory.path}"], directory.resume_command)
    return _train(job, directory, resume)


def _request(arguments: argparse.Namespace, *, restarted: bool) -> tuple[config.Options, str | None, Path | None, bool]:
    """Return the options, their built-in recipe and the run directory if those are named, and whether to resume."""
    options, base = config.gather(arguments.config, arguments.config_path, arguments.options)
    given = Recipe.from_options(options)
    run_dir = given.run_dir
    if arguments.resume is not None or (restarted and run_dir and RunDirectory(run_dir).config_file.exists()):
        run_dir = _run_to_resume(arguments.resume, run_dir)
        return config.stack(RunDirectory(run_dir).saved_options(), options), base, run_dir, True
    if run_dir is None and int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0")) > 0:
        raise InputError("with torchrun's restarts, give --run-dir, so that a restarted job finds its checkpoints")
    if run_dir and not arguments.dry_run:
        RunDirectory(run_dir).check_unused()
    return options, base, run_dir, False


def _show(options: config.Options, base: str | None) -> int:
    built_in, recipe = preview(options, _fastest_precision, base)
    print(f"# built-in recipe: {built_in}\n{recipe.to_yaml(places=True)}", end="")
    return 0


def _directory(job: Job, run_dir: Path | None, *, resume: bool) -> RunDirectory | None:
    """Return None if there is nothing left to do."""
    directory = RunDirectory(run_dir) if run_dir else RunDirectory.unused(job)
    if resume:
        directory.check_same_recipe(job)
        if directory.finished:
            say(f"the run in {directory.path} has already finished")
            return None
    return directory


def _gpus_that_fit(job: Job) -> int:
    import torch

    gpus = max(torch.cuda.device_count(), 1)
    if (count := max(n for n in plans_by_processes(job.plan) if n <= gpus)) < gpus:
        say(f"the plan fits {count} of the {gpus} GPUs; to use all, make --num-replicas a multiple of {gpus}")
    return count


def _check_gpus(processes: int) -> None:
    """NCCL cannot join two processes that share a GPU, and says so only at their first message."""
    import torch

    if 0 < (gpus := torch.cuda.device_count()) < processes:
        raise InputError(
            f"{processes} processes on this host need a GPU each, but it has {gpus}; start fewer, "
            "since one process hosts any number of replicas, or set CUDA_VISIBLE_DEVICES= to use the CPU"
        )


def _train(job: Job, directory: RunDirectory, resume: bool) -> int:
    # torch and Keras take seconds to load, so bad input has been refused by now.
    with _loading():
        from treadle.engine import cluster, hardware
        from treadle.vision.train import Training

        hardware.keep_freed_memory()
        training = Training(job, directory)
    everyone, device = cluster.world(), hardware.default_device().type
    where = device if everyone.size == 1 else f"{device}, in {everyone.size} processes"
    display = Display(training.job, directory, where, training.network, silent=everyone.rank > 0)
    if job.recipe.compile_only:
        with display:
            if not training.compile():
                raise InputError("compile-only has nothing to do, since the training step runs uncompiled")
        everyone.from_first(lambda: say("the training step is compiled, and in the compiler's cache"))
        return 0
    with _stopping(training.stop) as caught:
        with display:
            summary = training.run(display, resume=resume)
        # No process leaves before this is said, since torchrun would then end the first.
        everyone.from_first(lambda: _report(summary, directory))
    return 0 if summary else 128 + (caught[0] if caught else signal.SIGTERM)


def _report(summary: dict[str, Any] | None, directory: RunDirectory) -> None:
    if summary is None:
        say(f"stopped, with a checkpoint saved. To go on:\n{directory.resume_command}")
        return
    if summary["validation_samples"]:
        say(f"validation accuracy {summary['validation_accuracy']:.2%} on {summary['validation_samples']:,} images")
    if "target_accuracy" in summary:
        target, epoch = f"the target of {summary['target_accuracy']:.1%}", summary["epoch_to_target"]
        say(
            f"{target} was "
            + (f"reached at epoch {epoch:g}, in {summary['time_to_target']:,.0f} s" if epoch else "not reached")
        )
    if summary["updates"]:
        compiling = f", of which compiling took {seconds:,.0f} s" if (seconds := summary["compile_seconds"]) else ""
        say(f"time to train {summary['time_to_train']:,.0f} s{compiling}")
    say(f"the model is in {directory.path / summary['model_file']}, and the report in {directory.report}")


def _run_to_resume(flag: str | bool | None, run_dir: Path | None) -> Path:
    named = files.absolute(flag) if isinstance(flag, str) else run_dir
    if named is None:
        raise InputError("--resume needs the run's folder: --resume DIR")
    if run_dir not in (None, named):
        raise InputError(f"--resume names {named}, but --run-dir names {run_dir}; give one")
    return named


def _fastest_precision() -> str:
    with _loading():
        from treadle.engine import hardware

    return hardware.fastest_precision(hardware.default_device())


@contextmanager
def _loading() -> Iterator[None]:
    """Keep the garbage collector off the modules that the block loads. Walking them again and again takes seconds."""
    modules, enabled = len(sys.modules), gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > modules:
            gc.collect(0)  # What is frozen is never freed, and a model file may have left large cycles.
            gc.freeze()
        if enabled:
            gc.enable()


@contextmanager
def _stopping(stop: Callable[[], None]) -> Iterator[list[int]]:
    """Call `stop` on Ctrl-C or SIGTERM, and yield the signals caught. A second Ctrl-C stops at once."""
    caught: list[int] = []

    def handle(number: int, frame: object) -> None:
        caught.append(number)
        if caught.count(signal.SIGINT) > 1:
            raise KeyboardInterrupt
        stop()

    previous = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield caught
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
