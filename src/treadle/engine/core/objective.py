"""`Objective`: the loss and the metrics of a pass."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from treadle.engine.core.frame import Frame, Sink
from treadle.engine.core.program import Guarded
from treadle.engine.core.tensors import MicroBatch, Tensors, upload
from treadle.engine.core.trees import expand
from treadle.engine.plan import SUMMED_LOSS
from treadle.errors import InputError

Score = Callable[[Any, Any], Any]
"""A loss or metric: takes (output, target), and returns the mean over the samples or a value for each."""
RESERVED_NAMES = {"loss", "output", "samples"}


class Objective(ABC):
    names: Collection[str]
    """The names of the scalars that `score` always returns. One of them is "loss"."""
    whole_batch_means = True
    """Whether a loss that has its own count divides by that of the whole update. See `means/intercept.py`."""
    only_counting = False
    """True during passes that are run only for their losses' counts. `score` must then update no metric."""
    pooled_scores: Any = None
    """A `PooledScores`, while inference is to give its `BatchScores` in place of the scores."""
    has_observer = False
    """Whether user code gets each update's outputs."""

    @abstractmethod
    def score(self, batch: MicroBatch, output: Any, frame: Frame) -> Tensors:
        """Return the loss and the metrics of one replica's output. The loss includes `frame.penalties`."""

    @abstractmethod
    def guarded(self) -> list[Guarded]:
        """Return the objects whose Python values `score` reads."""

    def functions(self) -> list[Score] | None:
        """Return the functions that `score` calls, for Dynamo to guard, if they are all the user code that it runs."""
        return None


class FunctionObjective(Objective):
    """Scores with the user's functions. If "loss" is None, the model's output holds the loss.

    `observer` gets each replica's (output, target) after the update, for metrics that keep state.
    """

    def __init__(
        self,
        scores: Mapping[str, Score | None],
        dtype: torch.dtype,
        *,
        whole_batch_means: bool = False,
        observer: Sink | None = None,
    ) -> None:
        self.whole_batch_means = whole_batch_means
        self.names = list(scores)
        self._scores = dict(scores)
        self._dtype = dtype
        self._observer = observer
        self.has_observer = observer is not None

    def score(self, batch: MicroBatch, output: Any, frame: Frame) -> Tensors:
        if self._observer:
            frame.send(self._observer, expand((output, batch.target)))
        values: dict[str, Any] = {}
        for name, score in self._scores.items():
            value = _own_loss(output) if score is None else score(output, batch.target)
            parts = _loss_parts(value) if name == "loss" else {name: value}
            if name == "loss" and (taken := parts.keys() & {*self._scores, *RESERVED_NAMES} - {"loss"}):
                raise InputError(f"the loss returns a value named {min(taken)!r}, which is taken; rename it")
            values |= parts
        if (
            frame.training
            and frame.means
            and isinstance(values["loss"], Tensor)
            and frame.means.is_summed_loss(values["loss"])
        ):
            raise InputError(SUMMED_LOSS)
        means = {name: self._mean(name, value, frame) for name, value in values.items()}
        return means | {"loss": sum(frame.penalties, means["loss"])}

    def guarded(self) -> list[Guarded]:
        return [Guarded("", self._scores)]

    def functions(self) -> list[Score]:
        return [score for score in self._scores.values() if score is not None]

    def _mean(self, name: str, value: Any, frame: Frame) -> Tensor:
        if isinstance(value, Tensor):
            return value.to(self._dtype).mean()
        if name == "loss" and frame.training:
            raise InputError(f"the loss is a {type(value).__name__}, which has no gradient; return a tensor")
        try:
            return upload(torch.as_tensor(value, dtype=self._dtype), frame.rng.key.device).mean()
        except (TypeError, ValueError) as error:
            raise InputError(f"{name} must be a number or a tensor, but is a {type(value).__name__}") from error


def _own_loss(output: Any) -> Any:
    """Find the loss in the output of a model that computes its own, as Hugging Face's and torchvision's do."""
    if isinstance(output, Mapping):
        loss: Any = {name: value for name, value in output.items() if isinstance(value, Tensor) and not value.ndim}
        loss |= {"loss": output["loss"]} if output.get("loss") is not None else {}
        loss = loss or None
    else:
        loss = getattr(output, "loss", None)
        parts = output if isinstance(output, (tuple, list)) else [output]
        if loss is None and len(scalars := [x for x in parts if isinstance(x, Tensor) and not x.ndim]) == 1:
            loss = scalars[0]
    if loss is None:
        raise InputError("loss_fn is None, but the model's output has no loss; give the model its labels, or a loss_fn")
    return loss


def _loss_parts(value: Any) -> dict[str, Any]:
    """Return a loss as a dict with "loss". A dict without that key is summed, if its names show that it can be."""
    if not isinstance(value, Mapping):
        return {"loss": value}
    if "loss" in value:
        return dict(value)
    if value and all("loss" in str(name) and "total" not in str(name) for name in value):
        return {"loss": sum(value.values()), **value}
    raise InputError(f"the loss returns a dict of {list(value)}; put the value to minimise under the key 'loss'")
