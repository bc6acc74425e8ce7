"""The argument parser and its help pages. The flags of `train` come from the table in vision/options/recipe.py.

That table is slow to build, so it is imported where it is used, and `predict` is parsed without it.
"""

import argparse
from collections.abc import Iterable
from typing import Any, NoReturn

from treadle.errors import InputError, join_or, nearest_option
from treadle.version import __version__
from treadle.vision.data.dataset import SETS

_AUDIT_OPTIONS = (
    *("dataset-path", "dataset", "task", "label-column", "path-column", "image-dir", "group-column", "group-pattern"),
    *("skip-unreadable", "weights", "image-size", "resize-mode", "precision", "feature-cache-mib", "seed"),
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(message)


class _GroupHelp(argparse.Action):
    """`--help [GROUP]` of `train` and `summary`: prints that group of flags, or `all`. `const` is the default group."""

    def __call__(self, parser: argparse.ArgumentParser, namespace: object, group: Any, flag: object = None) -> None:
        from treadle.vision.options import recipe

        groups = [*recipe.GROUPS] if group == "all" else [group if group in recipe.GROUPS else self.const]
        if recipe.GRAPHCORE in groups:
            groups.append(recipe.HINTS)
        page = argparse.ArgumentParser(usage=parser.usage, description=parser.description, add_help=False)
        _add_recipe_flags(page, groups, train=parser.prog == "treadle train")
        print(f"{page.format_help()}\nMore flags: {parser.prog} --help GROUP, where GROUP is one of")
        for name, text in {**recipe.GROUPS, "all": "every flag"}.items():
            print(f"  {name:14}{text}")
        parser.exit()


def parse(argv: list[str]) -> argparse.Namespace:
    """Parse the command line. The result's `options` has the recipe flags, and `rest` the script's flags for `run`."""
    parser = _Parser(prog="treadle", description="Train an image classifier on a folder of images, and use it.")
    parser.add_argument("--version", action="version", version=f"treadle {__version__}")
    commands = parser.add_subparsers(dest="command", title="commands", metavar="COMMAND")
    if argv[:1] == ["predict"]:
        _add_model_commands(commands)
        return _parse_known(parser, commands, argv)
    from treadle.vision.options import recipe

    train = commands.add_parser(
        "train",
        help="train a classifier",
        description="Train an image model. DATA is a folder with a subfolder of images for each class, a list (CSV, "
        "JSON or parquet), a folder of lists or shards, or an archive of those. Without it, treadle trains on a sample "
        "of Fashion-MNIST. No flag is required.",
        usage="treadle train [DATA] [flags]",
        add_help=False,
    )
    train.add_argument("data", metavar="DATA", nargs="?")
    _add_audit_command(commands)
    _add_model_commands(commands)
    summary = commands.add_parser(
        "summary",
        help="show a model's layers, their cost, and pipeline stages",
        description="Show the model that `treadle train` would train with the same flags, and propose stages for it.",
        usage="treadle summary [--model-name NAME] [--dataset NAME] [--pipeline-stages N] [flags]",
        add_help=False,
    )
    for command, first_page in {train: recipe.COMMON, summary: recipe.LAYOUT}.items():
        command.add_argument("-h", "--help", action=_GroupHelp, nargs="?", const=first_page)
        _add_recipe_flags(command, [*recipe.GROUPS, recipe.HINTS], train=command is train)
    _add_run_command(commands)
    if argv[:1] == ["run"]:
        end = 3 if argv[1:2] == ["-m"] else 2
        return parser.parse_args(argv[:end], argparse.Namespace(rest=argv[end:]))
    arguments = _parse_known(parser, commands, argv)
    arguments.options = {name: value for name, value in vars(arguments).items() if name in recipe.OPTIONS}
    if (data := getattr(arguments, "data", None)) is not None:
        if "dataset-path" in arguments.options:
            parser.error(f"unexpected argument {data!r}, since --dataset-path already names the images")
        arguments.options["dataset-path"] = data
    if (name := arguments.options.get("dataset")) and "/" in name:
        parser.error(f"--dataset takes a name; for the path {name}, use --dataset-path")
    arguments.words = argv
    return arguments


def _parse_known(parser: argparse.ArgumentParser, commands: Any, argv: list[str]) -> argparse.Namespace:
    """Parse `argv`, and refuse a word that is not known with advice."""
    if any(word.partition("=")[0] == "--device" for word in argv):  # argparse would expand it to --device-mapping.
        parser.error("there is no flag --device; CUDA_VISIBLE_DEVICES chooses the GPUs, or the CPU if it is empty")
    arguments, unknown = parser.parse_known_args(argv)
    if arguments.command in ("predict", "compare") and not any(word.startswith("-") for word in unknown):
        (arguments.paths if arguments.command == "predict" else arguments.runs).extend(unknown)
        unknown = []  # argparse leaves paths after a flag unparsed.
    if unknown:
        word = unknown[0].partition("=")[0]
        if not word.startswith("-"):
            advice = "; to name a folder of images, use --dataset-path" * (arguments.command in ("evaluate", "summary"))
            parser.error(f"unexpected argument {word!r}{advice}")
        flags = commands.choices.get(arguments.command, parser)._option_string_actions
        parser.error(f"there is no flag {word}{nearest_option(word, flags)}")
    if arguments.command is None:
        parser.error("give a command, such as `treadle train`; `treadle --help` lists them")
    return arguments


def _add_audit_command(commands: Any) -> None:
    from treadle.vision.options import recipe

    audit = commands.add_parser(
        "audit",
        help="find wrong labels, copies, outliers and broken files",
        description="List the likely wrong labels, copies, outliers, and blank or unreadable images in DATA, which is "
        "read as `treadle train` reads it and is never changed. To act on them, save --format csv, edit its column "
        "action (auto, relabel, drop or keep), and pass that file to `treadle train --corrections`.",
        usage="treadle audit DATA [flags]",
    )
    audit.add_argument("data", metavar="DATA", nargs="?")
    audit.add_argument("--format", type=str.lower, choices=["table", "csv", "jsonl"], default="table")
    audit.add_argument("--report", metavar="FILE", help="Also write an HTML page with the pictures to FILE.")
    texts = {"weights": "The pretrained model that describes the images. Default: that of `treadle train`."}
    texts |= {"seed": "Seeds the folds.", "skip-unreadable": argparse.SUPPRESS}  # An audit always lists them.
    for name in _AUDIT_OPTIONS:
        settings = {"metavar": recipe.help_metadata(name)["metavar"]}
        settings |= {"nargs": "?", "const": "true"} if name == "skip-unreadable" else {}
        text = texts.get(name, recipe.OPTIONS[name].description)
        audit.add_argument(f"--{name}", dest=name, default=argparse.SUPPRESS, help=text, **settings)


def _add_model_commands(commands: Any) -> None:
    evaluate, predict, export, compare = (
        commands.add_parser(name, help=text, description=f"{text[0].upper()}{text[1:]}.")
        for name, text in {
            "evaluate": "score a trained model on labelled images",
            "predict": "label images with a trained model",
            "export": "write a trained model as an ONNX file that takes any batch size",
            "compare": "compare models on the held-out images that they share, and by size, speed and options",
        }.items()
    )
    for parser in (evaluate, predict, export):
        parser.add_argument("run", metavar="RUN", help="A run directory, or a model file that treadle has written.")
    compare.add_argument("runs", metavar="RUN", nargs="+", help="Runs or model files. The first is the baseline.")
    for parser, text in {
        evaluate: "Labelled images. Default: the run's held-out images.",
        export: "The run's images, if they have moved. They calibrate --int8 and score the file.",
        compare: "Labelled images. Default: the first run's held-out images.",
    }.items():
        add = parser.add_argument
        add("--dataset-path", metavar="PATH", help=text)
        add("--label-column", metavar="A[,B]", help="The list's labels. Default: as in training.")
        add("--path-column", metavar="NAME", help="The list's image paths. Default: as in training.")
        add("--group-column", metavar="NAME", help="The list's groups, or none. Default: as in training.")
        add("--group-pattern", metavar="REGEX", help="Groups by file name. Default: as in training.")
        add("--image-dir", metavar="DIR", help="The folder of the list's images.")
    evaluate.add_argument("--format", type=str.lower, choices=["table", "json", "csv"], default="table")
    evaluate.add_argument("--split", type=str.lower, choices=SETS, help="The set to score. The model has seen train.")
    evaluate.add_argument("--report", metavar="FILE", help="Also write an HTML report to FILE.")
    predict.add_argument("paths", metavar="PATH", nargs="+", help="Images, or folders to search for images.")
    predict.add_argument("--format", type=str.lower, choices=["table", "csv", "jsonl"], default="table")
    predict.add_argument("--top-k", metavar="K", type=int, help="Show the K likeliest classes.")
    predict.add_argument("--threshold", metavar="P", type=float, help="Mark answers less likely than P as unsure.")
    text = "With uncertainty, the images most worth labelling come first."
    predict.add_argument("--order", type=str.lower, choices=["given", "uncertainty"], default="given", help=text)
    predict.add_argument("--heat-maps", metavar="DIR", help="Write pictures of where the model looked into DIR.")
    export.add_argument("--to", metavar="FILE", required=True, help="The .onnx file to write.")
    export.add_argument("--int8", action="store_true", help="Quantise the model, to about a quarter of its size.")
    compare.add_argument("--format", type=str.lower, choices=["table", "json", "csv"], default="table")
    compare.add_argument("--split", type=str.lower, choices=SETS[1:], help="The set to score.")
    for parser in (evaluate, predict, export, compare):
        parser.add_argument("--skip-unreadable", action="store_true", help="Skip images that cannot be read.")
        parser.add_argument("--best", action="store_true", help="Use the best epoch's model, not the last one's.")
        parser.add_argument("--trust-code", action="store_true", help="Allow the model to run its module:function.")


def _add_run_command(commands: Any) -> None:
    run = commands.add_parser(
        "run",
        help="run a script that was written for Graphcore's TensorFlow",
        description="Run a Python program that imports Graphcore's TensorFlow 2, unedited, passing it ARGS.",
        usage="treadle run SCRIPT [ARGS...]\n       treadle run -m MODULE [ARGS...]",
    )
    run.add_argument("target", metavar="SCRIPT", help="The file to run or, after -m, the module.")
    run.add_argument("-m", dest="module", action="store_true", help="Run a module, as `python -m` does.")


def _add_recipe_flags(parser: argparse.ArgumentParser, groups: Iterable[str], *, train: bool) -> None:
    """Add the flags of `groups`. With `train=False` (for `summary`), --resume and --dry-run are left out."""
    from treadle.vision.options import recipe
    from treadle.vision.options.config import BUILT_IN

    for group in groups:
        add = parser.add_argument_group(f"{group} flags").add_argument
        for name in recipe.in_group(group):
            field, settings = recipe.OPTIONS[name], {"metavar": recipe.help_metadata(name)["metavar"]}
            if field.annotation in (bool, bool | None):
                settings = {"metavar": "BOOL", "nargs": "?", "const": "true"}
            elif field.default == ():
                settings |= {"nargs": "*"}
            elif name == "synthetic-data":
                settings |= {"nargs": "?", "const": "host"}
            add(*recipe.spellings(name), dest=name, default=argparse.SUPPRESS, help=field.description, **settings)
        if group == recipe.COMMON and train:
            add("--resume", nargs="?", const=True, metavar="DIR", help="Continue the stopped run in DIR or --run-dir.")
        if group == recipe.RUN:
            text = f"A YAML file of flags, or a built-in recipe: {join_or(BUILT_IN)}."
            add("--config", metavar="NAME|FILE", help=text)
        if group == recipe.RUN and train:
            add("--dry-run", action="store_true", help="Print the recipe: flags over --config over built-in defaults.")
        if group == recipe.GRAPHCORE:
            add("--config-path", metavar="FILE", help="A file of named recipes, like configs.yml. --config picks one.")
