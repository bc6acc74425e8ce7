"""The symlink from a run's checkpoints/ to `--checkpoint-output-dir`.

A copy of a run directory links to the same folder, so that folder's `.run` file records which run owns it.
"""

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
        try:
            link.symlink_to(target, target_is_directory=True)
        except OSError as error:
            raise InputError(
                f"--checkpoint-output-dir needs a symlink at {link}, which cannot be made: {error.strerror}; "
                "leave the flag out, or on Windows turn on Developer Mode"
            ) from None


def claim(link: Path) -> None:
    if link.is_symlink():
        files.write_bytes(link / OWNER, os.fsencode(files.absolute(link.parent)))


def is_unused(link: Path) -> bool:
    return link.is_symlink() and not any(link.glob("update-*"))


def check(link: Path, *, has_logged: bool) -> None:
    """Refuse a dangling link, or one to an empty mount point. Otherwise a resume would silently start from scratch."""
    lost = [path for path in (link, *link.glob("update-*")) if path.is_symlink() and not path.exists()]
    if lost := lost or [link] * (has_logged and is_unused(link) and not (link / OWNER).exists()):
        raise InputError(
            f"{lost[0]} links to {lost[0].readlink()}, but the run's checkpoints are not there; "
            "mount or restore them, or point the link at them. To restart without them, delete the link"
        )


def detach_copy(link: Path, *, will_delete: bool) -> None:
    """If another run owns the linked checkpoints, replace the link with a private copy of them.

    If no owner is recorded, the link is kept, unless this run will delete the checkpoints (`--clean-dir`).
    """
    if not link.is_symlink():
        return
    if (link / OWNER).exists():
        owner = Path(os.fsdecode((link / OWNER).read_bytes()))
        shared = owner != files.absolute(link.parent) and files.absolute(owner / link.name) == files.absolute(link)
    else:
        shared = will_delete
    if shared:
        (scratch := link.with_name(files.PARTIAL_PREFIX + link.name)).mkdir(exist_ok=True)
        for folder in link.glob("update-*"):
            shutil.copytree(folder, scratch / folder.name, dirs_exist_ok=True)
        link.unlink()
        scratch.rename(link)
