import pytest

from examples import popart_cnn


@pytest.mark.long
def test_the_cnn_reaches_85_percent_and_onnx_runtime_agrees():
    accuracy, agreement = popart_cnn.main()
    assert accuracy >= 0.85
    assert agreement == 1
