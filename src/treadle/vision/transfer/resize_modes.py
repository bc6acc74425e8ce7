"""Chooses the resize modes (crop, squash, or a non-square input) that are worth comparing for a dataset."""

import math

import numpy as np

from treadle.vision.data.loading import decode
from treadle.vision.data.loading.decode_pool import DecodePool
from treadle.vision.job import Job
from treadle.vision.networks.model_card import ModelCard
from treadle.vision.networks.network import Network

_IMAGES_MEASURED = 32
_ELONGATED_RATIO = 1.4
"""From this aspect ratio up, a square crop loses about a third of an image or more."""
_MAX_RATIO = 4
_SIMILAR_RATIO = 1.25
_MIN_REDUCED_SIDE = 112


def candidates(job: Job, network: Network) -> list[ModelCard]:
    """Return a card for each resize mode to try. Elongated images get one, uncropped. Others also try a squash."""
    recipe, card, images = job.recipe, network.card, job.data.training
    if recipe.resize_mode or recipe.centre_crop or recipe.aspect_ratio or network.has_trained_head:
        return [card]
    squashed = card.model_copy(update={"resize_mode": "squash", "centre_crop": 1.0})
    sample = np.random.default_rng(0).permutation(len(images))[:_IMAGES_MEASURED]
    with DecodePool() as decoders:
        log_ratios = np.log([*decoders.map(decode.aspect_ratio, images.take(sample))])
    median = float(np.median(log_ratios))
    mostly_similar = np.mean(abs(log_ratios - median) < math.log(_SIMILAR_RATIO)) >= 0.75
    if abs(median) >= math.log(_ELONGATED_RATIO) and mostly_similar:
        ratio = min(max(math.exp(median), 1 / _MAX_RATIO), _MAX_RATIO)
        stretched = squashed.resized(area(card), ratio, network.stride)
        return [stretched if network.accepts(stretched) else squashed]
    uncropped = card.centre_crop == 1 and (card.resize_mode == "squash" or not log_ratios.any())
    return [card] if uncropped else [card, squashed]


def half_resolution(card: ModelCard, network: Network) -> ModelCard:
    """Return the card at half resolution, which takes a quarter of the time, if the model accepts that size."""
    if (pixels := reduced_area(area(card))) == area(card):
        return card
    small = card.resized(pixels, card.shape[1] / card.shape[0], network.stride)
    return small if network.accepts(small) else card


def reduced_area(pixels: float) -> float:
    return max(pixels / 4, _MIN_REDUCED_SIDE**2) if pixels >= 2 * _MIN_REDUCED_SIDE**2 else pixels


def area(card: ModelCard) -> int:
    return card.shape[0] * card.shape[1]
