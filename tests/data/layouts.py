"""Writes one labelled set of images in the layouts that datasets are downloaded in."""

import csv
import io
import json
import shutil
import unicodedata
from typing import NamedTuple
from urllib.parse import quote

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from xxhash import xxh3_64_intdigest

from tests.datasets import encoded, write_tar
from treadle.vision.data import sources
from treadle.vision.data.reading import Reading
from treadle.vision.data.splits.identity import with_digests

CLASSES = ("café", "cat", "sea lion")


class Row(NamedTuple):
    part: str
    number: int
    """Numbers restart in each set, so a name alone does not identify an image."""
    label: str
    content: bytes


def picture(seed):
    return encoded(np.random.default_rng(seed).integers(0, 256, (8, 8, 3), np.uint8))


SIZES = {"train": 9, "val": 4, "test": 3}
ROWS = [
    Row(part, n, CLASSES[(n + len(part)) % 3], picture([len(part), n])) for part in SIZES for n in range(SIZES[part])
]
BY_SET = {part: [row for row in ROWS if row.part == part] for part in SIZES}
EXPECTED = {
    {"val": "validation"}.get(part, part): sorted((xxh3_64_intdigest(row.content), row.label) for row in rows)
    for part, rows in BY_SET.items()
}


def read(path, **options):
    return with_digests(sources.find(path, None, Reading(**options)))


def index(data):
    """Each set's images, by content, with their labels as text."""
    return {
        name: sorted(zip(images.digests.tolist(), map(data.label_text, images.labels), strict=True))
        for name, images in data.sets.items()
    }


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def put_images(root, pattern, rows=ROWS):
    for row in rows:
        put(root / pattern.format(**row._asdict()), row.content)


def put_csv(path, header, rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows([header, *rows] if header else rows)
    return put(path, text.getvalue())


def class_folders(root):
    put_images(root, "{part}/{label}/{number}.png")


def wrapper_folders(root):
    put_images(root, "archive/pets/{part}/{label}/{number}.png")
    put(root / "archive/README.md", "Pets")
    put(root / "__MACOSX/archive/._pets", b"")


def doubled_folders(root):
    put_images(root, "seg_{part}/seg_{part}/{label}/{number}.png")
    put(root / "seg_pred/seg_pred/0.png", picture(0))


def kaggle_ids(root):
    put_images(root, "{part}/{number}.png")
    for part, rows in BY_SET.items():
        put_csv(root / f"{part}.csv", ["id", "breed"], [(row.number, row.label) for row in rows])
    put_csv(root / "sample_submission.csv", ["id", "breed"], [(0, "cat")])
    put(root / "train_tfrecords/train00.tfrec", "another copy")


def kaggle_split_column(root):
    put_images(root, "{part}_images/00{number}.png")
    put_images(root, "{part}_masks/00{number}.png", [row._replace(content=picture(0)) for row in ROWS])
    put_csv(root / "labels.csv", ["id_code", "label", "split"], [(x.number, x.label, x.part) for x in ROWS])


def download_in_parts(root):
    for row in ROWS:
        put(root / f"skin_images_part_{row.number % 2}/{row.part}{row.number}.PNG", row.content)
    rows = [(f"{x.part}{x.number}", x.label, "vienna", x.part) for x in ROWS]
    put_csv(root / "skin_metadata.csv", ["image_id", "dx", "dataset", "split"], rows)
    return {"label_columns": ("dx",)}


def named_columns(root):
    put_images(root, "photos/{part}{number}.png")
    put_images(root, "thumbs/{part}{number}.png", [row._replace(content=picture(0)) for row in ROWS])
    rows = [(f"thumbs/{x.part}{x.number}.png", f"photos/{x.part}{x.number}.png", 0, x.label, x.part) for x in ROWS]
    put_csv(root / "survey.csv", ["path", "Full Size", "label", "Art, deutsch", "set"], rows, delimiter=";")
    return {"label_columns": ("Art", "deutsch"), "path_column": "full size"}


def images_elsewhere(root):
    put_images(root.parent, "store/{part}/{number}.png")
    put_csv(root / "labels.csv", ["file", "class", "split"], [(f"{x.number}.png", x.label, x.part) for x in ROWS])
    return {"image_dir": root.parent / "store"}


def paths_from_another_machine(root):
    class_folders(root)
    rows = [(rf"C:\Users\kim\pets\{x.part}\{x.label}\{x.number}.png", x.label) for x in ROWS]
    put_csv(root / "labels.csv", ["path", "label"], rows)


def spaces(root):
    put_images(root, "images/{part} photo {number}.png")
    for part, rows in BY_SET.items():
        put(root / f"meta/{part}.txt", "".join(f"{part} photo {row.number}.png  {row.label} \n" for row in rows))


def lists_of_paths(root):
    put_images(root, "food/images/{label}/{part}{number}.png")
    put(root / "food/meta/labels.txt", "\n".join(CLASSES))
    for part, rows in BY_SET.items():
        put(root / f"food/meta/{part}.txt", "".join(f"{row.label}/{part}{row.number}\n" for row in rows))


def macos_folders(root):
    put_images(
        root, "{part}/{label}/{number}.png", [x._replace(label=unicodedata.normalize("NFD", x[2])) for x in ROWS]
    )


def other_unicode_form(root):
    put_images(root, unicodedata.normalize("NFD", "größe/é{part}{number}.png"))
    put_csv(root / "labels.csv", ["path", "label", "split"], [(f"größe/é{x[0]}{x[1]}.png", x[2], x[0]) for x in ROWS])


def hugging_face_csv(root):
    put_images(root, "data/{part}/{number}.png")
    for part, rows in BY_SET.items():
        put_csv(
            root / f"data/{part}/metadata.csv", ["file_name", "label"], [(f"{x.number}.png", x.label) for x in rows]
        )


def hugging_face_jsonl(root):
    put_images(root, "{part}/{number}.png")
    rows = ({"file_name": f"{row.part}/{row.number}.png", "label": row.label} for row in ROWS)
    put(root / "metadata.jsonl", "\n".join(map(json.dumps, rows)))


def put_parquet(path, rows, names=CLASSES[::-1]):
    images = [{"bytes": row.content, "path": f"{row.number}.png" if row.number % 2 else None} for row in rows]
    table = pa.table({"image": images, "labels": [names.index(x.label) if x.label else -1 for x in rows]})
    features = {"image": {"_type": "Image"}, "labels": {"names": names, "_type": "ClassLabel"}}
    path.parent.mkdir(parents=True, exist_ok=True)
    table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    pq.write_table(table, path, row_group_size=2)


def hugging_face_parquet(root):
    put(root / "README.md", "Pets")
    put_parquet(root / "data/train-00000-of-00002-5e7c8a0b1f2d3e4a.parquet", BY_SET["train"][:5])
    put_parquet(root / "data/train-00001-of-00002-0abcdefabcdef123.parquet", BY_SET["train"][5:])
    put_parquet(root / "data/validation-00000-of-00001.parquet", BY_SET["val"])
    put_parquet(root / "data/test-00000-of-00001.parquet", BY_SET["test"])


def roboflow(root):
    put(root / "README.roboflow.txt", "Exported on 1 May")
    for part, rows in BY_SET.items():
        folder, columns = root / part.replace("val", "valid"), ["sea lion", "Unlabeled", "cat", "café"]
        rows = [*rows, Row(part, 99, "Unlabeled", picture(0))]
        put_images(folder, "{number}_png.rf." + "a" * 32 + ".png", rows)
        lines = [[f"{x.number}_png.rf.{'a' * 32}.png", *(str(int(x.label == c)) for c in columns)] for x in rows]
        put(folder / "_classes.csv", "\n".join(map(", ".join, [["filename", *columns], *lines])))


def annotation(*choices, **fields):
    return {"result": [{"from_name": "animal", "type": "choices", "value": {"choices": choices}}], **fields}


def label_studio_json(root):
    put_images(root, "my photos/{part} {number}.png")
    tasks = [
        {
            "id": number,
            "data": {"image": f"/data/upload/3/0a1b2c{number:02}-{row.part}_{row.number}.png", "split": row.part},
            "annotations": [annotation("dog", was_cancelled=True), annotation(row.label)],
            "predictions": [annotation("dog")],
        }
        for number, row in enumerate(ROWS)
    ]
    tasks.append({"id": 99, "data": {"image": "/data/upload/3/0a1b2c99-new.png", "split": "train"}, "annotations": []})
    put(root / "project-3-at-2026-05-01.json", json.dumps(tasks, indent=1))


def label_studio_csv(root):
    put_images(root, "my photos/{part} {number}.png")
    header = ["annotation_id", "annotator", "choice", "created_at", "id", "image", "lead_time", "split"]
    rows = [
        (3 * n + who, who, label, "May", n, "/data/local-files/?d=" + quote(f"my photos/{x[0]} {x[1]}.png"), who, x[0])
        for n, x in enumerate(ROWS)
        for who, label in enumerate(["dog", x.label, x.label])
    ]
    put_csv(root / "project-3-at-2026-05-01.csv", header, rows, quoting=csv.QUOTE_NONNUMERIC)


def packed(write, kind):
    def write_packed(root):
        write(loose := root.parent / "loose")
        shutil.make_archive(root / "download", kind, loose)

    write_packed.__name__ = f"{write.__name__}_in_{kind}"
    return write_packed


def zips_in_a_zip(root):
    kaggle_ids(loose := root.parent / "loose")
    for part in SIZES:
        shutil.make_archive(loose / part, "zip", loose, part)
        shutil.rmtree(loose / part)
    shutil.make_archive(root / "download", "zip", loose)


def web_dataset(root):
    root.mkdir()
    for part, rows in BY_SET.items():
        members = {f"{x.number}.{kind}": data for x in rows for kind, data in (("png", x[3]), ("cls", x[2].encode()))}
        write_tar(root / f"{part}.tar", members)


LAYOUTS = [
    *(class_folders, wrapper_folders, doubled_folders, kaggle_ids, kaggle_split_column, download_in_parts),
    *(named_columns, images_elsewhere, paths_from_another_machine, spaces, other_unicode_form, hugging_face_csv),
    *(hugging_face_jsonl, hugging_face_parquet, roboflow, label_studio_json, label_studio_csv, web_dataset),
    *(lists_of_paths, macos_folders),
    *(packed(wrapper_folders, "zip"), packed(roboflow, "gztar"), packed(class_folders, "tar"), zips_in_a_zip),
]
