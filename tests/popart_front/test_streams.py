"""Inputs reach the device once and in order, from arrays, callbacks or synthetic data."""

import itertools
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import popart
from tests.popart_front.sessions import run, session_for, weights_of

TIMEOUT = 5


def classifier(settings=()):
    builder = popart.Builder()
    x, label = builder.addInputTensor("FLOAT", [2, 3], "x"), builder.addInputTensor("INT32", [2], *settings, "label")
    w = builder.addInitializedInputTensor(np.eye(3, dtype=np.float32) / 100, "w")
    return builder, builder.aiGraphcore.nllloss([builder.aiOnnx.softmax([builder.aiOnnx.matmul([x, w])]), label])


def echo(training=True, settings=(), **others):
    builder, loss = classifier(settings)
    return session_for(builder, ["x", "label"], loss if training else None, popart.ConstSGD(1e-4), **others)


def numbered(count, first=0):
    numbers = np.arange(first, first + count)
    return {"x": numbers.repeat(6).astype(np.float32), "label": numbers.repeat(2).astype(np.int32)}


class Stream:
    """Feeds numbered micro-batches through one buffer per input, which it overwrites once the session has read it."""

    def __init__(self, ready=lambda name, prefetch: True):
        self.ready, self.sent, self.received = ready, {"x": 0, "label": 0}, {"x": [], "label": []}
        self._inputs, self._outputs = numbered(1), numbered(1)
        self.io = popart.PyStepIOCallback(self._input, self._taken, self._outputs.get, self._filled)

    def _input(self, name, prefetch):
        self._inputs[name][:] = self.sent[name]
        return self._inputs[name] if self.ready(name, prefetch) else None

    def _taken(self, name):
        self._inputs[name][:] = -1
        self.sent[name] += 1

    def _filled(self, name):
        self.received[name].append(int(self._outputs[name][0]))


@given(st.tuples(*[st.integers(1, 3)] * 3), st.booleans(), st.booleans(), st.lists(st.booleans(), min_size=1))
def test_callbacks_that_are_sometimes_not_ready_lose_nothing(counts, training, prefetching, pattern):
    batches, accumulation, replicas = counts[0], counts[1] if training else 1, counts[2]
    layout = {"batches": batches, "accumulation": accumulation, "replicas": replicas}
    session, answers = echo(training, **layout, enablePrefetchDatastreams=prefetching), itertools.cycle(pattern)
    stream = Stream(lambda name, prefetch: not prefetch or next(answers))
    for runs in 1, 2, 3:
        session.run(stream.io)
        total = runs * batches * accumulation * replicas
        assert stream.sent == {"x": total, "label": total}
        assert stream.received == {"x": list(range(total)), "label": list(range(total))}


@pytest.mark.parametrize(("batches", "replicas"), [(1, 1), (5, 1), (1, 2), (5, 4)])
def test_arrays_are_read_afresh_in_each_run_and_labels_may_exceed_the_classes(batches, replicas):
    session, count = echo(batches=batches, replicas=replicas), batches * replicas
    inputs, anchors = numbered(count), session.initAnchorArrays()
    stepio = popart.PyStepIO(inputs, anchors)
    for _ in range(3):
        session.run(stepio)
        for name, array in inputs.items():
            np.testing.assert_array_equal(anchors[name].ravel(), array)
            array += count
    assert np.isfinite(weights_of(session, "w")).all()


def test_prefetching_reads_ahead_on_another_thread():
    ahead, threads = threading.Event(), set()

    def ready(name, prefetch):
        if prefetch:
            threads.add(threading.current_thread())
        if stream.sent["x"] >= 2:
            ahead.set()
        return True

    stream = Stream(ready)
    waits = []
    stream.io.output_complete_callback = lambda _: waits.append(ahead.wait(TIMEOUT))
    echo(batches=4).run(stream.io)
    assert waits[0]
    assert threads
    assert threading.current_thread() not in threads


def test_nothing_is_prefetched_if_that_is_off():
    asked = set()
    stream = Stream(lambda name, prefetch: asked.add((prefetch, threading.current_thread())) or True)
    echo(batches=4, enablePrefetchDatastreams=False).run(stream.io)
    assert asked == {(False, threading.current_thread())}


@pytest.mark.parametrize("blocking", [False, True])
@pytest.mark.parametrize(("training", "accumulation"), [(False, 1), (True, 1), (True, 3)])
def test_an_input_may_wait_for_the_output_before_it(training, accumulation, blocking):
    arrived = threading.Condition()

    def ready(name, prefetch):
        with arrived:
            patience = TIMEOUT if blocking or not prefetch else 0
            return arrived.wait_for(lambda: len(stream.received[name]) == stream.sent[name], patience)

    def filled(name):
        with arrived:
            note(name)
            arrived.notify_all()

    stream = Stream(ready)
    note, stream.io.output_complete_callback = stream.io.output_complete_callback, filled
    echo(training, batches=3, accumulation=accumulation).run(stream.io)
    assert stream.received["x"] == list(range(3 * accumulation))


@pytest.mark.parametrize("which", ["input", "input_complete", "output", "output_complete"])
def test_an_error_in_a_callback_reaches_the_caller_and_leaves_no_thread(which):
    session, stream, calls, before = echo(batches=8), Stream(), itertools.count(), set(threading.enumerate())
    working = getattr(stream.io, f"{which}_callback")

    def failing(*arguments):
        if next(calls) == 5:
            raise KeyError("no more")
        return working(*arguments)

    setattr(stream.io, f"{which}_callback", failing)
    with pytest.raises(KeyError, match="no more"):
        session.run(stream.io)
    assert set(threading.enumerate()) == before
    session.run((fresh := Stream()).io)
    assert fresh.received["x"] == list(range(8))


@pytest.mark.parametrize(
    ("which", "answer", "message"),
    [
        ("input", None, "None for the input 'x'"),
        ("input", np.zeros(5, np.float32), "input 'x' needs 6 elements"),
        ("input", np.zeros(6), "input 'x' needs an array of float32"),
        ("output", None, "anchor 'x' needs a NumPy array"),
        ("output", np.zeros(12, np.float32)[::2], "anchor 'x' needs .* C-contiguous"),
    ],
)
def test_what_a_callback_returns_is_checked(which, answer, message):
    stream = Stream()
    setattr(stream.io, f"{which}_callback", lambda *_: answer)
    with pytest.raises(popart.popart_exception, match=message):
        echo(batches=2).run(stream.io)


def test_a_broadcast_input_is_read_once_for_all_replicas():
    session = echo(settings=[popart.InputSettings(popart.ReplicatedStreamMode.Broadcast)], batches=2, replicas=3)
    anchors = run(session, {"x": numbered(6)["x"], "label": numbered(2)["label"]})
    session.run((stream := Stream()).io)
    assert anchors["label"][..., 0].ravel().tolist() == stream.received["label"] == [0, 0, 0, 1, 1, 1]
    assert stream.sent == {"x": 6, "label": 2}
    with pytest.raises(popart.popart_exception, match="'label' needs 4 elements"):
        run(session, numbered(6))


@pytest.mark.parametrize(
    ("side", "name", "array", "message"),
    [
        (0, "x", np.zeros(6, np.float32), r"'x' needs 24 elements \(batchesPerStep 2 x replicatedGraphCount 2 x"),
        (0, "x", np.zeros(24), "'x' needs an array of float32, but got float64"),
        (0, "label", np.full(8, 2**40), "'label' is INT32"),
        (0, "label", None, r"'label' has no array; it is INT32 \[2\]"),
        (0, "labels", np.zeros(8, np.int32), "'labels' is not an input.*mean label"),
        (0, "MatMul:0", np.zeros(24, np.float32), "'MatMul:0' is not an input"),
        (0, "x", np.zeros((4, 6), np.float32).T, "'x' to be C-contiguous"),
        (1, "x", np.zeros(25, np.float32), "anchor 'x' needs 24 elements"),
        (1, "label", np.zeros(8, np.int64), "anchor 'label' needs an array of int32"),
        (1, "x", None, "anchor 'x' has no array"),
        (1, "w", np.zeros(9, np.float32), "'w' is not an anchor"),
    ],
)
def test_buffers_are_checked_in_every_run_before_a_weight_changes(side, name, array, message):
    session = echo(batches=2, replicas=2)
    buffers = [numbered(4), run(session, numbered(4))]
    before = weights_of(session, "w")
    buffers[side] = {key: value for key, value in (buffers[side] | {name: array}).items() if value is not None}
    for _ in range(2):
        with pytest.raises(popart.popart_exception, match=message):
            session.run(popart.PyStepIO(*buffers))
    np.testing.assert_array_equal(weights_of(session, "w"), before)


def test_int64_may_be_fed_to_int32_and_an_initializer_only_its_own_values():
    inputs = {"x": numbered(1)["x"], "label": np.array([1, 2]), "w": np.eye(3, dtype=np.float32) / 100}
    session = echo()
    assert run(session, inputs)["label"].tolist() == run(session, inputs)["label"].tolist() == [1, 2]
    with pytest.raises(popart.popart_exception, match=r"'w' is an initializer.*writeWeights"):
        run(session, inputs | {"w": np.zeros(9, np.float32)})


def test_without_runtime_asserts_a_short_input_is_read_cyclically():
    session = echo(batches=5)
    stepio = popart.PyStepIO(numbered(2), anchors := session.initAnchorArrays())
    stepio.enableRuntimeAsserts(False)
    session.run(stepio)
    assert anchors["label"][:, 0].tolist() == [0, 1, 0, 1, 0]


@pytest.mark.parametrize("mode", ["Zeros", "RandomNormal", "RandomUniform"])
@pytest.mark.parametrize("replicas", [1, 2])
def test_synthetic_data_stops_all_transfers(mode, replicas):
    session = echo(batches=3, replicas=replicas, syntheticDataMode=popart.SyntheticDataMode[mode])
    anchors = numbered(3 * replicas, first=50)
    session.run(popart.PyStepIO(numbered(3 * replicas), anchors))
    session.run(popart.PyStepIO({}, {}))
    session.run((stream := Stream()).io)
    np.testing.assert_equal(anchors, numbered(3 * replicas, first=50))
    assert (stream.sent["x"], stream.received["x"]) == (0, [])
    np.testing.assert_array_equal(weights_of(session, "w")[0], np.eye(3, dtype=np.float32) / 100)


def test_without_runtime_asserts_a_run_resumes_where_the_last_stopped_reading():
    builder = popart.Builder()
    x = builder.addInputTensor("INT32", [])
    session = session_for(builder, [x], batches=2)
    anchors, seen = session.initAnchorArrays(), []
    stepio = popart.PyStepIO({x: np.arange(3, dtype=np.int32)}, anchors)
    stepio.enableRuntimeAsserts(False)
    for _ in range(2):
        session.run(stepio)
        seen += anchors[x].tolist()
    assert seen == [0, 1, 2, 0]
