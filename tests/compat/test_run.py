import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from treadle.cli.main import main

HERE = Path(__file__).parent
EXAMPLES = HERE.parent.parent / "examples" / "ipu"
REPORT = """
import json, sys
import tensorflow as tf, custom_exceptions, model.mine, optimizers.l2_regularizer
print(json.dumps([__name__, sys.argv, sys.path[0], tf.__version__, custom_exceptions.OWNER, model.mine.OWNER]))
sys.exit(7)
"""
REPLICATED = """
import json, os, tensorflow as tf
from tensorflow.python import ipu
config = ipu.config.IPUConfig()
config.auto_select_ipus = 2
config.configure_ipu_system()
weight, optimizer, queue = tf.Variable(0.0), tf.optimizers.SGD(1), ipu.ipu_outfeed_queue.IPUOutfeedQueue()
def loop():
    for number in numbers:
        optimizer.apply_gradients([(tf.cast(number, tf.float32), weight)])
        queue.enqueue(number)
numbers = tf.data.Dataset.range(50).shuffle(50)
ipu.ipu_strategy.IPUStrategy().run(loop)
with open(os.environ["RANK"], "w") as file:
    json.dump({"dealt": queue.dequeue().tolist(), "weight": float(weight)}, file)
"""


def test_the_inside_tests_pass_under_treadle_run(treadle_run):
    files = sorted((HERE / "inside").glob("test_*.py"))
    # Keras imports huggingface_hub before pytest can rewrite it as a plugin.
    done = treadle_run("-m", "pytest", "-q", "-W", "ignore::pytest.PytestAssertRewriteWarning", *files)
    assert re.search(r"^\d+ passed in", done.stdout, re.M), done.stdout


@pytest.mark.long
@pytest.mark.parametrize("name", ["plain", "steps_per_execution", "replicated", "pipelined", "custom_loop"])
def test_an_example_learns(treadle_run, name, tmp_path):
    output = treadle_run(EXAMPLES / f"{name}.py", cwd=tmp_path).stdout
    assert float(output.rpartition("accuracy: ")[2]) > 0.78


@pytest.mark.parametrize("as_module", [False, True])
def test_a_program_runs_as_under_python_and_its_modules_shadow_the_emulated_ones(treadle_run, tmp_path, as_module):
    folder = tmp_path / "my app"
    (folder / "model").mkdir(parents=True)
    (folder / "report.py").write_text(REPORT)
    for name in ("custom_exceptions.py", "model/mine.py"):
        (folder / name).write_text("OWNER = 'user'")
    (tmp_path / "tensorflow.py").write_text("__version__ = 'installed'")
    environment = os.environ | {"KERAS_BACKEND": "tensorflow", "PYTHONPATH": str(tmp_path)}
    target, arguments = ["-m", "report"] if as_module else ["my app/report.py"], ["--help", "-m", "--", "a b"]
    done = treadle_run(*target, *arguments, check=False, cwd=folder if as_module else tmp_path, env=environment)
    assert done.returncode == 7, done.stderr
    name, (program, *given), *rest = json.loads(done.stdout)
    assert (name, Path(program).name, given) == ("__main__", "report.py", arguments)
    assert rest == [str(folder), "2.6.3", "user", "user"]


def test_a_scripts_error_keeps_its_traceback(treadle_run, tmp_path):
    (tmp_path / "script.py").write_text("try:\n    open('absent')\nfinally:\n    import popdist")
    done = treadle_run(tmp_path / "script.py", check=False)
    assert done.returncode == 1
    assert re.search(r"script.py\", line 2.*FileNotFoundError.*popdist is not provided.*porting", done.stderr, re.S)


@pytest.mark.parametrize(("arguments", "message"), [([], "SCRIPT"), (["-m"], "SCRIPT"), (["no.py"], "no script no.py")])
def test_bad_usage_is_refused(arguments, message, capsys):
    assert main(["run", *arguments]) == 2
    assert message in capsys.readouterr().err


def test_no_emulated_module_is_importable_outside_treadle_run():
    script = """
import sys, importlib.util, treadle.cli.main, treadle.ipu, treadle.vision.run, keras
assert not hasattr(keras, "ipu") and not any(name.startswith("treadle.compat") for name in sys.modules)
assert not any(map(importlib.util.find_spec, ["ipu_tensorflow_addons", "custom_exceptions", "test_util"]))
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.long
def test_all_ranks_run_every_replica_of_a_custom_loop_on_one_unseeded_shuffle(tmp_path):
    (tmp_path / "script.py").write_text(REPLICATED)
    job = "--rdzv-backend=c10d --local-addr=127.0.0.1 --rdzv-endpoint=127.0.0.1:0 --nproc-per-node=2"
    command = [sys.executable, "-m", "torch.distributed.run", *job.split(), "-m", "treadle", "run", "script.py"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, check=True, timeout=600)
    first, second = (json.loads((tmp_path / rank).read_text()) for rank in "01")
    assert first == second
    order = [number for pair in first["dealt"] for number in pair]
    assert sorted(order) == list(range(50)) != order
    assert first["weight"] == -sum(range(50))
