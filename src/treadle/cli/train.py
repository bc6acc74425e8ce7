"""`treadle train`."""

import argparse
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from treadle import files
from treadle.cli.progress import Display, say
from treadle.errors import InputError
from treadle.vision import config
from treadle.vision.job import Job, prepare, preview
from treadle.vision.recipe import Recipe
from treadle.vision.run_directory import RunDirectory


def run(arguments: argparse.Namespace) -> int:
    """Return the exit status."""
    options = config.stack(config.read(arguments.config) if arguments.config else {}, arguments.options)
    run_dir = Recipe.from_options(options).run_dir
    resume = arguments.resume is not None
    if resume:
        run_dir = _run_to_resume(arguments.resume, run_dir)
        options = config.stack(RunDirectory(run_dir).saved_options(), options)
    if arguments.dry_run:
        built_in, recipe = preview(options, _fastest_precision)
        print(f"# built-in recipe: {built_in}\n{recipe.to_yaml()}", end="")
        return 0

    if run_dir and not resume:
        RunDirectory(run_dir).check_unused()
    job = prepare(options, _fastest_precision)
    directory = RunDirectory(run_dir) if run_dir else RunDirectory.unused(job.recipe.model_name)
    if resume:
        directory.check_same_recipe(job)
        if directory.finished:
            say(f"the run in {directory.path} has already finished")
            return 0
    return _train(job, directory, resume)


def _train(job: Job, directory: RunDirectory, resume: bool) -> int:
    # torch and Keras take seconds to load, so bad input has been refused by now.
    from treadle.engine import hardware
    from treadle.vision.train import Training

    hardware.keep_freed_memory()
    training = Training(job, directory)
    with Display(job, directory, hardware.default_device().type) as display, _stopping(training.stop) as caught:
        summary = training.run(display, resume=resume)
    if summary is None:
        say(f"stopped, with a checkpoint saved. To go on:\n{directory.resume_command}")
        return 128 + caught[0]
    if summary["validation_samples"]:
        say(f"validation accuracy {summary['validation_accuracy']:.2%} on {summary['validation_samples']:,} images")
    say(f"the model is in {directory.model}")
    return 0


def _run_to_resume(flag: str | bool, run_dir: Path | None) -> Path:
    named = files.absolute(flag) if isinstance(flag, str) else run_dir
    if named is None:
        raise InputError("--resume needs the run's folder: --resume DIR")
    if run_dir not in (None, named):
        raise InputError(f"--resume names {named}, but --run-dir names {run_dir}; give one")
    return named


def _fastest_precision() -> str:
    from treadle.engine import hardware

    return hardware.fastest_precision(hardware.default_device())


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
