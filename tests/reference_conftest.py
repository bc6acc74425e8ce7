"""The conftest.py for `make reference`. It marks as xfail one of Graphcore's assertions that depends on rounding.

Graphcore's batch-norm test asserts that two sums differ, but both are 45 times the same `beta`. The test is really
about their terms, so if the sums are equal while the terms differ, the failure is expected. Other failures stand.
"""

import numpy as np
import pytest

NAMES = "pred_with_dist_batch_norm", "pred_without_dist_batch_norm"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(call):
    report = yield
    if call.excinfo and call.excinfo.errisinstance(AssertionError):
        for variables in (entry.locals for entry in call.excinfo.traceback if entry.locals.keys() >= set(NAMES)):
            grouped, alone = (variables[name].numpy().ravel() for name in NAMES)
            if grouped.sum() == alone.sum() and np.abs(grouped - alone).max() > 0.1:
                report.outcome = "skipped"
                report.wasxfail = f"both sums round to {alone.sum()!s}; their terms are {grouped} and {alone}"
    return report
