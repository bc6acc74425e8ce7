"""Unfamiliar images and calibration: python -m benchmarks.uncertainty MODEL VALIDATION [OTHER ...]

VALIDATION has a folder of held-out images for each class, and each OTHER has pictures of something else. The
cross-validated calibration error fits a temperature on four fifths of VALIDATION, and applies it to the rest.
"""

import argparse
from pathlib import Path

import numpy as np
from scipy.special import softmax

import treadle
from treadle.vision.data.formats import folders
from treadle.vision.scoring.calibration import fit_temperature

FOLDS = 5


def calibration_error(probabilities, labels):
    stated, right = probabilities.max(1), probabilities.argmax(1) == labels
    return np.abs(np.histogram(stated, 10, (0, 1), weights=stated - right)[0]).sum() / len(labels)


def noise(generator):
    for side in (32, 64, 224, 512) * 8:
        yield generator.integers(0, 256, (side, side, 3), np.uint8)
        yield generator.normal(128, 50, (side, side)).clip(0, 255).astype(np.uint8)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("validation", type=Path)
    parser.add_argument("others", nargs="*")
    arguments, generator = parser.parse_args(), np.random.default_rng(0)
    model, paths = treadle.load(arguments.model), folders.list_images(arguments.validation, [])
    own = model.predict(paths)
    others = {name: model.predict(name) for name in arguments.others}
    for name, answers in ({"validation": own, "noise": model.predict([*noise(generator)])} | others).items():
        print(f"{name}: {np.mean([answer.unfamiliar for answer in answers]):.1%} of {len(answers)} are unfamiliar")
    probabilities = np.array([[*answer.probabilities.values()] for answer in own])
    labels = np.array([model.classes.index(Path(path).parent.name) for path in paths])
    logits, folds = np.log(probabilities.clip(1e-38)), generator.permutation(len(labels)) % FOLDS
    temperatures = np.array([fit_temperature(logits[folds != n], labels[folds != n]) for n in range(FOLDS)])
    crossed = calibration_error(softmax(logits / temperatures[folds, None], 1), labels)
    print(f"calibration error {calibration_error(probabilities, labels):.3f}, or {crossed:.3f} by cross-validation")


if __name__ == "__main__":
    main()
