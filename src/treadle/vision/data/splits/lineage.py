"""`Lineage`: the images that a model and its ancestors trained on or held out, as stored in the model file's card."""

import base64
import json
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from safetensors import SafetensorError, safe_open

from treadle.errors import InputError
from treadle.vision.data.dataset import Digests

CARD_KEY = "treadle"
"""The metadata key of the model card in ONNX and safetensors files."""
CARD_MEMBER = "assets/treadle.json"
"""The path of the model card inside a `.keras` archive."""
FIELDS = ("backbone", "head", "held_out")


def empty_digests() -> Digests:
    return np.empty(0, np.uint64)


@dataclass(frozen=True)
class Lineage:
    """The images that a model has trained on or held out, as three disjoint sets of content hashes."""

    backbone: Digests = field(default_factory=empty_digests)
    """Images that the whole model was trained on."""
    head: Digests = field(default_factory=empty_digests)
    """Images that only the head was trained on. They count as unseen once the head is replaced."""
    held_out: Digests = field(default_factory=empty_digests)

    @cached_property
    def seen(self) -> Digests:
        return np.concatenate([self.backbone, self.head])

    def extended(self, **added: Digests) -> "Lineage":
        """Return the lineage after further training, which adds digests to the fields named by the keywords."""
        merged = (np.union1d(getattr(self, name), added.get(name, empty_digests())) for name in FIELDS)
        backbone, head, held_out = merged
        return Lineage(backbone, np.setdiff1d(head, backbone), np.setdiff1d(held_out, np.append(backbone, head)))

    def to_dict(self) -> dict[str, str]:
        return {name: base64.b64encode(getattr(self, name).astype("<u8").tobytes()).decode() for name in FIELDS}

    @classmethod
    def from_dict(cls, encoded: Mapping[str, str], source: Path) -> "Lineage":
        try:
            return cls(*(np.frombuffer(base64.b64decode(encoded[name], validate=True), "<u8") for name in FIELDS))
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"{source} is damaged: its lineage cannot be read: {error!r}") from None


def read_card(model: Path) -> dict[str, Any]:
    """Read the model card from a model file without building the model.

    Return {} if there is no card or the file is unreadable. The model's loader reports that error later.
    """
    try:
        if model.suffix.lower() == ".keras":
            with zipfile.ZipFile(model) as archive:
                return dict(json.loads(archive.read(CARD_MEMBER)))
        if model.suffix.lower() == ".onnx":
            import onnx

            entries = onnx.ModelProto.FromString(model.read_bytes()).metadata_props
            return dict(json.loads({entry.key: entry.value for entry in entries}[CARD_KEY]))
        with safe_open(model, "numpy") as file:
            return dict(json.loads(file.metadata()[CARD_KEY]))
    except (OSError, KeyError, TypeError, ValueError, zipfile.BadZipFile, DecodeError, SafetensorError):
        return {}
