"""Trains a torch module with a torch optimizer, on the engine's loop."""

import logging
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from treadle.engine import checkpoint, hardware
from treadle.engine.core import RESERVED_NAMES, FunctionObjective, Program, Score, Tensors, TrainState
from treadle.engine.data import Infeed, Mode, Outfeed, Unlabelled, check_modes, count_samples, length_of
from treadle.engine.distributed import unsharded, write_on_rank_zero
from treadle.engine.fitting import Fit, FitOptions, History, TrainerParts
from treadle.engine.loop import Loop
from treadle.engine.means import PooledScores
from treadle.engine.metrics import StatefulMetrics, is_stateful
from treadle.engine.nn import program_for
from treadle.engine.optim import LossScale, TorchOptimizer, Updater, as_list
from treadle.engine.pipelining import LayerCost
from treadle.engine.plan import Plan
from treadle.engine.predictions import join_outputs, micro_batches
from treadle.errors import DimensionError, InputError, UnsupportedError

log = logging.getLogger("treadle")

OutfeedRequest = Mapping[str, Mode] | Iterable[str]
_LONG_EXECUTION = 1024


@dataclass(frozen=True)
class Execution:
    """The result of one execution: the updates between two returns to the caller. All are applied to the model."""

    updates: int
    """Updates so far, counted over the trainer's life."""
    samples: int
    """Samples in this execution."""
    outfeed: Tensors
    """This execution's part of what `Trainer.run` returns."""


class Trainer:
    """Trains a model by a plan. Under torchrun, every process makes the same calls and gets the same results.

    Args:
        model: A torch module, or a program from a front end. It is moved to the device and to the plan's
            weight type, and is trained in place.
        loss_fn: Takes one replica's `(output, target)`, and returns the mean loss of its samples, a loss for
            each, or a dict with "loss". With None, the loss is read from the model's output.
        optimizer: A torch optimizer over the model's parameters, a list of them, or None to only evaluate.
        plan: The batch plan.
        scheduler: One or a list. It is stepped after each update, except that `ReduceLROnPlateau` is stepped by
            `evaluate`. One of timm's is also told of each epoch, which is one call of `run`.
        clip_norm: A limit on the joint L2 norm of each update's gradients.
        metrics: More functions like `loss_fn`, by name, for the outfeed and for `evaluate`. They may return
            plain numbers, or be objects with `update`, `compute` and `reset`, as in torchmetrics.
        callback: Called by `run` and `fit` with each `Execution`.
        device: The default is CUDA's or Apple's GPU if there is one, and else the CPU.
        batch_axis: The inputs' axis of samples, such as 1 if time comes first. The default infers it.
    """

    def __init__(
        self,
        model: nn.Module | Program,
        loss_fn: Score | None,
        optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | None,
        plan: Plan,
        *,
        scheduler: Any = None,
        clip_norm: float | None = None,
        metrics: Mapping[str, Any] | None = None,
        callback: Callable[[Execution], object] | None = None,
        device: torch.device | str | None = None,
        batch_axis: int | None = None,
    ) -> None:
        metrics, optimizers = metrics or {}, as_list(optimizer)
        _check_arguments(loss_fn, optimizers, plan, metrics)
        self._plan = plan
        self._callback = callback
        self._optimizers = optimizers
        self._program = model if isinstance(model, Program) else program_for(model, loss_fn)
        self._metric_names = list(metrics)
        stateful = {name: metric for name, metric in metrics.items() if is_stateful(metric)}
        self._stateful = StatefulMetrics(stateful)
        self._objective = FunctionObjective(
            {"loss": loss_fn} | {name: metric for name, metric in metrics.items() if name not in stateful},
            hardware.dtypes(plan.precision).data,
            whole_batch_means=True,
            observer=self._stateful.observe if stateful else None,
        )
        loop = self._loop = Loop(self._program, self._objective, plan, device)
        if batch_axis not in (None, 0, 1):
            raise InputError(f"batch_axis={batch_axis!r} is not supported; use 0, 1 or None")
        loop.batch_axis.index = batch_axis
        self._optimizer = TorchOptimizer(
            optimizers, as_list(scheduler), clip_norm, loop.compiler, lambda: loop.train_state.updates
        )
        if self._optimizer.needs_closure:
            _check_plan_for_closure(type(optimizers[0]).__name__, plan, loop.mesh.pipeline_group.size)
        if loop.sharder:
            loop.sharder.check(self._optimizer)
        self._updater = Updater(self._optimizer, LossScale.from_plan(plan.loss_scale))
        self._predictions = 0
        self._evaluated_at = 0
        self._interrupted: Infeed | None = None
        self._end_requested = False

    @property
    def updates(self) -> int:
        """Updates so far, including skipped ones and those of a loaded checkpoint."""
        return self._loop.train_state.updates

    @property
    def skipped_updates(self) -> int:
        """Updates that loss scaling has left out, because their gradients were not finite."""
        return self._loop.train_state.skipped

    @property
    def loss_scale(self) -> float:
        """The factor on the loss in the next update."""
        return self._updater.scale

    @property
    def grad_norm(self) -> float:
        """The L2 norm of the last update's gradients, before clipping. NaN if that update was skipped."""
        return self._optimizer.grad_norm()

    @property
    def compiled(self) -> bool:
        """Whether the training step now runs compiled."""
        return self._loop.compiled

    @property
    def compiling(self) -> bool:
        """Whether a compilation is under way. If so, the current update has not yet changed any weight."""
        return self._loop.compiler.busy

    def end_execution(self) -> None:
        """End the current execution after its current update. Safe to call from a signal handler."""
        self._end_requested = True

    def run(self, batches: Iterable[Any], *, outfeed: OutfeedRequest = ()) -> Tensors:
        """Train on all of `batches`, and return the outfeed.

        Args:
            batches: `(inputs, target)` micro-batches of tensors or arrays, in [update, micro-step, replica]
                order. A tuple or list of inputs gives positional arguments, and a dict keyword arguments.
                A micro-batch that is itself a dict serves as both the inputs and the target.
            outfeed: Tensors to return besides the loss and the metrics: "output", or a submodule's name. A
                dict also gives each a mode: "all", "last", "sum", or N for every Nth micro-step.

        Returns:
            Host tensors of shape [micro-steps, replicas, ...], or [replicas, ...] for "last" and "sum".
            Where the data ran out before the last replica or sample, the entries are NaN.

        Raises:
            DimensionError: A micro-batch is empty, or larger than the plan's.
        """
        self._loop.refresh()
        modes = self._modes(outfeed)
        collected = Outfeed(modes, self._plan.replicas)
        # Each execution re-checks the compile guards, so use longer ones if no user code can run between updates.
        no_user_code = self._callback is None and type(batches) in (list, tuple) and self._optimizer.is_plain()
        length = self._plan.updates_per_execution
        if no_user_code and not outfeed and length == Plan.updates_per_execution:
            length = _LONG_EXECUTION
        before = self.updates
        with closing(self._executions(batches, modes, lambda updates: updates % length == 0)) as executions:
            for execution in executions:
                collected.add_execution(execution.outfeed)
                if self._callback is not None:
                    self._callback(execution)
        if self.updates == before:
            log.warning("run has trained nothing: the data is empty, or is an iterator that has been used up")
        else:
            self._end_epoch(self._loop.train_state.epochs + 1, {}, {})
        return collected.drain()

    def fit(
        self,
        batches: Iterable[Any],
        epochs: int = 1,
        *,
        validation: Iterable[Any] | None = None,
        monitor: str | None = None,
        mode: str | None = None,
        patience: int | None = None,
        restore_best: bool | None = None,
        weight_averaging: float = 0.0,
        directory: str | os.PathLike[str] | None = None,
        resume: bool | str = False,
        checkpoint_every: int | None = None,
        log_every: int | None = 50,
        loggers: Sequence[str] = (),
        on_epoch: Callable[[dict[str, Any]], object] | None = None,
        progress: bool = True,
    ) -> History:
        """Train for `epochs` passes over `batches`, and return each epoch's scores. docs/fit.md has the details.

        Args:
            batches: Micro-batches as for `run`, in a list, a DataLoader or anything else that can be iterated again.
            validation: Batches to evaluate after each epoch.
            monitor: The score that picks the best epoch: by default "validation_loss", or without validation "loss".
            mode: Whether its "min" or "max" is best. It is needed only if the name does not tell.
            patience: Stop after this many epochs in a row that are not the best so far.
            restore_best: End with the best epoch's weights. By default, only if there is a `patience`.
            weight_averaging: The decay of an EMA of the weights, which is validated, and which the model ends with.
            directory: A new or empty folder for the checkpoints and the logs.
            resume: Continue the run in `directory`, if there is one. "inexact" also accepts data that does not repeat.
            checkpoint_every: Updates between checkpoints within an epoch. The default is one every ten minutes.
            log_every: Updates between log lines within an epoch.
            loggers: Any of "csv", "tensorboard" and "wandb".
            on_epoch: Called on every process with each epoch's record, before its checkpoint.
            progress: Show a progress bar, in a terminal or a notebook.

        Raises:
            FloatingPointError: The weights became NaN or infinite.
        """
        options = FitOptions(**{name: value for name, value in locals().items() if name != "self"})
        self._loop.refresh()
        callback = self._callback
        parts = TrainerParts(
            self._loop,
            self._program,
            self._optimizers,
            [*self._objective.names],
            lambda data, planned, ends_at: self._executions(data, ["samples"], ends_at, planned),
            self._score,
            self._end_epoch,
            None if callback is None else lambda *fields: callback(Execution(*fields)),
        )
        try:
            return Fit(self, parts, options).run()
        finally:
            self._interrupted = None  # Nobody can continue that infeed.

    def executions(self, batches: Iterable[Any], *, outfeed: OutfeedRequest = ()) -> Generator[Execution, None, None]:
        """Train like `run`, but yield each execution and keep nothing. Close the generator to stop early.

        Executions end where `updates` is a multiple of the plan's `updates_per_execution`. If `batches`
        is an iterator and is passed again, training continues at its first unused micro-batch.
        """
        return self._executions(batches, outfeed, lambda updates: updates % self._plan.updates_per_execution == 0)

    def _executions(
        self,
        batches: Iterable[Any],
        outfeed: OutfeedRequest,
        ends_at: Callable[[int], bool],
        planned: int | None = None,
    ) -> Generator[Execution, None, None]:
        """`planned` is the update at which the run will end, for `compile="auto"`. By default, where `batches` do."""
        modes, replicas = self._modes(outfeed), self._plan.replicas
        of_stateful = Outfeed({name: modes.pop(name) for name in self._stateful.names}, replicas)
        collected, self._stateful.outfeed = Outfeed(modes, replicas), of_stateful
        if planned is None and (count := length_of(batches)) is not None:
            planned = self.updates + self._loop.updates_in(count)
        infeed = self._interrupted
        if infeed is None or infeed.source is not batches:
            infeed = self._loop.infeed(batches, training=True)
        self._interrupted = infeed

        def ends() -> bool:
            asked, self._end_requested = self._end_requested, False
            return asked or ends_at(self._loop.train_state.updates)

        with infeed:
            while True:
                self._loop.refresh()
                with self._program.mode(training=True):
                    samples = self._loop.execute(infeed, collected, self._updater, planned, ends)
                if not samples:
                    break
                yield Execution(self.updates, samples, collected.drain() | of_stateful.drain())
        self._interrupted = None

    def evaluate(self, batches: Iterable[Any]) -> dict[str, Any]:
        """Return the loss and metrics of all of `batches` as one batch, and the number of samples as "samples".

        The model runs in inference mode. The first call after any training also steps a `ReduceLROnPlateau`.
        """
        scores = self._score(batches)
        if self.updates > self._evaluated_at:
            self._evaluated_at = self.updates
            self._optimizer.schedulers.after_score(self._loop.train_state.epochs, self._plateau_scores(scores))
        return scores

    def _score(self, batches: Iterable[Any]) -> dict[str, Any]:
        pooled = PooledScores()
        with self._stateful.evaluating() as of_stateful, ExitStack() as stack:
            self._objective.pooled_scores = pooled
            stack.callback(setattr, self._objective, "pooled_scores", None)
            for samples, scores in self._infer(batches, scored=True):
                pooled.add(samples, scores)
            if not pooled.samples:
                raise DimensionError("there is no data to evaluate")
        return pooled.means() | of_stateful | {"samples": pooled.samples}

    def _end_epoch(self, epoch: int, scores: Mapping[str, Any], monitored: Mapping[str, float]) -> None:
        """Step the schedulers that go by epochs or by a score.

        `epoch` is the number of epochs done. `monitored` maps "min" or "max" to a score that takes precedence.
        """
        self._loop.train_state.epochs = epoch
        self._optimizer.schedulers.after_epoch(epoch)
        if scores:
            self._evaluated_at = self.updates
            self._optimizer.schedulers.after_score(epoch, {**self._plateau_scores(scores), **monitored})

    def _plateau_scores(self, scores: Mapping[str, Any]) -> dict[str, float]:
        """By its mode, the score that a plateau scheduler follows: the loss, or the first metric."""
        metrics = [scores[name] for name in self._metric_names if name in scores]
        return {"min": scores["loss"]} | ({"max": metrics[0]} if metrics else {})

    def predict(self, inputs: Any) -> Any:
        """Return the model's output for all samples, in inference mode, on the host.

        `inputs` is a tensor or array with any number of samples, or a tuple or dict of them. Any other
        iterable, a list included, yields one batch of inputs at a time.
        """
        total, axis = None, self._loop.batch_axis.index or 0
        if isinstance(inputs, (Tensor, np.ndarray, tuple, Mapping)):
            total = count_samples(inputs)
            inputs = [inputs] if axis else micro_batches(inputs, total, self._plan.micro_batch)
        # Number each call's micro-steps apart, so that a model that is random in inference draws afresh.
        first, self._predictions = self._predictions << 32, self._predictions + 1
        return join_outputs(self._infer(Unlabelled(inputs), scored=False, first=first), total, axis)

    def survey(self, batch: Any) -> list[LayerCost]:
        """Profile one `(inputs, target)`, and return the cost of each layer at which a stage could start."""
        with self._loop.infeed([batch], training=True) as infeed:
            return self._loop.mesh.world.from_rank_zero(lambda: self._loop.survey(next(infeed)))

    def save(self, path: str | os.PathLike[str], *, extra: Any = None) -> None:
        """Write a checkpoint folder atomically. `extra` is any pytree of plain values and tensors."""
        self._loop.broadcast_weights(self._updater)  # In case an error ended the last execution before its broadcast.
        self._loop.refresh()
        scale = self._updater.loss_scale
        content: dict[str, Any] = {
            "position": asdict(self._loop.train_state),
            "model": self._program.weights() | self._program.state(),
            **self._optimizer.state_dict(self._loop.mesh.pipeline_group),
            "loss_scale": {"value": scale.value, "streak": scale.streak} if scale and scale.period else None,
            "compiler": self._loop.mesh.world.all_gather(self._loop.compiler.state_dict()),
            "extra": extra,
        }
        if sharder := self._loop.sharder:
            content["model"] |= {name: sharder.shards.distribute(x) for name, x in self._program.weights().items()}
            checkpoint.write_sharded(Path(path), content, sharder.shards.group)
        else:
            write_on_rank_zero(lambda: checkpoint.write(Path(path), content))

    def load(self, path: str | os.PathLike[str]) -> Any:
        """Resume from a checkpoint, and return its `extra`.

        Raises:
            ValueError: The checkpoint is damaged, or is of another model or optimizer. The trainer is left unchanged.
        """
        if sharder := self._loop.sharder:
            content = checkpoint.read_sharded(Path(path), sharder.shards)
        else:
            content = self._loop.mesh.world.from_rank_zero(lambda: checkpoint.read(Path(path)))
        self._loop.refresh()
        own, saved = self._program.weights() | self._program.state(), content["model"]
        for name in own | saved:
            here, there = (tuple(side[name].shape) if name in side else "missing" for side in (own, saved))
            if here != there:
                raise DimensionError(f"{name} is {here} in the model, but {there} in {path}")
        self._optimizer.load_state_dict(content)
        with torch.no_grad():
            for name, tensor in own.items():
                tensor.copy_(unsharded(saved.pop(name)))
        if (scale := self._updater.loss_scale) and scale.period and content["loss_scale"]:
            scale.value.copy_(content["loss_scale"]["value"])
            scale.streak.copy_(content["loss_scale"]["streak"])
        self._loop.train_state = TrainState(**content["position"])
        by_rank = content.get("compiler", [{}])
        self._loop.compiler.load_state_dict(by_rank[self._loop.mesh.world.rank % len(by_rank)])
        self._evaluated_at = self.updates
        return content["extra"]

    def _infer(self, batches: Iterable[Any], *, scored: bool, first: int = 0) -> Iterator[tuple[int, Any]]:
        self._loop.refresh()
        with self._program.mode(training=False), self._loop.infeed(batches, training=False) as infeed:
            for index, step in enumerate(self._loop.micro_steps(infeed), first):
                yield from self._loop.infer(step, index, scored=scored)

    def _modes(self, request: OutfeedRequest) -> dict[str, Mode]:
        always: dict[str, Mode] = dict.fromkeys([*self._objective.names, *self._stateful.names], "all")
        return always | check_modes(request, [*always, "output", "samples", *self._program.names])


def _check_arguments(loss_fn: object, optimizers: list[object], plan: object, metrics: object) -> None:
    def refuse(name: str, found: object, wanted: str) -> NoReturn:
        kind = f"the class {found.__name__}" if isinstance(found, type) else f"of type {type(found).__name__}"
        raise TypeError(f"{name} must be {wanted}, but is {kind}")

    if not isinstance(metrics, Mapping):
        refuse("metrics", metrics, "a dict of names and functions")
    for name, score in [("loss_fn", loss_fn), *((f"the metric {name!r}", score) for name, score in metrics.items())]:
        if isinstance(score, type) or not (
            callable(score) or is_stateful(score) or (score is None and name == "loss_fn")
        ):
            refuse(name, score, "a function of (output, target), or a module such as nn.CrossEntropyLoss()")
    for optimizer in optimizers:
        if not isinstance(optimizer, torch.optim.Optimizer):
            refuse("optimizer", optimizer, "a torch optimizer over the model's parameters")
    if not isinstance(plan, Plan):
        refuse("plan", plan, "a treadle.Plan")
    if taken := metrics.keys() & RESERVED_NAMES:
        raise InputError(f"a metric cannot be named {min(taken)!r}")
    if optimizers and getattr(loss_fn, "reduction", None) == "sum":
        plan.check_summed_loss()


def _check_plan_for_closure(name: str, plan: Plan, pipeline_processes: int) -> None:
    if pipeline_processes > 1:
        raise UnsupportedError(f"{name} needs all the weights in one process, so its stages cannot be on several")
    if plan.loss_scale is not None or plan.precision == "16.16":
        raise UnsupportedError(f"{name} cannot skip or round a step; use no loss_scale, and float32 weights")
