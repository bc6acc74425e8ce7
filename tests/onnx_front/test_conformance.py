"""ONNX's node cases, at the suite's own tolerances."""

import re

import numpy as np
import pytest
from onnx.backend.test.runner import Runner

from tests.onnx_front.cases import arrays, plain_cases
from treadle.onnx import Backend

FAILURES = {
    "they expect NumPy's random numbers": r"test_(bernoulli.*|training_dropout(_default)?(_mask)?)",
    "the operator is not supported": r"test_(image_decoder_.*|tfidfvectorizer_.*|dequantizepacked_.*|melweightmatrix)",
    "ONNX Runtime gives our result too": r"test_averagepool_3d_dilations_large_.*_is_1_ceil_mode_is_True",
}


# Whether these pass depends on the CPU's kernels, so their xfail is not strict.
ROUNDING = {
    "they want log(1 + x) for x below the type's precision": r"test_(logsoftmax_small_log_prob|sce_small_loss)",
    "they allow 1e-7 near zero": r"test_(dft_inverse|geglu(_approximate_none)?(_exp|$)|basic_deform_conv_with_)",
    "they allow about one float16 rounding step": r"test_attention_4d(_causal)?_fp16",
}


def run_case(case, slack=0):
    prepared = Backend.prepare(case.model)
    for inputs, expected in case.data_sets:
        expected = [np.asarray(x) if np.isscalar(x) else x for x in arrays(expected)]
        Runner.assert_similar_outputs(expected, prepared.run(arrays(inputs)), case.rtol + slack, case.atol + slack)


def reason_of(name):
    wrong = [reason for reason, pattern in FAILURES.items() if re.fullmatch(pattern, name)]
    return next(iter(wrong + [reason for reason, pattern in ROUNDING.items() if re.match(pattern, name)]), None)


def marked(name):
    reason = reason_of(name)
    return pytest.param(name, marks=[pytest.mark.xfail(reason=reason, strict=reason in FAILURES)] if reason else [])


@pytest.mark.parametrize("name", list(map(marked, plain_cases())))
def test_node_case(name):
    run_case(plain_cases()[name])


@pytest.mark.parametrize("name", [name for name in plain_cases() if reason_of(name) in ROUNDING])
def test_a_case_excused_for_rounding_passes_with_a_looser_tolerance(name):
    case = plain_cases()[name]
    run_case(case, slack=2e-3 if re.search("fp16|float16", name) else 1e-6)


def test_at_least_1787_cases_must_pass_on_any_cpu():
    """Of onnx 1.24's 1,885 cases, these are all but FAILURES and ROUNDING, so excusing one more case fails here."""
    assert sum(reason_of(name) is None for name in plain_cases()) >= 1787
