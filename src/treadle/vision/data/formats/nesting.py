"""Refuses class folders that contain another class's images, through a symlink or a nested copy of the dataset."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from treadle.errors import InputError
from treadle.vision.data import listing
from treadle.vision.data.names import casefold, slashed


class LinkChecker:
    """Refuses symlinks that lead from one class folder into any of `folders`, the dataset's classes and sets."""

    def __init__(self, folders: Iterable[Path]) -> None:
        self._folders = {listing.real_path(folder): folder for folder in folders}
        self._ancestors = {parent: folder for resolved, folder in self._folders.items() for parent in resolved.parents}

    def check(self, class_folder: Path, link: str, target: Path) -> None:
        if target.is_relative_to(listing.real_path(class_folder)):
            return
        container = next((self._folders[path] for path in (target, *target.parents) if path in self._folders), None)
        if other := container or self._ancestors.get(target):
            raise InputError(f"{link} is a link to images of {other}, so they would be read twice; remove the link")


def refuse_linked_classes(classes: Iterable[tuple[int, Path]]) -> None:
    """Raise if a class's folder, with symlinks resolved, is or lies inside the folder of another class."""
    resolved = [(listing.real_path(folder), label, folder) for label, folder in classes]
    owners = {target: (label, folder) for target, label, folder in resolved}
    for target, label, folder in resolved:
        for other_label, other in (owners[path] for path in (target, *target.parents) if path in owners):
            if other_label != label:
                raise InputError(f"{folder} and {other} share their images through a link; remove the link")


def refuse_nested_copies(classes: Mapping[Path, Sequence[str]]) -> None:
    """Raise if a class folder seems to hold a copy of the dataset, because its subfolders are named like classes."""
    classes = {folder: [*map(slashed, images)] for folder, images in classes.items()}
    class_names = {casefold(folder.name) for folder in classes}
    trees = {casefold(folder.name): _folder_tree(folder, images) for folder, images in classes.items()}

    def is_nested_too(name: str) -> bool:
        # If class `name` has such subfolders too, they are no copy: classes 0, 1, 2 may each hold patients 1, 2, 3.
        children = set().union(*trees[name].values()) - {name}
        return any(child in class_names or (name.isdigit() and child.isdigit()) for child in children)

    for folder, images in classes.items():
        class_name = casefold(folder.name)
        for parent, children in trees[class_name].items():
            others = children & class_names - {class_name}
            only_classes = others == children and not parent and all("/" in x[len(str(folder)) + 1 :] for x in images)
            if others and (len(children & class_names) > 1 or only_classes) and not any(map(is_nested_too, others)):
                raise InputError(
                    f"{folder / parent} has a folder for the class {min(others)!r}, so it looks like a copy of the "
                    "dataset; move it out, or rename its folders"
                )


def _folder_tree(folder: Path, images: Sequence[str]) -> dict[str, set[str]]:
    """Map each folder that leads to one of `images`, relative to `folder`, to its subfolders' case-folded names."""
    tree: dict[str, set[str]] = {}
    start = len(str(folder)) + 1
    for path in sorted({path[start : path.rfind("/")] for path in images} - {""}):
        parts = path.split("/")
        for depth, part in enumerate(parts):
            tree.setdefault("/".join(parts[:depth]), set()).add(casefold(part))
    return tree
