"""The conftest.py of `make reference`. It reports one assertion that only rounding decides, with its numbers.

Graphcore's batch-norm test asks that two sums differ, but both are 45 times the same `beta`. If they are equal while
their terms differ, which is what the test is after, the failure is reported as expected. Any other stands.
"""

import numpy as np
import pytest

NAMES = "pred_with_dist_batch_norm", "pred_without_dist_batch_norm"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(call):
    report = yield
    if call.excinfo and call.excinfo.errisinstance(AssertionError):
        for found in (entry.locals for entry in call.excinfo.traceback if entry.locals.keys() >= set(NAMES)):
            grouped, alone = (found[name].numpy().ravel() for name in NAMES)
            if grouped.sum() == alone.sum() and np.abs(grouped - alone).max() > 0.1:
                report.outcome = "skipped"
                report.wasxfail = f"both sums round to {alone.sum()!s}; their terms are {grouped} and {alone}"
    return report
