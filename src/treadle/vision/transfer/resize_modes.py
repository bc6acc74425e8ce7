"""The ways to resize a set's images that are worth trying."""

import math

import numpy as np

from treadle.vision.data.loading import decode
from treadle.vision.data.loading.decode_pool import Decoders
from treadle.vision.job import Job
from treadle.vision.networks.card import Card
from treadle.vision.networks.network import Network

_IMAGES_MEASURED = 32
_LONG = 1.4
"""From this ratio of the sides on, a square crop loses a third or more of an image."""
_LONGEST = 4
_ALIKE = 1.25
_DRAFT_SIDE = 112


def candidates(job: Job, network: Network) -> list[Card]:
    """Long images are seen whole, in their own proportions. Others are cropped as the model is used to, or squashed."""
    recipe, card, images = job.recipe, network.card, job.data.training
    if recipe.resize_mode or recipe.centre_crop or recipe.aspect_ratio or network.continued:
        return [card]
    whole = card.model_copy(update={"resize_mode": "squash", "centre_crop": 1.0})
    places = np.random.default_rng(0).permutation(len(images))[:_IMAGES_MEASURED]
    with Decoders() as threads:
        logs = np.log([*threads.map(decode.aspect_ratio, images.take(places))])
    middle = float(np.median(logs))
    if abs(middle) >= math.log(_LONG) and np.mean(abs(logs - middle) < math.log(_ALIKE)) >= 0.75:
        ratio = min(max(math.exp(middle), 1 / _LONGEST), _LONGEST)
        stretched = whole.resized(area(card), ratio, network.stride)
        return [stretched if network.takes(stretched) else whole]
    uncut = card.centre_crop == 1 and (card.resize_mode == "squash" or not logs.any())
    return [card] if uncut else [card, whole]


def draft(card: Card, network: Network) -> Card:
    """Return the card at half the size, for a first model in a quarter of the time, if the model can take that."""
    if (pixels := draft_area(area(card))) == area(card):
        return card
    small = card.resized(pixels, card.shape[1] / card.shape[0], network.stride)
    return small if network.takes(small) else card


def draft_area(pixels: float) -> float:
    return max(pixels / 4, _DRAFT_SIDE**2) if pixels >= 2 * _DRAFT_SIDE**2 else pixels


def area(card: Card) -> int:
    return card.shape[0] * card.shape[1]
