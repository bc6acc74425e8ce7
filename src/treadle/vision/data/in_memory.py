"""Writes a frame, a Hugging Face dataset or lists of images and labels into the cache, as a list with its images.

The run then reads that like any other dataset, so it can be resumed, evaluated, and shared by several processes.
"""

import io
import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from xxhash import xxh3_64

from treadle import files
from treadle.errors import InputError
from treadle.vision.data import copies, names
from treadle.vision.data.lists import columns, image_paths
from treadle.vision.data.loading import decode
from treadle.vision.data.reading import Reading
from treadle.vision.data.tables import parquet
from treadle.vision.data.tables.table import PATHS, from_records

TITLE = Path("the data")
"""What messages call the list."""
GROUP_HEADING = "group"
_Record = dict[str, Any]
_ROWS_PER_BATCH = 64


def to_list(data: Any, labels: Any, groups: Any, reading: Reading, parent: Path | None = None) -> Path:
    """Return the path of a list that has `data`'s rows, by default in the cache. The same images are stored once."""
    is_split = isinstance(data, Mapping) and bool(data) and all(names.set_of(str(name)) for name in data)
    if is_split and not (labels is None and groups is None):
        raise InputError("with several sets, give each as a frame, a dataset or a pair (images, labels)")
    parent = parent or copies.folder(copies.IN_MEMORY)
    with tempfile.TemporaryDirectory(dir=parent, prefix=files.PARTIAL_PREFIX) as temporary:
        store, lines = _Store(Path(temporary, "data")), []
        for name, each in data.items() if is_split else [("", data)]:
            records = store.records(_records(each, labels, groups), str(name), reading)
            lines += [json.dumps(record | ({"split": str(name)} if name else {}), default=str) for record in records]
        copies.use(folder := parent / store.digest.hexdigest())
        try:
            store.folder.rename(folder)
        except OSError:
            if not folder.is_dir():  # Otherwise an earlier call, or another process, has stored the same images.
                raise
        text = "\n".join(lines).encode() + b"\n"
        (written := Path(temporary, "list")).write_bytes(text)
        return written.replace(folder / f"{xxh3_64(text).hexdigest()}.jsonl")


@contextmanager
def errors_by_row(listed: Path) -> Iterator[None]:
    """Make errors speak of the data's rows, since the caller has never seen the list that `to_list` wrote."""
    try:
        yield
    except InputError as error:
        if str(listed) not in str(error):
            raise
        text = str(error).replace(f"{listed}, line", f"{TITLE}, row").replace(f"the list {listed}", str(TITLE))
        raise InputError(text.replace(str(listed), str(TITLE))) from None


def to_image(value: Any) -> Image.Image:
    """Return a PIL image as it is, and one for an array of pixels."""
    if isinstance(value, Image.Image):
        return value
    pixels = np.asarray(value)
    is_image_shape = pixels.ndim in (2, 3) and pixels.shape[2:] in ((), (1,), (3,), (4,))
    if pixels.dtype != np.uint8 or not is_image_shape or not pixels.size:
        raise InputError(
            "an image is a path, a PIL image, or a uint8 array of shape [height, width] or [height, width, "
            f"channels]; this is a {type(value).__name__} of {pixels.dtype}, of shape {list(pixels.shape)}"
        )
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


class _Store:
    """Writes images into a folder, and hashes them."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.digest = folder, xxh3_64()
        folder.mkdir()

    def records(self, rows: Iterable[_Record], set_name: str, reading: Reading) -> list[_Record]:
        """Return the rows with plain values, and with a path for each image."""
        records, written, column = list[_Record](), set[int](), ""
        for number, row in enumerate(rows):
            embedded = [key for key, value in row.items() if _is_image(value)]
            records.append({key: _plain(value) for key, value in row.items() if key not in embedded})
            if embedded and (column := column or _image_column(embedded, row, reading)) in embedded:
                try:
                    records[-1][column] = self._write(row[column], f"{names.set_of(set_name) or 'images'}/{number}")
                except (OSError, ValueError) as error:
                    raise InputError(f"{TITLE}, row {number + 1}: {error}") from None
                written.add(number)
        if not records:
            raise InputError(f"there are no images in the {set_name or 'given'} data")
        table = from_records(TITLE, records, lambda row: f"{TITLE}, row {row + 1}")
        column = column or [*records[0]][columns.path_column(table, reading)]
        listed = [row for row, record in enumerate(records) if row not in written and record.get(column) is not None]
        root, cells = reading.image_dir or Path.cwd(), [str(records[row][column]) for row in listed]
        request = image_paths.Request(cells, TITLE, lambda i: table.where(listed[i]), names.set_of(set_name) or "train")
        found = image_paths.Finder(root, only_root=True).find(request)
        if listed and not (found.hits or written):
            advice = "name their folder with image_dir=, or another column with path_column="
            raise InputError(f"no image of the column {column}, such as {cells[0]!r}, is found under {root}; {advice}")
        for row_number, path in zip(listed, found.paths, strict=True):
            records[row_number][column] = path
        return records

    def _write(self, value: Any, stem: str) -> str:
        """Store one image, and return its path. A file's name is kept, for `--group-pattern`."""
        name = ""
        if isinstance(value, Mapping):
            name, value = os.path.basename(value.get("path") or ""), value["bytes"]  # noqa: PTH119
        if not isinstance(value, bytes):
            if file := _own_file(image := to_image(value)):
                return file
            encoded, is_16_bit = io.BytesIO(), image.mode.startswith("I;16")
            # An RGB image keeps its colour profile, because the model decides whether that is applied.
            profile = image.info.get("icc_profile") if image.mode == "RGB" else None
            image = image if is_16_bit else decode.to_display_image(image, to_srgb=not profile)
            image.save(encoded, "PNG", compress_level=1, icc_profile=profile)
            value = encoded.getvalue()
        # Pillow goes by a file's content, so the extension only has to be that of some image.
        path = f"{stem}/{name}" if names.is_image(name) else stem + (".jpg" if value[:2] == b"\xff\xd8" else ".png")
        (self.folder / path).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / path).write_bytes(value)
        self.digest.update(os.fsencode(f"{path} {len(value)} ") + value)
        return path


def _records(data: Any, labels: Any, groups: Any) -> Iterator[_Record]:
    """Yield the rows of a table, or make them from images and their labels."""
    if isinstance(data, tuple) and len(data) == 2 and labels is None and not _is_one_image(data[0]):
        data, labels = data
    if isinstance(data, (str, bytes, os.PathLike)) or not (isinstance(data, Iterable) or hasattr(data, "__getitem__")):
        raise InputError(f"the data is a path, a frame, a Hugging Face dataset or a list of images, not {data!r:.60}")
    rows = _table_rows(data) or (_row(item, is_labelled=labels is not None) for item in data)
    extra = {}
    for name, each in {"labels": labels, "groups": groups}.items():
        if isinstance(each, str) or not (each is None or isinstance(each, Iterable)):
            keyword = f"{name[:-1]}_column="
            raise InputError(f"{name}= takes a value for each image, not {each!r:.60}; to name a column, use {keyword}")
    if labels is not None:
        extra["labels"] = list(_table_rows(labels) or ({"label": label} for label in labels))
    if groups is not None:
        extra["groups"] = [{GROUP_HEADING: group} for group in groups]
    count = 0
    for count, row in enumerate(rows, 1):
        yield row | {key: value for each in extra.values() for x in each[count - 1 : count] for key, value in x.items()}
    for name, each in extra.items():
        if len(each) != count:
            raise InputError(f"there are {count:,} images, but {len(each):,} {name}")


def _row(item: Any, *, is_labelled: bool) -> _Record:
    if isinstance(item, Mapping) and not _is_image(item):
        return {str(key): value for key, value in item.items()}
    if is_labelled:
        return {"image": item if _is_one_image(item) else to_image(item)}
    if not (isinstance(item, (tuple, list)) and len(item) == 2):
        raise InputError("the images have no labels; pass labels=, or a list of (image, label) pairs")
    return {"image": item[0], "label": item[1]}


def _table_rows(data: Any) -> Iterator[_Record] | None:
    """Return the rows if `data` has named columns. The libraries are recognised by their methods, not imported."""
    if hasattr(data, "features") and hasattr(data, "with_format"):
        return _hugging_face_rows(data)
    if hasattr(data, "columns") and hasattr(data, "reset_index"):  # pandas. Its index may hold the file names.
        frame = data.reset_index() if data.index.dtype.kind == "O" and data.index.name not in data.columns else data
        frame = frame.astype(object).where(frame.notna(), None)
        return (
            dict(zip(map(str, frame.columns), row, strict=True)) for row in frame.itertuples(index=False, name=None)
        )
    if convert := getattr(data, "to_dicts", None) or (
        hasattr(data, "column_names") and data.to_pylist
    ):  # Polars, Arrow
        return iter(convert())
    if isinstance(data, Mapping):
        if len({len(x) if isinstance(x, Sized) and not isinstance(x, str) else -1 for x in data.values()} | {-1}) != 2:
            raise InputError("a dict must map train, val and test to data, or headings to columns of equal length")
        return (dict(zip(map(str, data), row, strict=True)) for row in zip(*data.values(), strict=True))
    return None


def _hugging_face_rows(dataset: Any) -> Iterator[_Record]:
    """Yield rows with their images still encoded, so that each has the same bytes as its file."""
    features = dataset.features.to_dict() if dataset.features else {}
    for batch in dataset.with_format("arrow").iter(_ROWS_PER_BATCH):
        named = {name: parquet.named_classes(cells, features.get(name)) for name, cells in batch.to_pydict().items()}
        for row in zip(*named.values(), strict=True):
            values = (x["path"] if isinstance(x, dict) and x.get("bytes", 1) is None else x for x in row)
            yield dict(zip(named, values, strict=True))


def _image_column(embedded: list[str], row: _Record, reading: Reading) -> str:
    keys = {names.heading_key(key): key for key in row}
    if reading.path_column and (named := keys.get(names.heading_key(reading.path_column))):
        return named
    if known := next((keys[key] for key in PATHS if keys.get(key) in embedded), None):
        return known
    if len(embedded) > 1:
        raise InputError(f"{TITLE} has images in {', '.join(embedded)}; choose one with path_column=")
    return embedded[0]


def _is_image(value: Any) -> bool:
    is_encoded = isinstance(value, bytes) or (isinstance(value, Mapping) and isinstance(value.get("bytes"), bytes))
    return is_encoded or isinstance(value, Image.Image) or getattr(value, "ndim", 0) > 1


def _is_one_image(value: Any) -> bool:
    if (ndim := getattr(value, "ndim", 0)) > 2:
        return ndim == 3 and value.shape[2] <= 4
    return isinstance(value, (str, os.PathLike)) or _is_image(value)


def _own_file(image: Image.Image) -> str | None:
    """Return the file that an image was opened from, if it is unchanged. It then has the same identity as that file."""
    if (file := getattr(image, "filename", "")) and image.tell() == 0:
        with suppress(decode.UnreadableImage), decode.opened(path := os.path.abspath(os.fsdecode(file))) as (fresh, _):  # noqa: PTH100
            is_unloaded = bool(getattr(image, "tile", None))
            if (fresh.mode, fresh.size) == (image.mode, image.size) and (
                is_unloaded or fresh.tobytes() == image.tobytes()
            ):
                return path
    return None


def _plain(value: Any) -> Any:
    """Return a value as JSON can hold it."""
    if type(value).__name__ in ("NAType", "NaTType"):  # pandas' missing values
        return None
    if isinstance(value, np.floating):
        value = float(str(value))  # A float32's shortest digits, and not 0.10000000149.
    elif hasattr(value, "tolist") and not (isinstance(value, np.ndarray) and value.ndim):
        value = value.tolist()
    if isinstance(value, (list, tuple, set, frozenset, np.ndarray)):
        return [_plain(item) for item in (sorted(value, key=str) if isinstance(value, (set, frozenset)) else value)]
    return os.fspath(value) if isinstance(value, os.PathLike) else value
