import functools
import gzip
import hashlib
import http.server
import os
import tarfile
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.datasets import encoded, write_cifar, write_folders, write_idx, write_records, write_tar
from treadle.errors import InputError
from treadle.vision.data import cache, download, sources
from treadle.vision.data.catalog import DATASETS
from treadle.vision.data.formats import tfrecords
from treadle.vision.data.loading.decode import Preprocessing
from treadle.vision.data.loading.decode_pool import DecodePool
from treadle.vision.data.loading.reader import ImageReader

pytestmark = pytest.mark.usefixtures("own_cache")

PIXELS = np.random.default_rng(0).integers(0, 256, (15, 32, 32, 3), np.uint8)
LABELS = np.array([*range(12), 2, 10, 11])
SETS = {"train": range(12), "val": range(12, 15)}


def as_folders(root):
    for part, indices in SETS.items():
        for n in indices:
            (root / part / str(LABELS[n])).mkdir(parents=True)
            (root / part / str(LABELS[n]) / f"{n}.png").write_bytes(encoded(PIXELS[n]))


def as_sets_in_classes(root):
    for part, indices in SETS.items():
        for n in indices:
            (root / str(LABELS[n]) / part).mkdir(parents=True)
            (root / str(LABELS[n]) / part / f"{n}.png").write_bytes(encoded(PIXELS[n]))


def as_lists(root):
    (root / "images").mkdir()
    for part, indices in SETS.items():
        (root / f"{part}.csv").write_text("path,label\n" + "".join(f"{n}.png,{LABELS[n]}\n" for n in indices))
        for n in indices:
            (root / "images" / f"{n}.png").write_bytes(encoded(PIXELS[n]))


def as_idx(root):
    for part, indices in SETS.items():
        write_idx(root / f"{part}-images-idx4-ubyte", PIXELS[indices])
        write_idx(root / f"{part}-labels-idx1-ubyte.gz", LABELS[indices])


def as_cifar10(root):
    (root := root / "cifar-10-batches-bin").mkdir()
    for name, part in {"data_batch_1": slice(5), "data_batch_2": slice(5, 12), "test_batch": slice(12, 15)}.items():
        write_cifar(root / f"{name}.bin", PIXELS[part], LABELS[part])


def as_cifar100(root):
    for name, part in zip(("train", "test"), SETS.values(), strict=True):
        write_cifar(root / f"{name}.bin", PIXELS[part], LABELS[part], coarse=True)


def as_records(root):
    shards = {"train-00000-of-00002": range(5), "train-00001-of-00002": range(5, 12)}
    for name, indices in (shards | {"validation-00000-of-00001": SETS["val"]}).items():
        examples = [{"image/class/label": LABELS[n] + 1, "image/encoded": encoded(PIXELS[n])} for n in indices]
        write_records(root / name, examples)


def as_tars(root):
    for name, indices in {"my-train-0": range(5), "my-train-1": range(5, 12), "my-val-0": SETS["val"]}.items():
        members = {f"a.b/{n}.PNG": encoded(PIXELS[n]) for n in indices} | {"a.b/._0.PNG": b"a resource fork"}
        write_tar(root / f"{name}.tar", members | {f"a.b/{n}.cls": b"%d\r\n" % LABELS[n] for n in indices})


def contents(images):
    with DecodePool(1) as pool:
        return ImageReader(images, Preprocessing((32, 32, 3)), pool).read(np.arange(len(images))), images.labels


@pytest.mark.parametrize(
    "write", [as_folders, as_sets_in_classes, as_lists, as_idx, as_cifar10, as_cifar100, as_records, as_tars]
)
def test_every_format_gives_the_same_samples_and_labels(write, tmp_path):
    write(tmp_path)
    (tmp_path / ".DS_Store").write_bytes(b"")
    data = sources.find(tmp_path, None)
    assert data.class_names == tuple(map(str, range(12)))
    assert data.shape == sources.peek_shape(tmp_path) == (32, 32, 3)
    for images, indices in zip((data.training, data.validation or data.test), SETS.values(), strict=True):
        np.testing.assert_equal(contents(images), (PIXELS[indices], LABELS[indices]))


CLEAN = "path,label\ncat/000.png,cat\ncat/001.png,cat\ndog/000.png,größer\n"


@pytest.fixture
def read_list(tmp_path):
    write_folders(tmp_path, {"cat": 2, "dog": 1})

    def read(text):
        (tmp_path / "labels.csv").write_bytes(text.encode() if isinstance(text, str) else text)
        data = sources.find(tmp_path, None)
        return data.class_names, data.training.items.tolist(), data.training.labels.tolist()

    return read


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n").replace(",", ";"),
        "sep=;\n" + CLEAN.replace(",", ";").replace("/", "\\"),
        CLEAN.replace("ö", "o\u0308"),
        CLEAN.replace(",", "\t").replace("\n", "\r"),
        "My photographs,,\n,,\n" + CLEAN.replace("\n", ",\n,,\n"),
        CLEAN.partition("\n")[2].replace(",", " , "),
        'No.,Class,"File name",Notes\n1,cat,cat/000.png,"a, b"\n2,"cat",cat/001.png\n3,größer,dog/000.png,',
    ],
)
def test_csv_dialects_and_spreadsheet_quirks_give_the_same_dataset(text, read_list):
    assert read_list(text) == read_list(CLEAN)
    assert read_list(CLEAN)[0] == ("cat", "größer")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "cat/000.png,\n", "line 5: the label is missing"),
        (CLEAN + "cat/000.png,cat,dog\n", "line 5: there are more than 2 cells"),
        (CLEAN + "cat/000.png,Cat\n", "line 5: 'Cat' and 'cat' may be one class"),
        (CLEAN.replace(",cat", ',"cat', 1), "line 2: a cell runs on"),
        (CLEAN + "gone.png,cat\n", "gone.png cannot be read: No such file"),
        (CLEAN.encode("cp1252"), "save it as CSV UTF-8"),
        (CLEAN + "cat/000.png,\uff43a t\u200b.\n", "line 5: .* may be one class"),
        (CLEAN + "cat/000.png,#N/A\n", "line 5: the label '#N/A' is a spreadsheet error"),
        ("cat/000.png,\ncat/001.png,cat\n", "line 1: the label is missing"),
        ("path,label\n", "lists no images"),
    ],
)
def test_a_bad_list_is_refused_with_the_cause(text, message, read_list):
    with pytest.raises(InputError, match=message):
        read_list(text)


@given(text=st.text('pathlbe,;"\n\r\0. ng/', max_size=30), header=st.sampled_from(["", "path,label\n"]))
def test_arbitrary_csv_text_raises_only_input_error(text, header, tmp_path):
    (tmp_path / "list.csv").write_text(header + text)
    with pytest.raises(InputError):
        sources.find(tmp_path / "list.csv", None)


def test_a_split_column_assigns_rows_to_sets(tmp_path):
    write_folders(tmp_path, {"cat": 2, "dog": 1})
    (tmp_path / "out.csv").write_text("path,label,split\ncat/000.png,1.0,Train\ndog/000.png,10,\ncat/001.png,10,val")
    data = sources.find(tmp_path / "out.csv", None)
    assert data.class_names == ("1", "10")
    assert (data.training.labels.tolist(), data.validation.labels.tolist()) == ([0, 1], [1])


def test_repeated_csv_rows_get_a_note(tmp_path):
    write_folders(tmp_path, {"cat": 2, "dog": 1})
    (tmp_path / "train.csv").write_text("cat/000.png,cat\ndog/000.png,dog\n./dog/000.png,dog\n")
    (tmp_path / "val.csv").write_text("cat/001.png,cat\ncat/000.png,cat\n")
    assert sources.find(tmp_path, None).notes == (
        f"some images are listed more than once (1), such as {tmp_path}/dog/000.png",
    )


def test_an_unparsable_csv_is_an_error_only_without_class_folders(tmp_path):
    write_folders(tmp_path, {"a/cat": 1, "a/dog": 1, "b/train_images": 1, "b/test_images": 1})
    (tmp_path / "a/notes.csv").write_bytes(b"caf\xe9")
    assert sources.find(tmp_path / "a", None).class_names == ("cat", "dog")
    (tmp_path / "b/train.csv").write_text("scan,diagnosis\nabc,1\n")
    with pytest.raises(InputError, match=r"train\.csv has the columns scan, diagnosis"):
        sources.find(tmp_path / "b", None)


@pytest.mark.parametrize(
    "shards",
    [
        ("training-data-train-0", "training-data-val-0"),
        ("train/training-0", "val/training-0"),
        ("training/train-0", "training/val-0"),
    ],
)
def test_each_shard_is_assigned_to_exactly_one_set(shards, tmp_path):
    paths = [tmp_path / f"{name}.tar" for name in shards]
    for path in paths:
        path.parent.mkdir(exist_ok=True)
        write_tar(path, {"0.png": encoded(PIXELS[0]), "0.cls": b"0"})
    data = sources.find(tmp_path, None)
    assert [item.shard for item in (*data.training.items, *data.validation.items)] == list(map(str, paths))
    assert len(data.training) == 1


@pytest.mark.parametrize(
    ("files", "notes"),
    [
        ("train-08.tar train-09.tar train-10.tar val-0.tar train-09.tar.gz", []),
        (
            "train-0.tar train-1.tar train-4.tar val-0.tar",
            ["shards may be missing: the numbering of ./train-*.tar skips 2 (2 skipped in all)"],
        ),
        ("train-0.tar val.tar.gz", ["not using ./val.tar.gz: compressed shards must be unpacked first"]),
    ],
)
def test_shards_that_may_be_missing_are_noted(files, notes, tmp_path):
    for name in files.split():
        write_tar(tmp_path / name, {"0.png": encoded(PIXELS[0]), "0.cls": b"0"})
    assert [note.replace(str(tmp_path), ".") for note in sources.find(tmp_path, None).notes] == notes


def test_a_missing_cifar_file_is_noted(tmp_path):
    for name in ("data_batch_1", "data_batch_2", "data_batch_4", "data_batch_5", "test_batch"):
        write_cifar(tmp_path / f"{name}.bin", PIXELS[:2], LABELS[:2])
    assert sources.find(tmp_path, None).notes == (f"{tmp_path} is only a part of CIFAR-10: it lacks data_batch_3.bin",)
    write_cifar(tmp_path / "data_batch_3.bin", PIXELS[:2], LABELS[:2])
    assert sources.find(tmp_path, None).notes == ()


def test_set_folders_inside_classes_are_read_and_stray_images_get_a_note(tmp_path):
    write_folders(tmp_path, {"a": 1, "a/train": 2, "a/val": 1, "a/test": 3, "b/Train": 1})
    data = sources.find(tmp_path, None)
    assert (data.training.labels.tolist(), data.validation.labels.tolist()) == ([0, 0, 1], [0])
    assert data.test.labels.tolist() == [0, 0, 0]
    assert data.notes == (f"not using {tmp_path}/a/000.png: not in a class's train, val or test folder",)
    with pytest.raises(InputError, match="c has no train folder"):
        sources.find(write_folders(tmp_path, {"c": 1}), None)


def test_a_tar_sample_with_no_label_no_image_or_a_link_is_refused(tmp_path):
    shard, image = tmp_path / "a.tar", encoded(PIXELS[0])
    write_tar(shard, {"0.png": image, "0.json": b'{"label": null}'})
    with pytest.raises(InputError, match=r"0\.png has no label"):
        sources.find(shard, None)
    write_tar(shard, {"0.png": image, "0.cls": b"0", "1.dcm": b"", "1.cls": b"1"})
    with pytest.raises(InputError, match=r"1\.cls has no image"):
        sources.find(shard, None)
    with tarfile.open(shard, "a") as archive:
        link = tarfile.TarInfo("1.png")
        link.type, link.linkname = tarfile.LNKTYPE, "0.png"
        archive.addfile(link)
    with pytest.raises(InputError, match=r"1\.png is a link"):
        sources.find(shard, None)


def test_cifar_reads_one_class_name_per_line_and_refuses_the_wrong_dataset_name(tmp_path):
    write_cifar(tmp_path / "data_batch_1.bin", PIXELS[:10], np.array(DATASETS["cifar10"].first_labels))
    (tmp_path / "batches.meta.txt").write_bytes(b"".join(b"kind %d \r\n" % n for n in range(10)) + b"\n")
    assert sources.find(tmp_path, "cifar10").class_names == tuple(f"kind {n}" for n in range(10))
    with pytest.raises(InputError, match="holds cifar10, not cifar100"):
        sources.find(tmp_path, "cifar100")


@pytest.mark.parametrize(("write", "name"), [(as_records, "train-00001-of-00002"), (as_tars, "my-train-1.tar")])
@given(share=st.floats(0.001, 0.85))
def test_a_truncated_shard_is_refused(write, name, share, tmp_path_factory):
    write(root := tmp_path_factory.mktemp("cut"))
    os.truncate(root / name, int(len((root / name).read_bytes().rstrip(b"\0")) * share) // 512 * 512 + 512)
    with pytest.raises(InputError, match=name):
        sources.find(root, None)


def test_missing_damaged_or_compressed_tfrecord_shards_are_reported(tmp_path):
    as_records(tmp_path)
    shard = tmp_path / "train-00000-of-00002"
    intact = shard.read_bytes()
    for content, message in [(intact[:99] + b"!" + intact[100:], "checksum"), (gzip.compress(intact), "is compressed")]:
        shard.write_bytes(content)
        with pytest.raises(InputError, match=message):
            sources.find(tmp_path, None)
    shard.unlink()
    with pytest.raises(InputError, match=r"1 of the 2 shards train-\*; number 0 is missing"):
        sources.find(tmp_path, None)


def test_repeated_tfrecord_class_names_are_made_unique(tmp_path):
    texts = enumerate([b"crane", b"tench", b"crane"], start=1)
    image = {"image/encoded": encoded(PIXELS[0])}
    write_records(tmp_path / "a.tfrecords", [image | {"image/class/label": n, "image/class/text": t} for n, t in texts])
    assert sources.find(tmp_path, None).class_names == ("crane 0", "tench", "crane 2")


def test_a_shard_is_indexed_once_until_it_changes(tmp_path, monkeypatch):
    scanned, scan = [], tfrecords._records
    monkeypatch.setattr(cache, "MIN_BYTES_TO_CACHE", 0)
    monkeypatch.setattr(tfrecords, "_records", lambda path: scanned.append(path.name) or scan(path))
    as_records(tmp_path)
    sources.find(tmp_path, None)
    write_records(
        tmp_path / "validation-00000-of-00001", [{"image/encoded": encoded(PIXELS[0]), "image/class/label": 4}]
    )
    data = sources.find(tmp_path, None)
    assert scanned[3:] == ["validation-00000-of-00001"]
    np.testing.assert_equal(contents(data.training), (PIXELS[:12], LABELS[:12]))
    assert data.validation.labels.tolist() == [3]


def test_unreadable_images_in_a_shard_are_reported_or_skipped(tmp_path):
    members = {f"{n}.png": encoded(PIXELS[n])[: 200 if n == 1 else None] for n in range(3)}
    write_tar(tmp_path / "a.tar", members | {f"{n}.json": b'{"label": "c%d"}' % (n // 2) for n in range(3)})
    with pytest.raises(InputError, match=r"1\.png in .*a\.tar cannot be read"):
        contents(sources.find(tmp_path, None).training)
    data = sources.find(tmp_path, None, skip_unreadable=True)
    np.testing.assert_equal(contents(data.training), (PIXELS[[0, 2]], [0, 1]))
    assert (len(data.skipped), data.class_names) == (1, ("c0", "c1"))


@pytest.fixture
def mirror(tmp_path_factory, monkeypatch):
    """Serves small stand-ins for MNIST and CIFAR-10, and lists the requests."""
    root, requests = tmp_path_factory.mktemp("mirror"), []
    as_cifar10(root)
    cifar, mnist = root / "cifar-10-batches-bin", root / "mnist"
    write_tar(cifar / "cifar-10-binary.tar.gz", {f"../{path.name}": path.read_bytes() for path in cifar.iterdir()})
    mnist.mkdir()
    for name in DATASETS["mnist"].files:
        write_idx(mnist / name, PIXELS[..., 0] if "images" in name else LABELS)
    for name in ("mnist", "cifar10"):
        info = DATASETS[name]
        sums = {file: hashlib.sha256((root / info.folder / file).read_bytes()).hexdigest() for file in info.files}
        monkeypatch.setitem(DATASETS, name, info._replace(files=sums))

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            requests.append(self.path)

    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=root)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setenv(download.MIRROR_VARIABLE, f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield root, requests
        server.shutdown()


@pytest.mark.parametrize("in_cache", [True, False])
def test_a_dataset_is_downloaded_once(in_cache, mirror, tmp_path, own_cache):
    for _ in range(2):
        data = sources.find(None if in_cache else tmp_path / "new", "cifar10")
        np.testing.assert_equal(contents(data.training), (PIXELS[:12], LABELS[:12]))
    assert mirror[1] == ["/cifar-10-batches-bin/cifar-10-binary.tar.gz"]
    assert str(own_cache if in_cache else tmp_path) in data.description


def test_a_corrupt_download_is_discarded_and_fetched_again(mirror, tmp_path):
    root, requests = mirror
    served = root / "mnist/t10k-images-idx3-ubyte.gz"
    intact = served.read_bytes()
    served.write_bytes(intact[:-1])
    with pytest.raises(ConnectionError, match="does not match its checksum"):
        sources.find(tmp_path, "mnist")
    assert not list(tmp_path.rglob("*t10k*"))
    served.write_bytes(intact)
    assert len(sources.find(tmp_path, "mnist").test) == 15
    assert len(requests) == 5


def test_nothing_is_downloaded_if_the_path_already_has_a_dataset(mirror, tmp_path):
    assert sources.find(write_folders(tmp_path, {"a": 1, "b": 1}), "cifar10").class_names == ("a", "b")
    assert not mirror[1]
