"""Trains a torch module with a torch optimizer, on the engine's loop."""

import logging
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from treadle.engine import checkpoint, hardware
from treadle.engine.core import FunctionObjective, Program, Score, Tensors, TrainState, pytree
from treadle.engine.data import Infeed, Mode, Outfeed, Unlabelled, check_modes, count_samples, length_of
from treadle.engine.distributed import write_on_rank_zero
from treadle.engine.loop import Loop
from treadle.engine.nn import program_for
from treadle.engine.optim import LossScale, TorchOptimizer, Updater
from treadle.engine.pipelining import LayerCost
from treadle.engine.plan import Plan
from treadle.errors import DimensionError, InputError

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
        loss_fn: Takes one replica's `(output, target)`, and returns the mean loss of its samples or a loss
            for each.
        optimizer: A torch optimizer over the model's parameters.
        plan: The batch plan.
        scheduler: Stepped once after each update.
        clip_norm: A limit on the joint L2 norm of each update's gradients.
        metrics: More functions like `loss_fn`, by name, for the outfeed and for `evaluate`.
        callback: Called by `run` with each `Execution`.
        device: The default is CUDA where there is a GPU, and else the CPU.
    """

    def __init__(
        self,
        model: nn.Module | Program,
        loss_fn: Score,
        optimizer: torch.optim.Optimizer,
        plan: Plan,
        *,
        scheduler: LRScheduler | None = None,
        clip_norm: float | None = None,
        metrics: Mapping[str, Score] | None = None,
        callback: Callable[[Execution], object] | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        _check_arguments(loss_fn, optimizer, plan, metrics or {})
        self._plan = plan
        self._callback = callback
        self._program = model if isinstance(model, Program) else program_for(model, loss_fn)
        self._objective = FunctionObjective({"loss": loss_fn, **(metrics or {})}, hardware.dtypes(plan.precision).data)
        self._loop = Loop(self._program, self._objective, plan, device)
        self._optimizer = TorchOptimizer(optimizer, scheduler, clip_norm, self._loop.compiler)
        self._updater = Updater(self._optimizer, LossScale.from_plan(plan.loss_scale))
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
        with closing(self._executions(batches, modes, length)) as executions:
            for execution in executions:
                collected.add_execution(execution.outfeed)
                if self._callback is not None:
                    self._callback(execution)
        if self.updates == before:
            log.warning("run has trained nothing: the data is empty, or is an iterator that has been used up")
        return collected.drain()

    def executions(self, batches: Iterable[Any], *, outfeed: OutfeedRequest = ()) -> Generator[Execution, None, None]:
        """Train like `run`, but yield each execution and keep nothing. Close the generator to stop early.

        Executions end where `updates` is a multiple of the plan's `updates_per_execution`. If `batches`
        is an iterator and is passed again, training continues at its first unused micro-batch.
        """
        return self._executions(batches, outfeed, self._plan.updates_per_execution)

    def _executions(
        self, batches: Iterable[Any], outfeed: OutfeedRequest, length: int
    ) -> Generator[Execution, None, None]:
        collected = Outfeed(self._modes(outfeed), self._plan.replicas)
        count = length_of(batches)
        planned = None if count is None else self.updates + self._loop.updates_in(count)
        infeed = self._interrupted
        if infeed is None or infeed.source is not batches:
            infeed = self._loop.infeed(batches, training=True)
        self._interrupted = infeed

        def ends() -> bool:
            asked, self._end_requested = self._end_requested, False
            return asked or self._loop.train_state.updates % length == 0

        with infeed:
            while True:
                self._loop.refresh()
                with self._program.mode(training=True):
                    samples = self._loop.execute(infeed, collected, self._updater, planned, ends)
                if not samples:
                    break
                yield Execution(self.updates, samples, collected.drain())
        self._interrupted = None

    def evaluate(self, batches: Iterable[Any]) -> dict[str, float]:
        """Return the mean loss and metrics over all samples of `batches`, and their number as "samples".

        The model runs in inference mode. Batches may have any size, and each sample counts once.
        """
        sums: Tensors = {}
        samples = 0
        for count, scores in self._infer(batches, scored=True):
            samples += count
            for name, mean in scores.items():
                sums[name] = sums.get(name, 0) + mean.double() * count
        if not samples:
            raise DimensionError("there is no data to evaluate")
        return {name: total.item() / samples for name, total in sums.items()} | {"samples": samples}

    def predict(self, inputs: Any) -> Any:
        """Return the model's output for all samples, in inference mode, on the host.

        `inputs` is a tensor or array with any number of samples, or a tuple or dict of them. Any other
        iterable, a list included, yields one batch of inputs at a time.
        """
        if isinstance(inputs, (Tensor, np.ndarray, tuple, Mapping)):
            inputs = _micro_batches(inputs, self._plan.micro_batch)
        outputs = []
        for samples, output in self._infer(Unlabelled(inputs), scored=False):
            first = pytree.tree_leaves(output)[0]
            if first.ndim and len(first) != samples:
                raise DimensionError(
                    f"the output has shape {tuple(first.shape)} for {samples} samples; "
                    "inputs and outputs need the samples along their first axis"
                )
            outputs.append(pytree.tree_map_only(Tensor, Tensor.cpu, output))
        if not outputs:
            raise DimensionError("the inputs have no samples")
        return pytree.tree_map(_join_outputs, *outputs)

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
            **self._optimizer.state_dict(),
            "loss_scale": {"value": scale.value, "streak": scale.streak} if scale and scale.period else None,
            "extra": extra,
        }
        for state in self._loop.mesh.pipeline_group.all_gather(content["optimizer"]["state"]):
            content["optimizer"]["state"] = dict(sorted((content["optimizer"]["state"] | state).items()))
        write_on_rank_zero(lambda: checkpoint.write(Path(path), content))

    def load(self, path: str | os.PathLike[str]) -> Any:
        """Resume from a checkpoint, and return its `extra`.

        Raises:
            ValueError: The checkpoint is damaged, or is of another model or optimizer. The trainer is left unchanged.
        """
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
                tensor.copy_(saved[name])
        if (scale := self._updater.loss_scale) and scale.period and content["loss_scale"]:
            scale.value.copy_(content["loss_scale"]["value"])
            scale.streak.copy_(content["loss_scale"]["streak"])
        self._loop.train_state = TrainState(**content["position"])
        return content["extra"]

    def _infer(self, batches: Iterable[Any], *, scored: bool) -> Iterator[tuple[int, Any]]:
        self._loop.refresh()
        with self._program.mode(training=False), self._loop.infeed(batches, training=False) as infeed:
            for index, step in enumerate(self._loop.micro_steps(infeed)):
                yield from self._loop.infer(step, index, scored=scored)

    def _modes(self, request: OutfeedRequest) -> dict[str, Mode]:
        always: dict[str, Mode] = dict.fromkeys(self._objective.names, "all")
        return always | check_modes(request, [*always, "output", *self._program.names])


def _check_arguments(loss_fn: object, optimizer: object, plan: object, metrics: object) -> None:
    def refuse(name: str, found: object, wanted: str) -> NoReturn:
        kind = f"the class {found.__name__}" if isinstance(found, type) else f"of type {type(found).__name__}"
        raise TypeError(f"{name} must be {wanted}, but is {kind}")

    if not isinstance(metrics, Mapping):
        refuse("metrics", metrics, "a dict of names and functions")
    for name, score in [("loss_fn", loss_fn), *((f"the metric {name!r}", score) for name, score in metrics.items())]:
        if isinstance(score, type) or not (callable(score) or score is None):  # None is allowed, for `predict`.
            refuse(name, score, "a function of (output, target), or a module such as nn.CrossEntropyLoss()")
    if not isinstance(optimizer, torch.optim.Optimizer):
        refuse("optimizer", optimizer, "a torch optimizer over the model's parameters")
    if not isinstance(plan, Plan):
        refuse("plan", plan, "a treadle.Plan")
    if taken := metrics.keys() & {"loss", "output", "samples"}:
        raise InputError(f"a metric cannot be named {min(taken)!r}")


def _micro_batches(inputs: Any, size: int) -> Iterator[Any]:
    inputs = dict(inputs) if isinstance(inputs, Mapping) else inputs
    leaves, structure = pytree.tree_flatten(inputs)
    for start in range(0, count_samples(inputs), size):
        yield structure.unflatten(x[start : start + size] if getattr(x, "ndim", 0) else x for x in leaves)


def _join_outputs(*parts: Any) -> Any:
    return torch.cat(torch.atleast_1d(parts)) if isinstance(parts[0], Tensor) else parts[0]
