"""Any model of awkward parts, under any plan, equals the plain loop or is refused before a weight changes."""

from unittest.mock import patch

import pytest
from hypothesis import given, note, settings
from hypothesis import strategies as st

import treadle
from tests.awkward import Case
from tests.oracle import assert_match


def check(seed, **plan):
    case, expected = Case(seed, **plan), Case(seed, **plan)
    note(case)
    try:
        loss = case.train(case.trainer())
    except treadle.UnsupportedError:
        assert case.plan.recompute, "only recomputation may be refused in one process"
        assert_match(case.model, expected.model, 0)
        return
    assert loss == pytest.approx(expected.train_plainly(), abs=1e-9)
    assert_match(case.model, expected.model)


@settings(max_examples=60)
@given(st.integers(0, 2**20))
def test_uncompiled(seed):
    check(seed, compile="off")


@settings(max_examples=10)
@given(st.integers(0, 2**20))
def test_traced(seed):
    with patch("treadle.engine.loop.can_compile_for", return_value=False):
        check(seed, compile="on")


@pytest.mark.long
@settings(max_examples=8)
@given(st.integers(0, 2**20))
def test_compiled(seed):
    check(seed, compile="on")
