"""`treadle run`."""

import argparse
from pathlib import Path

from treadle.errors import InputError


def check(arguments: argparse.Namespace) -> None:
    if not (arguments.module or Path(arguments.target).exists()):
        raise InputError(f"there is no script {arguments.target}; to run a module, use `treadle run -m MODULE`")


def run(arguments: argparse.Namespace) -> int:
    from treadle.compat import launch

    launch.run(arguments.target, arguments.rest, module=arguments.module)
    return 0
