"""Keras 2.6's behaviour for callbacks."""

from typing import Any

import numpy as np
from keras import callbacks
from keras.src.callbacks.monitor_callback import MonitorCallback
from keras.src.utils import io_utils

from treadle.compat.patching import ArgumentMap, Function, monkeypatch

ArgumentMap(renamed={"on_batch_begin": "on_train_batch_begin", "on_batch_end": "on_train_batch_end"}).patch(
    callbacks.LambdaCallback
)


@monkeypatch(callbacks.LearningRateScheduler, "__init__")
def _init_scheduler(init: Function, self: Any, schedule: Function, verbose: int = 0) -> None:
    """Allow the schedule to return a tensor."""
    init(self, lambda *args: float(schedule(*args)), verbose)


@monkeypatch(callbacks.LearningRateScheduler, "on_epoch_end")
@monkeypatch(callbacks.ReduceLROnPlateau, "on_epoch_end")
def _log_lr(on_epoch_end: Function, self: Any, epoch: int, logs: Any = None) -> None:
    on_epoch_end(self, epoch, logs)
    if logs and "learning_rate" in logs:
        logs["lr"] = np.float32(logs.pop("learning_rate"))


@monkeypatch(MonitorCallback, "_set_monitor_op")
def _direction_from_the_name(set_op: Function, self: Any) -> None:
    """Keras 2.6 maximises only a name with "acc" in it, so it minimises `auc`. Keras 3 asks the metric."""
    if self.mode == "auto":
        f_measure = isinstance(self, callbacks.ModelCheckpoint) and self.monitor.startswith("fmeasure")
        self.mode = "max" if "acc" in self.monitor or f_measure else "min"
    set_op(self)


@monkeypatch(callbacks.EarlyStopping, "on_epoch_end")
def _stop_early(on_epoch_end: Function, self: Any, epoch: int, logs: Any = None) -> None:
    """Patience can also run out in the first epoch, and in one that improves."""
    on_epoch_end(self, epoch, logs)
    if (logs or {}).get(self.monitor) is not None and epoch >= self.start_from_epoch and self.wait >= self.patience:
        self.stopped_epoch, self.model.stop_training = epoch, True
        if self.restore_best_weights:
            self.model.set_weights(self.best_weights)


@monkeypatch(callbacks.EarlyStopping, "on_train_end")
def _keep_the_last_weights(_: Function, self: Any, logs: Any = None) -> None:
    """Unlike Keras 3, do not restore the best weights after a run that was not stopped."""
    if self.stopped_epoch > 0 and self.verbose > 0:
        io_utils.print_msg(f"Epoch {self.stopped_epoch + 1:05d}: early stopping")
