"""What a model that has been trained before expects of its inputs."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor, nn

_RESAMPLING = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}
"""By Pillow's numbers."""
_CROP_MODES = {"center": "crop", "squash": "squash", "border": "pad"}
_CROPLESS_SIDE = 384
"""From this size on, the processor of ConvNeXt and ResNet squashes the whole image."""


class Habits(NamedTuple):
    size: tuple[int, int] | None = None
    channels: int | None = None
    interpolation: str | None = None
    centre_crop: float | None = None
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    standardise: bool = False
    resize_mode: str | None = None

    @classmethod
    def of_timm(cls, config: Mapping[str, Any]) -> "Habits":
        channels, height, width = config.get("input_size") or (3, 224, 224)
        mean, std = (tuple(config.get(key) or ()) for key in ("mean", "std"))
        mode, share = _CROP_MODES[config.get("crop_mode") or "center"], config.get("crop_pct")
        return cls(
            (height, width), channels, config.get("interpolation"), share and min(share, 1), mean, std, False, mode
        )

    @classmethod
    def of_transformers(cls, config: Mapping[str, Any]) -> "Habits":
        """Read preprocessor_config.json."""
        size, crop = config.get("size") or 224, config.get("crop_size")
        kind = config.get("image_processor_type") or config.get("feature_extractor_type") or ""
        if isinstance(size, int):  # What a lone number means is up to the processor.
            short = "crop_pct" in config or kind.startswith(("CLIP", "Bit", "MobileNet", "MobileViT", "Levit"))
            size = {"shortest_edge": size} if short else {"height": size, "width": size}
        side = size.get("shortest_edge")
        resized, mode = ((side, side), "crop") if side else ((size["height"], size["width"]), "squash")
        final, share = resized, 1.0
        if config.get("crop_pct") and side:
            share, mode = (config["crop_pct"], "crop") if side < _CROPLESS_SIDE else (1.0, "squash")
        elif crop and config.get("do_center_crop", True):
            final = (crop, crop) if isinstance(crop, int) else (crop["height"], crop["width"])
            share = min(final[0] / resized[0], 1)
        # The card's moments are of pixels from 0 to 1.
        unit = 255 * (config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1)
        normalises = config.get("do_normalize", "image_mean" in config)
        mean, std = (config.get("image_mean", 0.5), config.get("image_std", 0.5)) if normalises else (0, 1)
        mean, std = (tuple(x / unit for x in (m if isinstance(m, list) else [m])) for m in (mean, std))
        return cls(final, None, _RESAMPLING.get(config.get("resample", 2), "bilinear"), share, mean, std, False, mode)

    def with_own_normalisation(self, first_input: Callable[[float], "Tensor | None"]) -> tuple["Habits", list[str]]:
        """If a model normalises its input itself, return the habits that leave it to, and a note.

        Args:
            first_input: Gives what the first layer with weights receives when all of the input has one value.
        """
        at_0, at_1 = first_input(0), first_input(1)
        if at_0 is None or at_1 is None or (slope := float((at_1 - at_0).float().mean())) <= 0:
            return self, []
        zero = -float(at_0.float().mean()) / slope
        if zero > 2 or slope < 0.05:
            top = 255
        elif 0.25 < zero < 0.75 and slope >= 0.9:
            top = 1
        else:
            return self, []
        note = f"it gets pixels from 0 to {top}, since it normalises them itself"
        return self._replace(mean=(0.0,), std=(1 / top,), standardise=False), [note]


def first_input(layers: Iterable["nn.Module"], run: Callable[[], object]) -> "Tensor | None":
    """Return the input of whichever of `layers` is called first by `run`, or None if that fails before any is."""
    import torch

    seen: list[Any] = []
    with ExitStack() as stack, torch.no_grad():
        for layer in layers:
            stack.enter_context(layer.register_forward_pre_hook(lambda _, inputs: _stop_at(inputs, seen)))
        try:
            run()
        except Exception:  # Ours, in whatever Keras has wrapped it, or one that a later trial will explain.
            return seen[0] if seen and isinstance(seen[0], torch.Tensor) else None
    return None


def _stop_at(inputs: tuple[Any, ...], seen: list[Any]) -> None:
    seen.extend(inputs[:1])
    raise RuntimeError("the first layer has been reached")
