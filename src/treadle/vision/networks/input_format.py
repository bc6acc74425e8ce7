"""The input size and preprocessing that a pretrained model expects, read from its config."""

from collections.abc import Mapping
from typing import Any, NamedTuple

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
