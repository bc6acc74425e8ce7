"""The private part of torch that `keras/outfeed.py` relies on."""

import sys

import pytest
import torch

from treadle.keras import OutfeedQueue


def test_fake_tensor_is_recognized_so_that_a_trace_cannot_enqueue_placeholders():
    from torch._subclasses.fake_tensor import FakeTensorMode

    queue = OutfeedQueue()
    with FakeTensorMode(), pytest.raises(RuntimeError, match="being traced enqueues"):
        queue.enqueue(torch.ones(2))
    assert not queue.enqueued


def test_the_queue_works_on_a_torch_without_fake_tensor(monkeypatch):
    monkeypatch.delitem(sys.modules, "torch._subclasses.fake_tensor", raising=False)
    queue = OutfeedQueue()
    queue.enqueue(torch.ones(2))
    assert queue.dequeue().tolist() == [[1, 1]]
