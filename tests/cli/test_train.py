import shlex
import subprocess
import sys

import filelock
import numpy as np
import pytest
import yaml

from tests.cli.commands import BRIEF, metrics, summary, train, weights
from tests.datasets import write_folders
from treadle.cli.main import main
from treadle.engine import checkpoint
from treadle.vision.data import sources
from treadle.vision.run_files.directory import RunDirectory

pytestmark = pytest.mark.usefixtures("in_scratch_folder")


@pytest.mark.long
def test_the_sample_trains_and_plain_keras_reproduces_the_accuracy(tmp_path, capsys):
    assert train("--epochs", 1, "--precision", "32.32", "--logs-per-epoch", 3) == 0
    (run,) = (tmp_path / "runs").iterdir()
    result, shown = summary(run), capsys.readouterr().out
    assert result["validation_accuracy"] > 0.6
    assert (result["validation_samples"], result["updates"], result["classes"]) == (1000, 93, 10)
    assert result["images_per_second"] > 0
    log = metrics(run)
    assert [(line["updates"], "validation_accuracy" in line) for line in log] == [(31, False), (62, False), (93, True)]
    assert all(word in shown for word in ("recipe  sample", "images/s", "left"))
    assert "\x1b" not in shown

    validation = sources.sample().validation
    np.savez("validation.npz", x=validation.items, y=validation.labels)
    script = (
        "import sys, keras, numpy; data = numpy.load('validation.npz');"
        "output = keras.saving.load_model(sys.argv[1]).predict(data['x'], verbose=0);"
        "assert 'treadle' not in sys.modules and abs(output.sum(1) - 1).max() < 1e-5;"
        "print((output.argmax(1) == data['y']).mean())"
    )
    accuracy = subprocess.check_output([sys.executable, "-c", script, run / "model.keras"], text=True)
    assert float(accuracy) == pytest.approx(result["validation_accuracy"], abs=0.0011)


def test_folders_without_a_validation_set_are_split_and_learnt(tmp_path):
    write_folders(tmp_path / "data", {"dark": 30, "[light]": 30}, (70, 90), "RGB", ".jpg")
    flags = ["--model-name", "cifar_resnet8", "--image-size", 16, "--batch-size", 9, "--epochs", 8, "--lr", 0.05]
    assert train("--dataset-path", "data", "--run-dir", "run", *flags) == 0
    expected = {"validation_accuracy": 1, "validation_samples": 6, "class_names": ["[light]", "dark"], "updates": 48}
    assert summary(tmp_path / "run").items() >= expected.items()


def test_the_saved_recipe_repeats_the_run_and_another_seed_does_not(tmp_path):
    assert train(*BRIEF, "--flip", "--run-dir", "first") == 0
    assert train("--config", "first/config.yaml", "--run-dir", "again") == 0
    assert train("--config", "first/config.yaml", "--run-dir", "other", "--seed", 1) == 0
    np.testing.assert_equal(weights(tmp_path / "again"), weights(tmp_path / "first"))
    assert not np.allclose(weights(tmp_path / "other")[0], weights(tmp_path / "first")[0])


def test_grouped_replicas_give_the_weights_of_one_larger_batch(tmp_path):
    flags = [*BRIEF, "--model-name", "cifar_resnet8", "--precision", "64.64", "--shift", 2, "--validation", "no"]
    assert train(*flags, "--run-dir", "one") == 0
    grouped = "--batch-size", 2, "--num-replicas", 4, "--dbn-replica-group-size", 4
    assert train(*flags, "--run-dir", "four", *grouped) == 0
    one, four = (checkpoint.read(RunDirectory(tmp_path / run).newest_checkpoint())["model"] for run in ("one", "four"))
    assert max((one[name] - four[name]).abs().max() for name in one) < 1e-9
    assert {array.dtype.name for array in weights(tmp_path / "one")} == {"float32"}


@pytest.mark.parametrize(
    ("flags", "shape", "classes"),
    [
        (["--synthetic-data"], [32, 32, 3], 10),
        (["--synthetic-data", "ipu", "--dataset", "imagenet"], [224, 224, 3], 1000),
    ],
)
def test_synthetic_data_needs_no_files(flags, shape, classes, tmp_path):
    assert train(*BRIEF, *flags, "--run-dir", "run") == 0
    assert summary(tmp_path / "run").items() >= {"input_shape": shape, "classes": classes, "updates": 8}.items()


def test_a_dry_run_shows_flags_over_config_over_the_built_in_recipe(tmp_path, capsys):
    (tmp_path / "mine.yaml").write_text("epochs: 7\nlr: 0.5")
    data = "--dataset", "cifar10", "--dataset-path", "absent"
    assert train(*data, "--config", "mine.yaml", "--lr", 2, "--dry-run") == 0
    recipe = yaml.safe_load(capsys.readouterr().out)
    assert (recipe["learning-rate"], recipe["num-epochs"], recipe["model-name"]) == (2, 7, "cifar_resnet20")
    assert [path.name for path in tmp_path.iterdir()] == ["mine.yaml"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--epohcs 3", "there is no flag --epohcs; did you mean --epochs?"),
        ("--epochs", "expected one argument"),
        ("--epochs 0", "num-epochs='0' is not valid"),
        ("--lr fast", "learning-rate='fast' is not valid"),
        ("--model-name vgg", "model-name='vgg' is not valid; use toy_model"),
        ("--optimizer lion", "optimizer='lion' is not valid"),
        ("--optimizer-params {eeta:~1}", "has eeta, but muon takes momentum"),
        ("--lr-schedule stepped", "needs lr-schedule-params"),
        ("--norm-layer {name:~group_norm,num_groups:~5}", "does not divide the 16 channels of conv1_gn"),
        ("--available-memory-proportion 1 2 3", "has 3 values"),
        ("--weights absent.safetensors", "absent.safetensors does not exist"),
        ("--weights imagenet", "name a model on the Hub, as in facebook/dinov2-small"),
        ("--model-name timm/resnet18.a1_in1k", "goes in --weights"),
        ("--dataset data/photos", "for the path data/photos, use --dataset-path"),
        ("--device 0", "CUDA_VISIBLE_DEVICES chooses the GPUs"),
        ("--model-name absent:make", "No module named 'absent'"),
        ("--model-name os:getcwd", "returned a str"),
        ("--pixel-mean 0.1 0.2", "has 2 values for images of 1 channels"),
        ("--pixel-mean 127.5", "pixel-mean has 127.5, but is for pixels from 0 to 1; divide by 255: 0.5"),
        ("--pixel-mean 0.5 --pixel-std 51", "pixel-std has 51"),
        ("--checkpoint-input-dir .", "holds no checkpoints"),
        ("--num-replicas 8 --dbn-replica-group-size 3", "does not divide num-replicas=8; use 1, 2, 4 or 8"),
        ("--global-batch-size 64 --gradient-accumulation-count 2", "give one"),
        ("--global-batch-size 8 --batch-size 64", "is less than the 64 images"),
        ("--batch-size 7000", "there are 6,000 to train on"),
        ("--model-name toy_model --image-size 8", "27x27 or more"),
        ("--shift 28", "out of view"),
        ("--dataset imagenet", "needs its files"),
        ("--dataset-path absent", "absent does not exist"),
        ("--dataset-path .", "has no class folders, CSV list"),
        ("--config absent.yaml", "neither a file nor a built-in recipe"),
        ("--resume", "needs the run's folder"),
        ("--dataset-path ~nobody-at-all/x", "does not exist"),
        ("--resume absent", "no run to resume"),
        ("--run-dir /dev/null/run", "cannot be used"),
        ("photos --dataset-path others", "--dataset-path already names the images"),
        ("--folds 3", "folds cross-validates a linear probe"),
    ],
)
def test_bad_input_gets_one_line_and_status_2_and_writes_nothing(flags, cause, tmp_path, capsys):
    assert train(*(word.replace(":~", ": ") for word in flags.split())) == 2
    shown = capsys.readouterr()
    (line,) = shown.err.splitlines()
    assert cause in line
    assert not shown.out
    assert not list(tmp_path.iterdir())


def test_run_directories_inside_the_dataset_are_not_taken_for_classes(tmp_path):
    write_folders(tmp_path, {"a": 9, "b": 9})
    for flags in ([], ["--run-dir", "mine"], ["--run-dir", "last"]):
        assert train(*BRIEF, "--dataset-path", ".", *flags) == 0
    assert summary(tmp_path / "last")["class_names"] == ["a", "b"]


def test_a_damaged_image_is_named_and_the_advice_works(tmp_path, capsys):
    image = write_folders(tmp_path / "data", {"train/a": 8, "train/b": 8, "val/a": 1}) / "val/a/000.png"
    whole, flags = image.read_bytes(), [*BRIEF, "--dataset-path", "data", "--run-dir", "run"]
    image.write_bytes(b"")
    assert train(*flags) == 2
    assert not (tmp_path / "run").exists()
    image.write_bytes(whole[:200])
    assert train(*flags) == 2
    first, second = capsys.readouterr().err.splitlines()
    assert all(str(image) in line for line in (first, second))
    image.write_bytes(whole)
    assert main(shlex.split(second.split("`")[1])[1:]) == 0


def test_a_run_is_never_overwritten(tmp_path, capsys):
    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    assert train(*BRIEF, "--run-dir", "run") == 0
    before = contents()
    assert train(*BRIEF, "--run-dir", "run") == 2
    assert train(*BRIEF, "--run-dir", "run/checkpoints") == 2
    assert train("--resume", "run", "--epochs", 3) == 2
    assert train(*BRIEF, "--run-dir", "run", "--resume") == 0
    assert contents() == before
    shown = capsys.readouterr()
    assert "already holds a run" in shown.err
    assert "has num-epochs=2; it cannot resume with 3" in shown.err
    assert "already finished" in shown.out


def test_a_run_does_not_resume_while_it_is_running_or_on_other_data(tmp_path, capsys):
    write_folders(tmp_path / "data", {"a": 9, "b": 9})
    assert train(*BRIEF, "--dataset-path", "data", "--run-dir", "run") == 0
    (tmp_path / "run/summary.json").unlink()
    with filelock.FileLock(tmp_path / "run/.lock"):
        assert train("--resume", "run") == 2
    assert "another run is writing" in capsys.readouterr().err
    (tmp_path / "data/a/000.png").unlink()
    assert train("--resume", "run") == 2
    assert "differ from those of the run" in capsys.readouterr().err


@pytest.mark.parametrize("per_epoch", [2, 20])
def test_divergence_stops_the_run_and_keeps_the_last_good_checkpoint(per_epoch, tmp_path, capsys):
    # Each update multiplies the weights by about -100, until they overflow.
    flags = ["--model-name", "toy_model", "--weight-updates-per-epoch", 20, "--batch-size", 4, "--validation", "no"]
    blowing_up = ["--lr", 1e-6, "--lr-schedule", "const", "--weight-decay", 1e8]
    assert train(*flags, *blowing_up, "--epochs", 1, "--ckpts-per-epoch", per_epoch * 5, "--run-dir", "run") == 1
    (line,) = capsys.readouterr().err.splitlines()
    newest = RunDirectory(tmp_path / "run").newest_checkpoint()
    saved = checkpoint.read(newest)
    update = int(line.partition(" at update ")[2].partition(";")[0])
    assert "NaN" in line
    assert str(newest) in line
    assert 0 < update - saved["position"]["updates"] <= 2
    assert all(tensor.isfinite().all() for tensor in saved["model"].values())
    assert not (tmp_path / "run/model.keras").exists()


@pytest.mark.parametrize("under_torchrun", [False, True])
def test_more_processes_than_gpus_are_refused(under_torchrun, monkeypatch, capsys):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setattr("treadle.vision.launch._has_gpu", lambda: True)
    if under_torchrun:
        monkeypatch.setattr("treadle.vision.workers.exit_with_parent", lambda: None)
        monkeypatch.setenv("WORLD_SIZE", "8")
        monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert train(*[] if under_torchrun else ["--processes", "4"]) == 2
    assert "4 processes on this host need a GPU each, but it has 2" in capsys.readouterr().err
