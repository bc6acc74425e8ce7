import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.oracle import assert_match, micro_batches, plain_loop, sgd, small_cnn
from treadle import Plan, Trainer

pytestmark = pytest.mark.gpu


ALL = {"compile": "on", "overlap_copies": True, "cuda_graphs": True}


@pytest.mark.parametrize("layout", [{"replicas": 4, "norm_group": 2, "accumulation": 2}, {}], ids=["many", "one"])
@pytest.mark.parametrize("options", [{"compile": "off"}, {"compile": "on"}, ALL], ids=["plain", "compiled", "all"])
def test_a_gpu_trains_to_the_same_weights_as_a_cpu_even_with_dropout(layout, options, tmp_path, warned):
    def build(device, **options):
        model = small_cnn().insert(3, nn.Dropout(0.3))
        plan = Plan(4, precision="64.64", seed=0, **layout, **options)
        return model, Trainer(model, F.cross_entropy, sgd(model), plan, device=device)

    batches = micro_batches([4] * 32)
    (expected, on_cpu), (model, on_gpu) = build("cpu", compile="off"), build(None, **options)
    on_cpu.run(batches[:8])
    on_cpu.save(tmp_path)
    on_gpu.load(tmp_path)

    torch.testing.assert_close(on_gpu.run(batches[8:]), on_cpu.run(batches[8:]))
    assert model[0].weight.is_cuda
    assert on_gpu.compiled == (options["compile"] == "on")
    assert_match(model, expected)
    assert warned() == []


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("fused", [False, True])
def test_nothing_inside_an_execution_synchronises_with_the_gpu(fused, monkeypatch):
    def batches():
        yield from micro_batches([4] * 4)
        # From here to the last update, torch raises on whatever waits for a stream.
        torch.cuda.set_sync_debug_mode("error")
        yield from micro_batches([4] * 8)
        torch.cuda.set_sync_debug_mode("default")

    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    model = small_cnn().cuda()
    expected, optimizer = copy.deepcopy(model).cpu(), torch.optim.Adam(model.parameters(), fused=fused)
    try:
        Trainer(model, F.cross_entropy, optimizer, Plan(4, precision="64.64", prefetch=0, **ALL)).run(batches())
    finally:
        torch.cuda.set_sync_debug_mode("default")
    plain_loop(expected, torch.optim.Adam(expected.parameters()), micro_batches([4] * 4) + micro_batches([4] * 8))
    assert len(replays) == 2 * 11
    assert_match(model, expected, 1e-7)


def test_overlapped_copies_are_correct_when_the_source_reuses_its_buffer():
    def batches():
        buffer = np.empty((4, 1 << 20), np.float32)
        for number in range(50):
            buffer[:] = number
            yield torch.from_numpy(buffer), np.zeros(4)

    model = nn.Linear(1 << 20, 1, bias=False)
    nn.init.constant_(model.weight, 2**-20)
    plan = Plan(4, precision="64.64", compile="off", overlap_copies=True)
    trainer = Trainer(model, lambda output, _: output, torch.optim.SGD(model.parameters(), 0), plan)
    assert trainer.run(batches())["loss"].flatten().tolist() == list(range(50))
