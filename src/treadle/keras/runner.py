"""`fit`, `evaluate` and `predict` on the engine. Their arguments and results are Keras's."""

import math
from functools import partial
from typing import Any

import keras
from keras import tree
from keras.src.trainers.data_adapters.array_slicing import train_validation_split
from keras.src.trainers.trainer import BaseTrainer
from keras.src.utils.python_utils import pythonify_logs

from treadle.engine.data import count_samples
from treadle.engine.distributed import world_group, write_on_rank_zero
from treadle.engine.plan import Plan
from treadle.errors import DimensionError, InputError, UnsupportedError
from treadle.keras import epochs as epoch_loops
from treadle.keras.data import Batch, Feed
from treadle.keras.devices import on_engine_device
from treadle.keras.plain import overrides
from treadle.keras.session import Session, Setup, build_variables, fingerprint

_LOGGERS = keras.callbacks.CSVLogger, keras.callbacks.ProgbarLogger, keras.callbacks.TensorBoard


def accelerate(model: keras.Model, plan: Plan) -> keras.Model:
    """Make the model's `fit`, `evaluate` and `predict` run on the engine, by `plan`, and return the model.

    Its class stays the same, so it saves as a plain Keras model. It may be compiled before or after.
    """
    if not isinstance(model, keras.Model):
        raise TypeError(f"accelerate takes a Keras model, not a {type(model).__name__}; see treadle.Trainer")
    if not isinstance(plan, Plan):
        raise TypeError(f"accelerate takes a treadle.Plan, not a {type(plan).__name__}")
    _PlanRunner(model, plan).attach()
    return model


class Runner:
    """Implements one model's `fit`, `evaluate` and `predict`. Subclasses supply the batch size and the plan."""

    def __init__(self, model: keras.Model) -> None:
        self.model = model
        self._sessions: dict[bool, tuple[object, Session]] = {}

    def attach(self) -> None:
        vars(self.model).update(fit=self.fit, evaluate=self.evaluate, predict=self.predict)
        if world_group().size > 1:
            vars(self.model).update({name: partial(self._save_on_rank_zero, name) for name in ("save", "save_weights")})
            # The engine has summed the metrics over the processes. Keras's torch trainer would sum them again.
            if type(self.model).get_metrics_result is keras.Model.get_metrics_result:
                vars(self.model)["get_metrics_result"] = partial(BaseTrainer.get_metrics_result, self.model)

    def batch_size(self, requested: int | None, *, training: bool) -> int:
        """Return the batch size for array data, given the caller's `batch_size` argument."""
        raise NotImplementedError

    def setup(self, micro_batch: int, *, training: bool) -> Setup:
        """Return the plan and stages for the built model, given that the first batch has `micro_batch` samples."""
        raise NotImplementedError

    def callback_interval(self) -> int:
        """Return the number of micro-steps between batch callbacks."""
        return self.model.steps_per_execution

    def transform_batch(self, batch: Batch) -> Batch:
        return batch

    @on_engine_device
    def fit(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        epochs: int = 1,
        verbose: int | str = "auto",
        callbacks: Any = None,
        validation_split: float = 0.0,
        validation_data: Any = None,
        shuffle: bool | str = True,
        class_weight: Any = None,
        sample_weight: Any = None,
        initial_epoch: int = 0,
        steps_per_epoch: int | None = None,
        validation_steps: int | None = None,
        validation_batch_size: int | None = None,
        validation_freq: int | list[int] = 1,
    ) -> keras.callbacks.History:
        """As Keras's `fit`. A batch is one replica's micro-batch, and `steps_per_epoch` counts those."""
        model = self.model
        self._check_runnable("fit")
        if model.optimizer is None and not overrides(model, "train_step"):
            raise InputError("fit needs an optimizer; pass one to `compile`")
        if validation_split and validation_data is None:
            (x, y, sample_weight), validation_data = train_validation_split((x, y, sample_weight), validation_split)
        size = self.batch_size(batch_size, training=True)
        options = {"steps": steps_per_epoch, "shuffle": shuffle, "class_weight": class_weight}
        feed = self._feed("train_step", x, y, sample_weight, batch_size=size, **options)
        session = self._session(feed, training=True, scored=True)
        if validation_data is not None:
            self._check_runnable("evaluate")
            session.check("test_step")
            unpacked = keras.utils.unpack_x_y_sample_weight(validation_data)
            size = validation_batch_size or size
            validation = self._feed("test_step", *unpacked, batch_size=size, steps=validation_steps)

        callbacks = self._callbacks(callbacks, session, feed, verbose, epochs, add_history=True)
        skipped, logs = session.loop.train_state.skipped, {}
        model.stop_training = False
        callbacks.on_train_begin()
        for epoch in range(model._initial_epoch or initial_epoch, epochs):
            model.reset_metrics()
            callbacks.on_epoch_begin(epoch)
            model.train()
            session = self._session(feed, training=True, scored=True)  # A callback may have called `compile` again.
            epoch_loops.train(model, session, feed, callbacks, self.callback_interval(), epochs - epoch)
            logs = session.logs(final=True)
            model.eval()
            if validation_data is not None and model._should_eval(epoch, validation_freq):
                logs |= {f"val_{name}": value for name, value in self._evaluate(validation, callbacks).items()}
            model.history.skipped_updates = max(session.loop.train_state.skipped - skipped, 0)
            callbacks.on_epoch_end(epoch, logs)
            if epoch_loops.stop_requested(model, session, "stop_training"):
                break
        if epochs > 0 and model.optimizer is not None:
            model.optimizer.finalize_variable_values(model.trainable_weights)
        callbacks.on_train_end(logs=logs)
        return model.history

    @on_engine_device
    def evaluate(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        verbose: int | str = "auto",
        sample_weight: Any = None,
        steps: int | None = None,
        callbacks: Any = None,
        return_dict: bool = False,
    ) -> Any:
        """As Keras's `evaluate`. Each sample counts exactly once, whatever the batch size and number of replicas."""
        self._check_runnable("evaluate")
        size = self.batch_size(batch_size, training=False)
        feed = self._feed("test_step", x, y, sample_weight, batch_size=size, steps=steps)
        session = self._session(feed, training=False, scored=True)
        logs = self._evaluate(feed, self._callbacks(callbacks, session, feed, verbose))
        return logs if return_dict else self.model._flatten_metrics_in_order(logs)

    @on_engine_device
    def predict(
        self,
        x: Any,
        batch_size: int | None = None,
        verbose: int | str = "auto",
        steps: int | None = None,
        callbacks: Any = None,
    ) -> Any:
        model = self.model
        self._check_runnable("predict")
        feed = self._feed("predict_step", x, batch_size=self.batch_size(batch_size, training=False), steps=steps)
        session = self._session(feed, training=False, scored=False)
        callbacks = self._callbacks(callbacks, session, feed, verbose)
        model.eval()
        model.stop_predicting = False
        callbacks.on_predict_begin()
        outputs = epoch_loops.predict(model, session, feed, callbacks, self.callback_interval())
        callbacks.on_predict_end()
        return outputs

    def _evaluate(self, feed: Feed, callbacks: Any) -> dict[str, Any]:
        model, session = self.model, self._session(feed, training=False, scored=True)
        model.eval()
        model.stop_evaluating = False
        callbacks.on_test_begin()
        model.reset_metrics()
        epoch_loops.evaluate(model, session, feed, callbacks, self.callback_interval())
        logs = pythonify_logs(session.logs(final=True))
        callbacks.on_test_end(logs)
        return logs

    def _save_on_rank_zero(self, method: str, *args: Any, **kwargs: Any) -> None:
        self._restore_weights()
        write_on_rank_zero(lambda: getattr(type(self.model), method)(self.model, *args, **kwargs))

    def _restore_weights(self) -> None:
        """An error in `fit` leaves a sharded model in parts, which only that call's session has."""
        for _, session in self._sessions.values():
            session.loop.restore_weights()

    def _feed(self, step: str, *data: Any, **options: Any) -> Feed:
        return Feed(*data, **options, transform=self.transform_batch, whole=overrides(self.model, step))

    def _check_runnable(self, method: str) -> None:
        if getattr(type(self.model), method) is not getattr(keras.Model, method):
            raise UnsupportedError(
                f"{type(self.model).__name__} overrides {method}, which the engine would not run; "
                "move that code into a step method or a callback"
            )
        if method != "predict":
            self.model._assert_compile_called(method)

    def _session(self, feed: Feed, *, training: bool, scored: bool) -> Session:
        self._restore_weights()
        build_variables(self.model, feed.first_batch, scored=scored, whole=feed.whole)
        setup = self.setup(count_samples(feed.first_batch[0]), training=training)
        key = fingerprint(self.model, setup)
        cached_key, session = self._sessions.get(training, (None, None))
        if cached_key != key:
            self._sessions[training] = key, Session(self.model, setup, session)
        session = self._sessions[training][1]
        session.check("train_step" if training else "test_step" if scored else "predict_step")
        return session

    def _callbacks(
        self,
        callbacks: Any,
        session: Session,
        feed: Feed,
        verbose: int | str,
        epochs: int = 1,
        add_history: bool = False,
    ) -> Any:
        if isinstance(callbacks, keras.callbacks.CallbackList):
            return callbacks
        rank_zero, callbacks = session.loop.mesh.world.rank == 0, tree.flatten(callbacks or [])
        if not rank_zero:
            callbacks = [_without_writes(callback) for callback in callbacks if not isinstance(callback, _LOGGERS)]
        return keras.callbacks.CallbackList(
            callbacks,
            add_history=add_history,
            add_progbar=verbose != 0 and rank_zero,
            model=self.model,
            verbose=verbose,
            epochs=epochs,
            steps=feed.num_batches and math.ceil(feed.num_batches / session.loop.plan.replicas),
        )


def _without_writes(callback: Any) -> Any:
    """Stop `BackupAndRestore` from writing or deleting its backup: every rank restores, but only rank 0 writes."""
    if isinstance(callback, keras.callbacks.BackupAndRestore):
        callback.delete_checkpoint = False
        callback._save_model = lambda: callback.model.save_weights(callback._weights_path)  # Only waits for rank 0.
    return callback


class _PlanRunner(Runner):
    def __init__(self, model: keras.Model, plan: Plan) -> None:
        super().__init__(model)
        self._plan = plan

    def batch_size(self, requested: int | None, *, training: bool) -> int:
        if training and requested not in (None, self._plan.micro_batch):
            raise DimensionError(
                f"batch_size={requested} differs from the plan's micro_batch={self._plan.micro_batch}; leave it out"
            )
        return requested or self._plan.micro_batch

    def setup(self, micro_batch: int, *, training: bool) -> Setup:
        plan, losses = self._plan, tree.flatten(getattr(self.model, "loss", None))
        if training and any(getattr(loss, "reduction", None) == "sum" for loss in losses):
            plan.check_summed_loss()
        return Setup(plan)
