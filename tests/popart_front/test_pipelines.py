"""A pipeline gives the plain run's results, and is refused where Graphcore's would be."""

import numpy as np
import pytest

import popart
from tests.popart_front.sessions import run, session_for

MANUAL = {"enablePipelining": True, "virtualGraphMode": popart.VirtualGraphMode.Manual}
AUTO = MANUAL | {"virtualGraphMode": popart.VirtualGraphMode.Auto}


def three_stages(ipus=(0, 1, 2), staged=False):
    """One weight and the input are used in every stage."""
    builder, outputs = popart.Builder(), []
    y = x = builder.addInputTensor("FLOAT", [2, 3], "x")
    w = builder.addInitializedInputTensor(np.random.default_rng(0).standard_normal((3, 3), np.float32), "w")
    for stage, ipu in enumerate(ipus):
        with builder.virtualGraph(ipu), builder.pipelineStage(stage) if staged else builder.nameScope(f"s{stage}"):
            y = builder.aiOnnx.add([x, builder.aiOnnx.dropout([builder.aiOnnx.matmul([y, w])], 1, 0.1)[0]])
            outputs.append(y)
            loss = builder.aiGraphcore.l1loss([y], 0.1)
    return builder, outputs[0], loss


@pytest.mark.parametrize("layout", [{}, {"ipus": (0, 1, 0), "staged": True}])
@pytest.mark.parametrize(("training", "accumulation", "replicas"), [(False, 1, 2), (True, 1, 1), (True, 5, 2)])
@pytest.mark.parametrize("mode", [MANUAL, AUTO])
def test_a_pipeline_equals_the_plain_run(mode, training, accumulation, replicas, layout):
    builder, first, loss = three_stages(**layout)
    anchors = ["x", "w", first, loss]
    anchors += ["Gradient___" + name for name in anchors] if training else []
    counts, results = {"batches": 5, "accumulation": accumulation, "replicas": replicas, "ipus": 3 * replicas}, []
    xs = np.random.default_rng(1).standard_normal((5, accumulation, replicas, 2, 3), np.float32)
    for settings in {}, mode:
        session = session_for(builder, anchors, loss if training else None, **counts, **settings)
        session.setRandomSeed(1)
        results.append(run(session, {"x": xs}))
    np.testing.assert_equal(*results)


@pytest.mark.parametrize(
    ("training", "settings", "message"),
    [
        (False, {"enablePipelining": True, "ipus": 3, "batches": 9}, "virtualGraphMode other than Off"),
        (False, MANUAL | {"ipus": 1, "batches": 9}, "more than 1 IPU"),
        (False, MANUAL | {"ipus": 3, "batches": 2}, "3 stages, so batchesPerStep must be at least that, not 2"),
        (True, MANUAL | {"ipus": 3, "batches": 4}, "5 stages, so batchesPerStep"),
        (True, MANUAL | {"ipus": 3, "batches": 9, "accumulation": 4}, "5 stages, so accumulationFactor"),
        (True, AUTO | {"ipus": 4, "replicas": 2, "batches": 2}, "3 stages"),
    ],
)
def test_a_pipeline_that_graphcore_refuses_is_refused(training, settings, message):
    builder, _, loss = three_stages()
    with pytest.raises(popart.popart_exception, match=message):
        session_for(builder, [loss], loss if training else None, **settings)
