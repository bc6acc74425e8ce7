"""Finds out whether a model normalises its own input, by running it up to its first layer with weights."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from treadle.vision.networks.input_format import InputFormat


def detect_normalisation(given: InputFormat, run: Callable[[float], Tensor | None]) -> tuple[InputFormat, list[str]]:
    """If the model normalises its own input, return a format that feeds it raw pixels, and a note for the user.

    `run(value)` returns what the model's first layer with weights receives for an image filled with `value`.
    """
    at_0, at_1 = run(0), run(1)
    if at_0 is None or at_1 is None or (slope := float((at_1 - at_0).float().mean())) <= 0:
        return given, []
    implied_mean = -float(at_0.float().mean()) / slope
    if implied_mean > 2 or slope < 0.05:
        max_pixel = 255
    elif 0.25 < implied_mean < 0.75 and slope >= 0.9:
        max_pixel = 1
    else:
        return given, []
    note = f"feeding it pixels from 0 to {max_pixel}, since it normalises them itself"
    return given._replace(mean=(0.0,), std=(1 / max_pixel,), standardise=False), [note]


def first_layer_input(layers: Iterable[nn.Module], run: Callable[[], object]) -> Tensor | None:
    """Call `run`, and return the input of the first of `layers` that it reaches, or None if it reaches none."""
    seen: list[Any] = []

    def stop(_: nn.Module, inputs: tuple[Any, ...]) -> None:
        seen.extend(inputs[:1])
        raise RuntimeError("the first layer has been reached")

    with ExitStack() as stack, torch.no_grad():
        for layer in layers:
            stack.enter_context(layer.register_forward_pre_hook(stop))
        try:
            run()
        except Exception:  # Raised by `stop` (Keras may wrap it), or a real error that a later forward pass reports.
            return seen[0] if seen and isinstance(seen[0], Tensor) else None
    return None
