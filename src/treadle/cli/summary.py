"""`treadle summary`: prints the cost of each layer of a model, and proposes pipeline stages."""

import argparse
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

from treadle.errors import join_or
from treadle.vision.job import make_job
from treadle.vision.options import config
from treadle.vision.options.batch_plan import plans_by_processes

if TYPE_CHECKING:
    from treadle.engine.pipelining import LayerCost

_COLUMNS = ("parameters", "MFLOPs", "activations MiB", "receives MiB")


def run(arguments: argparse.Namespace) -> int:
    from treadle.engine import hardware
    from treadle.engine.core import stage_starts
    from treadle.engine.pipelining import balanced_splits
    from treadle.vision.networks import loading
    from treadle.vision.training import trainer

    options, base = config.gather(arguments.config, arguments.config_path, arguments.options)
    if options.get("dataset") and not options.get("dataset-path"):
        options = {"synthetic-data": "host"} | options
    if not (options.get("pipeline-splits") or options.get("pipeline-stages")):
        options["pipeline-stages"] = len(options.get("device-mapping") or ()) or 2
    job = make_job(options, lambda: hardware.fastest_precision(hardware.default_device()), base)
    network = loading.build(job)
    plan, layers = job.plan, trainer.survey(job, network)
    splits = plan.splits or balanced_splits(layers, plan.stage_count)
    starts = stage_starts(splits, {layer.name: index for index, layer in enumerate(layers)}, "a layer of the model")

    shape, width = "x".join(map(str, network.card.shape)), max(len(layer.name) for layer in layers) + 2
    print(f"{network.card.model_name} on a micro-batch of {plan.micro_batch} x {shape}, in {job.precision_name}")
    print("A stage may start at any layer but the first. The last column is the size of its input if it does.\n")
    print(f"{'layer':{width}}", *(f"{column:>16}" for column in _COLUMNS))
    for layer in layers:
        print(_row(layer.name, [layer], width))
    print(_row("total", layers, width), end="\n\n")
    for stage, (start, end) in enumerate(itertools.pairwise([*starts, len(layers)])):
        print(_row(f"stage {stage}", layers[start:end], width))
    print("\n--pipeline-splits", *splits)
    print(f"With these splits, the plan fits {join_or(plans_by_processes(plan))} processes.")
    return 0


def _row(label: str, layers: Sequence["LayerCost"], width: int) -> str:
    parameters, flops = sum(layer.parameters for layer in layers), sum(layer.flops for layer in layers)
    sizes = sum(layer.activation_bytes for layer in layers), layers[0].received_bytes
    return f"{label:{width}} {parameters:16,} {flops / 1e6:16,.1f} " + " ".join(f"{x / 2**20:16,.2f}" for x in sizes)
