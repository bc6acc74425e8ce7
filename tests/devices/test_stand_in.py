import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.long
def test_each_front_end_on_a_stand_in_for_a_gpu():
    tests = Path(__file__).with_name("inside_stand_in.py")
    done = subprocess.run([sys.executable, "-m", "pytest", "-q", "--tb=short", tests], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
