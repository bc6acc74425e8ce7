"""`distributed` uses nothing private from torch. These test the little-documented public API that it uses instead."""

import torch
import torch.distributed as dist

from tests.scale.gloo import one_process_group
from treadle.engine.distributed import collectives


def test_prefix_store_separates_keys_by_prefix():
    store = dist.HashStore()
    dist.PrefixStore("first", store).set("key", "value")
    assert [dist.PrefixStore(prefix, store).check(["key"]) for prefix in ("first", "second")] == [True, False]


def test_get_group_store_returns_the_store_that_write_on_rank_zero_signals_through(monkeypatch):
    with one_process_group() as group:
        group.size = 2  # A group of one would not use the store.
        monkeypatch.setattr(collectives, "world_group", lambda: group)
        monkeypatch.setattr(collectives, "_WRITES", type(collectives._WRITES)())
        collectives.write_on_rank_zero(lambda: None)
        assert dist.group.WORLD.get_group_store().check(["treadle/written/0/1"])


def test_broadcast_overwrites_weights_without_foreach_copy(monkeypatch):
    monkeypatch.delattr(torch, "_foreach_copy_")
    weight = torch.ones(3, requires_grad=True)
    with one_process_group() as group:
        group.rank, group.size = 1, 2  # As a receiver it contributes zeros, and so gets zeros.
        group.broadcast([weight])
    assert weight.tolist() == [0, 0, 0]
