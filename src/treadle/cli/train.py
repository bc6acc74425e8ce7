"""`treadle train`: passes the parsed flags to `vision.launch`."""

import argparse

from treadle.vision import launch, workers


def run(arguments: argparse.Namespace) -> int:
    inputs = arguments.options, arguments.config, arguments.config_path, arguments.resume, arguments.words
    request = launch.Request(*inputs, arguments.started, owns_process=True)
    if not arguments.dry_run:
        return launch.train(request).status
    if workers.is_rank_zero():
        launch.print_recipe(request)
    return 0
