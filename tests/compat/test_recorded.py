"""Compares `treadle run` with results recorded from TensorFlow 2.6 for the same code."""

import functools
import json
from pathlib import Path

import pytest

FOLDER = Path(__file__).parent / "recorded"
RECORDED = json.loads((FOLDER / "results.json").read_text(encoding="utf-8"))


PROGRAMS = [case for case in RECORDED if case.isidentifier()]


@pytest.fixture(scope="module")
def record(treadle_run, tmp_path_factory):
    @functools.cache
    def run(*options):
        path = tmp_path_factory.mktemp("recorded") / "results.json"
        treadle_run(FOLDER, path, *options)
        return json.loads(path.read_text(encoding="utf-8"))

    return run


def approximate(value, tolerance=2e-5):
    if isinstance(value, dict):
        return {key: approximate(item) for key, item in value.items()}
    if isinstance(value, list):
        half = value and str(value[0]).startswith("float16")
        return [approximate(item, 1e-3 if half else tolerance) for item in value]
    return pytest.approx(value, rel=tolerance, abs=tolerance / 10, nan_ok=True) if isinstance(value, float) else value


@pytest.mark.parametrize("case", RECORDED)
def test_values_dtypes_and_gradients_match_tensorflow(record, case):
    assert record()[case] == approximate(RECORDED[case])


@pytest.mark.parametrize("case", PROGRAMS)
def test_programs_match_tensorflow_inside_an_ipu_strategy_scope(record, case):
    assert record("--scope")[case] == approximate(RECORDED[case])


def test_the_recorded_results_cover_every_case_and_hold_no_error(record):
    assert record().keys() == RECORDED.keys()
    assert [case for case, result in RECORDED.items() if isinstance(result, dict) and "error" in result] == []
