"""The argument parser. The flags of `train` come from the recipe's table."""

import argparse
from collections.abc import Callable
from importlib.metadata import version
from typing import Any, NoReturn

from treadle.errors import InputError, either, nearest
from treadle.vision.config import BUILT_IN
from treadle.vision.recipe import ALIASES, COMMON, OPTIONS

_EPILOG = "Flags override --config, which overrides the built-in recipe for the data. --dry-run shows the result."


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(message)


def parse(argv: list[str]) -> argparse.Namespace:
    """Return the arguments, with the recipe options that were given in `options`, or a script's own in `rest`."""
    parser = _Parser(prog="treadle", description="Train image classifiers, fast, by a batch plan.")
    parser.add_argument("--version", action="version", version=f"treadle {version('treadle')}")
    commands = parser.add_subparsers(dest="command", title="commands", metavar="COMMAND")
    train = commands.add_parser(
        "train",
        help="train a classifier",
        description="Train an image classifier. With no flags, it trains on a sample of Fashion-MNIST.",
        usage="treadle train [flags]",
        epilog=_EPILOG,
    )
    add = _add_recipe_flags(train)
    add("--resume", nargs="?", const=True, metavar="DIR", help="Go on with the run in DIR, or in --run-dir.")
    add("--dry-run", action="store_true", help="Print the resolved recipe as YAML, and stop.")
    summary = commands.add_parser(
        "summary",
        help="show a model's layers, their cost, and pipeline stages",
        description="Show the model that `treadle train` would train with these flags, and propose stages for it.",
        usage="treadle summary [--pipeline-stages N] [flags]",
    )
    _add_recipe_flags(summary)
    _add_run(commands)
    if argv[:1] == ["run"]:
        end = 3 if argv[1:2] == ["-m"] else 2
        return parser.parse_args(argv[:end], argparse.Namespace(rest=argv[end:]))
    arguments, unknown = parser.parse_known_args(argv)
    if unknown:
        word = unknown[0].partition("=")[0]
        if not word.startswith("-"):
            parser.error(f"{word!r} follows no flag; to train on a folder, use --dataset-path")
        flags = [f"--{name}" for name in (*OPTIONS, *ALIASES, "config", "resume", "dry-run")]
        parser.error(f"there is no flag {word}{nearest(word, flags)}")
    if arguments.command is None:
        parser.error("give a command, such as `treadle train`; `treadle --help` lists them")
    arguments.options = {name: value for name, value in vars(arguments).items() if name in OPTIONS}
    arguments.words = argv
    return arguments


def _add_run(commands: Any) -> None:
    run = commands.add_parser(
        "run",
        help="run a script that was written for Graphcore's TensorFlow",
        description="Run a Python program that imports Graphcore's TensorFlow 2, unedited. It gets all of ARGS.",
        usage="treadle run SCRIPT [ARGS...]\n       treadle run -m MODULE [ARGS...]",
    )
    run.add_argument("target", metavar="SCRIPT", help="The file to run or, after -m, the module.")
    run.add_argument("-m", dest="module", action="store_true", help="Run a module, as `python -m` does.")


def _add_recipe_flags(parser: argparse.ArgumentParser) -> Callable[..., object]:
    """Return the function that adds one more to the most used."""
    groups = {COMMON: parser.add_argument_group(COMMON)}
    for name, field in OPTIONS.items():
        extra: Any = field.json_schema_extra
        if extra["group"] not in groups:
            groups[extra["group"]] = parser.add_argument_group(extra["group"])
        settings = {"metavar": extra["metavar"]}
        if field.annotation is bool:
            settings = {"metavar": "BOOL", "nargs": "?", "const": "true"}
        elif field.default == ():
            settings |= {"nargs": "*"}
        elif name == "synthetic-data":
            settings |= {"nargs": "?", "const": "host"}
        spellings = [f"--{spelling}" for spelling in (name, *(a for a, full in ALIASES.items() if full == name))]
        groups[extra["group"]].add_argument(
            *spellings, dest=name, default=argparse.SUPPRESS, help=field.description, **settings
        )
    add = groups[COMMON].add_argument
    add("--config", metavar="NAME|FILE", help=f"A YAML file of flags, or a built-in recipe: {either(BUILT_IN)}.")
    return add
