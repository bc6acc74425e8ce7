"""Runs the backbone that a training run would use, as that run would, so that both read one feature cache."""

from collections.abc import Callable
from dataclasses import replace
from types import SimpleNamespace
from typing import cast

from torch import Tensor

from treadle.engine import hardware
from treadle.errors import UnsupportedError
from treadle.vision import provenance
from treadle.vision.data.dataset import Dataset, ImageSet, is_small
from treadle.vision.data.loading.decode_pool import DecodePool
from treadle.vision.data.splits.sampling import NO_FOLD
from treadle.vision.job import make_job
from treadle.vision.networks import loading
from treadle.vision.options.config import Options
from treadle.vision.options.recipe import Recipe
from treadle.vision.training.epochs import ProgressListener
from treadle.vision.transfer import resize_modes
from treadle.vision.transfer.features import FeatureExtractor
from treadle.vision.transfer.phases import Phases

Progress = Callable[[str, int, int], None]
"""Called with the name of a pass over the images, how many are done, and their number."""

_SMALL_IMAGE_SIZE = 112
"""The default backbone's input for tiny images. A larger one would cost more and show nothing new."""


class Backbone:
    def __init__(self, options: Options, data: Dataset, decoders: DecodePool, progress: Progress) -> None:
        device, base = hardware.default_device(), None
        if "weights" not in options:
            base = "transfer_gpu" if device.type == "cuda" else "transfer"
            options = ({"image-size": _SMALL_IMAGE_SIZE} if is_small(data.shape) else {}) | options
        options = options | {"validation": False, "freeze-backbone": True}
        if has_one_class := data.task == "single-label" and len(data.class_names) < 2:
            data = replace(data, class_names=(*data.class_names, "no other class"))
        self.lineage = provenance.starting_lineage(Recipe.from_options(options), data)
        job = make_job(options, lambda: hardware.fastest_precision(device), base, data)
        self.network = network = loading.build(job)
        network.program.place(hardware.device_for(job.plan.precision), hardware.dtypes(job.plan.precision).weights)
        if network.linear_head() is None:
            raise UnsupportedError(
                f"weights={job.recipe.weights} cannot be used for an audit, since it is an ONNX file or does not end "
                "in a linear layer; leave it out, or name a pretrained model or another run"
            )
        network.card = (cards := resize_modes.candidates(job, network))[0]
        if not has_one_class and (job.folds != NO_FOLD).any():  # The run would choose its resize mode in this way.
            listener = cast(ProgressListener, SimpleNamespace(on_features=progress))
            Phases(job, network, cards, decoders, listener, lambda _: None, bool).fit_first_model(save=False)
        self.seed = job.recipe.seed
        self._extractor, self._progress = FeatureExtractor(job, network, decoders), progress

    def features(self, images: ImageSet, done: int, total: int) -> Tensor:
        """`done` and `total` count the images of the whole audit, for the progress bar."""

        def progress(computed: int, missing: int) -> None:
            self._progress("features", done + len(images) - missing + computed, total)

        return self._extractor.features(self.network.card.preprocessing, images, progress)
