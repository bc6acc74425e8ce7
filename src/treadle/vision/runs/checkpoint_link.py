"""A run's link to checkpoints in another folder. That folder names its run, since a copy has the link too."""

import os
import shutil
from pathlib import Path

from treadle import files
from treadle.errors import InputError

OWNER = ".run"


def make(link: Path, target: Path) -> None:
    if any(target.glob("update-*")):
        raise InputError(f"{target} holds another run's checkpoints; choose another --checkpoint-output-dir")
    if target != files.absolute(link):
        link.unlink(missing_ok=True)
        link.symlink_to(target, target_is_directory=True)


def claim(link: Path) -> None:
    if link.is_symlink():
        files.write_bytes(link / OWNER, os.fsencode(files.absolute(link.parent)))


def is_unused(link: Path) -> bool:
    return link.is_symlink() and not any(link.glob("update-*"))


def check(link: Path, *, has_logged: bool) -> None:
    """A link that leads nowhere, or to the empty place of a disk that is not mounted, must not restart the run."""
    lost = [path for path in (link, *link.glob("update-*")) if path.is_symlink() and not path.exists()]
    if lost := lost or [link] * (has_logged and is_unused(link) and not (link / OWNER).exists()):
        raise InputError(
            f"{lost[0]} links to {lost[0].readlink()}, where the run's checkpoints no longer are; "
            "mount or restore them, or point the link at them. To do without them, delete the link"
        )


def detach_copy(link: Path, *, deletes: bool) -> None:
    """Put a copy of the checkpoints in the link's place, if they are another run's.

    Those with no owner on record are taken over, unless the run `deletes` them at its end.
    """
    if not link.is_symlink():
        return
    if (link / OWNER).exists():
        owner = Path(os.fsdecode((link / OWNER).read_bytes()))
        shared = owner != files.absolute(link.parent) and files.absolute(owner / link.name) == files.absolute(link)
    else:
        shared = deletes
    if shared:
        (scratch := link.with_name(files.PARTIAL_PREFIX + link.name)).mkdir(exist_ok=True)
        for folder in link.glob("update-*"):
            shutil.copytree(folder, scratch / folder.name, dirs_exist_ok=True)
        link.unlink()
        scratch.rename(link)
