"""Measures the cost of each layer of a model, and chooses splits that balance the stages."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from treadle.engine.core import FunctionObjective, MicroBatch, Objective, Program, with_retries
from treadle.engine.pipelining.shape_inference import infer_shapes
from treadle.engine.pipelining.trials import forked_rng, undone
from treadle.engine.plan import Plan
from treadle.engine.step import ForwardBackward, PassSpec, disable_dispatch_modes, disable_torch_function, storage_of
from treadle.errors import DimensionError

_COPIES_OF_A_WEIGHT = 3  # The weight, its gradient and one optimizer slot.


@dataclass(frozen=True)
class LayerCost:
    """The cost, for one micro-batch, of everything between one possible split point and the next."""

    name: str
    parameters: int
    weight_bytes: int
    flops: int
    """Counts only the forward pass's convolutions and matrix products."""
    activation_bytes: int
    """The size of the tensors saved for the backward pass."""
    received_bytes: int
    """The size of the tensors that a stage starting at this layer would receive."""


def survey(program: Program, objective: Objective, plan: Plan, batch: MicroBatch, key: Tensor) -> list[LayerCost]:
    """Measure each layer in one forward pass in training mode. The model is left unchanged."""
    from torch.utils.flop_counter import FlopCounterMode  # Slow to import.

    with forked_rng(key.device), undone(program, objective):
        names = with_retries(program.layer_names, batch.inputs)
    stage_per_layer = replace(plan, stages=None, splits=names[1:], device_mapping=(), recompute=False)
    if batch.target is None:  # As in `predict`, so the loss cannot be called.
        objective = FunctionObjective({"loss": lambda *_: key.new_zeros(())}, torch.float32)
    step = ForwardBackward(program, objective, stage_per_layer)
    model = step.model()
    measured: list[tuple[int, int]] = []
    weight_storages = {id(storage): storage for storage in map(storage_of, model.weights.values())}

    @contextmanager
    def measure() -> Iterator[Callable[[], None]]:
        """Hold each saved tensor only until its layer ends. If the model asks for it later, it gets zeros."""
        saved: list[list[Tensor]] = []

        def pack(tensor: Tensor) -> list[Tensor]:
            with disable_torch_function():
                saved.append([tensor.detach()])
            return saved[-1]

        def end_layer() -> None:
            storages = {id(storage): storage for storage in (storage_of(tensor) for [tensor] in saved)}
            own = (storage for key, storage in storages.items() if key not in weight_storages)
            size = sum(storage.nbytes() for storage in own if not isinstance(storage, Tensor))
            measured.append((counter.get_total_flops() - sum(flops for flops, _ in measured), size))
            while saved:
                holder = saved.pop()
                with disable_dispatch_modes():
                    holder[0] = torch.zeros((), dtype=holder[0].dtype, device=holder[0].device).expand(holder[0].shape)

        measured.clear()
        with FlopCounterMode(display=False) as counter, saved_tensors_hooks(pack, lambda holder: holder[0]):
            yield end_layer

    stage_groups = [range(stage, stage + 1) for stage in range(len(names))]
    info = infer_shapes(step, stage_groups, model, [batch], key, PassSpec((), (), False), measure)
    received = [0, *(sum(spec.nbytes for spec in boundary.specs) for boundary in info.boundaries)]
    layers, unclaimed = [], dict(model.weights)
    for name, uses, costs, size in zip(names, info.uses, measured, received, strict=True):
        weights = [unclaimed.pop(weight) for weight in uses if weight in unclaimed]
        layers.append(LayerCost(name, sum(x.numel() for x in weights), sum(x.nbytes for x in weights), *costs, size))
    return layers


def balanced_splits(layers: Sequence[LayerCost], stages: int) -> list[str]:
    """Return the splits that minimise the cost of the most expensive stage, by dynamic programming.

    A stage costs its fraction of the model's FLOPs plus its fraction of the memory. The tensors that it sends and
    receives count as memory too, which favours splitting where activations are small.
    """
    if stages > len(layers):
        raise DimensionError(f"the model has {len(layers)} layers where a stage can start, too few for {stages} stages")
    flops = np.array([layer.flops for layer in layers], float)
    memory = np.array([layer.activation_bytes + _COPIES_OF_A_WEIGHT * layer.weight_bytes for layer in layers], float)
    cumulative = np.cumsum([0, *(flops / max(flops.sum(), 1) + memory / max(memory.sum(), 1))])
    transfer = np.array([*(layer.received_bytes for layer in layers), 0]) / max(memory.sum(), 1)
    costs = (cumulative + transfer)[None, :] - (cumulative - transfer)[:, None]  # costs[i, j] is for layers[i:j].
    costs[np.tril_indices(len(cumulative))] = math.inf
    best, choices = costs[0], []
    for _ in range(stages - 1):
        candidates = np.maximum(best[:, None], costs)
        best = candidates.min(0)
        choices.append(candidates.argmin(0))
    starts = list(itertools.accumulate(reversed(choices), lambda end, choice: choice[end], initial=len(layers)))
    return [layers[start].name for start in reversed(starts[1:])]
