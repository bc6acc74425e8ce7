"""An archive is unpacked once, inside its own folder, within its limit, and wholly or not at all."""

import io
import os
import tarfile
import time
import zipfile
from contextlib import nullcontext

import filelock
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.data.layouts import picture, read
from tests.datasets import write_tar
from treadle.errors import InputError
from treadle.vision.data import archives, copies

PETS = {"cat/0.png": picture(0), "dog/1.png": picture(1)}


def write_zip(path, members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)


def write(path, members):
    (write_zip if path.suffix == ".zip" else write_tar)(path, members)
    return path


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


kinds = pytest.mark.parametrize("name", ["pets.zip", "pets.tar.gz"])


@kinds
def test_an_archive_is_unpacked_again_only_when_it_changes(name, tmp_path):
    path = write(tmp_path / name, PETS | {"__MACOSX/cat/._0.png": b"fork", "cat/.DS_Store": b""})
    assert files_in(archives.unpacked(path)) == PETS
    (archives.unpacked(path) / "mark").touch()
    assert (archives.unpacked(path) / "mark").exists()
    assert files_in(archives.unpacked(write(path, {"a\\b.png": b"new"}))) == {"a/b.png": b"new"}
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("is_busy", [False, True])
def test_old_copies_are_deleted_unless_a_process_may_be_using_them(is_busy, tmp_path, own_cache, monkeypatch):
    idle, recent, replaced = (archives.unpacked(write(tmp_path / f"{name}.zip", PETS)) for name in "abc")
    (arrays := copies.folder(copies.IN_MEMORY) / "arrays").mkdir()
    for copy, days in ((idle, 31), (arrays, 31), (recent, 29), (replaced, 31)):
        os.utime(copy, (time.time() - days * 86_400,) * 2)
    monkeypatch.setattr(copies, "_in_use", set())  # As in a new process
    (other_process := own_cache / ".users" / "other.lock").touch()
    with filelock.FileLock(other_process) if is_busy else nullcontext():
        read(replaced)
        assert (idle.exists(), arrays.exists(), recent.exists(), replaced.exists()) == (is_busy, is_busy, True, True)
        copies._in_use.clear()
        archives.unpacked(write(tmp_path / "c.zip", {"new.png": b"new"}))
    assert (recent.exists(), replaced.exists()) == (True, is_busy)
    assert is_busy or not other_process.exists()


@kinds
@given(parts=st.lists(st.sampled_from(["a", "..", ".", "", "C:"]), max_size=4), slash=st.sampled_from("/\\"))
def test_no_member_lands_outside_the_folder(name, parts, slash, tmp_path):
    path = write(tmp_path / name, {slash.join([*parts, "x.png"]): b"x"})
    if ".." in parts or parts[:1] in ([""], ["C:"]):
        with pytest.raises(InputError, match="would land outside its folder"):
            archives.unpacked(path)
    else:
        assert list(files_in(archives.unpacked(path)).values()) == [b"x"]


@pytest.mark.parametrize(
    ("kind", "target", "is_inside"),
    [
        (tarfile.SYMTYPE, "../cat/0.png", True),
        (tarfile.LNKTYPE, "cat/0.png", True),
        (tarfile.SYMTYPE, "../../own.png", False),
        (tarfile.LNKTYPE, "{}/own.png", False),
        (tarfile.SYMTYPE, "{}", False),
    ],
)
def test_a_link_is_followed_only_to_a_file_in_the_archive(kind, target, is_inside, tmp_path):
    (tmp_path / "own.png").write_bytes(b"mine")
    with tarfile.open(path := write(tmp_path / "pets.tar", PETS), "a") as archive:
        link = tarfile.TarInfo("dog/link.png")
        link.type, link.linkname = kind, target.format(tmp_path)
        archive.addfile(link, io.BytesIO())
    if is_inside:
        assert files_in(archives.unpacked(path)) == PETS | {"dog/link.png": PETS["cat/0.png"]}
    else:
        with pytest.raises(InputError, match="leads to no file inside it"):
            archives.unpacked(path)


@kinds
@pytest.mark.parametrize(
    "members", [{"big.bmp": bytes(2 << 20)}, {f"{n}": b"" for n in range(300)}], ids=["big", "many"]
)
def test_an_archive_past_the_limit_is_refused_and_leaves_nothing(name, members, tmp_path, own_cache, monkeypatch):
    monkeypatch.setattr(archives, "MIN_LIMIT", 1 << 20)
    monkeypatch.setattr(archives, "MAX_RATIO", 10)
    with pytest.raises(InputError, match="more than its limit of 1 MiB"):
        archives.unpacked(write(tmp_path / name, PETS | members))
    assert not any(files_in(own_cache).values())


@kinds
@given(data=st.data(), cut=st.booleans())
def test_a_damaged_archive_is_refused_or_gives_the_same_images(name, data, cut, tmp_path):
    content = bytearray((path := write(tmp_path / name, PETS)).read_bytes())
    content[at := data.draw(st.integers(0, len(content) - 1))] ^= 0x55
    path.write_bytes(content[:at] if cut else content)
    try:
        assert files_in(archives.unpacked(path)) == PETS
    except InputError as error:
        assert name in str(error)  # noqa: PT017


def test_utf_8_names_are_read_without_the_flag_that_macos_omits(tmp_path):
    path = write(tmp_path / "pets.zip", {"cafXX/0.png": picture(0), "tea/1.png": picture(1)})
    path.write_bytes(path.read_bytes().replace(b"XX/", "é/".encode()))
    data = read(path)
    assert (data.class_names, data.description) == (("café", "tea"), f"class folders in {path}")
