"""`treadle train`: passes the parsed flags to `vision.launch`."""

import argparse
import os

from treadle.vision import launch


def run(arguments: argparse.Namespace) -> int:
    inputs = arguments.options, arguments.config, arguments.config_path, arguments.resume, arguments.words
    request = launch.Request(*inputs, arguments.started, owns_process=True)
    if not arguments.dry_run:
        return launch.train(request).status
    if os.environ.get("RANK", "0") == "0":  # Under torchrun, only rank 0 prints.
        launch.print_recipe(request)
    return 0
