"""Moves micro-batches to the device (the infeed), and named tensors back to the host (the outfeed)."""

from treadle.engine.data.infeed import Infeed, SyntheticData, Transfer, length_of
from treadle.engine.data.outfeed import Mode, Outfeed, check_modes, join, stack
from treadle.engine.data.samples import BatchAxis, count_samples
from treadle.engine.data.sharding import ShardFilter, Unlabelled, own_share
