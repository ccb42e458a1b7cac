"""The loop behind `Trainer.fit`: epochs, steps, validation and saving, and the state that resumes them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any, Literal

import torch

from endospore.errors import UnknownFormatError, UsageError
from endospore.pytorch.data import loaders
from endospore.pytorch.data.batches import to_device
from endospore.pytorch.state.tensors import version
from endospore.recovery.job import Job, driver_of
from endospore.recovery.runtime.data_position import BatchSource, Cursor, Prefetch
from endospore.recovery.runtime.driver import LoopOptions
from endospore.recovery.step import Step
from endospore.train.checks import require_count
from endospore.train.context import Callbacks, RunContext
from endospore.train.evaluation import Evaluator
from endospore.train.update import Update

_VERSION = 1
_FLAGS = ("epoch_open", "trained", "ends_epoch")
_COUNTERS = (
    "cur_step_num",
    "cur_epoch_num",
    "step_in_epoch",
    "loss",
    "epoch_loss",
    "updated",
    "stop_requested",
)


@dataclass(frozen=True, kw_only=True)
class FitSchedule:
    """How long a fit runs, and when it validates and saves. `Trainer` and `fit` explain each field."""

    epochs: int | None
    steps: int | None
    initial_epoch: int
    steps_per_epoch: int | None
    accumulate: int
    prefetch: int
    valid_frequency: int | Collection[int] | None
    valid_every_steps: int | None
    schedule_by: Literal["step", "epoch"]
    save_every: int | Literal["epoch"] | None

    def __post_init__(self) -> None:
        if self.epochs is None and self.steps is None:
            raise UsageError("say how long to train, with `epochs=` or `steps=`.")
        for name in ("epochs", "steps", "initial_epoch", "prefetch"):
            require_count(name, getattr(self, name), least=0)
        for name in ("steps_per_epoch", "valid_every_steps"):
            require_count(name, getattr(self, name), least=1)
        frequency = self.valid_frequency
        for epoch in frequency if isinstance(frequency, Collection) else [frequency]:
            require_count("valid_frequency", epoch, least=1)
        if self.epochs is not None and self.initial_epoch > self.epochs:
            raise UsageError(f"epochs is the last epoch, so it cannot be before {self.initial_epoch}.")

    def validates_epoch(self, epoch: int) -> bool:
        frequency = self.valid_frequency
        if frequency is None:
            return self.valid_every_steps is None
        return epoch in frequency if isinstance(frequency, Collection) else epoch % frequency == 0


class FitState:
    """The counters and flags of the current fit, which the job protects under the name "trainer".

    One object serves all fits of a job. `fit` numbers them, and a state saved by another fit is not loaded.

    Attributes:
        ends_epoch: The last step was its epoch's last, and the epoch's end is still to come.
        trained: The state is from an old checkpoint, taken after a step but before its validation.
    """

    def __init__(self) -> None:
        self.fit = 0

    def begin(self, run: RunContext, callbacks: Callbacks) -> None:
        self.fit += 1
        self.run, self.callbacks = run, callbacks
        self.epoch_open = self.trained = self.ends_epoch = False

    def state_dict(self) -> dict[str, Any]:
        state = {name: getattr(self.run, name) for name in _COUNTERS}
        flags = {name: getattr(self, name) for name in _FLAGS}
        return {"version": _VERSION, "fit": self.fit, **state, **flags}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["version"] != _VERSION:
            raise UnknownFormatError(f"a newer release saved this trainer (version {state['version']}).")
        if state["fit"] == self.fit:
            vars(self.run).update({name: state[name] for name in _COUNTERS})
            vars(self).update({name: state[name] for name in _FLAGS})


class EvalState:
    """The latest validation's results and the callbacks' states, protected under the name "callbacks".

    They change seldom, so keeping them apart from `FitState` saves serializing them at every step.
    """

    def __init__(self, fit_state: FitState) -> None:
        self._fit_state = fit_state

    def state_dict(self) -> dict[str, Any]:
        fit_state, run = self._fit_state, self._fit_state.run
        results = {"eval_step": run.eval_step, "eval_results": run.eval_results}
        return {"fit": fit_state.fit, **results, "states": fit_state.callbacks.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        fit_state, run = self._fit_state, self._fit_state.run
        if state["fit"] == fit_state.fit:
            run.eval_step, run.eval_results = state["eval_step"], state["eval_results"]
            fit_state.callbacks.load_state_dict(state["states"])


@dataclass(kw_only=True)
class FitLoop:
    """Runs one call of `Trainer.fit` as a job's epochs and steps, and fires the callbacks."""

    job: Job
    schedule: FitSchedule
    fit_state: FitState
    update: Update
    evaluator: Evaluator
    scheduler: Any
    loader: Iterable[Any]
    valid_loader: Iterable[Any] | None

    def __post_init__(self) -> None:
        self._run, self._fire = self.fit_state.run, self.fit_state.callbacks.fire
        self._checked = False
        run, schedule = self._run, self.schedule
        run.mode, run.train_dataset, run.valid_dataset = "train", self.loader, self.valid_loader
        run.epoch_num, run.cur_epoch_num = schedule.epochs, schedule.initial_epoch
        length = loaders.length(self.loader)
        run.batch_num = schedule.steps_per_epoch or (length and -(-length // schedule.accumulate))
        run.cur_step_num = schedule.initial_epoch * (run.batch_num or 0)
        by_epochs = (
            None if schedule.epochs is None or run.batch_num is None else schedule.epochs * run.batch_num
        )
        run.last_step = min(
            (limit for limit in (schedule.steps, by_epochs) if limit is not None), default=None
        )

    def train(self, protect: Callable[[], None]) -> None:
        """Train to the end. `protect` is called after `on_train_begin`, to register the state."""
        schedule = self.schedule
        source = BatchSource(
            self.loader,
            Cursor(schedule.initial_epoch, schedule.initial_epoch),
            accumulate=schedule.accumulate,
            seeking=contextlib.nullcontext,
            prefetch=Prefetch(schedule.prefetch, self.evaluator.device) if schedule.prefetch else None,
        )
        options = LoopOptions(
            epochs=None if schedule.steps_per_epoch else 1,
            accumulate=schedule.accumulate,
            source=source,
            until=lambda: self.fit_state.ends_epoch or self.fit_state.trained or self._is_over(),
        )
        self._fire("on_train_begin")
        protect()
        with contextlib.closing(source), driver_of(self.job).reading(source):
            self.job.run(lambda: self._epochs(options))

    def _epochs(self, options: LoopOptions) -> None:
        driver, run = driver_of(self.job), self._run
        run.mode = "train"  # A fault may have unwound a validation.
        for _ in driver.epochs(None, until=self._is_over):
            self._begin_epoch()
            for step in driver.steps(self.loader, options):
                with step:
                    self._step(step)
                if step.committed:
                    self._after_step(step)
            self._after_steps()
        if driver.catching_up:  # The job resumes in a later fit.
            return
        # An epoch that was cut short stays open in the checkpoint, for a longer run to go on with.
        if self.fit_state.epoch_open and run.step_in_epoch:
            self._end_epoch()
        self._fire("on_train_end")

    def _is_over(self) -> bool:
        run, schedule = self._run, self.schedule
        return (
            run.stop_requested
            or (schedule.steps is not None and run.cur_step_num >= schedule.steps)
            or (
                schedule.epochs is not None
                and run.cur_epoch_num - self.fit_state.epoch_open >= schedule.epochs
            )
        )

    def _step(self, step: Step) -> None:
        run, every = self._run, self.schedule.save_every
        run.cur_step_num, run.step_in_epoch = run.cur_step_num + 1, run.step_in_epoch + 1
        if isinstance(every, int) and run.cur_step_num % every == 0:
            self.job.request_save()
        self._learn(step)

    def _learn(self, step: Step) -> None:
        run, optimizer = self._run, self.update.optimizer
        batches = self._take(step)
        before = None if optimizer or self._checked else self._versions()
        with self.fit_state.callbacks.stepping():
            found = self.update.backward(self.evaluator.forward, batches)
        loss = found.loss.item()
        step.report(loss=loss, **({} if found.norm is None else {"grad_norm": found.norm}))
        run.net_outputs, run.grad_norm = found.loss, found.norm
        run.loss, run.updated = run.sum(loss) / run.world_size, found.usable
        run.epoch_loss += (run.loss - run.epoch_loss) / run.step_in_epoch
        if optimizer and found.usable:
            optimizer.step()
        elif before is not None and before == self._versions():
            raise UsageError("there is no optimizer, and the model did not update itself. Pass `optimizer=`.")
        self._checked = True

    def _take(self, step: Step) -> list[Any]:
        batches = to_device(step.batches, self.evaluator.device)
        self._run.train_dataset_element = batches[-1]
        return batches

    def _versions(self) -> list[int]:
        model = self.evaluator.model
        tensors: list[torch.Tensor] = [*model.parameters(), *model.buffers()]
        return list(map(version, tensors))

    def _after_step(self, step: Step) -> None:
        run, schedule = self._run, self.schedule
        if self.scheduler and schedule.schedule_by == "step" and run.updated:
            self.scheduler.step()
        self._fire("on_train_step_end")
        self._validate_by_steps()
        if schedule.steps_per_epoch:
            self.fit_state.ends_epoch = run.step_in_epoch == schedule.steps_per_epoch
        elif self._is_over():  # Otherwise the loop finds the end of the data by itself.
            self.fit_state.ends_epoch = step.ends_epoch
        run.net_outputs = run.train_dataset_element = None

    def _after_steps(self) -> None:
        fit_state = self.fit_state
        if fit_state.trained:
            self._validate_by_steps()
        elif self._run.step_in_epoch and not self._is_over():
            fit_state.ends_epoch = True
        if fit_state.ends_epoch:
            if self.scheduler and self.schedule.schedule_by == "epoch" and not fit_state.trained:
                self.scheduler.step()
            self._end_epoch()
            if self.schedule.save_every == "epoch":
                self.job.request_save()
        fit_state.trained = fit_state.ends_epoch = False

    def _validate_by_steps(self) -> None:
        if (every := self.schedule.valid_every_steps) and self._run.cur_step_num % every == 0:
            self._validate()

    def _begin_epoch(self) -> None:
        run = self._run
        if not self.fit_state.epoch_open:
            self.fit_state.epoch_open = True
            run.cur_epoch_num, run.step_in_epoch, run.epoch_loss = run.cur_epoch_num + 1, 0, 0.0
            self._fire("on_train_epoch_begin")

    def _end_epoch(self) -> None:
        if self.schedule.validates_epoch(self._run.cur_epoch_num):
            self._validate()
        self._fire("on_train_epoch_end")
        self.fit_state.epoch_open = False

    def _validate(self) -> None:
        if self.valid_loader is not None and self._run.eval_step != self._run.cur_step_num:
            self.evaluator.evaluate(self.valid_loader, self._run, self.fit_state.callbacks)
