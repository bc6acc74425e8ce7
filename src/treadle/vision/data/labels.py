"""Labels that may not be classes: two spellings of one, and marks for a missing value."""

import re
import unicodedata
from collections.abc import Iterable, Mapping

_MISSING = re.compile(
    r"n/?a|-?nan|null|<na>|#na|#n/a n/a|-?1\.#(ind|qnan)|na_(character|integer|real)_|(?-i:None|NaT|\\N)", re.I
)


def gist(label: str) -> str:
    """Return a label without what typing varies: letter case and width, spaces, unseen characters and a full stop."""
    text = unicodedata.normalize("NFKC", label).casefold()
    return "".join(letter for letter in text if letter.isprintable() and letter != " ").removesuffix(".")


def twins(class_names: Iterable[str], *, letters: bool = False) -> tuple[str, str] | None:
    """Return two names that may be one class. With `letters`, `A` and `a` are two, as in a set of characters."""
    spellings: dict[str, str] = {}
    for name in class_names:
        letter = unicodedata.normalize("NFC", name)
        if (other := spellings.setdefault(letter if letters and len(letter) == 1 else gist(name), name)) != name:
            return other, name
    return None


def is_missing(label: str) -> bool:
    """Whether pandas, R or a database writes this for no value."""
    return bool(_MISSING.fullmatch(label))


def missing(counts: Mapping[str, int]) -> set[str]:
    """Return the labels that stand for no value, given how many images each label has."""
    found = set(filter(is_missing, counts))
    if others := [label for label in counts if label not in found]:
        if all(re.fullmatch("[A-Z]{2}", label) for label in others):  # Namibia, or North America.
            found.discard("NA")
        # A grade, as beside Mild and Severe. Python's None is seldom as common as a class.
        if all(label[0].isupper() for label in others) and counts.get("None", 0) >= min(counts[x] for x in others):
            found.discard("None")
    return found
