"""`treadle export`."""

import argparse

from treadle.cli.model_commands import model_file
from treadle.vision.run_files.directory import output_file


def run(arguments: argparse.Namespace) -> int:
    model = model_file(arguments)
    target = output_file(arguments.to, ".onnx", model)
    from treadle.vision.export import write
    from treadle.vision.inference.predictor import Predictor

    predictor = Predictor(model, trust=arguments.trust_code)
    write(predictor, target)
    shape, classes = ", ".join(map(str, predictor.card.shape)), len(predictor.card.class_names)
    print(
        f"{target}: images [batch, {shape}], float32 from 0 to 255 -> {predictor.task.output_name} [batch, {classes}]"
    )
    if predictor.card.thresholds:
        print("a label applies if its probability is at least its entry in the metadata's `thresholds`")
    return 0
