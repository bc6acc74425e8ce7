"""`Lineage`: the images and groups that a model and its ancestors have used, as stored in the model file's card."""

import base64
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.errors import InputError
from treadle.vision.data.dataset import NO_GROUP, Dataset, Digests, ImageSet

CARD_KEY = "treadle"
"""The metadata key of the model card in ONNX and safetensors files."""
CARD_MEMBER = "assets/treadle.json"
"""The path of the model card inside a `.keras` archive."""
IMAGE_FIELDS = ("backbone", "head", "held_out")
GROUP_FIELDS = ("backbone_groups", "head_groups")
"""These are stored only if they are not empty."""
FIELDS = IMAGE_FIELDS + GROUP_FIELDS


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
    backbone_groups: Digests = field(default_factory=empty_digests)
    head_groups: Digests = field(default_factory=empty_digests)
    """The groups of the images in `backbone` and `head`, as hashes of their names."""

    @cached_property
    def seen(self) -> Digests:
        return np.concatenate([self.backbone, self.head])

    def in_backbone(self, images: ImageSet) -> NDArray[np.bool_]:
        """Return which images the whole model was trained on, themselves or through a near copy or their group."""
        return _among(images, self.backbone, self.backbone_groups)

    def in_head(self, images: ImageSet) -> NDArray[np.bool_]:
        return _among(images, self.head, self.head_groups)

    def covers(self, images: ImageSet) -> NDArray[np.bool_]:
        """Return which images the model cannot be scored on."""
        return self.in_backbone(images) | self.in_head(images)

    def includes(self, other: "Lineage") -> bool:
        """Whether this already records every image that `other` was trained on."""
        return bool(np.isin(other.backbone, self.backbone).all() and np.isin(other.head, self.seen).all())

    def with_groups(self, data: Dataset) -> "Lineage":
        """Add the groups that `data` gives to the images that were trained on."""
        lineage = self
        for images in (each for each in data.sets.values() if each.groups is not None):
            backbone, head = (
                group_hashes(images.select(np.isin(images.digests, x))) for x in (self.backbone, self.head)
            )
            lineage = lineage.extended(backbone_groups=backbone, head_groups=head)
        return lineage

    def extended(self, **added: Digests) -> "Lineage":
        """Return the lineage after further training, which adds digests to the fields named by the keywords."""
        merged = (np.union1d(getattr(self, name), added.get(name, empty_digests())) for name in FIELDS)
        backbone, head, held_out, backbone_groups, head_groups = merged
        images = backbone, np.setdiff1d(head, backbone), np.setdiff1d(held_out, np.append(backbone, head))
        return Lineage(*images, backbone_groups, np.setdiff1d(head_groups, backbone_groups))

    def to_dict(self) -> dict[str, str]:
        encoded = {name: base64.b64encode(getattr(self, name).astype("<u8").tobytes()).decode() for name in FIELDS}
        return {name: text for name, text in encoded.items() if text or name in IMAGE_FIELDS}

    @classmethod
    def from_dict(cls, encoded: Mapping[str, str], source: Path) -> "Lineage":
        try:
            encoded = dict.fromkeys(GROUP_FIELDS, "") | dict(encoded)
            return cls(*(np.frombuffer(base64.b64decode(encoded[name], validate=True), "<u8") for name in FIELDS))
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"{source} is damaged: its lineage cannot be read: {error!r}") from None


def group_hashes(images: ImageSet) -> Digests:
    return empty_digests() if images.groups is None else images.groups[images.groups != NO_GROUP].astype(np.uint64)


def _among(images: ImageSet, digests: Digests, groups: Digests) -> NDArray[np.bool_]:
    found = np.isin(images.digests, digests)
    if images.known_copy_keys is not None:
        found = np.isin(images.copy_keys, images.copy_keys[found])
    return found if images.groups is None else found | np.isin(images.groups.astype(np.uint64), groups)


def read_card(model: Path) -> dict[str, Any]:
    """Read the model card from a model file without building the model.

    Return {} if there is no card or the file is unreadable. The model's loader reports that error later.
    """
    import zipfile  # These are imported here because `predict` needs only `CARD_KEY`.

    from google.protobuf.message import DecodeError
    from safetensors import SafetensorError, safe_open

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
