"""How many batches a run takes, and which tensors it returns."""

from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any, NamedTuple

from popart.enums import AnchorReturnTypeId, ExchangeStrategy, TileSet
from popart.errors import popart_exception
from treadle.engine.data import Mode


class BatchCounts(NamedTuple):
    """The leading axes of an input or anchor array, which holds one tensor for each micro-batch."""

    batches: int = 1
    accumulation: int = 1
    replicas: int = 1

    @property
    def total(self) -> int:
        return self.batches * self.accumulation * self.replicas

    def visible_axes(self) -> dict[str, int]:
        """Return the counts above 1, by their PopART names. An anchor's shape has an axis for only these counts."""
        names = "batchesPerStep", "accumulationFactor", "replicatedGraphCount"
        return {name: count for name, count in zip(names, self, strict=True) if count > 1}


class AnchorReturnType:
    """Which of an anchor's values a run returns: All, Final, Sum or EveryN. The last two arguments have no effect."""

    def __init__(
        self,
        artString: str = "All",
        returnPeriod: Any = None,
        tileSet: Any = TileSet.Compute,
        exchangeStrategy: Any = ExchangeStrategy.JustInTime,
    ) -> None:
        kinds = {kind.name.lower(): kind for kind in AnchorReturnTypeId}
        if str(artString).lower() not in kinds:
            raise popart_exception(f"{artString!r} is no anchor return type; use All, Final, Sum or EveryN")
        self._id = kinds[artString.lower()]
        self._period = None if isinstance(returnPeriod, TileSet) else returnPeriod
        if self._id != AnchorReturnTypeId.EveryN and self._period is not None:
            raise popart_exception(f"only EveryN takes a return period, not {self._id.name}")
        if self._id == AnchorReturnTypeId.EveryN and not (isinstance(self._period, Integral) and int(self._period) > 0):
            raise popart_exception(f"EveryN needs a return period above 0, not {self._period}")

    def id(self) -> Any:
        return self._id

    def rp(self) -> int:
        if self._period is None:
            raise popart_exception(f"only EveryN has a return period, not {self._id.name}")
        return int(self._period)

    @property
    def mode(self) -> Mode:
        return {"All": "all", "Final": "last", "Sum": "sum"}.get(self._id.name) or self.rp()


class DataFlow:
    _batches: int
    _anchors: dict[str, AnchorReturnType]

    def __init__(
        self,
        batchesPerStep: int,
        anchorTensors: Mapping[str, AnchorReturnType] | Iterable[str] = (),
        anchorReturnType: AnchorReturnType | None = None,
        *,
        anchorIds: Iterable[str] = (),
    ) -> None:
        if not isinstance(batchesPerStep, Integral) or int(batchesPerStep) < 1:
            raise popart_exception(f"batchesPerStep must be a whole number above 0, not {batchesPerStep!r}")
        self._batches = int(batchesPerStep)
        if isinstance(anchorTensors, Mapping):
            self._anchors = dict(anchorTensors)
        else:
            names = [anchorTensors] if isinstance(anchorTensors, str) else [*anchorTensors, *anchorIds]
            self._anchors = dict.fromkeys(names, anchorReturnType or AnchorReturnType())
        for name, kind in self._anchors.items():
            if not isinstance(name, str) or not isinstance(kind, AnchorReturnType):
                raise TypeError(f"an anchor is a tensor id with an AnchorReturnType, not {name!r} with {kind!r}")
            if isinstance(kind.mode, int) and self._batches % kind.mode:
                raise popart_exception(
                    f"the return period {kind.mode} of {name!r} must divide batchesPerStep, which is {self._batches}"
                )

    def anchors(self) -> list[str]:
        return list(self._anchors)

    def art(self, tensorId: str) -> AnchorReturnType:
        if tensorId not in self._anchors:
            raise popart_exception(f"{tensorId!r} is not an anchor")
        return self._anchors[tensorId]

    def batchesPerStep(self) -> int:
        return self._batches

    def isAnchored(self, tensorId: str) -> bool:
        return tensorId in self._anchors

    def nAnchors(self) -> int:
        return len(self._anchors)
