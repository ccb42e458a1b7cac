"""Running a Hugging Face trainer's own epochs as a job's loops."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import msgspec
import torch
from transformers.trainer import Trainer
from transformers.trainer_callback import ExportableState, ProgressCallback

from endospore.integrations.hf import recipe, resizing
from endospore.integrations.hf.progress import (
    POSITION_FILE,
    STATE_FILE,
    TRAINING_FILE,
    EpochProgress,
    ResumePosition,
)
from endospore.integrations.trainer_job import TrainerSession
from endospore.integrations.trainer_loop import TrainerLoop
from endospore.pytorch.data import loaders
from endospore.pytorch.state import generators
from endospore.recovery.runtime.cursor import Cursor
from endospore.recovery.runtime.driver import LoopOptions

_LOADING = "_load_from_checkpoint", "_load_optimizer_and_scheduler", "_load_scaler"
#: A resume sets these, so a worker that has not made the same one cannot tell them from their changes.
_COUNTERS = "_initial_global_step", "_initial_num_input_tokens_seen", "_globalstep_last_logged"
#: The trainer's attributes that are protected, belong to the data, or belong to this process.
_LEFT_ALONE = (
    *("model", "model_wrapped", "optimizer", "lr_scheduler", "state", "accelerator", "callback_handler"),
    *("train_dataset", "eval_dataset", "data_collator", "processing_class", "_eval_dataloaders"),
    *("_memory_tracker", "push_in_progress", "_saves"),
)


def unwrapped_optimizer(trainer: Trainer) -> Any:
    optimizer: Any = trainer.optimizer
    while type(optimizer).__name__ == "AcceleratedOptimizer":
        optimizer = optimizer.optimizer
    return optimizer


class AttachedTrain:
    """Runs one call of `Trainer.train` under a job, by replacing some methods on that trainer object.

    The library's loop over epochs calls `_run_epoch` once, and all epochs run within that call. Each is the
    library's own `_run_epoch`, entered at the right batch in the way that its resume enters it.
    """

    def __init__(self, trainer: Any, training: TrainerSession) -> None:
        self.trainer, self._training, self._job = trainer, training, training.job
        self._loop, self._progress = TrainerLoop(training.job), EpochProgress(0)
        self._stock: dict[str, Any] = {}
        self._layout: list[int] = []
        self._start: Cursor | None = None
        self._batches = self._accumulated = 0
        self._began = self._job.call(time.time)
        self._stops = False
        self._resumes_at = 0, 0  # The epoch and the batch, as the library reckons them.
        self._position: ResumePosition | None = None
        self._loader: Any = None
        self._more_steps = 0

    @contextlib.contextmanager
    def installed(self) -> Iterator[AttachedTrain]:
        trainer, handler = self.trainer, self.trainer.callback_handler
        ours: list[tuple[Any, str, Callable[..., Any]]] = [
            *((trainer, name, functools.partial(self._load, name)) for name in _LOADING),
            (trainer, "set_initial_training_values", self._measure),
            (trainer, "_init_training_state", self._init_state),
            (trainer, "_prepare_for_training", self._prepare),
            (trainer, "_run_epoch", self._run_epochs),
            (trainer, "get_resumed_dataloader", lambda loader, count: loader),
            (trainer, "_load_rng_state", self._load_generators),
            (trainer, "get_batch_samples", self._begin_step),
            (trainer, "training_step", self._training_step),
            (handler, "on_step_end", self._on_step_end),
            (trainer, "_maybe_log_save_evaluate", self._log_save_evaluate),
            (trainer, "_save_checkpoint", self._save),
            (handler, "on_epoch_end", self._on_epoch_end),
            (trainer, "_finalize_training", self._finalize),
        ]
        with contextlib.ExitStack() as stack:
            for owner, name, method in ours:
                self._stock[name] = getattr(owner, name)
                if name in vars(owner):
                    stack.callback(setattr, owner, name, self._stock[name])
                else:
                    stack.callback(delattr, owner, name)
                setattr(owner, name, method)
            yield self

    def position_now(self) -> ResumePosition:
        """This rank's current position, to store in a checkpoint that the trainer is writing."""
        drawn = msgspec.msgpack.encode(generators.capture())
        return ResumePosition(
            self._layout, self._progress, self._job.cursor if self._progress.done else b"", drawn
        )

    # As a protected object.

    def state_dict(self) -> dict[str, Any]:
        trainer = self.trainer
        exportable = (c for c in trainer.callback_handler.callbacks if isinstance(c, ExportableState))
        return {
            "progress": msgspec.to_builtins(self._progress),
            "start": self._start and self._start.encode(),
            "callbacks": {type(c).__name__: c.state() for c in (*exportable, trainer.control)},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        trainer = self.trainer
        self._progress = msgspec.convert(state["progress"], EpochProgress)
        self._start = state["start"] and Cursor.decode(state["start"])
        for callback in trainer.callback_handler.callbacks:
            vars(callback).update(state["callbacks"].get(type(callback).__name__, {}).get("attributes", {}))

    # Resuming.

    def _load(self, name: str, checkpoint: str | None, *args: Any) -> None:
        load = self._stock[name]
        if name == _LOADING[0] and checkpoint and Path(checkpoint, POSITION_FILE).exists():
            load = functools.partial(getattr(Trainer, name), self.trainer)  # It has no subclass's layout.
        with self._job.unlogged():
            load(checkpoint, *args)

    def _measure(self, args: Any, loader: Any) -> Any:
        values = self._stock["set_initial_training_values"](args, loader)
        self._loader, self._batches = loader, values[5]
        samples = loaders.length(getattr(loader, "dataset", None))
        accumulate = args.gradient_accumulation_steps
        self._layout = [self._job.world_size, self._batches * bool(samples), samples or 0, accumulate]
        return values

    def _init_state(self, *args: Any) -> tuple[int, int]:
        """Return the epoch and batch to resume at, as the library's method does.

        If the checkpoint is from the last step and that epoch's end has not run, the last epoch is named, so
        that the library still calls `_run_epoch`.
        """
        epoch, done = self._resumes_at = self._stock["_init_training_state"](*args)
        *_, epochs, checkpoint, _ = args
        trainer, place = self.trainer, (self._loader, self._layout, self._job.rank)
        position = self._position = (
            resizing.position_for(trainer, Path(checkpoint), *place) if checkpoint else None
        )
        more = self._job.call(lambda: position.progress.more_steps if position else 0)
        if trainer.args.max_steps < 0:  # The epochs give the number of steps.
            self._more_steps = more
            trainer.state.max_steps += more
        elif more < 0:  # The steps give the number of epochs, and would outlast them.
            trainer.state.num_train_epochs = epochs = epochs - more
        return (
            (args[2] - 1, 0)
            if position and position.progress.epoch < epochs and args[2] <= epoch
            else (epoch, done)
        )

    def _prepare(self, max_steps: int, *args: Any) -> Any:
        """The library makes its scheduler here."""
        return self._stock["_prepare_for_training"](max_steps + self._more_steps, *args)

    def _resume(self, checkpoint: str | None) -> None:
        epoch, done = self._resumes_at
        self._progress = EpochProgress(epoch)
        if checkpoint is None:
            return
        if position := self._position:
            position = position if position.layout else position.at(epoch, done)
            self._progress = msgspec.structs.replace(position.progress, begun=True, saved_step=0)
            self._start = Cursor.decode(position.cursor) if position.cursor else None
            state = self.trainer.state
            self.trainer.control.should_training_stop |= state.global_step >= state.max_steps
            self._progress.begun = self._progress.done > 0 or not self.trainer.control.should_training_stop
            if position.generators:
                generators.restore(msgspec.msgpack.decode(position.generators))
        elif done:
            self._progress = EpochProgress(epoch, done, skipped=done, generators_from=checkpoint)
        else:
            self._stock["_load_rng_state"](checkpoint)

    def _load_generators(self, _: str | None) -> None:
        if checkpoint := self._progress.generators_from:
            self._stock["_load_rng_state"](checkpoint)
            self._progress.generators_from = None

    # Epochs.

    def _run_epochs(self, **arguments: Any) -> None:
        trainer, loader = self.trainer, arguments["train_dataloader"]
        self._resume(arguments["resume_from_checkpoint"])
        self._take_state()
        if self._training.leads:
            recipe.write(trainer, self._training, self._layout)

        def run() -> None:
            for _ in self._loop.epochs(until=self._is_finished):
                self._run_epoch(loader, arguments)

        self._job.run(run)
        self._stops, trainer.control.should_training_stop = trainer.control.should_training_stop, True

    def _is_finished(self) -> bool:
        progress, trainer = self._progress, self.trainer
        stops = trainer.control.should_training_stop and not progress.begun
        return bool(stops or progress.epoch >= trainer.state.num_train_epochs)

    def _take_state(self) -> None:
        trainer = self.trainer
        protected = {
            "model": trainer.model,
            "optimizer": unwrapped_optimizer(trainer),
            "scheduler": trainer.lr_scheduler,
            "scaler": trainer.accelerator.scaler,
            "trainer_state": (state := _StateWithoutLogs(trainer.state)),
            "trainer_logs": state.logs,
            "trainer_loop": self,
        }
        followed = {"trainer": trainer}
        for callback in trainer.callback_handler.callbacks:
            name = type(callback).__name__
            if not isinstance(callback, ProgressCallback):  # Its bar belongs to this process.
                followed[name + "_" * sum(other.rstrip("_") == name for other in followed)] = callback
        self._job.ignore(*(f"trainer.{name}" for name in (*_LEFT_ALONE, *self._stock)))
        self._job.record_always(f"trainer.{name}" for name in _COUNTERS)
        self._job.take_state(
            {name: value for name, value in protected.items() if value is not None},
            followed,
            known=[trainer.model_wrapped, trainer.optimizer, trainer.state, trainer.accelerator],
        )

    def _run_epoch(self, loader: Any, arguments: dict[str, Any]) -> None:
        trainer, progress = self.trainer, self._progress
        if not progress.begun:
            progress.begun = True
            trainer.control = trainer.callback_handler.on_epoch_begin(
                trainer.args, trainer.state, trainer.control
            )
        if progress.skipped:
            loader = self._stock["get_resumed_dataloader"](loader, progress.skipped)
        sampler: Any = getattr(getattr(loader, "batch_sampler", None), "batch_sampler", None)
        if hasattr(sampler, "set_epoch"):  # Accelerate's wrapper hides it.
            sampler.set_epoch(progress.epoch)
        options = LoopOptions(
            start=self._start or Cursor(progress.epoch, progress.epoch),
            accumulate=trainer.args.gradient_accumulation_steps,
            until=self._is_epoch_over,
        )
        self._loop.run_epoch(loader, functools.partial(self._enter_epoch, arguments), options)

    def _is_epoch_over(self) -> bool:
        control = self.trainer.control
        stops = (control.should_epoch_stop or control.should_training_stop) and self._progress.done > 0
        return stops or self._progress.done >= self._batches

    def _enter_epoch(self, arguments: dict[str, Any]) -> None:
        trainer, progress = self.trainer, self._progress
        ignores = trainer.args.ignore_data_skip

        def no_batches() -> Iterator[Any]:
            trainer.args.ignore_data_skip = ignores  # The library has found its place by now.
            return iter(())

        trainer.args.ignore_data_skip = False
        place = {
            "epoch": progress.epoch,
            "epochs_trained": progress.epoch,
            "steps_trained_in_current_epoch": progress.done,
            "resume_from_checkpoint": "" if progress.done else None,
            "train_dataloader": _Iterable(no_batches),
            "start_time": self._began,
        }
        self._stock["_run_epoch"](**arguments | place)

    def _on_epoch_end(self, *args: Any, **kwargs: Any) -> Any:
        self._loop.end_steps()
        last = self._progress
        self._progress = EpochProgress(
            last.epoch + 1,
            begun=False,
            saved_step=last.saved_step,
            grad_norm=last.grad_norm,
            learning_rate=last.learning_rate,
            more_steps=last.more_steps,
        )
        return self._stock["on_epoch_end"](*args, **kwargs)

    def _finalize(self, trial: Any, samples: int, _: float) -> Any:
        self.trainer.control.should_training_stop = self._stops
        return self._stock["_finalize_training"](trial, samples, self._began)

    # Steps.

    def _begin_step(self, _: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        batches = self._loop.next_batches()
        self._progress.done += len(batches)
        self._start, self._accumulated = None, len(batches)
        return self._stock["get_batch_samples"](iter(batches), *args, **kwargs)

    def _training_step(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        loss: torch.Tensor = self._stock["training_step"](*args, **kwargs)
        # A batch with every label masked has no loss, and sound gradients. Those decide if a step is bad.
        self._loop.report(loss=loss.nan_to_num(0.0, 0.0, 0.0) * self._accumulated)
        return loss

    def _on_step_end(self, *args: Any, **kwargs: Any) -> Any:
        self._loop.end_step()
        return self._stock["on_step_end"](*args, **kwargs)

    def _log_save_evaluate(
        self, loss: Any, norm: Any, *args: Any, learning_rate: float | None = None
    ) -> None:
        progress = self._progress
        if not progress.begun and learning_rate is None:  # The epoch was entered after its last step.
            norm, learning_rate = progress.grad_norm, progress.learning_rate
        elif self.trainer.args.logging_strategy == "epoch":
            progress.grad_norm = None if norm is None else float(norm)
            progress.learning_rate = learning_rate
        self._stock["_maybe_log_save_evaluate"](loss, norm, *args, learning_rate=learning_rate)

    def _save(self, model: Any, trial: Any) -> None:
        """Remove any old `trainer_state.json`, which marks a folder complete, and then save."""
        trainer = self.trainer
        folder = Path(trainer.args.output_dir) / f"checkpoint-{trainer.state.global_step}"
        if trainer.args.should_save and not (folder / TRAINING_FILE).exists():  # Ours are replaced at once.
            for name in (STATE_FILE, POSITION_FILE):
                (folder / name).unlink(missing_ok=True)
        self._stock["_save_checkpoint"](model, trial)
        self._progress.saved_step = trainer.state.global_step


class _StateWithoutLogs:
    """A `TrainerState` without its `logs`, which are protected apart so that a step does not pack them."""

    def __init__(self, state: Any) -> None:
        self._state, self.logs = state, state.log_history

    def state_dict(self) -> dict[str, Any]:
        if self._state.log_history is not self.logs:  # A callback has put another list there.
            self.logs[:], self._state.log_history = self._state.log_history, self.logs
        return {name: value for name, value in vars(self._state).items() if name != "log_history"}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self._state).update(state, log_history=self.logs)


class _Iterable:
    def __init__(self, begin: Callable[[], Iterator[Any]]) -> None:
        self._begin = begin

    def __iter__(self) -> Iterator[Any]:
        return self._begin()
