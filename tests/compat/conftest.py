import subprocess
import sys

import pytest

# The tests in inside/ need `treadle run`, which patches its process permanently. test_run.py runs them in a subprocess.
collect_ignore = ["inside"]


@pytest.fixture(scope="session")
def treadle_run():
    def run(*arguments, check=True, **options):
        command = [sys.executable, "-m", "treadle", "run", *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=900, **options)
        assert not (check and done.returncode), done.stdout + done.stderr
        return done

    return run
