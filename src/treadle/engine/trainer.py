"""The one training loop."""

import itertools
import math
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import closing, nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler
from torch.utils import _pytree as pytree

from treadle.engine import checkpoint, hardware, payback
from treadle.engine.capture import Captured, Compiler
from treadle.engine.draws import make_key
from treadle.engine.infeed import Infeed, MicroBatch, Transfer, count_samples
from treadle.engine.module import ModuleProgram
from treadle.engine.outfeed import Mode, Outfeed, check_modes
from treadle.engine.plan import Plan
from treadle.engine.program import Program, Tensors, restarting
from treadle.engine.statistics import Statistics
from treadle.engine.step import Pass, Score, Step
from treadle.engine.update import Updater, accumulate
from treadle.errors import DimensionError, InputError

OutfeedRequest = Mapping[str, Mode] | Iterable[str]


@dataclass(frozen=True)
class Execution:
    """What one execution did. The model holds its weights by the time the caller sees this."""

    updates: int
    """Updates so far, counted over the trainer's life."""
    samples: int
    """Samples in this execution."""
    outfeed: Tensors
    """This execution's part of what `Trainer.run` returns."""


@dataclass
class _Position:
    """Where the trainer stands. With the tensors, this is all that a resumed run needs."""

    seed: int
    updates: int = 0
    micro_steps: int = 0
    updates_to_repay: int | None = None
    auto_compiled: bool = False


class Trainer:
    """Trains a model by a plan.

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
        self._metrics = dict(metrics or {})
        if taken := self._metrics.keys() & {"loss", "output", "samples"}:
            raise InputError(f"a metric cannot be named {min(taken)!r}")
        self._plan = plan
        self._device = hardware.default_device() if device is None else torch.device(device)
        self._dtypes = hardware.dtypes(plan.precision)
        self._callback = callback
        self._program = model if isinstance(model, Program) else ModuleProgram(model, loss_fn)
        self._program.place(self._device, self._dtypes.weights)
        self._position = _Position(torch.initial_seed() if plan.seed is None else plan.seed)
        self._interrupted: Infeed | None = None

        self._compiler = Compiler()
        self._updater = Updater(optimizer, scheduler, clip_norm, self._compiler)
        self._step = Step(self._program, {"loss": loss_fn, **self._metrics}, self._dtypes)
        self._train = Captured(self._step.train, "the training step", self._compiler, self._step.watched)
        self._scale = torch.tensor(1 / plan.global_batch, dtype=self._dtypes.weights, device=self._device)

    @property
    def updates(self) -> int:
        """Updates so far, including those of a loaded checkpoint."""
        return self._position.updates

    @property
    def compiled(self) -> bool:
        """Whether training has come to run compiled."""
        return self._compiler.active and self._train.has_graph

    @property
    def compiling(self) -> bool:
        """Whether a compilation is under way. The update that waits for it has not moved any weight."""
        return self._compiler.busy

    def run(self, batches: Iterable[Any], *, outfeed: OutfeedRequest = ()) -> Tensors:
        """Train on all of `batches`, and return the outfeed.

        Args:
            batches: `(inputs, target)` micro-batches of tensors or arrays, in [update, micro-step, replica]
                order. A tuple or list of inputs gives positional arguments, and a dict keyword arguments.
            outfeed: Tensors to return besides the loss and the metrics: "output", or a submodule's name. A
                dict also gives each a mode: "all", "last", "sum", or N for every Nth micro-step.

        Returns:
            Host tensors of shape [micro-steps, replicas, ...], or [replicas, ...] for "last" and "sum".
            Replicas and samples that the data did not fill read NaN.

        Raises:
            DimensionError: A micro-batch is empty, or larger than the plan's.
        """
        modes = self._modes(outfeed)
        whole = Outfeed(modes, self._plan.replicas)
        with closing(self.executions(batches, outfeed=modes)) as executions:
            for execution in executions:
                whole.add_execution(execution.outfeed)
                if self._callback is not None:
                    self._callback(execution)
        return whole.drain()

    def executions(self, batches: Iterable[Any], *, outfeed: OutfeedRequest = ()) -> Generator[Execution, None, None]:
        """Train like `run`, but yield each execution and keep nothing. Close the generator to stop early.

        Executions end where `updates` is a multiple of the plan's `updates_per_execution`. If `batches`
        is an iterator and is passed again, training goes on at its first unused micro-batch.
        """
        plan, position = self._plan, self._position
        modes = self._modes(outfeed)
        collected = Outfeed(modes, plan.replicas)
        planned = None
        if (count := _length(batches)) is not None:
            planned = position.updates + math.ceil(count / (plan.replicas * plan.accumulation))
        infeed = self._interrupted
        if infeed is None or infeed.source is not batches:
            infeed = self._infeed(batches, plan.micro_batch)
        self._interrupted = infeed
        self._compiler.pause_others = infeed.wait_until_full
        with infeed:
            while samples := self._execute(infeed, collected, list(modes), planned):
                yield Execution(self.updates, samples, collected.drain())
        self._interrupted = None

    def evaluate(self, batches: Iterable[Any]) -> dict[str, float]:
        """Return the mean loss and metrics over all samples of `batches`, and their number as "samples".

        The model runs in inference mode. Batches may have any size, and each sample counts once.
        """
        sums: Tensors = {}
        samples = 0
        for batch, scores in self._infer(self._step.evaluate, batches):
            samples += batch.samples
            for name, mean in scores.items():
                sums[name] = sums.get(name, 0) + mean.double() * batch.samples
        if not samples:
            raise DimensionError("there is no data to evaluate")
        return {name: total.item() / samples for name, total in sums.items()} | {"samples": samples}

    def predict(self, inputs: Any) -> Any:
        """Return the model's output for all samples, in inference mode, on the host.

        `inputs` is a tensor or array with any number of samples, or a tuple or dict of them. Any other
        iterable, a list included, yields one batch of inputs at a time.
        """
        if isinstance(inputs, (Tensor, np.ndarray, tuple, Mapping)):
            inputs = _cut(inputs, self._plan.micro_batch)
        outputs = []
        for batch, output in self._infer(self._step.predict, ((part, None) for part in inputs)):
            first = pytree.tree_leaves(output)[0]
            if first.ndim and len(first) != batch.samples:
                raise DimensionError(
                    f"the output has shape {tuple(first.shape)} for {batch.samples} samples; "
                    "inputs and outputs need the samples along their first axis"
                )
            outputs.append(pytree.tree_map_only(Tensor, Tensor.cpu, output))
        if not outputs:
            raise DimensionError("the inputs have no samples")
        return pytree.tree_map(_join_outputs, *outputs)

    def save(self, path: str | os.PathLike[str], *, extra: Any = None) -> None:
        """Write a checkpoint folder atomically. `extra` is any nest of plain values and tensors."""
        content = {
            "position": asdict(self._position),
            "model": self._program.weights() | self._program.state(),
            **self._updater.state_dict(),
            "extra": extra,
        }
        checkpoint.write(Path(path), content)

    def load(self, path: str | os.PathLike[str]) -> Any:
        """Go on from a checkpoint, and return its `extra`.

        Raises:
            ValueError: The checkpoint is damaged, or is of another model or optimizer. Nothing has changed.
        """
        content = checkpoint.read(Path(path))
        own, saved = self._program.weights() | self._program.state(), content["model"]
        for name in own | saved:
            here, there = (tuple(side[name].shape) if name in side else "missing" for side in (own, saved))
            if here != there:
                raise DimensionError(f"{name} is {here} in the model, but {there} in {path}")
        self._updater.load_state_dict(content)
        with torch.no_grad():
            for name, tensor in own.items():
                tensor.copy_(saved[name])
        self._position = _Position(**content["position"])
        return content["extra"]

    def _execute(self, infeed: Infeed, outfeed: Outfeed, wanted: list[str], planned: int | None) -> int:
        """Run one execution, and return its number of samples."""
        plan, position = self._plan, self._position
        weights = self._program.weights()
        trained = self._updater.trained(weights)
        self._train.look_again()

        def run_pass(state: Tensors, group: Sequence[MicroBatch], key: Tensor) -> Pass:
            arguments = (weights, state, group, key, self._scale, trained, wanted)
            if sum(batch.samples for batch in group) < plan.micro_batch * plan.norm_group:
                return restarting(self._step.train, *arguments)  # Short batches are too rare to repay compiling.
            return restarting(self._train, *arguments)

        total = 0
        for _ in range(plan.updates_per_execution - position.updates % plan.updates_per_execution):
            steps = itertools.islice(_chunks(infeed, plan.replicas), plan.accumulation)
            if (first := next(steps, None)) is None:
                break
            if plan.compile == "auto" and not position.auto_compiled:
                position.auto_compiled = payback.repays(position.updates_to_repay, position.updates, planned)
            self._compiler.wanted = position.auto_compiled if plan.compile == "auto" else plan.compile == "on"
            unmeasured = plan.compile == "auto" and position.updates_to_repay is None
            with payback.Meter() if unmeasured and not self._compiler.wanted else nullcontext() as meter:
                total += self._update(itertools.chain([first], steps), run_pass, weights, outfeed)
            if meter is not None:
                passes = plan.accumulation * plan.replicas // plan.norm_group
                position.updates_to_repay = meter.updates_to_repay(passes)
        return total

    def _update(
        self,
        steps: Iterable[list[MicroBatch]],
        run_pass: Callable[[Tensors, Sequence[MicroBatch], Tensor], Pass],
        weights: Tensors,
        outfeed: Outfeed,
    ) -> int:
        """Run one update, and return its number of samples. If a pass fails, the model is left as it was."""
        plan, position = self._plan, self._position
        statistics = Statistics(self._program.state(), self._program.pooled_norms)
        gradients: Tensors = {}
        samples, micro_step = 0, position.micro_steps
        for batches in steps:
            named: dict[str, list[Tensor]] = {}
            for index, group in enumerate(_chunks(iter(batches), plan.norm_group)):
                result = run_pass(statistics.state, group, self._key(micro_step, index * plan.norm_group))
                accumulate(gradients, result.gradients)
                statistics.add_group(result.new_state, result.moments)
                for name, tensors in result.named.items():
                    named.setdefault(name, []).extend(tensors)
            statistics.end_step()
            outfeed.add_step(named)
            samples += sum(batch.samples for batch in batches)
            micro_step += 1
        # Each pass was scaled for a full update. A short one averages over the samples that it has.
        self._updater.step(weights, gradients, unscale=plan.global_batch / samples)
        statistics.commit()
        position.updates += 1
        position.micro_steps = micro_step
        return samples

    def _infer(self, function: Callable[..., Any], batches: Iterable[Any]) -> Iterator[tuple[MicroBatch, Any]]:
        weights, state = self._program.weights(), self._program.state()
        with self._infeed(batches, None) as infeed:
            for index, batch in enumerate(infeed):
                key = self._key("inference", self.updates, index)
                yield batch, restarting(function, weights, state, batch, key)

    def _infeed(self, batches: Iterable[Any], max_samples: int | None) -> Infeed:
        transfer = Transfer(self._device, self._dtypes.weights, max_samples)
        return Infeed(batches, transfer, self._plan.prefetch * self._plan.replicas)

    def _key(self, *position: object) -> Tensor:
        return make_key(self._position.seed, *position).to(self._device, non_blocking=True)

    def _modes(self, request: OutfeedRequest) -> dict[str, Mode]:
        always: dict[str, Mode] = dict.fromkeys(["loss", *self._metrics], "all")
        return always | check_modes(request, [*always, "output", *self._program.names])


def _length(batches: Iterable[Any]) -> int | None:
    try:
        return len(batches) if isinstance(batches, Sized) else None
    except TypeError:  # A DataLoader over a stream has `__len__`, but no length.
        return None


def _chunks(batches: Iterator[MicroBatch], size: int) -> Iterator[list[MicroBatch]]:
    while chunk := list(itertools.islice(batches, size)):
        yield chunk


def _cut(inputs: Any, size: int) -> Iterator[Any]:
    inputs = dict(inputs) if isinstance(inputs, Mapping) else inputs
    leaves, structure = pytree.tree_flatten(inputs)
    for start in range(0, count_samples(inputs), size):
        yield structure.unflatten(x[start : start + size] if getattr(x, "ndim", 0) else x for x in leaves)


def _join_outputs(*parts: Any) -> Any:
    return torch.cat(torch.atleast_1d(parts)) if isinstance(parts[0], Tensor) else parts[0]
