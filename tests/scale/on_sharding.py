"""`Plan.shard`, and summing gradients during the backward pass. One process does neither, so it is the reference."""

import errno
import functools
import shutil
from contextlib import contextmanager, nullcontext
from unittest import mock

import keras
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint as torch_checkpoint

import popart
import treadle
from tests.distillation import models
from tests.oracle import micro_batches, sgd, small_cnn
from tests.scale import on_keras, on_onnx, on_torch
from tests.scale.on_torch import SPLIT, THREE, Branching, adam, trainer_of
from tests.scale.scenarios import rank, scenario
from tests.transfer.backbones import write_photos
from treadle import Plan, Trainer, UnsupportedError, files, ipu
from treadle.engine import checkpoint, execution
from treadle.engine.distributed import Group, Shards, buckets, shards, world_group
from treadle.engine.optim.sharded import SHARDABLE
from treadle.engine.sharding import Sharder
from treadle.keras import accelerate
from treadle.keras.optimizers import LARS
from treadle.vision.training import optimizers

OPTIMIZER, WEIGHTS = {"shard": "optimizer"}, {"shard": "weights"}
BOTH = {"optimizer": ((2, 4), OPTIMIZER), "weights": ((2, 4), WEIGHTS)}


@contextmanager
def spy(owner, name):
    with mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name)) as calls:
        yield calls


def tiny(function):
    """Split even these models' weights, into several buckets, and check that some were split."""

    @functools.wraps(function)
    def run(*arguments, **options):
        with (
            mock.patch.object(shards, "MIN_ELEMENTS", 5),
            mock.patch.object(buckets, "BUCKET_BYTES", 256),
            spy(Shards, "start_reduce_scatter") as scattered,
        ):
            result = function(*arguments, **options)
        assert scattered.called == (world_group().size > 1)
        return result

    return run


@scenario(
    **BOTH,
    one_group=((4,), WEIGHTS | {"norm_group": 4, "loss_scale": 8}),
    groups_of_2=((4,), WEIGHTS | {"norm_group": 2}),
    recomputed=((2,), WEIGHTS | THREE | {"recompute": True, "device_mapping": [0, 0, 0]}),
)
@tiny
def sharded_ragged(folder, **plan):
    return on_torch.ragged(folder, **plan)


@scenario(2)
@tiny
def sharded_overflow(folder):
    return on_torch.overflow(folder, **WEIGHTS)


@scenario(2)
@tiny
def sharded_compiled(folder):
    return on_torch.compiled(folder, replicas=2, **OPTIMIZER)


class Checkpointed(Branching):
    """A reentrant checkpoint writes `.grad` itself. `kept` reaches a weight without going through its module."""

    def __init__(self):
        super().__init__()
        self.frozen, self.gain = nn.Linear(3, 3).requires_grad_(False), nn.Parameter(torch.tensor(1.5))
        self.last = nn.Linear(3, 3)
        self.kept = [self.last.weight]

    def forward(self, x):
        y = torch_checkpoint(self.last, self.frozen(super().forward(x)), use_reentrant=True)
        return y * self.gain + self.kept[0].square().sum(0)


@scenario(weights=((2, 4), {"model": Branching}), checkpointed=((2,), {"model": Checkpointed}))
@tiny
def sharded_processes_take_different_branches(folder, model):
    model = model().double()
    trainer = trainer_of(model, adam, 0.3, **WEIGHTS, accumulation=1)
    trainer.run(micro_batches([3] * 22, (4,)))
    return model.state_dict(), trainer.grad_norm


class Viewing(nn.Module):
    """Its parameters are parts of one flat buffer. NumPy reads one, and the output is a view of another."""

    def __init__(self):
        super().__init__()
        parts = torch.linspace(-1, 1, 45, dtype=torch.float64).split([2, 43])
        self.small, self.first = map(nn.Parameter, parts)
        self.others = nn.ParameterList(torch.linspace(0, n, 45, dtype=torch.float64).view(15, 3) for n in (1, 2, 3))

    def forward(self, x):
        start = int(self.first.detach().numpy().max() + self.small.sum() + sum(each.max() for each in self.others))
        return self.others[0][start : start + len(x)]


@scenario(2)
@tiny
def sharded_views_of_weights(folder):
    model = Viewing()
    live = model.others[0].detach()
    trainer = trainer_of(model, adam, accumulation=2, **WEIGHTS)
    return trainer.run(micro_batches([3] * 20), outfeed=["output"]), live, model.state_dict()


@scenario(2)
@tiny
def sharded_then_unsharded_in_channels_last(folder):
    model = small_cnn().to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3, fused=True)
    for plan in (OPTIMIZER, {}):
        trainer_of(model, lambda _: optimizer, accumulation=1, **plan).run(micro_batches([3] * 8))
    return model.state_dict()


@scenario(4)
@tiny
def sharded_optimizers(folder):
    settings = {"lr": 0.01, "decay": 0.1, "l2": 0.01, "momentum": 0.9, "hidden": True, "outputs_last": False}
    makers = {name: functools.partial(getattr(torch.optim, name), lr=0.01, weight_decay=0.1) for name in SHARDABLE}
    makers |= {f"{name}, as on a GPU": functools.partial(make, foreach=True) for name, make in makers.items()}
    makers |= {f"{name}, fused": functools.partial(makers[name], fused=True) for name in ("Adagrad", "AdamW", "SGD")}
    makers |= {name: functools.partial(kind, defaults=settings) for name, kind in optimizers._BY_NAME.items()}
    results = {}
    for name, make in makers.items():
        model = small_cnn()
        model[0].bias = None  # Its gradient is only rounding noise, which these optimizers would magnify.
        trainer = trainer_of(model, lambda model, make=make: make(model.parameters()), 0.5, accumulation=1, **OPTIMIZER)
        trainer.run(micro_batches([3] * 12))
        results[name] = model.state_dict(), trainer.grad_norm
    return results


@scenario(2)
@tiny
def sharded_stochastic_rounding(folder):
    """The gradients are exact in float16, so any difference comes from the random numbers."""
    torch.manual_seed(0)
    model = nn.Linear(4, 6, bias=False)
    plan = Plan(1, replicas=2, precision="16.16", stochastic_rounding=True, seed=1, compile="off", **WEIGHTS)
    trainer = Trainer(model, lambda output, _: output.sum(), torch.optim.SGD(model.parameters(), 1e-4), plan)
    trainer.run([(torch.ones(1, 4), torch.zeros(1))] * 20)
    return model.state_dict()


@scenario(4)
@tiny
def sharded_memory(folder):
    """A process holds a quarter of the state, and a pass never has all the weights or any earlier whole gradient."""
    torch.manual_seed(0)
    model, resident = nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(6))).double(), []
    optimizer, weights = adam(model), list(model.parameters())

    def note(*_):
        resident.append(sum(weight.untyped_storage().nbytes() == weight.nbytes for weight in weights))

    for layer in model:
        layer.register_forward_hook(note)
    scattered, scattered_before_the_end = Shards.start_reduce_scatter, []  # The spy of `tiny`.

    def watch(layer, inputs, output):
        output.register_hook(lambda _: scattered_before_the_end.append(scattered.call_count))

    model[0].register_forward_hook(watch)
    batches = micro_batches([3] * 4, (8,))
    trainer_of(model, lambda _: optimizer, accumulation=1, **WEIGHTS).run(batches)
    if world_group().size > 1:
        assert (max(resident), scattered_before_the_end) == (2, [5])
        assert {state["exp_avg"].to_local().numel() for state in optimizer.state.values()} == {16}
    trainer_of(model, lambda _: optimizer, accumulation=1).run(batches)  # An unsharded trainer takes the state over.
    return model.state_dict()


@scenario(2)
@tiny
def sharded_inference_with_weights_on_the_host(folder):
    trainer, batches = trainer_of(small_cnn(), **WEIGHTS), micro_batches([3] * 5)
    trainer.run(batches)
    with mock.patch.object(Sharder, "has_weights_elsewhere", return_value=True):
        return trainer.evaluate(batches), trainer.predict(batches[0][0])


@scenario(2)
@tiny
def sharded_save_after_an_error(folder):
    def failing():
        yield from micro_batches([3] * 17)
        raise KeyError

    model, path = small_cnn(), folder / f"sharded-cut-short-on-{world_group().size}"
    trainer = trainer_of(model, **WEIGHTS)
    with pytest.raises(KeyError):
        trainer.run(failing())
    trainer.save(path)
    with pytest.raises(KeyError):
        trainer.run(failing())
    trainer_of(model).run(micro_batches([3] * 4))  # A new trainer finds the parts too.
    return model.state_dict(), checkpoint.read(path)["model"]


@scenario(2)
@tiny
def sharded_save_to_a_full_disk(folder):
    """One process cannot write its shards, and then rank 0 cannot write the index. The older checkpoint survives."""
    path, full = folder / f"sharded-full-on-{world_group().size}", OSError(errno.ENOSPC, "No space left on device")
    trainer = trainer_of(small_cnn(), adam, accumulation=1, **WEIGHTS)
    trainer.run(micro_batches([3] * 4))
    trainer.save(path, extra="older")
    trainer.run(micro_batches([3] * 4))
    faults = [mock.patch.object(files, "write_text", side_effect=full)]
    if world_group().size > 1:
        faults += [mock.patch("safetensors.torch.save", side_effect=full) if rank() else nullcontext()]
    for fault in faults:
        with fault, pytest.raises(OSError, match="No space"):
            trainer.save(path, extra="newer")
        world_group().any(False)
        assert len(list(path.glob("shards-*"))) == (world_group().size > 1)
        assert trainer.load(path) == "older"
    return checkpoint.read(path, "model")


@scenario(2)
@tiny
def sharded_first_half(folder):
    batches, path = micro_batches(on_torch.TEN_UPDATES), folder / f"sharded-on-{world_group().size}"
    trainer = trainer_of(whole := small_cnn(), adam, **WEIGHTS)
    trainer.save(path)
    trainer.run(batches[:80])
    trainer.save(path, extra="half")
    trainer.run(batches[80:])
    resumed = trainer_of(model := small_cnn(), adam, **WEIGHTS)
    assert resumed.load(path) == "half"
    resumed.run(batches[80:])
    torch.testing.assert_close(model.state_dict(), whole.state_dict(), rtol=0, atol=0)
    assert {file.suffix for file in path.rglob("*") if file.is_file()} == {".json", ".safetensors"}
    assert len(list(path.glob("shards-*"))) == (world_group().size > 1)
    return model.state_dict()


@scenario(
    unsharded=((4,), {"source": "sharded"}),
    pipeline=((2,), SPLIT | {"source": "sharded"}),
    resharded=((4,), OPTIMIZER | {"source": "sharded"}),
    from_unsharded=((4,), WEIGHTS | {"source": "replicas"}),
)
def sharded_second_half(folder, **options):
    return (tiny(on_torch.second_half) if "shard" in options else on_torch.second_half)(folder, **options)


@scenario(2)
@tiny
def sharded_fit(folder):
    batches, directory = micro_batches([3] * 10), folder / f"sharded-fit-on-{world_group().size}"
    options = {"validation": batches[:3], "weight_averaging": 0.9, "restore_best": True, "progress": False}
    for epochs in (1, 3):
        trainer = trainer_of(model := small_cnn(), adam, accumulation=1, **WEIGHTS)
        history = trainer.fit(batches, epochs, directory=directory, resume=True, **options)
    return model.state_dict(), history["validation_loss"], history["grad_norm"]


@scenario(optimizer=((4,), OPTIMIZER), weights=((2,), WEIGHTS | {"norm_group": 2}))
@tiny
def sharded_keras_fit(folder, **plan):
    return on_keras.keras_fit(folder, **plan)


@contextmanager
def failing_in_the_second_update():
    run, updates = execution.UpdateRunner.run, iter([True])

    def once(*arguments):
        return run(*arguments) if next(updates, False) else {}["interrupted"]

    with mock.patch.object(execution.UpdateRunner, "run", once), pytest.raises(Exception, match="interrupted"):
        yield


@scenario(2)
@tiny
def sharded_keras_after_an_error(folder):
    model = accelerate(on_keras.cnn(), Plan(3, **on_keras.PLAN | WEIGHTS | {"accumulation": 1}))
    model.compile(keras.optimizers.SGD(0.1, 0.9), "sparse_categorical_crossentropy")
    x, y, path = on_keras.X[:24], on_keras.Y[:24], folder / f"sharded-cut-short-on-{world_group().size}.keras"
    results = []
    for call in (lambda: model.save(path), lambda: model.predict(x, verbose=0)):
        with failing_in_the_second_update():
            model.fit(x, y, shuffle=False, verbose=0)
        results.append([call(), *map(torch.clone, on_keras.weights_of(model))])
    return results


@scenario(2)
@tiny
def sharded_keras_optimizers(folder):
    kinds, results = keras.optimizers, []
    chosen = [LARS(0.1), kinds.Lamb(0.01), kinds.Adafactor(0.01), kinds.Muon(0.01), kinds.RMSprop(clipnorm=0.1)]
    for optimizer in [*chosen, kinds.SGD(0.1, 0.9, use_ema=True, gradient_accumulation_steps=2)]:
        keras.utils.set_random_seed(1)
        limit = keras.constraints.MaxNorm(0.5)
        layers = [keras.layers.Conv2D(3, 3, kernel_constraint=limit), keras.layers.Flatten(), keras.layers.Dense(5)]
        model = keras.Sequential([keras.Input((4, 4, 2)), *layers, keras.layers.Dense(3, "softmax")])
        accelerate(model, Plan(3, **on_keras.PLAN | OPTIMIZER | {"accumulation": 1}))
        model.compile(optimizer, "sparse_categorical_crossentropy")
        model.fit(on_keras.X[:48], on_keras.Y[:48], verbose=0)
        results.append(on_keras.weights_of(model))
    return results


@scenario(2)
@tiny
def sharded_ipu_keras(folder):
    config = ipu.config.IPUConfig()
    config.auto_select_ipus = 2
    config.configure_ipu_system()
    try:
        with ipu.ipu_strategy.IPUStrategy().scope():
            model = on_keras.cnn()
            model.set_gradient_accumulation_options(2, replicated_optimizer_state_sharding=True)
            model.compile(keras.optimizers.SGD(0.01, 0.9), "sparse_categorical_crossentropy")
            model.fit(on_keras.X[:24], on_keras.Y[:24], batch_size=3, verbose=0)
    finally:
        ipu.config.IPUConfig().configure_ipu_system()
    return on_keras.weights_of(model)


@scenario(
    state=((4,), {"sharded": "optimizerState"}),
    weights_with_lamb=((2,), {"sharded": "weight", "lamb": True}),
)
@tiny
def sharded_popart(folder, sharded, lamb=False):
    optimizer = popart.Adam({"defaultEps": (1e-3, True)}, mode=popart.AdamMode.Lamb) if lamb else None
    return on_onnx.popart_sessions(folder, False, sharded, optimizer)


@scenario(2)
@tiny
def sharded_popart_after_an_error(folder):
    builder, _, _, logits = on_onnx.graph()
    with builder.virtualGraph(1):
        loss = builder.aiGraphcore.l1loss([logits], 1)
    options, device = on_onnx.options_for(pipelined=False), popart.DeviceManager().createCpuDevice()
    options.weightTensorLocationSettings.location.replicatedTensorSharding = popart.ReplicatedTensorSharding.On
    flow, optimizer = popart.DataFlow(2, [loss]), popart.ConstSGD(0.1)
    session = popart.TrainingSession(builder.getModelProto(), flow, loss, optimizer, device, userOptions=options)
    for _ in range(2):
        with failing_in_the_second_update():
            on_onnx.run(session, {"x": on_keras.X[:24].reshape(2, 4, 3, 2, 4, 4)})
    session.weightsToHost()
    session.readWeights(popart.PyWeightsIO(weights := {"dense": np.empty((12, 3))}))
    return weights


@scenario(2)
@tiny
def sharded_treadle_train(folder):
    run = folder / f"sharded-run-on-{world_group().size}"
    options = {"model_name": "toy_model_bn", "precision": "64.64", "compile": "off", "batch_size": 8, "epochs": 2}
    options |= {"weight_updates_per_epoch": 3, "optimizer": "lars", "validation_micro_batch_size": 300}
    treadle.train(run_dir=run, **options, **WEIGHTS)
    return checkpoint.read(run / "checkpoints" / "update-000000006", "model")


@scenario(2)
@tiny
def sharded_distillation_resumes_unsharded(folder):
    root = folder / f"sharded-student-on-{world_group().size}"
    photos = world_group().from_rank_zero(lambda: write_photos(root / "photos", 8, (16, 16)))
    options = {"model_name": f"{models.__file__}:network", "precision": "64.64", "compile": "off", "batch_size": 8}
    options |= {"epochs": 2, "num_replicas": 2, "weight_averaging": 0.9, "optimizer": "lars"}
    treadle.train(photos, run_dir=root / "teacher", **options)
    treadle.train(photos, run_dir=root / "student", teacher=root / "teacher", **options, **WEIGHTS)
    last = max((root / "student" / "checkpoints").iterdir())
    first = checkpoint.read(last, "model")
    world_group().any(False)
    world_group().from_rank_zero(lambda: (shutil.rmtree(last), (root / "student" / "summary.json").unlink()))
    treadle.train(resume=root / "student", shard="none")
    assert not list(last.glob("shards-*"))
    torch.testing.assert_close(checkpoint.read(last, "model"), first, rtol=0, atol=1e-9)
    return first


@scenario(4)
def sharded_refusals(folder):
    if world_group().size == 1:
        return

    def refused(text, model=None, optimizer=sgd, batches=(), **plan):
        with pytest.raises(UnsupportedError, match=text), mock.patch.object(shards, "MIN_ELEMENTS", 5):
            trainer_of(model or small_cnn(), optimizer, **WEIGHTS | plan).run(batches)

    refused("cannot split copies of the model that are pipelines", **SPLIT)
    refused("LBFGS cannot be sharded", optimizer=lambda model: torch.optim.LBFGS(model.parameters()))
    refused("Muon cannot be sharded", optimizer=lambda model: torch.optim.Muon([model[4].weight]))
    refused("Rprop cannot be sharded", optimizer=lambda model: torch.optim.Rprop(model.parameters()))
    hooked = sgd(model := small_cnn())
    hooked.register_step_post_hook(print)
    refused("SGD has a step hook", model, lambda _: hooked)
    model[4].weight.register_hook(torch.neg)
    refused(r"4\.weight has a hook", model)
    words = [(torch.zeros(3, 2, dtype=torch.int64), torch.zeros(3, dtype=torch.int64))] * 4
    refused("weight has a sparse gradient", nn.EmbeddingBag(8, 3, sparse=True).double(), batches=words)
    refused("changes weight in its forward pass", nn.EmbeddingBag(8, 3, max_norm=0.1).double(), batches=words)
    model, batches = nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 4)).double(), micro_batches([3] * 4, (4,))
    model[1].register_forward_hook(lambda *call, view=model[0].weight.detach(): call[2] + view[0])  # noqa: B008
    refused(r"reads a view of 0\.weight", model, batches=batches)
    model = nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 4)).double()
    model[1].weight.data = model[0].weight.data.T
    refused(r"0\.weight and 1\.weight are two parameters in the same memory", model, **OPTIMIZER)
    trainer = trainer_of(nn.Linear(128, 128), **WEIGHTS)
    with mock.patch("pathlib.Path.is_dir", return_value=rank() < 3), pytest.raises(ValueError, match="3 cannot see"):
        trainer.save(folder / "not-shared")


@scenario(ragged=((2, 4), {}), branches=((2,), {"branching": True}))
def overlapped(folder, branching=False):
    """NCCL's path, over gloo."""
    early, real = [], Group.start_all_reduce

    def noting(*arguments):
        early.append(torch._C._current_graph_task_id() >= 0)
        return real(*arguments)

    with (
        mock.patch.object(execution, "OVERLAPPING_DEVICES", {"cpu"}),
        mock.patch.object(buckets, "BUCKET_BYTES", 64),
        mock.patch.object(Group, "start_all_reduce", noting),
    ):
        if branching:
            trainer_of(model := Checkpointed().double(), adam, accumulation=2).run(micro_batches([3] * 21, (4,)))
            result = model.state_dict(), on_torch.sparse_gradients(folder)
        else:
            result = on_torch.ragged(folder)
    assert any(early) == (world_group().size > 1)
    return result
