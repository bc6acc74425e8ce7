"""`treadle train`."""

import argparse
import time

from treadle.vision import launch, workers


def run(arguments: argparse.Namespace) -> int:
    started = time.time() - time.process_time()  # Until now, the process has only been loading modules.
    given = arguments.options, arguments.config, arguments.config_path, arguments.resume, arguments.words
    request = launch.Request(*given, started, owns_process=True)
    if not arguments.dry_run:
        return launch.train(request).status
    if workers.is_first():
        launch.show(request)
    return 0
