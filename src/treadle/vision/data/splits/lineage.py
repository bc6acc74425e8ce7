"""The images that a model and its ancestors have trained on or held out. It is stored in the model's own file."""

import base64
import json
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from treadle.errors import InputError
from treadle.vision.data.dataset import Digests

CARD_KEY = "treadle"
"""Of the card in the metadata of ONNX and safetensors files."""
CARD_MEMBER = "assets/treadle.json"
"""The card in a Keras archive."""
PARTS = ("backbone", "head", "held_out")


def no_digests() -> Digests:
    return np.empty(0, np.uint64)


@dataclass(frozen=True)
class Lineage:
    """Sets of digests that have none in common."""

    backbone: Digests = field(default_factory=no_digests)
    """What the whole model was trained on."""
    head: Digests = field(default_factory=no_digests)
    """What only the head was fitted on. A head that is fitted anew has not seen these."""
    held_out: Digests = field(default_factory=no_digests)

    @cached_property
    def seen(self) -> Digests:
        return np.concatenate([self.backbone, self.head])

    def after(self, **added: Digests) -> "Lineage":
        """Return the lineage of a model that has gone on from this one's, with more images in some parts."""
        backbone, head, held_out = (np.union1d(getattr(self, part), added.get(part, no_digests())) for part in PARTS)
        return Lineage(backbone, np.setdiff1d(head, backbone), np.setdiff1d(held_out, np.append(backbone, head)))

    def encoded(self) -> dict[str, str]:
        return {part: base64.b64encode(getattr(self, part).astype("<u8").tobytes()).decode() for part in PARTS}

    @classmethod
    def decoded(cls, parts: Mapping[str, str], source: Path) -> "Lineage":
        try:
            return cls(*(np.frombuffer(base64.b64decode(parts[part], validate=True), "<u8") for part in PARTS))
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"{source} is damaged: its lineage cannot be read: {error!r}") from None


def card_of(model: Path) -> dict[str, Any]:
    """Return a model file's card without building the model, or nothing if it has none.

    A file that cannot be read is left to its loader, which says why.
    """
    try:
        if model.suffix.lower() == ".keras":
            with zipfile.ZipFile(model) as archive:
                return dict(json.loads(archive.read(CARD_MEMBER)))
        if model.suffix.lower() == ".onnx":
            import onnx
            from google.protobuf.message import DecodeError

            try:
                entries = onnx.ModelProto.FromString(model.read_bytes()).metadata_props
            except DecodeError:
                return {}
            return dict(json.loads({entry.key: entry.value for entry in entries}[CARD_KEY]))
        with safe_open(model, "numpy") as file:
            return dict(json.loads(file.metadata()[CARD_KEY]))
    except (OSError, KeyError, TypeError, ValueError, zipfile.BadZipFile, SafetensorError):
        return {}
