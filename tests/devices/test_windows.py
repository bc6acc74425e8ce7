"""What Linux can show of native Windows: that the commands need nothing POSIX-only, and that paths may have `\\`."""

import json
import ntpath
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.transfer.backbones import CLASSES, save_backbone, write_photos
from treadle import InputError
from treadle.vision.data import archives, names
from treadle.vision.data.formats import masks, nesting


def like_windows(commands, folder):
    """Return each command's exit status, and all that they wrote to stderr."""
    script = Path(__file__).with_name("like_windows.py")
    done = subprocess.run(
        [sys.executable, "-X", "warn_default_encoding", script, json.dumps(commands)],
        cwd=folder,
        env=os.environ | {"XDG_CACHE_HOME": str(folder / "cache")},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads((folder / "statuses.json").read_text()), done.stderr


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_train_predict_and_export_need_nothing_that_windows_lacks(tmp_path):
    photos, backbone = write_photos(tmp_path / "photos", 40, signal=25), str(save_backbone(tmp_path / "backbone"))
    shutil.make_archive(tmp_path / "photos", "zip", photos)
    with tarfile.open(tmp_path / "train-0.tar", "w") as shard:
        for index, image in enumerate(sorted(photos.glob("*/00*.png"))):
            (tmp_path / "label").write_text(image.parent.name)
            shard.add(image, f"{index}.png")
            shard.add(tmp_path / "label", f"{index}.cls")
    flags = ["--weights", backbone, "--epochs", "1", "--image-size", "32", "--precision", "32.32"]
    commands = [
        ["train", "photos.zip", *flags, "--run-dir", "run"],
        ["train", "train-0.tar", *flags, "--run-dir", "shards", "--clean-dir"],
        ["predict", "run", "photos/red/000.png"],
        ["export", "run", "--to", "model.onnx"],
        ["predict", "model.onnx", "photos/red/000.png"],
        ["train", "photos", *flags, "--run-dir", "linked", "--checkpoint-output-dir", "elsewhere"],
    ]
    statuses, errors = like_windows(commands, tmp_path)
    assert statuses == [0, 0, 0, 0, 0, 2], errors
    assert "turn on Developer Mode" in errors
    assert json.loads((tmp_path / "run" / "summary.json").read_text())["updates"] > 0


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_an_audit_a_student_and_its_int8_export_need_nothing_that_windows_lacks(tmp_path):
    write_photos(tmp_path / "photos", 12)
    write_photos(tmp_path / "more", 2, seed=1)
    (tmp_path / "fixes.csv").write_text("path,problem,label,suggestion,action\nred/000.png,label,red,blue,relabel\n")
    save_backbone(tmp_path / "backbone")
    flags = "--epochs 1 --image-size 32 --precision 32.32 --validation-split 0.3"
    student = "--model-name cifar_resnet8 --batch-size 4 --weight-updates-per-epoch 2 --compile off"
    commands = [
        "audit photos --weights backbone --report audit.html --format csv",
        f"train photos --weights backbone --freeze-backbone {flags} --corrections fixes.csv --run-dir teacher",
        f"train photos --teacher teacher --unlabelled more {student} {flags} --run-dir run",
        "predict run more --heat-maps maps",
        "export run --int8 --to model.onnx",
        "export run --to model.onnx",
        "evaluate run --report report.html",
        "compare run teacher model.onnx",
    ]
    statuses, errors = like_windows([command.split() for command in commands], tmp_path)
    assert statuses == [0] * len(commands), errors


@pytest.fixture
def backslashes(monkeypatch):
    monkeypatch.setattr(names, "os", SimpleNamespace(sep="\\"))


def test_a_nested_copy_is_found_in_paths_with_backslashes(backslashes):
    classes = {Path(f"C:/{name}"): [f"C:\\{name}\\0.png"] for name in CLASSES}
    classes[Path("C:/red")] += ["C:\\red\\blue\\0.png", "C:\\red\\green\\0.png"]
    with pytest.raises(InputError, match="looks like a copy"):
        nesting.refuse_nested_copies(classes)


def test_a_mask_is_paired_with_its_photo_in_paths_with_backslashes(backslashes):
    assert masks._names_match(["C:\\cat\\masks\\0.png"], ["C:\\cat\\images\\0.jpg"])


@pytest.mark.parametrize("member", ["D:x.png", "a/D:/x.png"])
def test_no_member_of_an_archive_lands_on_another_drive(member, monkeypatch):
    monkeypatch.setattr(archives, "os", SimpleNamespace(path=ntpath))
    assert archives._parts(member) is None
    assert archives._parts("a/x.png") == ["a", "x.png"]
