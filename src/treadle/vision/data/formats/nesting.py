"""Refuses class folders that hold other classes, through a link or as a copy."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from treadle.errors import InputError
from treadle.vision.data import listing
from treadle.vision.data.names import fold


class Links:
    """Knows where the classes and sets of a dataset really are."""

    def __init__(self, folders: Iterable[Path]) -> None:
        self._folders = {listing.real(folder): folder for folder in folders}
        self._above = {parent: folder for real, folder in self._folders.items() for parent in real.parents}

    def check(self, own: Path) -> Callable[[str, Path], None]:
        """Return a check for the links in the class folder `own`."""
        home = listing.real(own)

        def check_link(link: str, target: Path) -> None:
            if target.is_relative_to(home):
                return
            holder = next((self._folders[path] for path in (target, *target.parents) if path in self._folders), None)
            if other := holder or self._above.get(target):
                raise InputError(f"{link} is a link to images of {other}, which is read too; remove the link")

        return check_link


def refuse_aliases(classes: Iterable[tuple[int, Path]]) -> None:
    """Stop if one class's folder is another's, or lies in it."""
    reals = [(listing.real(folder), number, folder) for number, folder in classes]
    owners = {real: (number, folder) for real, number, folder in reals}
    for real, number, folder in reals:
        for other, holder in (owners[path] for path in (real, *real.parents) if path in owners):
            if other != number:
                raise InputError(f"{folder} and {holder} share their images through a link; remove the link")


def refuse_copies(classes: Mapping[Path, Sequence[str]]) -> None:
    """Stop at a class whose subfolders are named like the classes, unless those classes have such subfolders too."""
    known = {fold(folder.name) for folder in classes}
    inner = {fold(folder.name): _subfolders(folder, images) for folder, images in classes.items()}

    def is_divided_alike(name: str) -> bool:
        # Classes 0, 1 and 2 may have a numbered folder for each patient.
        parts = set().union(*inner[name].values()) - {name}
        return any(part in known or (name.isdigit() and part.isdigit()) for part in parts)

    for folder, images in classes.items():
        own = fold(folder.name)
        for parent, parts in inner[own].items():
            others = parts & known - {own}
            only = others == parts and not parent and all("/" in path[len(str(folder)) + 1 :] for path in images)
            if others and (len(parts & known) > 1 or only) and not any(map(is_divided_alike, others)):
                raise InputError(
                    f"{folder / parent} has a folder for the class {min(others)!r}, so it looks like a copy of the "
                    "dataset; move it out, or rename its folders"
                )


def _subfolders(folder: Path, images: Sequence[str]) -> dict[str, set[str]]:
    """Return, for each folder on the way to these images, the names of the next ones."""
    found: dict[str, set[str]] = {}
    start = len(str(folder)) + 1
    for path in sorted({path[start : path.rfind("/")] for path in images} - {""}):
        parts = path.split("/")
        for depth, part in enumerate(parts):
            found.setdefault("/".join(parts[:depth]), set()).add(fold(part))
    return found
