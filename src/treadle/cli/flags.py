"""The argument parser. The flags of `train` come from the recipe's table."""

import argparse
from collections.abc import Callable
from typing import Any, NoReturn

from treadle.cli.tables import PREDICTIONS
from treadle.errors import InputError, either, nearest
from treadle.version import __version__
from treadle.vision.data.dataset import SETS
from treadle.vision.options.config import BUILT_IN
from treadle.vision.options.recipe import ALIASES, COMMON, HINTS, OPTIONS, RUN, extra, in_group

_EPILOG = "Flags override --config, which overrides the built-in recipe for the data. --dry-run shows the result."


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(message)


def parse(argv: list[str]) -> argparse.Namespace:
    """Return the arguments, with the recipe options that were given in `options`, or a script's own in `rest`."""
    parser = _Parser(prog="treadle", description="Train image classifiers, fast, by a batch plan.")
    parser.add_argument("--version", action="version", version=f"treadle {__version__}")
    commands = parser.add_subparsers(dest="command", title="commands", metavar="COMMAND")
    train = commands.add_parser(
        "train",
        help="train a classifier",
        description="Train an image classifier on DATA. With no arguments, it trains on a sample of Fashion-MNIST.",
        usage="treadle train [DATA] [flags]",
        epilog=_EPILOG,
    )
    train.add_argument("data", metavar="DATA", nargs="?", help="The images; the same as --dataset-path.")
    add = _add_recipe_flags(train)
    add("--resume", nargs="?", const=True, metavar="DIR", help="Go on with the run in DIR, or in --run-dir.")
    add("--dry-run", action="store_true", help="Print the resolved recipe as YAML, and stop.")
    _add_model_commands(commands)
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
    if any(word.partition("=")[0] == "--device" for word in argv):  # It would pass for a short --device-mapping.
        parser.error("there is no flag --device; CUDA_VISIBLE_DEVICES chooses the GPUs, or the CPU if it is empty")
    arguments, unknown = parser.parse_known_args(argv)
    if arguments.command == "predict" and not any(word.startswith("-") for word in unknown):
        arguments.paths, unknown = arguments.paths + unknown, []  # Those that came after a flag.
    if unknown:
        word = unknown[0].partition("=")[0]
        if not word.startswith("-"):
            advice = "; to name a folder of images, use --dataset-path" * (arguments.command not in ("export", "train"))
            parser.error(f"{word!r} follows no flag{advice}")
        flags = commands.choices.get(arguments.command, parser)._option_string_actions
        parser.error(f"there is no flag {word}{nearest(word, flags)}")
    if arguments.command is None:
        parser.error("give a command, such as `treadle train`; `treadle --help` lists them")
    arguments.options = {name: value for name, value in vars(arguments).items() if name in OPTIONS}
    if (data := getattr(arguments, "data", None)) is not None:
        if "dataset-path" in arguments.options:
            parser.error(f"{data!r} follows no flag, and --dataset-path already names the images")
        arguments.options["dataset-path"] = data
    if (name := arguments.options.get("dataset")) and "/" in name:
        parser.error(f"--dataset takes a name; for the path {name}, use --dataset-path")
    arguments.words = argv
    return arguments


def _add_model_commands(commands: Any) -> None:
    evaluate, predict, export = (
        commands.add_parser(name, help=text, description=f"{text[0].upper()}{text[1:]}.")
        for name, text in {
            "evaluate": "score a trained model on labelled images",
            "predict": "label images with a trained model",
            "export": "write a trained model as ONNX, for any batch size",
        }.items()
    )
    for parser in (evaluate, predict, export):
        parser.add_argument("run", metavar="RUN", help="A run directory, or a model file that treadle has written.")
    evaluate.add_argument("--dataset-path", metavar="PATH", help="Other images than the run's own.")
    evaluate.add_argument("--format", type=str.lower, choices=["table", "json", "csv"], default="table")
    evaluate.add_argument(
        "--split", type=str.lower, choices=SETS, help="The set to score. train is what the model has seen."
    )
    evaluate.add_argument("--report", metavar="FILE", help="Also write a report, as HTML.")
    predict.add_argument("paths", metavar="PATH", nargs="+", help="Images, or folders of them at any depth.")
    predict.add_argument("--format", type=str.lower, choices=list(PREDICTIONS), default="table")
    export.add_argument("--to", metavar="FILE", required=True, help="The .onnx file to write.")
    for parser in (evaluate, predict):
        parser.add_argument("--skip-unreadable", action="store_true", help="Leave out and count unreadable images.")
    for parser in (evaluate, predict, export):
        parser.add_argument("--best", action="store_true", help="Use the model that validated best, not the last.")
        parser.add_argument("--trust-code", action="store_true", help="Run the module:function that the model names.")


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
        if (group := extra(name)["group"]) not in groups:
            listed = ", ".join(f"--{hint}" for hint in in_group(HINTS)) if group == HINTS else None
            groups[group] = parser.add_argument_group(group, listed)
        settings = {"metavar": extra(name)["metavar"]}
        if field.annotation in (bool, bool | None):
            settings = {"metavar": "BOOL", "nargs": "?", "const": "true"}
        elif field.default == ():
            settings |= {"nargs": "*"}
        elif name == "synthetic-data":
            settings |= {"nargs": "?", "const": "host"}
        spellings = [f"--{spelling}" for spelling in (name, *(a for a, full in ALIASES.items() if full == name))]
        text = field.description or argparse.SUPPRESS
        groups[group].add_argument(*spellings, dest=name, default=argparse.SUPPRESS, help=text, **settings)
    add = groups[COMMON].add_argument
    add("--config", metavar="NAME|FILE", help=f"A YAML file of flags, or a built-in recipe: {either(BUILT_IN)}.")
    groups[RUN].add_argument("--config-path", metavar="FILE", help="Graphcore's file of recipes; --config names one.")
    return add
