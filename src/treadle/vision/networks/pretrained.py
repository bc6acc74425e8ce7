"""Weights in a safetensors file, from the Hugging Face Hub or from disk, with timm's config if there is one."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from treadle.engine.frame import Tensors
from treadle.errors import InputError
from treadle.vision.networks.card import KEY, Card, Habits
from treadle.vision.values import HUB_PREFIXES


@dataclass(frozen=True)
class Pretrained:
    name: str
    tensors: Tensors
    config: dict[str, Any]
    card: Card | None
    """If treadle wrote the file."""

    @property
    def habits(self) -> Habits | None:
        if self.card:
            return self.card.habits
        return Habits.of_timm(self.config["pretrained_cfg"]) if "pretrained_cfg" in self.config else None


def read(source: str) -> Pretrained:
    path = _download(source) if source.startswith(HUB_PREFIXES) else Path(source)
    try:
        with safe_open(path, "pt") as file:
            tensors, metadata = {key: file.get_tensor(key) for key in file.keys()}, file.metadata() or {}  # noqa: SIM118
    except SafetensorError as error:
        pickled = path.suffix.lower() in (".pt", ".pth", ".bin", ".ckpt")
        cause = "a pickle can run code, so convert it first" if pickled else error
        raise InputError(f"{source} is not a safetensors file: {cause}") from None
    config = {}
    if (beside := path.with_name("config.json")).is_file():
        try:
            config = dict(json.loads(beside.read_bytes()))
        except (ValueError, TypeError) as error:
            raise InputError(f"{beside} is not a JSON object: {error}") from None
    return Pretrained(source, tensors, config, Card.read(metadata[KEY], path) if KEY in metadata else None)


def _download(name: str) -> Path:
    from huggingface_hub import errors, hf_hub_download

    repository = name.removeprefix("hf-hub:")
    try:
        hf_hub_download(repository, "config.json")
        return Path(hf_hub_download(repository, "model.safetensors"))
    except (errors.HfHubHTTPError, errors.HFValidationError, errors.EntryNotFoundError) as error:
        cause = str(error).strip().splitlines()[0]
        raise InputError(f"{name} cannot be fetched from the Hugging Face Hub: {cause}") from None
