import itertools

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

Dataset = tf.data.Dataset
ON_LISTS = {
    "take": lambda items, n: items[:n],
    "skip": lambda items, n: items[n:],
    "repeat": lambda items, n: items * n,
    "shard": lambda items, n: items[n :: n + 1],
    "batch": lambda items, n: [sum(items[start : start + n + 1]) for start in range(0, len(items), n + 1)],
    "whole": lambda items, n: [sum(items[end - n - 1 : end]) for end in range(n + 1, len(items) + 1, n + 1)],
    "zip": lambda items, n: [item + index for index, item in enumerate(items[:n])],
    "cache": lambda items, n: items,
}
ON_DATASETS = {
    "shard": lambda data, n: data.shard(n + 1, n),
    "batch": lambda data, n: data.batch(n + 1).map(tf.reduce_sum),
    "whole": lambda data, n: data.batch(n + 1, drop_remainder=True).map(tf.reduce_sum),
    "zip": lambda data, n: Dataset.zip((data, Dataset.range(n))).map(tf.add),
    "cache": lambda data, n: data.cache(),
}


def numbers(data):
    return [int(item) for item in data]


@given(st.integers(0, 12), st.lists(st.tuples(st.sampled_from(list(ON_LISTS)), st.integers(0, 4)), max_size=4))
def test_dataset_transformations_match_list_operations_on_every_iteration(size, steps):
    data, items = Dataset.range(size), list(range(size))
    for name, n in steps:
        data = ON_DATASETS[name](data, n) if name in ON_DATASETS else getattr(data, name)(n)
        items = ON_LISTS[name](items, n)
    assert numbers(data.take(1)) == items[:1]
    assert (numbers(data), numbers(data), len(data)) == (items, items, len(items))


@given(st.integers(0, 30), st.integers(1, 40), st.integers(0, 9))
def test_a_shuffle_yields_each_element_once_and_none_before_its_buffer_holds_it(size, buffer, seed):
    order = numbers(Dataset.range(size).shuffle(buffer, seed))
    assert sorted(order) == list(range(size))
    assert all(item < index + buffer for index, item in enumerate(order))


def test_a_full_shuffle_is_uniform_and_reshuffles_on_each_iteration():
    data = Dataset.range(3).shuffle(3, seed=0)
    orders = [tuple(numbers(data)) for _ in range(600)]
    assert all(70 < orders.count(order) < 130 for order in itertools.permutations(range(3)))
    fixed = Dataset.range(20).shuffle(20, reshuffle_each_iteration=False)
    assert numbers(fixed) == numbers(fixed) != list(range(20))


def test_a_cache_reads_its_source_once():
    calls = []
    assert numbers(Dataset.range(2).map(lambda n: calls.append(n) or n).cache().repeat(3)) == [0, 1] * 3
    assert len(calls) == 2


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: len(Dataset.range(1).repeat()), TypeError, "infinite"),
        (lambda: len(Dataset.range(1).filter(bool)), TypeError, "unknown"),
        (lambda: Dataset.from_tensor_slices((np.ones(2), np.ones(3))), ValueError, r"\(2,\), \(3,\)"),
        (lambda: Dataset.from_tensor_slices(["a.png"]), ValueError, "string"),
        (lambda: Dataset.range(1).batch(0), ValueError, "batch_size=0"),
        (lambda: list(Dataset.range(2).map(tf.range).batch(2)), ValueError, "one shape"),
        (lambda: list(Dataset.from_generator(lambda: [[1]], tf.int32, [2])), ValueError, r"\(1,\).*\(2,\)"),
        (lambda: Dataset.from_generator(iter([1]), tf.int32), TypeError, "a function"),
    ],
)
def test_misuse_names_its_cause(make, error, message):
    with pytest.raises(error, match=message):
        make()
