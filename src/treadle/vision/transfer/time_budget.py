"""Estimates how long a run with a linear probe takes, from one timed batch, and fits it into `--time-limit`."""

import logging
import math
import time
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from treadle.engine import hardware
from treadle.engine.distributed import world_group
from treadle.vision.data.loading.decode_pool import DecodePool
from treadle.vision.data.loading.reader import ImageReader
from treadle.vision.held_out import FOLDS
from treadle.vision.job import Job
from treadle.vision.networks.model_card import ModelCard
from treadle.vision.networks.network import Network, noise_images
from treadle.vision.scoring.scores import MISTAKES_KEPT
from treadle.vision.training import calibrate
from treadle.vision.transfer import resize_modes
from treadle.vision.transfer.features import FeatureExtractor
from treadle.vision.transfer.phases import PROBE_IMAGES, first_model_images
from treadle.vision.transfer.token_cache import PATCH_FRACTIONS, cacheable_transformer

log = logging.getLogger("treadle")

_SCALES = (1, 7 / 8, 3 / 4, 5 / 8, 1 / 2)
_MIN_SIDE = 96
_MIN_EPOCHS = 2
_TRAINING_PASSES = 4
"""The cost of training on an image, as a multiple of a forward pass through the trainable layers."""
_MISTAKE_RATE, _HEAT_MAP_PASSES = 0.1, 2
"""The report's heat maps run in float32, without treadle's kernels."""
_FIT_RATE = 4e7
"""Fitting the linear probe takes about one second for this many multiplications per update."""
_FIXED_SECONDS = 6
"""Overhead of a run: tracing, small fits, saving the model and writing the report."""
_EPOCH_SECONDS = 1
"""Overhead of an epoch: saving a checkpoint and the best model."""


@dataclass(frozen=True)
class Speed:
    """Seconds to decode one image, and seconds of forward pass for one pixel."""

    decode: float
    pixel: float

    @classmethod
    def measure(cls, job: Job, network: Network, card: ModelCard) -> "Speed":
        with DecodePool(job.recipe.pipeline_num_parallel) as decoders:
            extractor, start = FeatureExtractor(job, network, decoders), time.perf_counter()
            count = extractor.batch_size(card.preprocessing)
            rows = np.arange(min(count, len(job.data.training)))
            ImageReader(job.data.training, card.preprocessing, decoders).read(rows)
            decode, times = (time.perf_counter() - start) / len(rows), []
            for _ in range(2):  # The first call includes tracing.
                start = time.perf_counter()
                extractor.run(noise_images(card.shape, count))
                times.append(time.perf_counter() - start)
        processes = world_group().size
        return cls(decode / processes, min(times) / (count * resize_modes.area(card) * processes))


@dataclass(frozen=True)
class Workload:
    """The settings that determine how long a run takes."""

    job: Job
    network: Network
    card: ModelCard
    mode_count: int
    images: int
    depth: float

    @property
    def validation(self) -> int:
        return self._sampled(len(self.job.data.validation or ()))

    def _sampled(self, whole: int) -> int:
        return whole if self.images == len(self.job.data.training) else min(whole, max(self.images // 4, 100))

    @property
    def tuning_images(self) -> int:
        return self.images - self.images // (self.job.recipe.folds or FOLDS) * self.job.cross_validates

    def probe_seconds(self, speed: Speed) -> float:
        area, sample = resize_modes.area(self.card), min(self.images, PROBE_IMAGES)
        # The first model takes one pass per resize mode. At full resolution the probe reuses one from the cache.
        passes = self.mode_count - (resize_modes.reduced_area(area) == area and self.job.recipe.feature_cache_mib > 0)
        per_image = speed.decode + speed.pixel * resize_modes.reduced_area(area)
        first_model = min(first_model_images(self.job), self.images) * passes * per_image
        work = sample * min(sample, self.network.feature_widths[-1]) * len(self.card.class_names)
        fit = min(work * 35, max(1e10, work * 7)) / _FIT_RATE / 4
        scored = self.validation + self._sampled(len(self.job.data.test or ()))
        heat_maps = min((scored or sample) * _MISTAKE_RATE, MISTAKES_KEPT) * _HEAT_MAP_PASSES
        return first_model + (sample + scored + heat_maps) * (speed.decode + speed.pixel * area) + fit + _FIXED_SECONDS

    def tuning_seconds(self, speed: Speed, epochs: int, images_in_epoch: int) -> float:
        forward = speed.pixel * resize_modes.area(self.card)
        if cacheable_transformer(self.job, self.network, self.card):
            inference = forward * max(self.depth, 1 / 3)
            training = PATCH_FRACTIONS[self.card.task] * (inference + (_TRAINING_PASSES - 1) * forward * self.depth)
        else:
            inference = forward + speed.decode
            training = inference + (_TRAINING_PASSES - 1) * forward * self.depth
        validated = self.validation or self.images - self.tuning_images
        refits = self.job.cross_validates or self.card.task != "single-label"
        last_pass = self.images if refits else min(self.images, calibrate.MAX_TRAINING_IMAGES)
        last_pass += min(self.validation, calibrate.MAX_VALIDATION_IMAGES)
        per_epoch = images_in_epoch * training + validated * inference + _EPOCH_SECONDS
        return epochs * per_epoch + (validated + last_pass) * inference


def log_estimate(job: Job, network: Network, cards: list[ModelCard]) -> None:
    if job.recipe.time_limit:
        return
    speed = Speed.measure(job, network, resize_modes.half_resolution(cards[0], network))
    workload = Workload(job, network, cards[0], len(cards), len(job.data.training), job.tune_depth)
    seconds = workload.probe_seconds(speed)
    if job.updates:
        seconds += workload.tuning_seconds(speed, job.recipe.num_epochs, job.updates_per_epoch * job.plan.global_batch)
    duration = _format_duration(seconds)
    log.info("time    about %s (less with cached features or an early stop); shorten it with --time-limit", duration)


def fit_to_limit(job: Job, network: Network, seconds: float, user_set: frozenset[str]) -> dict[str, Any]:
    """Return options that make the run end within `seconds`. Those in `user_set` are left alone.

    Fine-tuning is cut first, then resolution, and the number of images last.
    """
    start, cards, recipe = time.perf_counter(), resize_modes.candidates(job, network), job.recipe
    network.program.place(hardware.device_for(job.plan.precision), hardware.dtypes(job.plan.precision).weights)
    speed, card = Speed.measure(job, network, cards[0]), cards[0]
    workloads = [full := Workload(job, network, card, len(cards), len(job.data.training), job.tune_depth)]
    if "resize-mode" not in user_set:
        workloads.append(replace(full, mode_count=1))
    for scale in () if "image-size" in user_set else _SCALES[1:]:
        smaller = card.resized(resize_modes.area(card) * scale**2, card.shape[1] / card.shape[0], network.stride)
        if resize_modes.area(smaller) >= _MIN_SIDE**2 and (network.accepts(smaller) or network.suffix == ".keras"):
            workloads.append(replace(workloads[-1], card=smaller))
    seconds = 0.95 * seconds - (time.perf_counter() - start)
    workload = next((each for each in workloads if each.probe_seconds(speed) <= seconds), workloads[-1])
    min_images = math.inf if "max-images" in user_set else 4 * len(card.class_names)
    while workload.probe_seconds(speed) > seconds and workload.images > min_images:
        workload = replace(workload, images=int(0.9 * min(workload.images, PROBE_IMAGES)))
    planned = {
        "image-size": recipe.image_size if workload.card is card else _side(workload.card, network.stride),
        "resize-mode": recipe.resize_mode if workload.mode_count == len(cards) else card.resize_mode,
        "max-images": recipe.max_images if workload.images == full.images else workload.images,
    } | _tuning_options(workload, speed, seconds - workload.probe_seconds(speed), user_set)
    return {name: value for name, value in planned.items() if name not in user_set}


def _format_duration(seconds: float) -> str:
    if seconds < 90:
        return f"{10 * math.ceil(seconds / 10)} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def _tuning_options(workload: Workload, speed: Speed, seconds: float, user_set: frozenset[str]) -> dict[str, Any]:
    recipe, batch = workload.job.recipe, workload.job.plan.global_batch
    updates = recipe.weight_updates_per_epoch
    full_epoch = workload.tuning_images if updates < 0 else updates * batch
    counts = [recipe.num_epochs] if "num-epochs" in user_set else range(recipe.num_epochs, _MIN_EPOCHS - 1, -1)
    # Try halving the epoch, but only while `_MIN_EPOCHS` of them still cover `PROBE_IMAGES`, the probe's sample size.
    epoch_sizes = [full_epoch] if "weight-updates-per-epoch" in user_set else [full_epoch // 2**n for n in range(20)]
    for images in (size for size in epoch_sizes if size == full_epoch or size * _MIN_EPOCHS >= PROBE_IMAGES):
        for depth in [workload.depth] if "tune-depth" in user_set else [workload.depth, workload.depth / 2]:
            for epochs in counts:
                if replace(workload, depth=depth).tuning_seconds(speed, epochs, images) <= seconds:
                    shorter = {"weight-updates-per-epoch": images // batch} if images < full_epoch else {}
                    return {"tune-depth": depth or recipe.tune_depth, "num-epochs": epochs} | shorter
    return {"num-epochs": 1} if "tune-depth" in user_set else {"tune-depth": 0}


def _side(card: ModelCard, stride: int) -> int:
    return round(math.sqrt(resize_modes.area(card)) / stride) * stride
