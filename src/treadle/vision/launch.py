"""From a user's options to a finished run, in this process or in several. torch loads once the input is checked."""

import gc
import os
import re
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from treadle import files
from treadle.errors import InputError
from treadle.vision import ancestry, workers
from treadle.vision.data.splits.manifest import Manifest, OtherImages
from treadle.vision.job import Job, find_data, plans_by_processes, prepare, preview, spread
from treadle.vision.options import config
from treadle.vision.options.recipe import Recipe
from treadle.vision.reporting.progress import Display, say, say_outcome
from treadle.vision.runs import trackers
from treadle.vision.runs.directory import RunDirectory

_STARTED = "TREADLE_STARTED"
"""Tells workers when the command began."""


@dataclass(frozen=True)
class Request:
    flags: config.Options
    config: str | None
    config_path: str | None
    resume: str | bool | None
    """The run directory, or True for the one in the flags."""
    words: Sequence[str]
    """The arguments of `treadle` that make the same request, for workers."""
    started: float
    owns_process: bool = False
    """Then the allocator and the garbage collector may be tuned."""


class Outcome(NamedTuple):
    status: int
    directory: RunDirectory | None = None


class _Resolved(NamedTuple):
    options: config.Options
    base: str | None
    """The built-in recipe, if it is named."""
    run_dir: Path | None
    resume: bool


def show(request: Request) -> None:
    """Print the recipe, for `--dry-run`."""
    options, base, *_ = _resolve(request, restarted=False, dry=True)
    built_in, recipe = preview(options, _fastest_precision, base, _has_gpu)
    provisional = base is None and ("weights" in options or ":" in (recipe.model_name or ""))
    remark = "# a run may take another, once it has seen the model's layers\n" if provisional else ""
    print(f"# built-in recipe: {built_in}\n{remark}{recipe.to_yaml(places=True)}", end="")


def train(request: Request) -> Outcome:
    """In a job of several processes, the first makes the choices and has the files."""
    on_first: Callable[[Callable[[], Any]], Any] = lambda function: function()  # noqa: E731
    restarted = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")) > 0
    if (joined := workers.count_in_job()) > 1:
        workers.follow_parent()
        _check_gpus(workers.count_on_host())
        from treadle.engine.distributed import world_group

        on_first, restarted = world_group().from_rank_zero, world_group().any(restarted)
    options, base, run_dir, resume = on_first(lambda: _resolve(request, restarted=restarted, dry=False))
    given, loading = Recipe.from_options(options), _loading if request.owns_process else nullcontext

    def asking(question: Callable[[], Any]) -> Any:
        with loading():
            return on_first(question)

    def prepared(options: config.Options, base: str | None) -> Job:
        job = prepare(options, lambda: asking(_fastest_precision), base, data, lambda: asking(_has_gpu), past)
        return replace(job, start=start if start and start.exists() else None)

    resumed = RunDirectory(run_dir) if resume and run_dir else None
    with _refusing_other_images(resumed, given):
        data = find_data(given, checks=on_first(lambda: not resumed or ancestry.reads_with_checks(resumed)))
        manifest: Manifest | None = asking(lambda: ancestry.to_resume(resumed, data)) if resumed else None
        past = manifest or asking(lambda: ancestry.inherited(given, data))
        start = resumed.path / manifest.start if resumed and manifest and manifest.start else None
        job = prepared(options, base)
    trackers.check_installed(job.recipe)
    directory, finished = on_first(lambda: _directory(job, run_dir, manifest, resume=resume))
    if finished:
        return Outcome(0, directory)
    if joined > 1 and job.recipe.processes not in (None, joined):
        raise InputError(f"processes={job.recipe.processes}, but torchrun has started {joined}; leave it out")
    with loading():
        earlier = manifest.processes if manifest and manifest.processes in plans_by_processes(job.plan) else None
        processes = joined if "WORLD_SIZE" in os.environ else job.recipe.processes or earlier or _gpus_that_fit(job)
    job = spread(job, processes)
    if processes > joined:
        _check_gpus(processes)
        words = [*request.words, f"--run-dir={directory.path}"]
        return Outcome(workers.start(processes, words, directory, {_STARTED: str(request.started)}), directory)

    started = float(os.environ.get(_STARTED, request.started))
    with loading():
        from treadle.engine import hardware
        from treadle.engine.distributed import world_group
        from treadle.vision.prepare import settle
        from treadle.vision.run import Run

        if request.owns_process:
            hardware.keep_freed_memory()
        job, network = settle(job, options, base, lambda *given: spread(prepared(*given), processes), started)
        run = Run(job, directory, network, started, manifest)
    everyone, device = world_group(), hardware.default_device().type
    where = device if everyone.size == 1 else f"{device}, in {everyone.size} processes"
    display = Display(run.job, directory, where, network, silent=everyone.rank > 0)
    if job.recipe.compile_only:
        with display:
            if not run.compile():
                raise InputError("compile-only has nothing to do, since the training step runs uncompiled")
        everyone.from_rank_zero(lambda: say("the training step is compiled, and in the compiler's cache"))
        return Outcome(0)
    with _stopping(run.stop) as caught:
        with display:
            summary = run.run(display, resume=resume)
        # No process leaves before this is said, since torchrun would then end the first.
        everyone.from_rank_zero(lambda: say_outcome(summary, directory, network.task))
    return Outcome(0 if summary else 128 + (caught[0] if caught else signal.SIGTERM), directory)


def _resolve(request: Request, *, restarted: bool, dry: bool) -> _Resolved:
    options, base = config.gather(request.config, request.config_path, request.flags)
    given = Recipe.from_options(options)
    run_dir = given.run_dir
    if request.resume is not None or (restarted and run_dir and RunDirectory(run_dir).config_file.exists()):
        run_dir = _run_to_resume(request.resume, run_dir)
        saved = RunDirectory(run_dir).saved_options()
        if given.weights and str(saved.get("weights")).partition("@")[0] == given.weights.partition("@")[0]:
            # The run has recorded the commit that the name meant when it began.
            options = {key: value for key, value in options.items() if key != "weights" or _names_commit(given.weights)}
        return _Resolved(config.stack(saved, options), base, run_dir, True)
    if run_dir is None and int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0")) > 0:
        raise InputError("with torchrun's restarts, give --run-dir, so that a restarted job finds its checkpoints")
    if run_dir and not dry:
        RunDirectory(run_dir).check_unused()
    return _Resolved(options, base, run_dir, False)


def _names_commit(weights: str) -> bool:
    return re.search(r"@[0-9a-f]{40}$", weights) is not None


@contextmanager
def _refusing_other_images(run: RunDirectory | None, given: Recipe) -> Iterator[None]:
    if run and given.dataset_path and not (given.dataset or given.synthetic_data or given.dataset_path.exists()):
        raise InputError(f"{given.dataset_path} does not exist; say where the run's images are now with --dataset-path")
    try:
        yield
    except OtherImages as error:
        assert run
        onward = f", or start a new run from its model: `{run.onward_command(given)}`" if run.existing_model() else ""
        raise InputError(
            f"the images are no longer those of the run in {run.path}: {error}; restore them{onward}"
        ) from None


def _directory(job: Job, run_dir: Path | None, manifest: Manifest | None, *, resume: bool) -> tuple[RunDirectory, bool]:
    """Also return whether there is nothing left to do."""
    directory = RunDirectory(run_dir) if run_dir else RunDirectory.unused(job)
    if resume:
        directory.check_same_recipe(job, manifest)
        if directory.finished:
            say(f"the run in {directory.path} has already finished")
        else:
            directory.check_checkpoints_are_there()
    return directory, resume and directory.finished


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
            f"{processes} processes on this host need a GPU each, but it has {gpus}; start fewer with --processes, "
            "since one process hosts any number of replicas, or set CUDA_VISIBLE_DEVICES= to use the CPU"
        )


def _run_to_resume(flag: str | bool | None, run_dir: Path | None) -> Path:
    named = files.absolute(flag) if isinstance(flag, str) else run_dir
    if named is None:
        raise InputError("--resume needs the run's folder: --resume DIR")
    if run_dir not in (None, named):
        raise InputError(f"--resume names {named}, but --run-dir names {run_dir}; give one")
    return named


def _fastest_precision() -> str:
    from treadle.engine import hardware

    return hardware.fastest_precision(hardware.default_device())


def _has_gpu() -> bool:
    from treadle.engine import hardware

    return hardware.default_device().type == "cuda"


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

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield caught
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
