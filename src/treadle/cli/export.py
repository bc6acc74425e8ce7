"""`treadle export`."""

import argparse

from treadle.cli.model_commands import data_options, model_file
from treadle.vision.inference.predictor import Predictor
from treadle.vision.run_files.directory import output_file


def run(arguments: argparse.Namespace) -> int:
    model = model_file(arguments)
    target = output_file(arguments.to, ".onnx", model)
    from treadle.vision.export import writing  # Loads torch.

    writing.export(Predictor(model, trust=arguments.trust_code), target, data_options(arguments), int8=arguments.int8)
    return 0
