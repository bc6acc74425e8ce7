"""Builds the contents of summary.json."""

from collections.abc import Sequence

from treadle.engine import hardware
from treadle.engine.distributed import world_group
from treadle.version import __version__
from treadle.vision.job import Job
from treadle.vision.networks.model_card import ModelCard
from treadle.vision.scoring.metrics import Metric
from treadle.vision.scoring.records import Record
from treadle.vision.scoring.scores import ScoredSet
from treadle.vision.scoring.task import Task
from treadle.vision.training.epochs import EpochLoop


def score_summary(scored: Sequence[ScoredSet], task: Task) -> Record:
    """Return every set's scores. The first set is the main one: it also fills `validation_*`, even if it is `test`."""
    summary: Record = {f"validation_{key}": None for key in (*task.score_names, "images")}
    summary |= {"validation_samples": 0, "split": None, "warning": None}
    for each in scored:
        summary |= each.record(task.score_names, each.name)
    for first in scored[:1]:
        summary |= first.record(task.score_names, "validation") | {"split": first.name}
        summary["warning"] = first.scores.warning()
    return summary


def main_keys(task: Task, metric: Metric) -> list[str]:
    """Return the scores to give for the best epoch and for the probe: the task's usual one, and `metric`."""
    return [task.default_metric.validation_key, metric.validation_key]


def training_summary(job: Job, loop: EpochLoop, card: ModelCard) -> Record:
    trainer, rate = loop.trainer, loop.throughput.samples_per_second
    return {
        "training_samples": len(job.data.training),
        "skipped_images": len(job.data.skipped),
        "updates": trainer.updates,
        "skipped_updates": trainer.skipped_updates,
        "epochs": trainer.updates // job.updates_per_epoch,
        "global_batch_size": job.plan.global_batch,
        "images_per_second": rate or loop.state.latest.get("images_per_second"),
        **loop.state.summary(job.recipe, main_keys(card.make_task(), loop.metric)),
        "task": card.task,
        "metric": job.metric,
        "model_name": card.model_name,
        "input_shape": card.shape,
        "device": hardware.device_for(job.plan.precision).type,
        "processes": world_group().size,
        "precision": job.plan.precision,
        "compiled": trainer.compiled,
        "classes": len(job.data.class_names),
        "class_names": job.data.class_names,
        **({"thresholds": dict(zip(card.class_names, card.thresholds, strict=True))} if card.thresholds else {}),
        "data_fingerprint": job.data.fingerprint(),
        "treadle_version": __version__,
    }
