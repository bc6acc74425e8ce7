"""`Plan.shard`: splitting the gradients, the optimizer's state and the weights over the copies of the model."""

from treadle.engine.sharding import storage
from treadle.engine.sharding.sharder import Sharder, restore_released
from treadle.engine.sharding.storage import check_shared
