"""CSV lists of images and their labels, as people type them and spreadsheets save them."""

import csv
import itertools
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from treadle.errors import InputError, either
from treadle.vision.data import decode, folders, names, sets
from treadle.vision.data.dataset import Dataset, Images
from treadle.vision.data.known import Shape

_SUFFIXES = (".csv", ".tsv")
_SEPARATORS = ",;\t|"
_TOP_LINES = 50
"""The header is looked for in these."""
# By the letters of a heading. Earlier ones are preferred.
_PATH = ("path", "filepath", "imagepath", "imgpath", "filename", "file", "image", "img", "imagename", "imageid", "id")
_LABEL = ("label", "labels", "class", "classname", "category", "target")
_SET = ("split", "set", "subset", "dataset")
_SPREADSHEET_ERROR = re.compile(r"#(N/A|NV|[A-Z/0]+[!?])")


class _Layout(NamedTuple):
    separator: str
    lines_above: int
    path: int
    label: int
    part: int | None = None
    columns: int = 2


class _Row(NamedTuple):
    path: str
    label: str
    part: str
    line: int


def recognises(path: Path) -> bool:
    """A list in a folder may be something else, such as predictions, so its name or the lack of classes decides."""
    if not path.is_dir():
        return path.suffix.lower() in (*_SUFFIXES, ".txt")
    return (is_named_in(path) or len(folders.subfolders(path)) < 2) and any(map(_layout, _find(path)[0]))


def is_named_in(folder: Path) -> bool:
    return any({*names.TRAINING, "labels"}.intersection(names.words(path.stem)) for path in _find(folder)[0])


def load(path: Path) -> Dataset:
    (source, *rivals), validation_lists, test_lists = _find(path) if path.is_dir() else ([path], [], [])
    if rivals:
        raise InputError(f"{path} holds both {source.name} and {rivals[0].name}; give the one to use")
    rows, notes = list(_rows(source)), []
    training = [row for row in rows if row.part in ("", *names.TRAINING)]
    validation, test = _marked(rows, names.VALIDATION), _marked(rows, names.TEST)
    if not training:
        training, validation, test = (validation, [], test) if validation else (test, [], [])
    if not training:
        raise InputError(f"{source} lists no images")
    if unused := len(rows) - len(training) - len(validation) - len(test):
        notes.append(f"{unused:,} rows of {source.name} are in a further set, which is not used")

    class_names = names.ordered(row.label for row in training)
    spellings: dict[str, str] = {}
    for name in class_names:
        if (other := spellings.setdefault(_gist(name), name)) != name:
            line = max(next(row.line for row in training if row.label == label) for label in (name, other))
            raise InputError(
                f"{source}, line {line}: {other!r} and {name!r} may be one class; spell them alike, or rename one"
            )

    def place(chosen: list[_Row]) -> str:
        if len(chosen) == len(rows):
            return source.name
        marks = dict.fromkeys(row.part for row in chosen)
        return f"the rows of {source.name} " + " or ".join(f"marked {mark}" if mark else "in no set" for mark in marks)

    images = _images(training, source, class_names)
    held = sets.Part(place(validation), _images(validation, source, class_names)) if validation else None
    if not held and validation_lists and (listed := list(_rows(validation_lists[0]))):
        held = sets.Part(validation_lists[0].name, _images(listed, validation_lists[0], class_names))
    notes += _repeats(images)
    data = sets.dataset(f"the list {source}", class_names, sets.Part(place(training), images), held, notes)
    if test:
        return sets.with_test(data, place(test), lambda: _images(test, source, class_names))
    return _with_test_list(data, test_lists[0]) if test_lists else data


def _with_test_list(data: Dataset, source: Path) -> Dataset:
    try:
        rows = list(_rows(source)) if _layout(source) else []
    except (InputError, OSError) as error:
        if data.validation is None:
            raise
        return sets.without_test(data, source.name, error)
    if not rows:  # A competition's test.csv has no labels.
        return sets.without_test(data, source.name, "it has no labels")
    return sets.with_test(data, source.name, lambda: _images(rows, source, data.class_names))


def _marked(rows: list[_Row], words: tuple[str, ...]) -> list[_Row]:
    """Return the rows of the set that the first of these words names."""
    return next(filter(None, ([row for row in rows if row.part == word] for word in words)), [])


def peek_shape(path: Path) -> Shape | None:
    source = _find(path)[0][0] if path.is_dir() else path
    rows = list(itertools.islice(_rows(source), 16))
    return decode.suitable_shape(_files(rows, source)) if rows else None


def _gist(label: str) -> str:
    """Return a label without what typing varies: letter case and width, spaces, unseen characters and a full stop."""
    text = unicodedata.normalize("NFKC", label).casefold()
    return "".join(letter for letter in text if letter.isprintable() and letter != " ").removesuffix(".")


def _repeats(training: Images) -> Iterator[str]:
    uses = Counter(map(os.path.normpath, training.items))
    if repeated := [path for path, count in uses.items() if count > 1]:
        yield f"images that are listed more than once: {len(repeated):,}, such as {repeated[0]}"


def _find(folder: Path) -> tuple[list[Path], list[Path], list[Path]]:
    lists = [path for path in names.files_in(folder) if path.suffix.lower() in _SUFFIXES]
    training, validation, test = names.sets_of(lists, folder)
    return [path for path in training if "labels" in names.words(path.stem)] or training, validation, test


def _lines(source: Path) -> Iterator[str]:
    try:
        with source.open(encoding="utf-8-sig", newline="") as file:
            yield from file
    except UnicodeDecodeError:
        raise InputError(f"{source} is not UTF-8 text; save it as CSV UTF-8") from None


def _layout(source: Path) -> _Layout | None:
    """Find the header or, if an image is listed before any, take the columns to be path and label."""
    for number, line in enumerate(itertools.islice(_lines(source), _TOP_LINES)):
        for separator in _SEPARATORS:
            cells = [
                cell.strip() for cell in next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True))
            ]
            headings = [re.sub(r"[\W_]", "", cell.lower()) for cell in cells]
            path, label, part = (
                next((headings.index(word) for word in choices if word in headings), None)
                for choices in (_PATH, _LABEL, _SET)
            )
            if path is not None and label is not None:
                return _Layout(separator, number + 1, path, label, part, len(cells))
            filled = [place for place, cell in enumerate(cells) if cell]
            images = [place for place in filled if names.is_image(cells[place])]
            if len(filled) == 2 and images:
                layout = _Layout(separator, number, images[0], sum(filled) - images[0], None, len(cells))
                # Under a header that is not understood, the second column could be anything.
                above = [other.strip(f" \r\n{separator}") for other in itertools.islice(_lines(source), number)]
                if any(other.count(separator) == 1 for other in above):
                    return None
                # A faulty first row is not a title.
                listed = (any(names.is_image(cell.strip(' "')) for cell in other.split(separator)) for other in above)
                return layout._replace(lines_above=next(itertools.compress(itertools.count(), listed), number))
    return None


def _rows(source: Path) -> Iterator[_Row]:
    if (layout := _layout(source)) is None:
        raise InputError(
            f"{source} needs a header with a column named {either(_PATH[:1] + _PATH[4:7])}, "
            f"and one named {either(_LABEL[:1] + _LABEL[2:])}"
        )
    lines = itertools.islice(_lines(source), layout.lines_above, None)
    reader = csv.reader(lines, delimiter=layout.separator, skipinitialspace=True)
    line = layout.lines_above + 1
    try:
        for raw in reader:
            cells = [cell.strip() for cell in raw] + [""] * layout.columns
            if any(cells) and not (cells[0].startswith("#") and not names.is_image(cells[layout.path])):
                yield _row(cells, layout, source, line)
            line = layout.lines_above + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{source}, line {line}: {error}; is a quote left open?") from None


def _row(cells: list[str], layout: _Layout, source: Path, line: int) -> _Row:
    path, label, part = cells[layout.path], cells[layout.label], "" if layout.part is None else cells[layout.part]
    if not (path and label):
        problem = f"the {'label' if path else 'path'} is missing"
    elif _SPREADSHEET_ERROR.fullmatch(label):
        problem = f"the label {label!r} is a spreadsheet's error"
    elif any(cells[layout.columns :]):
        problem = f"there are more than {layout.columns} cells; put quotes around one that holds {layout.separator!r}"
    elif not {"\n", "\r"}.isdisjoint(path + label):
        problem = "a cell runs on to the next line; is a quote left open?"
    elif part.lower() not in ("", *names.SETS):
        problem = f"{part!r} is not a set; use train, val or test"
    else:
        # A spreadsheet may have made 3.0 of the class 3.
        label = re.sub(r"^(\d+)[.,]0{1,2}$", r"\1", unicodedata.normalize("NFC", label))
        return _Row(path, label, part.lower(), line)
    raise InputError(f"{source}, line {line}: {problem}")


def _images(rows: list[_Row], source: Path, class_names: tuple[str, ...]) -> Images:
    number = names.Numbers(class_names)
    return Images.of(_files(rows, source), [number(row.label, f"{source}, line {row.line}") for row in rows])


def _files(rows: list[_Row], source: Path) -> list[str]:
    """Paths start at the list's folder or, where that has none of the first few, at a folder beside the list."""
    paths = [os.path.expanduser(row.path.replace("\\", "/")) for row in rows]  # noqa: PTH111
    bases = [source.parent / name for name in ("", source.stem, f"{source.stem}_images", "images")]
    base = next((base for base in bases if any(os.path.isfile(base / path) for path in paths[:20])), bases[0])  # noqa: PTH113
    return [os.path.join(base, path) for path in paths]  # noqa: PTH118
