import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.oracle import assert_match, micro_batches, sgd, small_cnn
from treadle import Plan, Trainer

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("compile", ["off", "on"])
def test_a_gpu_gives_the_cpus_weights_dropout_included(compile, tmp_path):
    def build(device):
        model = small_cnn().insert(3, nn.Dropout(0.3))
        plan = Plan(4, replicas=4, norm_group=2, accumulation=2, precision="64.64", seed=0, compile=compile)
        return model, Trainer(model, F.cross_entropy, sgd(model), plan, device=device)

    batches = micro_batches([4] * 32)
    (expected, on_cpu), (model, on_gpu) = build("cpu"), build(None)
    on_cpu.run(batches[:8])
    on_cpu.save(tmp_path)
    on_gpu.load(tmp_path)

    torch.testing.assert_close(on_gpu.run(batches[8:]), on_cpu.run(batches[8:]))
    assert model[0].weight.is_cuda
    assert on_gpu.compiled == (compile == "on")
    assert_match(model, expected)
