"""What each layer of a model costs, and where to split it."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from treadle.engine.core import MicroBatch, Objective, Program
from treadle.engine.pipelining.shape_inference import infer_shapes
from treadle.engine.plan import Plan
from treadle.engine.step import ForwardBackward, ModelTensors, PassSpec
from treadle.errors import DimensionError

_COPIES_OF_A_WEIGHT = 3  # With its gradient and one slot of the optimizer.


@dataclass(frozen=True)
class LayerCost:
    """All that runs from one place where a stage may start to the next, for one micro-batch."""

    name: str
    parameters: int
    weight_bytes: int
    flops: int
    """Of the convolutions and matrix products in the forward pass."""
    activation_bytes: int
    """What it keeps for the backward pass."""
    received_bytes: int
    """What a stage that started here would receive."""


def survey(program: Program, objective: Objective, plan: Plan, batch: MicroBatch, key: Tensor) -> list[LayerCost]:
    """Run one training pass, which changes nothing."""
    from torch.utils.flop_counter import FlopCounterMode  # Slow to import.

    names = program.layer_names(batch.inputs)
    step = ForwardBackward(
        program, objective, replace(plan, stages=None, splits=names[1:], device_mapping=(), recompute=False)
    )
    model = ModelTensors(program.weights(), program.state(), program.metric_state())
    measured: list[tuple[int, int]] = []
    seen = {tensor.untyped_storage().data_ptr() for tensor in model.weights.values()}

    @contextmanager
    def measuring() -> Iterator[None]:
        kept = {}

        def keep(tensor: Tensor) -> Tensor:
            if (storage := tensor.untyped_storage()).data_ptr() not in seen:
                kept[storage.data_ptr()] = storage.nbytes()
            return tensor.detach()

        with FlopCounterMode(display=False) as counter, saved_tensors_hooks(keep, lambda tensor: tensor):
            yield
        measured.append((counter.get_total_flops(), sum(kept.values())))

    runs = [range(stage, stage + 1) for stage in range(len(names))]
    found = infer_shapes(step, runs, model, [batch], key, PassSpec((), (), False), measuring)
    received = [0, *(sum(spec.nbytes for spec in boundary.specs) for boundary in found.boundaries)]
    layers, unclaimed = [], dict(model.weights)
    for name, uses, costs, size in zip(names, found.uses, measured[-len(names) :], received, strict=True):
        own = [unclaimed.pop(weight) for weight in uses if weight in unclaimed]
        layers.append(LayerCost(name, sum(x.numel() for x in own), sum(x.nbytes for x in own), *costs, size))
    return layers


def balanced_splits(layers: Sequence[LayerCost], stages: int) -> list[str]:
    """Return the splits that make the heaviest stage lightest.

    A stage weighs its share of the arithmetic plus its share of the memory. What it sends and receives counts as
    memory too, so a narrow place wins over a wide one beside it.
    """
    if stages > len(layers):
        raise DimensionError(f"the model has {len(layers)} places where a stage can start, too few for {stages} stages")
    flops = np.array([layer.flops for layer in layers], float)
    memory = np.array([layer.activation_bytes + _COPIES_OF_A_WEIGHT * layer.weight_bytes for layer in layers], float)
    ends = np.cumsum([0, *(flops / max(flops.sum(), 1) + memory / max(memory.sum(), 1))])
    crossing = np.array([*(layer.received_bytes for layer in layers), 0]) / max(memory.sum(), 1)
    weights = (ends + crossing)[None, :] - (ends - crossing)[:, None]
    weights[np.tril_indices(len(ends))] = math.inf
    heaviest, choices = weights[0], []
    for _ in range(stages - 1):
        options = np.maximum(heaviest[:, None], weights)
        heaviest = options.min(0)
        choices.append(options.argmin(0))
    starts = list(itertools.accumulate(reversed(choices), lambda end, choice: choice[end], initial=len(layers)))
    return [layers[start].name for start in reversed(starts[1:])]
