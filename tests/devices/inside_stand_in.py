"""Runs each front end on the stand-in device, and compares it with the CPU. test_stand_in.py starts this process."""

import copy
import functools
import json
import traceback
from pathlib import Path

import keras
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from keras import layers
from keras.src.backend.torch.ops import core as keras_core
from torch import nn

import popart
import treadle.keras
from tests.cli.commands import printed, probabilities, summary, train, weights
from tests.devices import stand_in
from tests.distillation import models
from tests.popart_front import sessions
from tests.transfer.backbones import save_backbone, write_photos
from treadle import InputError, Plan, Trainer
from treadle.engine import hardware
from treadle.engine.compile import policy
from treadle.engine.loop import Loop
from treadle.onnx.operators import generators
from treadle.vision.training import calibrate
from treadle.vision.training.epochs import EpochLoop
from treadle.vision.transfer import features

DEVICE = stand_in.NAME
stand_in.install()


@pytest.fixture(autouse=True)
def use(monkeypatch, tmp_path, own_cache):
    """Makes the stand-in the default device of treadle and Keras, and returns a function that chooses another."""

    def use(device, keras_default=None):
        monkeypatch.setenv(hardware.DEVICE_VARIABLE, device)
        monkeypatch.setattr(keras_core, "DEFAULT_DEVICE", keras_default or device)

    monkeypatch.setattr(hardware, "_WITHOUT_FLOAT64", {DEVICE})
    monkeypatch.setattr(Loop, "_has_compiler", False)  # Inductor has no code generator for it.
    monkeypatch.setitem(features._MAX_BATCH_SIZE, "cuda", 64)
    monkeypatch.chdir(tmp_path)
    use(DEVICE)
    return use


@pytest.fixture
def strict(monkeypatch):
    """Fails any execution in which the host waits for the device, and the test if there is no execution on it."""
    execute, on_device = Loop.execute, []

    def watched(*args, **kwargs):
        on_device.append(args[0]._device.type == DEVICE)
        with stand_in.no_waiting():
            return execute(*args, **kwargs)

    monkeypatch.setattr(Loop, "execute", watched)
    yield
    assert any(on_device)


@pytest.fixture
def exact(monkeypatch):
    """Fails if a convolution runs on the device while cuDNN may use TF32, or is not deterministic."""
    check, places = stand_in._check, set()

    def watched(op, args, kwargs):
        is_exact = torch.backends.cudnn.deterministic and not torch.backends.cudnn.allow_tf32
        if op.overloadpacket is stand_in.aten.convolution and not is_exact:
            places.add(" ".join(frame.name for frame in traceback.extract_stack() if "/vision/" in frame.filename))
        check(op, args, kwargs)

    monkeypatch.setattr(stand_in, "_check", watched)
    yield
    assert not places


@pytest.fixture(params=["eager", "traced"])
def compile_mode(request, monkeypatch):
    if request.param == "traced":
        monkeypatch.setattr(policy.OpCounter, "break_even", lambda *_: policy.BreakEven(1, 10**9))
    return "auto" if request.param == "traced" else "off"


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp("photos"), 40, signal=25)


def on_both(use, function):
    """Return the function's result on the stand-in, and then on the CPU."""
    results = []
    for device in (DEVICE, "cpu"):
        use(device)
        results.append(function(device))
    return results


def assert_close(actual, expected, tolerance=1e-5):
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(
    "wait",
    [
        lambda x: x.sum().item(),
        lambda x: bool(x.any()),
        torch.Tensor.tolist,
        torch.nonzero,
        lambda x: x[x > 0],
        lambda x: x.new_tensor([1, 2]),
    ],
)
def test_the_stand_in_notices_waiting(wait):
    x = torch.ones(2, device=DEVICE)
    with pytest.raises(stand_in.HostWaited), stand_in.no_waiting():
        wait(x)


def test_the_stand_in_refuses_what_a_gpu_refuses():
    x = torch.ones(2, device=DEVICE)
    for refused in (lambda: x + torch.ones(2), lambda: torch.stack([x[0], torch.ones(())]), x.double, x.numpy):
        with pytest.raises((RuntimeError, TypeError), match=DEVICE + "|same device"):
            refused()
    assert (x + torch.ones(())).tolist() == [2, 2]


def test_the_default_run_predicts_and_exports(use, strict, photos, tmp_path):
    backbone = save_backbone(tmp_path / "backbone")

    def run(device):
        flags = "--epochs", 1, "--image-size", 32, "--precision", "32.32", "--run-dir", device
        assert train(photos, "--weights", backbone, *flags) == 0
        assert summary(device)["device"] == device
        assert summary(device)["updates"]
        return probabilities(device, photos / "red")

    assert_close(*on_both(use, run), 1e-3)
    use(DEVICE)
    assert json.loads(printed("evaluate", DEVICE, "--format", "json"))
    printed("export", DEVICE, "--to", "model.onnx")
    assert_close(probabilities("model.onnx", photos / "red"), probabilities(DEVICE, photos / "red"), 1e-4)


@pytest.mark.parametrize("task", ["multi-label", "regression"])
def test_the_default_run_of_other_tasks(task, strict, photos, tmp_path):
    generator, paths = np.random.default_rng(0), sorted(photos.glob("*/*.png"))
    rows = [f"{path},{int(generator.random() < 0.2)},{int(path.parent.name == 'red')}" for path in paths]
    Path("list.csv").write_text("\n".join(["path,a,b", *rows]))
    flags = "--task", task, "--label-column", "a,b", "--epochs", 1, "--image-size", 32, "--run-dir", "run"
    assert train("list.csv", "--weights", save_backbone(tmp_path / "backbone"), *flags) == 0
    assert printed("predict", "run", paths[0])


def test_a_resnet_recipe(use, strict, compile_mode, photos):
    def run(device):
        flags = (
            "--config",
            "cifar10",
            "--model-name",
            "cifar_resnet8",
            "--epochs",
            1,
            "--weight-updates-per-epoch",
            3,
            "--lr",
            0.001,
        )
        layout = "--micro-batch-size", 4, "--gradient-accumulation-count", 2, "--compile", compile_mode
        assert train(photos, *flags, *layout, "--precision", "32.32", "--augment-on-device", "--run-dir", device) == 0
        return weights(device)

    assert_close(*on_both(use, run), 1e-3)


NETWORK = "--model-name", f"{models.__file__}:network"


@pytest.mark.parametrize("student", [NETWORK, ("--model-name", "cifar_resnet8")], ids=["torch", "keras"])
def test_a_student_with_its_calibration_and_heat_maps(student, use, exact, tmp_path):
    photos, more = write_photos(tmp_path / "photos", 12, (16, 16)), write_photos(tmp_path / "more", 2, (16, 16), seed=1)
    flags = "--epochs", 1, "--weight-updates-per-epoch", 2, "--batch-size", 8, "--validation-split", 0.3
    flags += "--optimizer", "sgd", "--lr", 0.01, "--precision", "32.32", "--compile", "off"
    assert train(photos, *NETWORK, *flags, "--image-size", 20, "--run-dir", "teacher") == 0

    def run(device):
        assert train(photos, "--teacher", "teacher", "--unlabelled", more, *student, *flags, "--run-dir", device) == 0
        model, images = treadle.load(device), sorted(more.glob("*/*"))
        maps = np.array(model.heat_maps(images)) / 255
        scores = [answer.unfamiliarity for answer in model.predict(images)]
        return probabilities(device, more), scores, model.embed(images), maps

    assert_close(*on_both(use, run), 0.01)
    use(DEVICE)
    if student != NETWORK:
        printed("export", DEVICE, "--int8", "--to", "model.onnx")
        assert printed("compare", DEVICE, "teacher", "model.onnx")


def test_an_audit(use, exact, tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "fastest_precision", lambda _: "32.32")
    photos = write_photos(tmp_path / "photos", 15)
    (photos / "red/000.png").rename(photos / "blue/wrong.png")
    flags = "--weights", save_backbone(tmp_path / "backbone"), "--format", "jsonl"
    ours, theirs = on_both(use, lambda _: [*map(json.loads, printed("audit", photos, *flags).splitlines())])
    assert ours[0]["path"] == "blue/wrong.png"
    assert [(x["path"], x["problem"]) for x in ours] == [(x["path"], x["problem"]) for x in theirs]


def test_a_run_in_mixed_precision_is_calibrated_in_float32(photos, monkeypatch):
    read, seen = calibrate.ImageReader, []
    monkeypatch.setattr(calibrate, "ImageReader", lambda *x: seen.append(torch.backends.cudnn.allow_tf32) or read(*x))
    assert train(photos, *NETWORK, "--epochs", 1, "--weight-updates-per-epoch", 1, "--precision", "bf16.32") == 0
    assert set(seen) == {False}


def test_fit_takes_batches_that_are_on_the_device(use):
    def run(device):
        torch.manual_seed(0)
        model, batches = nn.Linear(3, 3), [torch.randn(2, 4, 3).to(device).unbind() for _ in range(3)]
        trainer = Trainer(model, F.mse_loss, torch.optim.SGD(model.parameters(), 0.1), Plan(4, compile="off"))
        trainer.fit(batches, epochs=2, validation=batches, directory=device)
        return [weight.detach().cpu() for weight in model.parameters()]

    assert_close(*on_both(use, run))


def test_a_run_finishes_with_weights_left_on_the_host(photos, monkeypatch):
    """As `--shard weights` and a pipeline of processes leave them."""
    run = EpochLoop.run

    def offloading(loop, *arguments):
        finished, weight = run(loop, *arguments), next(iter(loop._network.tensors().values()))
        weight.data = weight.data.cpu()
        return finished

    monkeypatch.setattr(EpochLoop, "run", offloading)
    flags = "--model-name", "toy_model", "--epochs", 1, "--batch-size", 8, "--precision", "32.32", "--compile", "off"
    assert train(photos, *flags, "--run-dir", "run") == 0


def keras_model():
    keras.utils.set_random_seed(0)
    inner = layers.Conv2D(4, 3), layers.BatchNormalization(), layers.Dropout(0.2), layers.GlobalAveragePooling2D()
    model = keras.Sequential(
        [keras.Input((5, 5, 2)), layers.Rescaling([0.5, 2], -1), *inner, layers.Dense(3, "softmax")]
    )
    model.compile(keras.optimizers.Adam(epsilon=0.1), "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def fit(model, x, y, plan):
    history = treadle.keras.accelerate(model, plan).fit(x, y, validation_data=(x, y), shuffle=False, verbose=0).history
    return [*model.get_weights(), *history.values(), model.predict(x, verbose=0)]


IMAGES, LABELS = np.random.default_rng(0).random((24, 5, 5, 2)), np.arange(24) % 3


def test_keras_starts_from_the_same_weights(use):
    for ours, theirs in zip(*on_both(use, lambda _: keras_model().get_weights()), strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("accumulation", [1, 2])
def test_keras_fit(accumulation, use, strict, compile_mode):
    plan = Plan(4, accumulation=accumulation, compile=compile_mode, seed=0)
    assert_close(*on_both(use, lambda _: fit(keras_model(), IMAGES, LABELS, plan)))


@pytest.mark.parametrize(("ours", "its"), [("cpu", DEVICE), (DEVICE, "cpu")])
def test_keras_fit_when_keras_prefers_another_device(ours, its, use):
    use("cpu")
    expected = fit(keras_model(), IMAGES, LABELS, Plan(4, seed=0))
    use(ours, its)
    assert_close(fit(model := keras_model(), IMAGES, LABELS, Plan(4, seed=0)), expected)
    assert model.weights[0].value.device.type == ours


def test_keras_fit_with_a_mask(use, strict):
    tokens = np.random.default_rng(0).integers(0, 3, (16, 5))

    def run(_):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((5,), dtype="int32"), layers.Embedding(3, 3, mask_zero=True)])
        model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        return fit(model, tokens, tokens, Plan(4, accumulation=2))

    assert_close(*on_both(use, run))


@pytest.mark.parametrize("compile_mode", ["off", "on"])
@pytest.mark.parametrize("optimizer", ["SGD", "Adam"])
def test_a_popart_session(optimizer, compile_mode, use, strict):
    def run(_):
        generator, builder = np.random.default_rng(0), popart.Builder()
        x = builder.addInputTensor(popart.TensorInfo("FLOAT", [2, 2, 4, 4]))
        labels = builder.addInputTensor(popart.TensorInfo("INT32", [2]))
        kernel = builder.addInitializedInputTensor(generator.normal(size=(3, 2, 4, 4)).astype(np.float32))
        logits = builder.aiOnnx.flatten([builder.aiOnnx.relu([builder.aiOnnx.conv([x, kernel])])])
        kept = builder.aiOnnx.dropout([logits], 1, 0.2)[0]
        loss = builder.aiGraphcore.nllloss([builder.aiOnnx.softmax([kept]), labels])
        rule = getattr(popart, optimizer)({"defaultLearningRate": (0.1, False)})
        session = sessions.session_for(builder, [loss], loss, rule, 3, accumulation=2, compile=compile_mode)
        session.setRandomSeed(0)
        inputs = {x: generator.normal(size=(3, 2, 2, 2, 4, 4)).astype(np.float32), labels: np.ones((3, 2, 2), np.int32)}
        return [sessions.run(session, inputs)[loss], *sessions.weights_of(session, kernel)]

    assert_close(*on_both(use, run))


def test_an_onnx_range_of_floats_needs_no_float64_on_the_device():
    result = generators.arange(*torch.tensor([1, 2, 0.25], device=DEVICE))
    assert (result.device.type, result.tolist()) == (DEVICE, [1, 1.25, 1.5, 1.75])


def masked_mean(output, target):
    mask = target >= 0
    return (output.square().sum(1) * mask).sum() / mask.sum().clamp(min=1)


def weighted_by_its_count(output, target):
    return F.cross_entropy(output, target) * (target >= 0).sum()


def counted_by_the_model(output, target):
    return treadle.batch_mean(output.relu().sum(), (output > 0).sum())


def changed_through_a_view(output, target):
    copied = target.clone()
    copied.view(-1).masked_fill_(target == 2, -100)
    return F.cross_entropy(output, copied)


def made_and_changed_through_a_view(output, target):
    mask = torch.ones(4, device=target.device)
    mask.view(-1).masked_fill_(target < 0, 0)
    return (output.square().sum(1) * mask).sum() / mask.sum()


def changed_through_a_view_like_the_output(output, target):
    copied = target.clone()
    copied.view_as(output[:, 0]).masked_fill_(target == 2, -100)
    return F.cross_entropy(output, copied)


def counted_by_its_bits(output, target):
    kept = target.float().view(torch.int32) > 2
    return treadle.batch_mean((output.square().sum(1) * kept).sum(), kept.sum())


def clamped_mean(output, target):
    return F.cross_entropy(output, target).clamp(min=1.2)


def largest_mean(output, target):
    return torch.stack([F.cross_entropy(output, target), F.cross_entropy(-output, target)]).max()


def root_of_a_mean(output, target):
    return F.cross_entropy(output, target).sqrt()


class DriftingWeights(nn.CrossEntropyLoss):
    def forward(self, output, target):
        self.weight = self.weight.roll(1)
        return super().forward(output, target)


CLASS_WEIGHTS = torch.tensor([1.0, 2, 4])


def train_counted(loss, plan, device):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 3), nn.Dropout(0.2))
    batches = [(torch.randn(4, 3), torch.randint(3, (4,))) for _ in range(12)]
    for index, (_, target) in enumerate(batches):
        target[: index % 3] = -100
    trainer = Trainer(model, copy.deepcopy(loss), torch.optim.SGD(model.parameters(), 0.1), plan)
    trainer.run(batches)
    assert model[0].weight.device.type == device
    return [weight.detach().cpu() for weight in model.parameters()]


@pytest.mark.parametrize("loss", [F.cross_entropy, nn.CrossEntropyLoss(CLASS_WEIGHTS), masked_mean])
@pytest.mark.parametrize("layout", [{"accumulation": 2}, {"replicas": 2, "norm_group": 2}], ids=["steps", "group"])
def test_a_count_that_follows_from_the_data_is_never_read(loss, layout, use, strict, compile_mode):
    plan = Plan(4, **layout, compile=compile_mode, seed=0)
    assert_close(*on_both(use, functools.partial(train_counted, loss, plan)))


@pytest.mark.parametrize(
    "loss",
    [
        weighted_by_its_count,
        counted_by_the_model,
        changed_through_a_view,
        made_and_changed_through_a_view,
        changed_through_a_view_like_the_output,
        counted_by_its_bits,
        clamped_mean,
        largest_mean,
        root_of_a_mean,
        DriftingWeights(CLASS_WEIGHTS),
    ],
)
def test_any_other_count_is_read_and_gives_the_result_of_the_cpu(loss, use):
    plan = Plan(4, accumulation=2, compile="off", seed=0)
    assert_close(*on_both(use, functools.partial(train_counted, loss, plan)))


def test_a_models_own_count_covers_its_whole_norm_group(use):
    class Penalised(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            return y + F.mse_loss(y, torch.zeros(y.shape, device=y.device))

    def run(_):
        torch.manual_seed(0)
        model, plan = Penalised(3, 3), Plan(4, replicas=2, norm_group=2, compile="off")
        batches = [(torch.randn(4, 3), torch.randn(4, 3)) for _ in range(6)]
        Trainer(model, F.mse_loss, torch.optim.SGD(model.parameters(), 0.1), plan).run(batches)
        return [weight.detach().cpu() for weight in model.parameters()]

    assert_close(*on_both(use, run))


def test_float64_falls_back_to_the_cpu_unless_the_device_was_asked_for():
    train_counted(F.cross_entropy, Plan(4, precision="64.64"), "cpu")
    with pytest.raises(InputError, match="has no float64"):
        Trainer(nn.Linear(1, 1), F.mse_loss, None, Plan(4, precision="64.64"), device=DEVICE)
