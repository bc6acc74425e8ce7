"""Starts the worker processes of `treadle train --processes N`, with torchrun's elastic agent."""

import ctypes
import logging
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

from treadle.vision.run_files.directory import RunDirectory

_PR_SET_PDEATHSIG = 1  # from Linux's prctl.h
_AGENT_SIGNALS = "SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT"  # Windows has only the first two.


def start(count: int, arguments: Sequence[str], directory: RunDirectory, variables: Mapping[str, str]) -> int:
    """Run `treadle` with these arguments in `count` processes, and return the exit status."""
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    loopback = {"darwin": "lo0", "win32": "Loopback Pseudo-Interface 1"}.get(sys.platform, "lo")
    environment = {"OMP_NUM_THREADS": str(max(cores // count, 1)), "GLOO_SOCKET_IFNAME": loopback, **variables}
    with tempfile.TemporaryDirectory() as logs, ExitStack() as undo:
        # Restore the environment and the signal handlers, which the agent replaces: the caller may keep running.
        for name in environment.keys() - os.environ.keys():
            os.environ[name] = environment[name]
            undo.callback(os.environ.pop, name)
        if threading.current_thread() is threading.main_thread():
            for number in (getattr(signal, name) for name in _AGENT_SIGNALS if hasattr(signal, name)):
                undo.callback(signal.signal, number, signal.getsignal(number))
        undo.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.ERROR)  # The agent logs a page of text for any failure.
        address = {"rdzv_backend": "c10d", "rdzv_endpoint": "127.0.0.1:0", "local_addr": "127.0.0.1"}
        config = LaunchConfig(1, 1, count, DefaultLogsSpecs(logs), "treadle", max_restarts=0, **address)  # type: ignore[arg-type]
        try:
            elastic_launch(config, sys.executable)("-m", "treadle", *arguments)
        except SignalException as stopped:  # The agent has passed the signal on, and waited for the checkpoint.
            return 128 + stopped.sigval
        except ChildFailedError as failure:
            rank, first = min(failure.failures.items(), key=lambda item: item[1].exitcode in (-signal.SIGTERM, 1))
            if first.exitcode > 0:  # The worker has printed its own error.
                return first.exitcode
            begun = directory.config_file.exists()
            advice = f"go on from the last checkpoint: {directory.resume_command}" if begun else "start again"
            raise ChildProcessError(f"process {rank} was ended by {first.signal_name()}; {advice}") from None
    return 0


def exit_with_parent() -> None:
    """Have Linux send this worker SIGTERM if torchrun's agent dies. Otherwise it would live on, in its own session."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
