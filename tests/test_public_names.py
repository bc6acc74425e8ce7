"""Each promised name is there after a plain import of its package."""

import subprocess
import sys

PROMISED = {
    "treadle": "DimensionError Execution InputError Model Plan SyntheticData Trainer UnsupportedError "
    "keep_freed_memory load train",
    "treadle.keras": "OutfeedQueue accelerate enqueuers lower optimizers",
    "treadle.onnx": "Backend Module load save",
}
SCRIPT = """
import importlib, sys
for package in map(importlib.import_module, sys.argv[1:]):
    print(*sorted(name for name in package.__all__ if hasattr(package, name)))
"""


def test_the_packages_export_the_promised_names_and_no_others():
    found = subprocess.check_output([sys.executable, "-c", SCRIPT, *PROMISED], text=True)
    assert found.splitlines() == list(PROMISED.values())
