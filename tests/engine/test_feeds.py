import itertools
import threading

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from treadle import Plan, SyntheticData, Trainer
from treadle.engine.data.infeed import Transfer


def echo(callback=None, **plan):
    """A trainer whose output is its input, and whose loss is that input's mean."""
    model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False))
    for layer, gain in zip(model, (2, 0.5), strict=True):
        nn.init.constant_(layer.weight, gain)
    optimizer = torch.optim.SGD(model.parameters(), 0)
    return Trainer(model, lambda output, _: output, optimizer, Plan(2, **plan), callback=callback)


def numbered(numbers):
    for number in numbers:
        yield np.full((2, 1), float(number)), None


@given(
    count=st.integers(1, 25),
    groups=st.integers(1, 2),
    group=st.integers(1, 2),
    accumulation=st.integers(1, 3),
    execution=st.integers(1, 3),
    prefetch=st.integers(0, 3),
    mode=st.sampled_from(["all", "last", "sum", 1, 2, 5]),
)
def test_each_mode_returns_its_micro_steps_in_order(count, groups, group, accumulation, execution, prefetch, mode):
    replicas = groups * group
    trainer = echo(
        replicas=replicas,
        norm_group=group,
        accumulation=accumulation,
        updates_per_execution=execution,
        prefetch=prefetch,
    )
    out = trainer.run(numbered(range(count)), outfeed={"loss": mode, "output": mode, "0": mode})

    table = np.append(np.arange(count), [np.nan] * (-count % replicas)).reshape(-1, replicas)
    by_name = {"all": table, "last": table[-1], "sum": np.nansum(table, 0)}
    expected = by_name[mode] if mode in by_name else table[mode - 1 :: mode]
    per_sample = np.repeat(expected[..., None, None], 2, -2)
    np.testing.assert_array_equal(out["loss"].double(), expected, strict=True)
    np.testing.assert_array_equal(out["output"].double(), per_sample, strict=True)
    np.testing.assert_array_equal(out["0"].double(), 2 * per_sample, strict=True)


def test_missing_samples_read_nan():
    out = echo(updates_per_execution=1).run([(np.ones((2, 1)), None), (np.ones((1, 1)), None)], outfeed=["output"])
    np.testing.assert_array_equal(out["output"].flatten(), [1, 1, 1, np.nan])


def test_an_unknown_name_or_mode_is_refused():
    with pytest.raises(ValueError, match="no tensor named 'outptu'; did you mean output"):
        echo().run([], outfeed=["outptu"])
    with pytest.raises(ValueError, match="mode 0 of 'loss'"):
        echo().run([], outfeed={"loss": 0})


def test_the_callback_sees_each_execution():
    seen = []
    trainer = echo(seen.append, accumulation=2, updates_per_execution=2)
    trainer.run(numbered(range(9)))
    assert [(e.updates, e.samples, e.outfeed["loss"].flatten().tolist()) for e in seen] == [
        (2, 8, [0, 1, 2, 3]),
        (4, 8, [4, 5, 6, 7]),
        (5, 2, [8]),
    ]


def test_the_infeed_prefetches_in_the_background_up_to_its_depth():
    read, ahead = [], threading.Event()

    def source():
        for number in itertools.count():
            read.append(number)
            if number == 3:
                ahead.set()
            yield from numbered([number])

    executions = echo(prefetch=3, updates_per_execution=1).executions(source())
    next(executions)
    assert ahead.wait(timeout=30)
    executions.close()
    assert read == [0, 1, 2, 3]
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("treadle")]


@given(stops=st.lists(st.integers(1, 3), max_size=4), prefetch=st.integers(0, 4))
def test_an_iterator_resumes_without_losing_a_batch_after_an_early_stop(stops, prefetch):
    trainer, stream, losses = echo(prefetch=prefetch, updates_per_execution=1), numbered(range(15)), []
    for stop in stops:
        executions = trainer.executions(stream)
        losses += [execution.outfeed["loss"].item() for execution in itertools.islice(executions, stop)]
        executions.close()
        trainer.evaluate(numbered([99]))
    assert losses + trainer.run(stream)["loss"].flatten().tolist() == list(range(15))


@pytest.mark.parametrize("buffer", [np.zeros((2, 1), np.float32), torch.zeros(2, 1)])
def test_a_data_source_may_reuse_one_buffer(buffer):
    def refilling():
        for number in range(12):
            buffer[:] = number
            yield buffer, None

    assert echo(prefetch=4).run(refilling())["loss"].flatten().tolist() == list(range(12))


@pytest.mark.parametrize(("on", "transfers"), [("host", 6), ("device", 1)])
def test_synthetic_data_is_transferred_each_time_on_the_host_and_once_on_the_device(on, transfers, monkeypatch):
    calls, transfer = [], Transfer.__call__
    monkeypatch.setattr(Transfer, "__call__", lambda self, batch: calls.append(batch) or transfer(self, batch))
    out = echo(replicas=2).run(SyntheticData(next(numbered([7])), 6, on))
    assert out["loss"].tolist() == [[7, 7]] * 3
    assert len(calls) == transfers
