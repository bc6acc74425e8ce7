"""The input size and preprocessing that a pretrained model expects, read from its config or found by running it."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

_PILLOW_RESAMPLING = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}
_CROP_MODES = {"center": "crop", "squash": "squash", "border": "pad"}
_NO_CROP_FROM = 384
"""From this size up, the image processor of ConvNeXt and ResNet resizes the whole image without cropping."""


class InputFormat(NamedTuple):
    size: tuple[int, int] | None = None
    channels: int | None = None
    interpolation: str | None = None
    centre_crop: float | None = None
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    standardise: bool = False
    resize_mode: str | None = None

    @classmethod
    def from_timm(cls, config: Mapping[str, Any]) -> "InputFormat":
        channels, height, width = config.get("input_size") or (3, 224, 224)
        mean, std = (tuple(config.get(key) or ()) for key in ("mean", "std"))
        mode, crop_fraction = _CROP_MODES[config.get("crop_mode") or "center"], config.get("crop_pct")
        crop = crop_fraction and min(crop_fraction, 1)
        return cls((height, width), channels, config.get("interpolation"), crop, mean, std, False, mode)

    @classmethod
    def from_transformers(cls, config: Mapping[str, Any]) -> "InputFormat":
        """Read preprocessor_config.json."""
        size, crop = config.get("size") or 224, config.get("crop_size")
        kind = config.get("image_processor_type") or config.get("feature_extractor_type") or ""
        if isinstance(size, int):  # Whether an int means the shortest edge or both sides depends on the processor.
            short = "crop_pct" in config or kind.startswith(("CLIP", "Bit", "MobileNet", "MobileViT", "Levit"))
            size = {"shortest_edge": size} if short else {"height": size, "width": size}
        side = size.get("shortest_edge")
        resized, mode = ((side, side), "crop") if side else ((size["height"], size["width"]), "squash")
        final, crop_fraction = resized, 1.0
        if config.get("crop_pct") and side:
            crop_fraction, mode = (config["crop_pct"], "crop") if side < _NO_CROP_FROM else (1.0, "squash")
        elif crop and config.get("do_center_crop", True):
            final = (crop, crop) if isinstance(crop, int) else (crop["height"], crop["width"])
            crop_fraction = min(final[0] / resized[0], 1)
        # Divide the config's mean and std by `unit`, because `ModelCard` states them for pixels from 0 to 1.
        unit = 255 * (config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1)
        normalises = config.get("do_normalize", "image_mean" in config)
        mean, std = (config.get("image_mean", 0.5), config.get("image_std", 0.5)) if normalises else (0, 1)
        mean, std = (tuple(x / unit for x in (m if isinstance(m, list) else [m])) for m in (mean, std))
        interpolation = _PILLOW_RESAMPLING.get(config.get("resample", 2), "bilinear")
        return cls(final, None, interpolation, crop_fraction, mean, std, False, mode)

    def detect_normalisation(self, run: Callable[[float], Tensor | None]) -> tuple["InputFormat", list[str]]:
        """If the model normalises its own input, return a format that feeds it raw pixels, and a note for the user.

        `run(value)` returns what the model's first layer with weights receives for an image filled with `value`.
        """
        at_0, at_1 = run(0), run(1)
        if at_0 is None or at_1 is None or (slope := float((at_1 - at_0).float().mean())) <= 0:
            return self, []
        implied_mean = -float(at_0.float().mean()) / slope
        if implied_mean > 2 or slope < 0.05:
            max_pixel = 255
        elif 0.25 < implied_mean < 0.75 and slope >= 0.9:
            max_pixel = 1
        else:
            return self, []
        note = f"feeding it pixels from 0 to {max_pixel}, since it normalises them itself"
        return self._replace(mean=(0.0,), std=(1 / max_pixel,), standardise=False), [note]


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
