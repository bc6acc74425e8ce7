"""Graphcore's names for `treadle.keras.OutfeedQueue`."""

from enum import Enum
from typing import Any

from treadle.ipu.options import check_hints, parse_enum
from treadle.ipu.replication import require_one_replica
from treadle.keras.outfeed import OutfeedQueue

__all__ = ["IPUOutfeedMode", "IPUOutfeedQueue"]


class IPUOutfeedMode(Enum):
    ALL = "all"
    LAST = "get_last"


class IPUOutfeedQueue(OutfeedQueue):
    def __init__(
        self,
        outfeed_mode: IPUOutfeedMode | str | None = None,
        device_ordinal: int = 0,
        buffer_depth: int | None = None,
        **hints: Any,
    ) -> None:
        check_hints("IPUOutfeedQueue", hints)
        mode = parse_enum(IPUOutfeedMode, outfeed_mode or IPUOutfeedMode.ALL, "outfeed_mode")
        super().__init__(last=mode is IPUOutfeedMode.LAST)

    def enqueue(self, tensors: Any) -> None:
        require_one_replica("an outfeed queue cannot get a value from each")
        super().enqueue(tensors)

    def dequeue(self, wait_for_completion: bool = False) -> Any:
        """`wait_for_completion` is ignored: an update's tensors are in the queue as soon as the update ends."""
        return super().dequeue()
