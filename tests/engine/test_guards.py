"""A compiled run follows changing Python values and lengths as a plain loop does, and compiles only a few times."""

import copy
import dataclasses
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.lr_scheduler import LambdaLR

from tests.oracle import assert_match, micro_batches, plain_loop, sgd
from treadle import Plan, Trainer
from treadle.engine.compile import graph_cache
from treadle.engine.compile.dynamo import Proof
from treadle.engine.compile.stock import Snapshot
from treadle.engine.distributed import world_group

BATCHES = micro_batches([4] * 8, (5,))


@pytest.fixture
def compilations(caplog):
    caplog.set_level("INFO", "treadle")
    return lambda: caplog.messages.count("compiling the training step")


@pytest.fixture
def without_inductor(monkeypatch):
    """Runs each traced graph as it is. The guards are the same, and it takes a tenth of the time."""
    monkeypatch.setattr(graph_cache, "compile_graph", lambda module, *_, **__: torch.no_grad()(lambda x: module(*x)))
    monkeypatch.setattr(graph_cache.gc, "collect", int)


def mlp():
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(5, 4), nn.LeakyReLU(0.1), nn.Linear(4, 3)).double()


def trainer_for(model, loss=F.cross_entropy, optimizer=None, scheduler=None, **plan):
    plan = Plan(4, precision="64.64", compile="on", **plan)
    return Trainer(model, loss, optimizer or torch.optim.SGD(model.parameters(), 0.1), plan, scheduler=scheduler)


def step(model, loss, batch):
    loss(model(batch[0]), batch[1]).backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    model.zero_grad()


STOCK_CHANGES = {
    "attribute": lambda model, patch: setattr(model[1], "negative_slope", 0.5),
    "activation": lambda model, patch: model.__setitem__(1, nn.Tanh()),
    "hook": lambda model, patch: model[1].register_forward_hook(lambda *given: 2 * given[2]),
    "forward": lambda model, patch: setattr(model[1], "forward", torch.sin),
    "class": lambda model, patch: patch.setattr(nn.LeakyReLU, "forward", lambda _, x: x.sin()),
    "function": lambda model, patch: patch.setattr(F, "leaky_relu", F.elu),
    "global hook": lambda model, patch: patch.setitem(
        nn.modules.module._global_forward_hooks, -1, lambda *given: 2 * given[2]
    ),
    "tensor": lambda model, patch: setattr(model[1], "negative_slope", torch.tensor(0.5)),
}


@pytest.mark.usefixtures("without_inductor")
@pytest.mark.parametrize("name", STOCK_CHANGES)
def test_a_data_generator_may_change_a_stock_model(name):
    def changing(model):
        with pytest.MonkeyPatch.context() as patch:
            yield from BATCHES[:3]
            STOCK_CHANGES[name](model, patch)
            yield from BATCHES[3:5]
            if name == "tensor":
                model[1].negative_slope.fill_(0.9)
            yield BATCHES[5]

    model, expected = mlp(), mlp()
    trainer_for(model, prefetch=0).run(changing(model))
    for batch in changing(expected):
        step(expected, F.cross_entropy, batch)
    assert_match(model, expected)


@pytest.mark.usefixtures("without_inductor")
def test_stock_code_is_compiled_without_dynamo_and_rechecked_only_after_user_code(monkeypatch, compilations):
    monkeypatch.delattr(Proof, "prove")
    checks, is_current = [], Snapshot.is_current
    monkeypatch.setattr(Snapshot, "is_current", lambda x: checks.append(1) or is_current(x))
    trainer = trainer_for(mlp(), nn.CrossEntropyLoss(torch.ones(3), label_smoothing=0.1))
    counts = []
    for batches in (BATCHES, BATCHES[:2], BATCHES, iter(BATCHES)):
        checks.clear()
        trainer.run(batches)
        counts.append(len(checks))
    assert counts[1] == counts[2] < counts[3]
    assert (trainer.compiled, compilations()) == (True, 1)


@pytest.mark.usefixtures("without_inductor")
def test_a_scheduler_may_change_a_stock_layer(compilations):
    def set_slope(model, update):
        model[1].negative_slope = 0.1 * (1 + update // 3)
        return 1

    model, expected = mlp(), mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    trainer = trainer_for(model, optimizer=optimizer, scheduler=LambdaLR(optimizer, lambda n: set_slope(model, n)))
    trainer.run(BATCHES)
    for update, batch in enumerate(BATCHES):
        set_slope(expected, update)
        step(expected, F.cross_entropy, batch)
    assert_match(model, expected)
    assert (trainer.compiled, compilations()) == (True, 3)


def warming_up(model, **plan):
    trainer = trainer_for(model, lambda output, target: F.cross_entropy(output / (1 + trainer.updates), target), **plan)
    return trainer


@pytest.mark.usefixtures("without_inductor")
@pytest.mark.parametrize("plan", [{}, {"splits": ["2"], "recompute": True}], ids=["whole", "split"])
def test_a_value_that_changes_at_every_update_is_compiled_once(plan, compilations, warned):
    model, expected = mlp(), mlp()
    trainer = warming_up(model, **plan)
    trainer.run(BATCHES)
    for update, batch in enumerate(BATCHES):
        step(expected, lambda output, target, n=update: F.cross_entropy(output / (1 + n), target), batch)
    assert_match(model, expected)
    assert (trainer.compiled, compilations()) == (False, 1)
    assert ["keep changing" in line for line in warned()] == [True]


class Tempered(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.body, self.config = mlp(), config

    def forward(self, x):
        return self.body(x) / self.config.temperature


@pytest.mark.usefixtures("without_inductor")
def test_a_value_that_changes_in_each_epoch_is_followed_and_an_earlier_graph_is_reused(compilations):
    config = types.SimpleNamespace()
    model, expected = Tempered(config), Tempered(config)
    trainer = trainer_for(model, replicas=2, norm_group=2, optimizer=sgd(model))
    optimizer = sgd(expected)
    for config.temperature in (1.0, 2.0, 1.0):
        trainer.run(BATCHES[:4])
        plain_loop(expected, optimizer, BATCHES[:4], replicas=2, norm_group=2)
    assert_match(model, expected)
    assert (trainer.compiled, compilations()) == (True, 2)


@pytest.mark.usefixtures("without_inductor")
def test_a_metric_that_only_passes_on_a_value_reports_the_current_one():
    model, values = mlp(), {"number": 1.0, "tensor": torch.ones(())}
    metrics = {name: lambda *_, name=name: values[name] for name in values}
    trainer = Trainer(model, F.cross_entropy, sgd(model), Plan(4, precision="64.64", compile="on"), metrics=metrics)
    trainer.run(BATCHES[:2])
    for name, value in {"number": 2.0, "tensor": torch.tensor(2.0)}.items():
        values[name] = value
        assert trainer.run(BATCHES[:2])[name].tolist() == [[2], [2]]
    assert trainer.compiled


@pytest.mark.usefixtures("without_inductor")
def test_a_batch_that_holds_an_object_runs_uncompiled(warned):
    @dataclasses.dataclass
    class Target:
        labels: torch.Tensor

    model, expected = mlp(), mlp()
    trainer_for(model, lambda output, y: F.cross_entropy(output, y.labels)).run([(x, Target(y)) for x, y in BATCHES])
    for batch in BATCHES:
        step(expected, F.cross_entropy, batch)
    assert_match(model, expected)
    assert warned() == ["the training step runs uncompiled for a batch that holds a Target"]


class Pooled(nn.Module):
    def __init__(self, pool):
        super().__init__()
        self.body, self.pool = mlp(), pool

    def forward(self, x):
        return self.pool(self.body(x))


def sequences(lengths):
    return [micro_batches([4], (length, 5), seed)[0] for seed, length in enumerate(lengths)]


POOLS = {
    "symbolic": (lambda x: x.sum(1) / x.shape[1], {7, 9, 4, 12}),
    "a branch on the length": (lambda x: x.mean(1) * (2 if x.shape[1] > 8 else 1), {7, 4}),
    "a loop over the length": (lambda x: sum(x[:, n] for n in range(x.shape[1])), {7}),
}


@pytest.mark.usefixtures("without_inductor")
@pytest.mark.parametrize(("name", "ahead"), [*((name, True) for name in POOLS), ("symbolic", False)])
def test_varying_lengths_share_one_graph_if_they_can(name, ahead, monkeypatch):
    def counting(module, *arguments, **options):
        run = compile_graph(module, *arguments, **options)
        graphs.append(lengths := set())
        return lambda tensors: lengths.update(x.shape[1] for x in tensors if x.ndim == 3) or run(tensors)

    graphs, compile_graph = [], graph_cache.compile_graph
    monkeypatch.setattr(graph_cache, "compile_graph", counting)
    (pool, compiled_lengths), batches = POOLS[name], sequences([7, 9, 1, 4, 12, 7])
    model, expected = Pooled(pool), Pooled(pool)
    trainer_for(model, prefetch=0).run(batches if ahead else iter(batches))
    for batch in batches:
        step(expected, F.cross_entropy, batch)
    assert_match(model, expected)
    assert list(filter(None, graphs)) == ([compiled_lengths] if ahead else [{7}, compiled_lengths - {7}])


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.positions = nn.Embedding(11, 8), nn.Parameter(torch.randn(80, 8))
        self.block, self.head = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True), nn.Linear(8, 11)

    def forward(self, tokens):
        return self.head(self.block(self.embedding(tokens) + self.positions[: tokens.shape[1]])).transpose(1, 2)


@pytest.mark.long
def test_a_transformer_is_compiled_once_for_all_lengths(compilations, warned):
    batches = [(x := torch.randint(11, (4, length)), x.where(x > 2, -100)) for length in (7, 9, 4, 16, 33, 70)]
    model = Tagger().double()
    expected = copy.deepcopy(model)
    trainer_for(model).run(batches)
    for batch in batches:
        step(expected, F.cross_entropy, batch)
    assert_match(model, expected)
    assert (compilations(), warned()) == (1, [])


@pytest.mark.long
@pytest.mark.parametrize("stop", [1, 2, 4])
@pytest.mark.parametrize("changing", ["lengths", "values"])
def test_a_run_with_changes_resumes_to_the_bit(changing, stop, tmp_path):
    def start():
        model = Pooled(lambda x: x.mean(1)) if changing == "lengths" else mlp()
        return model, trainer_for(model, prefetch=0) if changing == "lengths" else warming_up(model)

    batches = sequences([7, 7, 9, 4, 12, 7]) if changing == "lengths" else BATCHES
    (whole, uninterrupted), (_, first), (resumed, second) = start(), start(), start()
    uninterrupted.run(iter(batches))
    first.run(iter(batches[:stop]))
    first.save(tmp_path)
    second.load(tmp_path)
    second.run(iter(batches[stop:]))
    assert_match(resumed, whole, 0)
    assert second._loop.compiler.state_dict() == uninterrupted._loop.compiler.state_dict()


@pytest.mark.long
@pytest.mark.usefixtures("without_inductor")
def test_a_hugging_face_model_with_padded_batches_is_traced_once(compilations, warned):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 11, "dim": 8, "n_layers": 1, "n_heads": 2, "hidden_dim": 8}
    config = transformers.DistilBertConfig(**sizes, dropout=0, attention_dropout=0, seq_classif_dropout=0)
    model = transformers.DistilBertForSequenceClassification(config).double()
    tokens = [torch.randint(1, 11, (4, length)) for length in (7, 9, 4, 16)]
    batches = [{"input_ids": x, "attention_mask": (x != 3).long(), "labels": x[:, 0] % 2} for x in tokens]
    expected = copy.deepcopy(model)
    trainer_for(model, None).run(batches)
    for batch in batches:
        expected(**batch).loss.backward()
        torch.optim.SGD(expected.parameters(), 0.1).step()
        expected.zero_grad()
    assert_match(model, expected)
    assert (compilations(), warned()) == (1, [])


def train_with_a_hook_on_rank_zero():
    """One rank runs compiled and the other does not, while their batch norms exchange statistics."""

    def build():
        torch.manual_seed(1)
        return nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 3)).double()

    model, expected, seen = build(), build(), []
    trainer = trainer_for(model, optimizer=sgd(model), replicas=2, norm_group=2)
    if (rank := torch.distributed.get_rank()) == 0:
        model[2].register_forward_hook(lambda *given: seen.append(given[2]))
    trainer.run(BATCHES)
    plain_loop(expected, sgd(expected), BATCHES, replicas=2, norm_group=2)
    assert_match(model, expected)
    assert (trainer.compiled, len(seen)) == ((True, 0) if rank else (False, 4))
    first, second = world_group().all_gather(dict(model.named_parameters()))
    torch.testing.assert_close(first, second, atol=0, rtol=0)


def train_a_pipeline_with_a_changing_value():
    config = types.SimpleNamespace()
    model, expected = Tempered(config), Tempered(config)
    trainer, optimizer = trainer_for(model, optimizer=sgd(model), splits=["body.2"], accumulation=2), sgd(expected)
    for config.temperature in (1.0, 2.0):
        trainer.run(BATCHES[:4])
        plain_loop(expected, optimizer, BATCHES[:4], accumulation=2)
    assert_match(model, expected)
    assert trainer.compiled


@pytest.mark.long
@pytest.mark.parametrize("train", [train_with_a_hook_on_rank_zero, train_a_pipeline_with_a_changing_value])
def test_two_processes(train):
    script = f"from tests.engine.test_guards import {train.__name__} as train; train()"
    launcher = [sys.executable, "-m", "torch.distributed.run", "--rdzv-backend=c10d", "--local-addr=127.0.0.1"]
    launcher += ["--rdzv-endpoint=127.0.0.1:0", "--nproc-per-node=2", "--no-python"]
    subprocess.run([*launcher, sys.executable, "-c", script], cwd=Path(__file__).parents[2], check=True, timeout=600)
