import os
import sys
from contextlib import contextmanager
from unittest import mock

import torch.distributed as dist

from treadle.engine.distributed import Group


@contextmanager
def one_process_group():
    """Yield a real gloo group of this process alone, on the loopback interface."""
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo" if sys.platform == "linux" else "lo0"):
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield Group(dist.group.WORLD)
    finally:
        dist.destroy_process_group()
