import pytest

from treadle import ipu


@pytest.fixture
def configure():
    def apply(ipus=1, norm_group=1, **fields):
        config = ipu.config.IPUConfig()
        config.auto_select_ipus = ipus
        config.device_connection.enable_remote_buffers = True
        config.norms.experimental.distributed_batch_norm_replica_group_size = norm_group
        for name, value in fields.items():
            setattr(config.floating_point_behaviour if name != "allow_recompute" else config, name, value)
        config.configure_ipu_system()

    yield apply
    ipu.config.IPUConfig().configure_ipu_system()


@pytest.fixture
def scope():
    with ipu.ipu_strategy.IPUStrategy().scope() as strategy:
        yield strategy
