"""Weights in safetensors files, from the Hugging Face Hub or from disk, with the configuration beside them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from treadle.engine.core import Tensors
from treadle.errors import InputError
from treadle.vision.data.splits.lineage import CARD_KEY
from treadle.vision.networks.input_format import InputFormat
from treadle.vision.networks.model_card import ModelCard
from treadle.vision.networks.pretrained import model_folder


@dataclass(frozen=True)
class Pretrained:
    name: str
    """A path, or a name on the Hub with its commit."""
    tensors: Tensors
    config: dict[str, Any]
    preprocessor: dict[str, Any]
    card: ModelCard | None
    """None unless treadle wrote the file."""

    @property
    def input_format(self) -> InputFormat | None:
        if self.card:
            return self.card.input_format
        try:
            if "pretrained_cfg" in self.config or "input_size" in self.config:  # Older timm configs are flat.
                return InputFormat.from_timm(self.config.get("pretrained_cfg", self.config))
            return InputFormat.from_transformers(self.preprocessor) if self.preprocessor else None
        except (ValueError, TypeError, LookupError, AttributeError, ZeroDivisionError) as error:
            raise InputError(f"the preprocessing of {self.name} cannot be understood: {error!r}") from None


def read_weights(path: Path, name: str | None = None) -> Pretrained:
    source = name or str(path)
    folder, paths = (path, model_folder.weight_files(path)) if path.is_dir() else (path.parent, [path])
    tensors, metadata = Tensors(), dict[str, str]()
    for shard in paths:
        try:
            with safe_open(shard, "pt") as file:
                # Copied, or the file would stay mapped, and Windows could not move or replace it.
                tensors |= {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
                metadata |= file.metadata() or {}
        except SafetensorError as error:
            cause = f"{error}; if it is truncated, download it again"
            if shard.suffix.lower() in (".pt", ".pth", ".bin", ".ckpt"):
                cause = "a pickle can run code, so convert it first"
            raise InputError(f"{shard} is not a safetensors file: {cause}") from None
    if CARD_KEY in metadata:
        return Pretrained(source, tensors, {}, {}, ModelCard.read(metadata[CARD_KEY], path))
    config = model_folder.read_object(folder / model_folder.CONFIG)
    preprocessor = model_folder.read_object(folder / model_folder.PREPROCESSOR)
    return Pretrained(source, tensors, config, preprocessor, None)
