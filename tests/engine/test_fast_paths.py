"""Updates that skip the accumulator, direct calls of Inductor's code and CUDA graphs give the plain loop's results."""

import copy
import threading
from collections import UserDict

import psutil
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.optim.lr_scheduler import LambdaLR

from tests.oracle import assert_match, micro_batches, plain_loop, sgd, small_cnn
from treadle import Plan, Trainer
from treadle.engine import loop
from treadle.engine.compile import cuda_graphs, torch_internals
from treadle.engine.compile.graph_cache import BoundFunction, Compiler, GraphCache
from treadle.engine.compile.kernels import small_matmul
from treadle.engine.data.infeed import Transfer
from treadle.engine.optim import TorchOptimizer

COMPILED = {"precision": "64.64", "compile": "on", "seed": 0}


def damped(model):
    return torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, dampening=0.5)


@pytest.mark.parametrize("make", [damped, lambda model: torch.optim.Adam(model.parameters(), 0.01, eps=1e-3)])
def test_single_pass_updates_handle_a_new_learning_rate_and_a_short_batch(make, monkeypatch):
    def changing(optimizer):
        yield from batches[:6]
        optimizer.param_groups[0]["lr"] /= 3
        yield from batches[6:]

    repeats, repeat_step = [], TorchOptimizer.repeat_step
    monkeypatch.setattr(TorchOptimizer, "repeat_step", lambda *given: repeats.append(1) or repeat_step(*given))
    batches, model, expected = micro_batches([4] * 9 + [3] + [4] * 3), small_cnn(), small_cnn()
    optimizer, reference = make(model), make(expected)
    out = Trainer(model, F.cross_entropy, optimizer, Plan(4, prefetch=0, **COMPILED)).run(changing(optimizer))
    losses = [loss for batch in changing(reference) for loss in plain_loop(expected, reference, [batch])]

    assert len(repeats) == 10  # All but the first update, the short one, and the one after it.
    assert out["loss"].flatten().tolist() == pytest.approx(losses, abs=1e-9)
    assert_match(model, expected)


def test_autograd_refuses_a_graph_whose_weights_a_compiled_run_has_changed():
    batches, model = micro_batches([4] * 3), small_cnn()
    trainer = Trainer(model, F.cross_entropy, sgd(model), Plan(4, **COMPILED))
    trainer.run(batches)
    penalty = model[0].weight.square().sum()
    trainer.run(batches)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        penalty.backward()


@pytest.mark.parametrize("mode", ["on", "off"])
def test_autograd_accepts_a_graph_that_was_built_after_the_last_update(mode):
    model, penalties = small_cnn(), []
    plan = Plan(4, **COMPILED | {"compile": mode})
    note = {"callback": lambda _: penalties.append(model[0].weight.square().sum())}
    Trainer(model, F.cross_entropy, sgd(model), plan, **note).run(micro_batches([4] * 3))
    torch.testing.assert_close(torch.autograd.grad(penalties[-1], model[0].weight)[0], 2 * model[0].weight)


def test_an_output_equal_to_a_weight_is_fed_out_with_its_value_before_the_update():
    class Constant(nn.Linear):
        def forward(self, x):
            return self.weight + torch.full(x.shape, 0.0)

    model = Constant(3, 2, bias=False)
    nn.init.ones_(model.weight)
    trainer = Trainer(model, F.mse_loss, torch.optim.SGD(model.parameters(), 1.5), Plan(2, compile="on"))
    out = trainer.run([(torch.ones(2, 3), torch.zeros(2, 3))] * 5, outfeed=["output"])
    assert trainer.compiled
    assert out["output"][:, 0, 0, 0].tolist() == pytest.approx([1, 1 / 2, 1 / 4, 1 / 8, 1 / 16])


def test_a_tensor_in_a_closure_may_change_its_strides():
    gains = torch.ones(3)
    captured = GraphCache(lambda x: x * gains, "a product", Compiler(enabled=True))
    assert captured(torch.ones(3)).tolist() == [1, 1, 1]
    gains.data = torch.arange(6.0)[::2]
    assert captured(torch.ones(3)).tolist() == [0, 2, 4]


def test_a_label_out_of_range_leaves_the_model_at_the_previous_update():
    batches, model, expected = micro_batches([4] * 5), small_cnn(), small_cnn()
    batches[4][1][2] = 3
    trainer = Trainer(model, F.cross_entropy, sgd(model), Plan(4, **COMPILED))
    with pytest.raises(RuntimeError, match="out of bounds"):
        trainer.run(batches)
    plain_loop(expected, sgd(expected), batches[:4])
    assert trainer.updates == 4
    assert_match(model, expected)


def test_a_learning_rate_changed_during_a_step_applies_from_the_next_update(monkeypatch):
    def stepping(bound, *arguments):
        result = call(bound, *arguments)
        if result is None and trainer.updates == 1:  # As a generator may, on the infeed's thread.
            optimizer.param_groups[0]["lr"] = 0.01
        return result

    call, batches, model, expected = BoundFunction.__call__, micro_batches([4] * 5), small_cnn(), small_cnn()
    monkeypatch.setattr(BoundFunction, "__call__", stepping)
    optimizer, reference = sgd(model), sgd(expected)
    trainer = Trainer(model, F.cross_entropy, optimizer, Plan(4, **COMPILED))
    trainer.run(batches)
    plain_loop(expected, reference, batches[:2])
    reference.param_groups[0]["lr"] = 0.01
    plain_loop(expected, reference, batches[2:])
    assert_match(model, expected)


def test_a_weight_that_a_scheduler_unfreezes_trains_from_the_next_execution():
    model = nn.Linear(5, 3).double().requires_grad_(False)
    model.bias.requires_grad_()
    before, optimizer = model.weight.clone(), sgd(model)
    scheduler = LambdaLR(optimizer, lambda update: float(model.weight.requires_grad_(update > 0).requires_grad))
    plan = Plan(4, precision="64.64", compile="off")
    Trainer(model, F.cross_entropy, optimizer, plan, scheduler=scheduler).run(micro_batches([4] * 33, (5,)))
    assert not torch.equal(model.weight, before)


def test_a_mapping_inside_the_inputs_keeps_its_class():
    options = UserDict(gain=2)
    batch = Transfer(torch.device("cpu"), torch.float32, 4, overlap=False)(((torch.ones(4), options), options))
    assert (type(batch.inputs[1]), type(batch.target)) == (UserDict, dict)


@pytest.fixture
def recordings(monkeypatch):
    """Stands in for CUDA: recording changes nothing, and each replay writes to the same outputs."""
    made, copy_in = [], cuda_graphs.CudaGraphRunner._record

    def record(self, fixed, varying, outside):
        def fake(device, work):
            before = [tensor.detach().clone() for tensor in fixed]
            outputs = self._compiled(fixed + varying + outside)
            cuda_graphs._copy(fixed, before)
            made.append(self._description)
            return lambda: cuda_graphs._copy(outputs, work()), outputs

        monkeypatch.setattr(cuda_graphs, "record", fake)
        copy_in(self, fixed, varying, outside)

    monkeypatch.setattr(cuda_graphs.CudaGraphRunner, "_record", record)
    monkeypatch.setattr(loop, "Compiler", lambda **_: Compiler(cuda_graphs=True))
    return made


@pytest.mark.parametrize("layout", [{}, {"replicas": 2, "accumulation": 2}])
def test_cuda_graph_replay_gives_the_same_gradients_outfeeds_and_dropout_masks(layout, recordings):
    def train(compile):
        model = small_cnn().insert(3, nn.Dropout(0.3))
        plan = Plan(4, updates_per_execution=2, **layout, **COMPILED | {"compile": compile})
        trainer = Trainer(model, F.cross_entropy, sgd(model), plan, device="cpu")
        return model, trainer.run(micro_batches([4] * 20), outfeed={"output": "all"})

    (model, out), (expected, wanted) = train("on"), train("off")
    assert recordings == ["the training step", "the optimizer step"]
    torch.testing.assert_close(out, wanted, atol=1e-9, rtol=0)
    assert_match(model, expected)


def test_reallocated_tensors_cause_only_a_few_cuda_graph_captures(recordings):
    replayed, kept = cuda_graphs.CudaGraphRunner(lambda tensors: [tensors[0] + tensors[1]], "a sum"), []
    for number in range(10):
        kept.append(torch.tensor(number))
        sums = [replayed(kept[-1:], [torch.tensor(step)], [])[0] for step in range(3)]
        assert sums == [number, number + 1, number + 2]
    assert len(recordings) == cuda_graphs.MAX_RECORDINGS


@pytest.mark.parametrize("option", ["cuda_graphs", "overlap_copies"])
def test_a_gpu_option_warns_on_a_cpu(option, warned):
    model = small_cnn()
    Trainer(model, F.cross_entropy, sgd(model), Plan(4, precision="64.64", **{option: True}), device="cpu")
    assert warned() == [f"{option} has no effect on the device cpu"]
    with pytest.raises(ValueError, match="cuda_graphs=True replays compiled code"):
        Plan(4, cuda_graphs=True, compile="off")


def test_a_compiled_function_matches_eager_and_leaves_no_threads_or_processes():
    def function(total, x):
        total.add_(x * torch.tensor([1.0, 2.0]))
        double = 2 * x
        return x, double, double[1:], "text"

    before = set(threading.enumerate()), psutil.Process().children()
    captured, total = GraphCache(function, "a function", Compiler(enabled=True)), torch.zeros(2)
    bound, expected = captured.bind(total), copy.deepcopy(total)
    for x in torch.randn(3, 2):
        torch.testing.assert_close(bound(x)[:3], function(expected, x)[:3])
    assert bound.graph is not None
    torch.testing.assert_close(total, expected)
    assert set(threading.enumerate()) <= before[0]
    assert psutil.Process().children() == before[1]


def test_a_compiled_function_skips_torchs_wrappers_after_its_first_call(monkeypatch):
    from torch._inductor.output_code import CompiledFxGraph

    bound = GraphCache(torch.mul, "a product", Compiler(enabled=True)).bind(torch.full((3,), 2.0))
    bound(torch.ones(3))
    monkeypatch.setattr(CompiledFxGraph, "__call__", lambda *_: pytest.fail("the call went through the wrappers"))
    assert bound(torch.arange(3.0)).tolist() == [0, 2, 4]
    assert bound.graph is not None


def test_the_compilers_threads_end_and_can_start_again():
    from torch._inductor import config
    from torch._inductor.async_compile import AsyncCompile
    from torch.hub import tqdm

    before = set(threading.enumerate())
    for _ in range(2):
        with config.patch(compile_threads=2), torch_internals.stopping_compile_workers():
            assert AsyncCompile.submit(int).result() == 0
            tqdm(disable=True).close()
        assert set(threading.enumerate()) <= before


@given(st.tuples(*[st.integers(1, 20)] * 3), st.booleans())
def test_the_small_matmul_decomposition_matches_addmm(sizes, row_of_biases):
    rows, inner, columns = sizes
    left, right, bias = torch.randn(inner, rows).T, torch.randn(inner, columns), torch.randn(rows, columns)
    bias = bias[0] if row_of_biases else bias
    torch.testing.assert_close(small_matmul.addmm(bias, left, right), torch.addmm(bias, left, right))
    assert small_matmul.addmm(bias, left, right, alpha=2) is NotImplemented
    assert small_matmul.mm(torch.ones(rows, inner + 1), torch.ones(1, columns)) is NotImplemented
