"""The entry point of training: checks the options and the data, starts any worker processes, and drives a `Run`.

torch is imported only after the input has been checked.
"""

import gc
import os
import re
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from treadle import files
from treadle.engine.reporting import say
from treadle.errors import InputError
from treadle.vision import provenance, workers
from treadle.vision.data.lists import corrections
from treadle.vision.data.loading.decode import UnreadableImage
from treadle.vision.data.splits.manifest import DatasetChanged, Manifest
from treadle.vision.job import Job, dry_run_recipe, find_data, for_processes, make_job
from treadle.vision.options import config
from treadle.vision.options.batch_plan import plans_by_processes
from treadle.vision.options.recipe import Recipe
from treadle.vision.reporting.progress import Display, print_outcome
from treadle.vision.run_files import trackers
from treadle.vision.run_files.directory import RunDirectory

_STARTED_ENV = "TREADLE_STARTED"


@dataclass(frozen=True)
class Request:
    flags: config.Options
    config: str | None
    config_path: str | None
    resume: str | bool | None
    """The run directory to resume, or True to resume the one that `--run-dir` names."""
    argv: Sequence[str]
    """The command-line arguments that repeat this request in a worker process."""
    started: float
    owns_process: bool = False
    """True for the command line, which may tune the allocator and the garbage collector. False for the Python API."""


class Outcome(NamedTuple):
    status: int
    directory: RunDirectory | None = None


class _Resolved(NamedTuple):
    options: config.Options
    base: str | None
    """The built-in recipe, if the user named one."""
    run_dir: Path | None
    resume: bool


def print_recipe(request: Request) -> None:
    options, base, *_ = _resolve(request, restarted=False, dry=True)
    built_in, recipe = dry_run_recipe(options, _fastest_precision, base, _has_gpu)
    provisional = base is None and ("weights" in options or ":" in (recipe.model_name or ""))
    remark = "# a real run may choose another, after inspecting the model's layers\n" if provisional else ""
    print(f"# built-in recipe: {built_in}\n{remark}{recipe.to_yaml(places=True)}", end="")


def train(request: Request) -> Outcome:
    """Run `treadle train`. With several processes, rank 0 makes every decision and writes the run directory."""
    on_rank_zero: Callable[[Callable[[], Any]], Any] = lambda function: function()  # noqa: E731
    restarted = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")) > 0
    if (world_size := int(os.environ.get("WORLD_SIZE", "1"))) > 1:
        workers.exit_with_parent()
        _check_gpus(int(os.environ.get("LOCAL_WORLD_SIZE", "1")))
        from treadle.engine.distributed import was_restarted, world_group

        on_rank_zero, restarted = world_group().from_rank_zero, was_restarted()
    options, base, run_dir, resume = on_rank_zero(lambda: _resolve(request, restarted=restarted, dry=False))
    recipe, importing = Recipe.from_options(options), _gc_paused if request.owns_process else nullcontext

    def query(function: Callable[[], Any]) -> Any:
        with importing():
            return on_rank_zero(function)

    def job_for(options: config.Options, base: str | None) -> Job:
        job = make_job(options, lambda: query(_fastest_precision), base, data, lambda: query(_has_gpu), past)
        return replace(job, start_copy=start if start and start.exists() else None)

    resumed = RunDirectory(run_dir) if resume and run_dir else None
    with _explain_data_errors(resumed, recipe):
        data = find_data(recipe, on_rank_zero(lambda: provenance.reading_of(resumed, recipe)) if resumed else None)
        manifest: Manifest | None = query(lambda: provenance.manifest_to_resume(resumed, data)) if resumed else None
        past = manifest or query(lambda: provenance.starting_lineage(recipe, data))
        start = resumed.path / manifest.start if resumed and manifest and manifest.start else None
        job = job_for(options, base)
    trackers.check_installed(job.recipe)
    directory, finished = on_rank_zero(lambda: _run_directory(job, run_dir, manifest, resume=resume))
    if finished:
        return Outcome(0, directory)
    if world_size > 1 and job.recipe.processes not in (None, world_size):
        raise InputError(f"processes={job.recipe.processes}, but torchrun has started {world_size}; leave it out")
    with importing():
        saved = manifest.processes if manifest and manifest.processes in plans_by_processes(job.plan) else None
        processes = world_size if "WORLD_SIZE" in os.environ else job.recipe.processes or saved or _usable_gpus(job)
    job = for_processes(job, processes)
    if processes > world_size:
        _check_gpus(processes)
        argv = [*request.argv, f"--run-dir={directory.path}"]
        return Outcome(workers.start(processes, argv, directory, {_STARTED_ENV: str(request.started)}), directory)

    started = float(os.environ.get(_STARTED_ENV, request.started))
    with importing():
        from treadle.engine import hardware
        from treadle.engine.core import backend_flags
        from treadle.engine.distributed import world_group
        from treadle.engine.fitting import stop_on_signal
        from treadle.vision.finalize import finalize_job
        from treadle.vision.run import Run

        if request.owns_process:
            hardware.keep_freed_memory()
        job, network = finalize_job(job, options, base, lambda *a: for_processes(job_for(*a), processes), started)
        run = Run(job, directory, network, started, manifest)
    world, device = world_group(), hardware.device_for(job.plan.precision).type
    where = device if world.size == 1 else f"{device}, in {world.size} processes"
    display = Display(run.job, directory, where, network, silent=world.rank > 0)
    if job.recipe.compile_only:
        with display:
            if not run.compile():
                raise InputError("compile-only has nothing to do, since the training step runs uncompiled")
        world.from_rank_zero(lambda: say("the training step is compiled and cached"))
        return Outcome(0)
    with stop_on_signal(run.stop) as caught:
        with display, backend_flags(job.plan.precision):
            summary = run.run(display, resume=resume)
        # The other ranks wait until rank 0 has printed, because torchrun may kill it as soon as one of them exits.
        world.from_rank_zero(lambda: print_outcome(summary, directory, network.task))
    return Outcome(0 if summary else 128 + (caught[0] if caught else signal.SIGTERM), directory)


def _resolve(request: Request, *, restarted: bool, dry: bool) -> _Resolved:
    options, base = config.gather(request.config, request.config_path, request.flags)
    recipe = Recipe.from_options(options)
    run_dir = recipe.run_dir
    if request.resume is not None or (restarted and run_dir and RunDirectory(run_dir).config_file.exists()):
        run_dir = _run_to_resume(request.resume, run_dir)
        saved = RunDirectory(run_dir).saved_options()
        if recipe.weights and str(saved.get("weights")).partition("@")[0] == recipe.weights.partition("@")[0]:
            # Keep the commit that the run pinned, unless the user names a commit.
            names_commit = re.search(r"@[0-9a-f]{40}$", recipe.weights)
            options = {key: value for key, value in options.items() if key != "weights" or names_commit}
        return _Resolved(config.merge(saved, options), base, run_dir, True)
    if run_dir is None and int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0")) > 0:
        raise InputError("with torchrun's restarts, give --run-dir, so that a restarted job finds its checkpoints")
    if run_dir and not dry:
        RunDirectory(run_dir).check_unused()
    if recipe.corrections and corrections.drops_unreadable(recipe.corrections):
        options = {"skip-unreadable": True} | options
    return _Resolved(options, base, run_dir, False)


@contextmanager
def _explain_data_errors(run: RunDirectory | None, recipe: Recipe) -> Iterator[None]:
    if run and recipe.dataset_path and not (recipe.dataset or recipe.synthetic_data or recipe.dataset_path.exists()):
        raise InputError(f"{recipe.dataset_path} does not exist; give the images' new location with --dataset-path")
    try:
        yield
    except UnreadableImage as error:
        raise InputError(f"{error}; " + ("restore it" if run else "--skip-unreadable leaves it out")) from None
    except DatasetChanged as error:
        assert run
        advice = "restore them"
        if run.existing_model():
            advice += f", or start a new run from its model: `{run.new_run_command(recipe)}`"
        raise InputError(f"the images differ from those of the run in {run.path}: {error}; {advice}") from None


def _run_directory(
    job: Job, run_dir: Path | None, manifest: Manifest | None, *, resume: bool
) -> tuple[RunDirectory, bool]:
    """Return the run directory, and whether its run has already finished."""
    directory = RunDirectory(run_dir) if run_dir else RunDirectory.with_new_name(job)
    if resume:
        directory.check_same_recipe(job, manifest)
        if directory.finished:
            say(f"the run in {directory.path} has already finished")
        else:
            directory.check_checkpoints_are_there()
    return directory, resume and directory.finished


def _usable_gpus(job: Job) -> int:
    import torch

    gpus = torch.cuda.device_count() if _has_gpu() and torch.distributed.is_nccl_available() else 1  # Not on Windows.
    if (count := max(n for n in plans_by_processes(job.plan) if n <= gpus)) < gpus:
        say(f"using {count} of the {gpus} GPUs; to use all, make --num-replicas a multiple of {gpus}")
    return count


def _check_gpus(processes: int) -> None:
    """Raise if processes would share a GPU. NCCL refuses that too, but only at the first collective."""
    import torch

    if 0 < (gpus := torch.cuda.device_count()) < processes and _has_gpu():
        raise InputError(
            f"{processes} processes on this host need a GPU each, but it has {gpus}; start fewer with --processes, "
            "since one process can run several replicas, or set CUDA_VISIBLE_DEVICES= to use the CPU"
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
def _gc_paused() -> Iterator[None]:
    """Pause the garbage collector during imports, then `gc.freeze()`. Otherwise its repeated scans take seconds."""
    modules, enabled = len(sys.modules), gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > modules:
            gc.collect(0)  # Collect first: loading a model may leave large cycles, and frozen objects are never freed.
            gc.freeze()
        if enabled:
            gc.enable()
