"""Detects suspect labels: two spellings of one class, and missing-value markers such as `NA`."""

import re
import unicodedata
from collections.abc import Iterable, Mapping

_MISSING = re.compile(
    r"n/?a|-?nan|null|<na>|#na|#n/a n/a|-?1\.#(ind|qnan)|na_(character|integer|real)_|(?-i:None|NaT|\\N)", re.I
)
_UNLABELLED = {"?", "-1"}


def clean(label: str) -> str:
    """Return a label in Unicode's composed form, and 3 for the 3.0 that a spreadsheet may have saved."""
    return re.sub(r"^(\d+)[.,]0{1,2}$", r"\1", unicodedata.normalize("NFC", label))


def is_missing(cell: str) -> bool:
    return bool(_MISSING.fullmatch(cell))


def normalize(label: str) -> str:
    """Remove typing variations: letter case, character width, spaces, invisible characters and a final full stop."""
    text = unicodedata.normalize("NFKC", label).casefold()
    return "".join(letter for letter in text if letter.isprintable() and letter != " ").removesuffix(".")


def near_duplicates(class_names: Iterable[str], *, cased_letters: bool = False) -> tuple[str, str] | None:
    """Return two names that `normalize` makes equal, if any. `cased_letters` allows classes such as A and a."""
    spellings: dict[str, str] = {}
    for name in class_names:
        key = nfc if len(nfc := unicodedata.normalize("NFC", name)) == 1 and cased_letters else normalize(name)
        if (other := spellings.setdefault(key, name)) != name:
            return other, name
    return None


def missing_markers(counts: Mapping[str, int]) -> set[str]:
    """Return the labels that pandas, R or a database write for a missing value. `counts` has the images per label."""
    markers = set(filter(_MISSING.fullmatch, counts))
    if others := [label for label in counts if label not in markers]:
        if all(re.fullmatch("[A-Z]{2}", label) for label in others):  # Among two-letter codes, NA is a region.
            markers.discard("NA")
        # Keep "None" as a class if it looks like one: beside capitalized labels (Mild, Severe), and not the rarest.
        if all(label[0].isupper() for label in others) and counts.get("None", 0) >= min(counts[x] for x in others):
            markers.discard("None")
        # Among words, these mark the images that have no label yet. Among digits or characters, they are classes.
        words = set(others) - _UNLABELLED
        if words and all(len(label) > 1 and not re.match(r"[-+]?\d", label) for label in words):
            markers |= _UNLABELLED & counts.keys()
    return markers
