"""How long a run in phases will take, and what fits in `--time-limit`. One timed batch gives the machine's pace."""

import logging
import math
import time
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from treadle.engine import hardware
from treadle.engine.distributed import world_group
from treadle.vision.data.loading.decode_pool import Decoders
from treadle.vision.data.loading.reader import Reader
from treadle.vision.job import FOLDS, Job
from treadle.vision.networks.card import Card
from treadle.vision.networks.network import Network, probe
from treadle.vision.transfer import resize_modes
from treadle.vision.transfer.features import Extractor
from treadle.vision.transfer.phases import PROBE_IMAGES, draft_images
from treadle.vision.transfer.token_cache import PATCH_SHARE, transformer_for

log = logging.getLogger("treadle")

_SCALES = (1, 7 / 8, 3 / 4, 5 / 8, 1 / 2)
_LEAST_SIDE = 96
_LEAST_EPOCHS = 2
_TRAINING_PASSES = 3.3
"""An update's cost for each image, in forward passes of the layers that train."""
_FIT_RATE = 4e7
"""Multiplications in an update of the linear probe that a second allows, over all its updates and stages."""
_FIXED_SECONDS = 3
"""For small fits, saving and the report."""
_EPOCH_SECONDS = 1
"""For a checkpoint and the best model."""


@dataclass(frozen=True)
class Pace:
    """In seconds."""

    decode: float
    pixel: float

    @classmethod
    def measure(cls, job: Job, network: Network, card: Card, count: int) -> "Pace":
        with Decoders(job.recipe.pipeline_num_parallel) as threads:
            extractor, start = Extractor(job, network, threads), time.perf_counter()
            count = (
                min(count, extractor.batch(card.view))
                if hardware.default_device().type == "cpu"
                else extractor.batch(card.view)
            )
            rows = np.arange(min(count, len(job.data.training)))
            Reader(job.data.training, card.view, threads).plain(rows)
            decode, times = (time.perf_counter() - start) / len(rows), []
            for _ in range(2):  # The first pays for starting up.
                start = time.perf_counter()
                extractor.run(probe(card.shape, count))
                times.append(time.perf_counter() - start)
        processes = world_group().size
        return cls(decode / processes, min(times) / (count * resize_modes.area(card) * processes))


@dataclass(frozen=True)
class Outline:
    """What decides the time of a run."""

    job: Job
    network: Network
    card: Card
    views: int
    images: int
    depth: float

    @property
    def validation(self) -> int:
        return self._sampled(len(self.job.data.validation or ()))

    def _sampled(self, whole: int) -> int:
        return whole if self.images == len(self.job.data.training) else min(whole, max(self.images // 4, 100))

    @property
    def tuned(self) -> int:
        return self.images - self.images // (self.job.recipe.folds or FOLDS) * self.job.cross_validates

    def probing(self, pace: Pace) -> float:
        area, sample = resize_modes.area(self.card), min(self.images, PROBE_IMAGES)
        # A draft at full size leaves its features in the cache.
        drafts = self.views - (resize_modes.draft_area(area) == area and self.job.recipe.feature_cache_mib > 0)
        draft = (
            min(draft_images(self.job), self.images)
            * drafts
            * (pace.decode + pace.pixel * resize_modes.draft_area(area))
        )
        work = sample * min(sample, self.network.feature_widths[-1]) * len(self.card.class_names)
        fit = min(work * 35, max(1e10, work * 7)) / _FIT_RATE / 4
        scored = self.validation + self._sampled(len(self.job.data.test or ()))
        return draft + (sample + scored) * (pace.decode + pace.pixel * area) + fit + _FIXED_SECONDS

    def tuning(self, pace: Pace, epochs: int, images_in_epoch: int) -> float:
        forward = pace.pixel * resize_modes.area(self.card)
        if transformer_for(self.job, self.network, self.card):
            judging = forward * max(self.depth, 1 / 3)
            training = PATCH_SHARE * (judging + (_TRAINING_PASSES - 1) * forward * self.depth)
        else:
            judging = forward + pace.decode
            training = judging + (_TRAINING_PASSES - 1) * forward * self.depth
        judges = self.validation or self.images - self.tuned
        refit = self.images * self.job.cross_validates
        return epochs * (images_in_epoch * training + judges * judging + _EPOCH_SECONDS) + (judges + refit) * judging


def announce(job: Job, network: Network, cards: list[Card]) -> None:
    if job.recipe.time_limit:
        return
    pace = Pace.measure(job, network, resize_modes.draft(cards[0], network), 4)
    outline = Outline(job, network, cards[0], len(cards), len(job.data.training), job.depth)
    seconds = outline.probing(pace)
    if job.updates:
        seconds += outline.tuning(pace, job.recipe.num_epochs, job.updates_per_epoch * job.plan.global_batch)
    log.info(
        "time    about %s, or less if features are cached or it stops early; --time-limit plans for less",
        roughly(seconds),
    )


def plan(job: Job, network: Network, seconds: float, stated: frozenset[str]) -> dict[str, Any]:
    """Return the options that make the run end in `seconds`, apart from those that are `stated`.

    Resolution is worth more than fine-tuning, and images more than resolution, so they are given up in that order.
    """
    start, cards, recipe = time.perf_counter(), resize_modes.candidates(job, network), job.recipe
    network.program.place(hardware.default_device(), hardware.dtypes(job.plan.precision).weights)
    pace, card = Pace.measure(job, network, cards[0], 4), cards[0]
    outlines = [whole := Outline(job, network, card, len(cards), len(job.data.training), job.depth)]
    if "resize-mode" not in stated:
        outlines.append(replace(whole, views=1))
    for scale in () if "image-size" in stated else _SCALES[1:]:
        smaller = card.resized(resize_modes.area(card) * scale**2, card.shape[1] / card.shape[0], network.stride)
        if resize_modes.area(smaller) >= _LEAST_SIDE**2 and (network.takes(smaller) or network.suffix == ".keras"):
            outlines.append(replace(outlines[-1], card=smaller))
    seconds = 0.95 * seconds - (time.perf_counter() - start)
    outline = next((each for each in outlines if each.probing(pace) <= seconds), outlines[-1])
    while "max-images" not in stated and outline.probing(pace) > seconds and outline.images > 4 * len(card.class_names):
        outline = replace(outline, images=int(0.9 * min(outline.images, PROBE_IMAGES)))
    planned = {
        "image-size": recipe.image_size if outline.card is card else _side(outline.card, network.stride),
        "resize-mode": recipe.resize_mode if outline.views == len(cards) else card.resize_mode,
        "max-images": recipe.max_images if outline.images == whole.images else outline.images,
    } | _tuning(outline, pace, seconds - outline.probing(pace), stated)
    return {name: value for name, value in planned.items() if name not in stated}


def roughly(seconds: float) -> str:
    if seconds < 90:
        return f"{10 * math.ceil(seconds / 10)} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def _tuning(outline: Outline, pace: Pace, seconds: float, stated: frozenset[str]) -> dict[str, Any]:
    recipe, batch = outline.job.recipe, outline.job.plan.global_batch
    whole = outline.tuned if recipe.weight_updates_per_epoch < 0 else recipe.weight_updates_per_epoch * batch
    counts = [recipe.num_epochs] if "num-epochs" in stated else range(recipe.num_epochs, _LEAST_EPOCHS - 1, -1)
    # With more images than the probe reads, part of a pass still sees new ones.
    parts = [whole] if "weight-updates-per-epoch" in stated else [whole // 2**n for n in range(20)]
    for images in (part for part in parts if part == whole or part * _LEAST_EPOCHS >= PROBE_IMAGES):
        for depth in [outline.depth] if "tune-depth" in stated else [outline.depth, outline.depth / 2]:
            for epochs in counts:
                if replace(outline, depth=depth).tuning(pace, epochs, images) <= seconds:
                    shorter = {"weight-updates-per-epoch": images // batch} if images < whole else {}
                    return {"tune-depth": depth or recipe.tune_depth, "num-epochs": epochs} | shorter
    return {"num-epochs": 1} if "tune-depth" in stated else {"tune-depth": 0}


def _side(card: Card, stride: int) -> int:
    return round(math.sqrt(resize_modes.area(card)) / stride) * stride
