"""`Teacher`: a trained model that scores the student's views, with its outputs in the student's order and units."""

import math
import time
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.engine import hardware
from treadle.engine.compile import FrozenFunction
from treadle.errors import InputError
from treadle.vision.data.loading.decode_pool import DecodePool
from treadle.vision.data.loading.reader import ImageReader
from treadle.vision.data.names import ClassIndex
from treadle.vision.data.splits.lineage import Lineage
from treadle.vision.data.splits.sampling import balanced_order, strata
from treadle.vision.distillation.preparation import teacher_file
from treadle.vision.job import Job
from treadle.vision.networks import loading
from treadle.vision.networks.model_card import ModelCard
from treadle.vision.networks.network import Network

_MIN_SCALE = 3 / 4
"""A classifier that takes any input size follows a smaller student down to this fraction of its own side."""
_IMAGES_FOR_MOMENTS = 128
_MIN_STD = 0.1
"""Relative to the features' typical standard deviation. It keeps nearly constant features from being amplified."""
_PIXELS_IN_BATCH = {"cpu": 8 * 224 * 224, "cuda": 16 * 224 * 224}
_MAX_BATCH_SIZE = {"cpu": 8, "cuda": 128}
_MIN_TRACED_WEIGHTS = 1_000_000
_LUMA = (0.299, 0.587, 0.114)


class Teacher:
    """Runs in batches of one size, so that its result for a view does not depend on the student's micro-batches."""

    def __init__(self, job: Job, student: Network, decoders: DecodePool) -> None:
        assert job.recipe.teacher
        self._path = teacher_file(job.recipe.teacher)
        self._job, self._student, self._decoders = job, student.card, decoders
        self._network = network = loading.load(self._path)
        _check_lineage(network.card, job, self._path)
        self._columns = _matching_columns(network.card, student.card, self._path)
        self._device = hardware.device_for(job.plan.precision)
        network.program.place(self._device, torch.float32)
        self._shape = _input_shape(network, student.card)
        kind = "cpu" if self._device.type == "cpu" else "cuda"
        self._batch_size = min(max(_PIXELS_IN_BATCH[kind] // math.prod(self._shape[:2]), 1), _MAX_BATCH_SIZE[kind])
        self._head = network.linear_head()
        self._function: Callable[[Tensor], Tensor] = network.features if self._head else network.logits
        if network.is_traceable and sum(x.numel() for x in network.tensors().values()) >= _MIN_TRACED_WEIGHTS:
            self._function = FrozenFunction(self._function, None, quantise=bool(job.recipe.int16_features))
        wanted = job.recipe.teacher_feature_weight > 0
        self.feature_width = self._head.weight.shape[1] if self._head and student.linear_head() and wanted else 0
        """The number of features that the student learns. It is 0 unless both models end in a linear layer."""
        self.notes = [f"teacher: {network.card.model_name} from {job.recipe.teacher}"]
        if wanted and not self.feature_width:
            self.notes.append("matching only its outputs, since features need Keras or torch models with linear heads")
        self.seconds = 0.0
        """The time spent in `targets`."""

    def targets(self, pixels: Tensor) -> Tensor:
        """Return a row for each of the student's inputs: the teacher's outputs, then its standardised features."""
        mean, std = self._moments
        start, (outputs, features) = time.perf_counter(), self._run(pixels)
        self.seconds += time.perf_counter() - start
        return torch.cat([self._in_students_units(outputs[:, self._columns]), (features - mean) / std], 1)

    @cached_property
    def _moments(self) -> tuple[Tensor, Tensor]:
        if not self.feature_width:
            return torch.empty(0), torch.empty(0)
        images = self._job.data.training
        rows = balanced_order(strata(images.labels), images.digests, self._job.recipe.seed)[:_IMAGES_FOR_MOMENTS]
        pixels = ImageReader(images, self._student.preprocessing, self._decoders).read(rows)
        variance, mean = torch.var_mean(self._run(torch.tensor(pixels))[1], 0, correction=0)
        return mean, variance.clamp(min=_MIN_STD**2 * float(variance.mean()) or 1).sqrt()

    @torch.no_grad()
    def _run(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the outputs and the features. The head runs in float32, since a probe's weights can be large."""
        dtypes, rows = hardware.dtypes(self._job.plan.precision), []
        mixed = dtypes.compute in (torch.bfloat16, torch.float16)
        for part in pixels.to(self._device).split(self._batch_size):
            padded = self._resized(part[torch.arange(self._batch_size, device=self._device) % len(part)])
            with torch.autocast(self._device.type, dtypes.compute if mixed else None, enabled=mixed):
                result = self._function(padded).float()
            rows.append((torch.cat([self._head(result), result], 1) if self._head else result)[: len(part)])
        if not (joined := torch.cat(rows).cpu()).isfinite().all():
            name = self._job.precision_name
            raise InputError(f"the teacher {self._path} gives NaN or infinity in {name}; try --precision 32.32")
        count = len(self._columns)
        return joined[:, :count], joined[:, count : count + self.feature_width]

    def _resized(self, pixels: Tensor) -> Tensor:
        (height, width, channels), x = self._shape, pixels.float()
        if x.shape[3] != channels:
            x = x.expand(-1, -1, -1, 3) if channels == 3 else (x * x.new_tensor(_LUMA)).sum(3, keepdim=True)
        if x.shape[1:3] != (height, width):
            x = F.interpolate(x.permute(0, 3, 1, 2), (height, width), mode="bilinear", antialias=True)
            x = x.permute(0, 2, 3, 1)
        return x.contiguous()

    def _in_students_units(self, outputs: Tensor) -> Tensor:
        """Calibrate logits, or restate standardised targets by the student's means and standard deviations."""
        own, student = self._network.card, self._student
        if own.task != "regression":
            return outputs / own.temperature
        mean, std = (np.array(values)[self._columns] for values in (own.target_mean, own.target_std))
        scale, offset = std / student.target_std, (mean - student.target_mean) / student.target_std
        return outputs * outputs.new_tensor(scale) + outputs.new_tensor(offset)


def _matching_columns(teacher: ModelCard, student: ModelCard, path: Path) -> list[int]:
    """Return the index of the teacher's output for each of the student's."""
    if teacher.task != student.task:
        raise InputError(
            f"the teacher {path} is for {teacher.task}, but the data is for {student.task}; "
            "read the data with the teacher's --task and --label-column"
        )
    index_of = ClassIndex(teacher.class_names, "the teacher")
    columns = [index_of(name, "the data") for name in student.class_names]
    if unused := [name for index, name in enumerate(teacher.class_names) if index not in columns]:
        raise InputError(f"the teacher {path} has {unused[0]!r}, which the data lacks; train a teacher on this data")
    if len(set(columns)) < len(columns):
        raise InputError(f"the data has {student.outputs_text}, but the teacher {path} has {teacher.outputs_text}")
    return columns


def _check_lineage(card: ModelCard, job: Job, path: Path) -> None:
    """The split was made before the teacher was loaded, and a run that is still training may have replaced the file."""
    if card.lineage and not job.inherited.includes(Lineage.from_dict(card.lineage, path)):
        raise InputError(f"the teacher {path} has changed since this run split its images; restore it or start again")


def _input_shape(teacher: Network, student: ModelCard) -> tuple[int, int, int]:
    card = teacher.card
    own, wanted = (math.prod(each.shape[:2]) for each in (card, student))
    if card.task != "single-label" or wanted >= own:
        return card.shape
    smaller = card.resized(max(wanted, own * _MIN_SCALE**2), card.shape[1] / card.shape[0], teacher.stride)
    # A convolutional network runs at any size too, but loses more accuracy than a vision transformer does.
    return smaller.shape if getattr(teacher, "transformer", None) and teacher.accepts(smaller) else card.shape
