"""Driving a job's steps from inside another library's training loop."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import replace
from typing import Any, SupportsFloat

from endospore.recovery.attached import AttachedJob
from endospore.recovery.job import driver_of
from endospore.recovery.runtime.cursor import Cursor
from endospore.recovery.runtime.data_position import BatchSource
from endospore.recovery.runtime.driver import LoopOptions
from endospore.recovery.step import Step


class _StepDiscarded(BaseException):
    """Unwinds the library's loop after a step that did not commit."""


class _StateRestored(BaseException):
    """Unwinds the library's loop after a recovery, since its local variables are then out of date."""


class TrainerLoop:
    """The job's loops, for a library that has its own. Use it inside `job.run`:

    for _ in loop.epochs(until=is_finished):
        loop.run_epoch(loader, the_librarys_epoch, ...)  # which calls `next_batches` and `end_step`
    """

    def __init__(self, job: AttachedJob) -> None:
        self._job, self._driver = job, driver_of(job)
        self._steps: Generator[Step] | None = None
        self._ahead: list[Step | None] = []  # What the loop has given, and the library has not yet asked for.
        self._step: Step | None = None  # While it is open.
        self._source: BatchSource | None = None

    @property
    def is_in_step(self) -> bool:
        return self._step is not None

    def reading(
        self, loader: Iterable[Any], epoch: int, set_epoch: Callable[[int], None]
    ) -> contextlib.AbstractContextManager[BatchSource]:
        """Open a `BatchSource` of single batches, to pass to `run_epoch` as `source`.

        It is for a library that starts iterating its loader before the epoch's first step. `set_epoch` is
        called in place of the loader's, its samplers' and its dataset's.
        """
        return self._driver.reading(
            self._driver.new_source(loader, Cursor(epoch, epoch), set_epoch=set_epoch)
        )

    def epochs(self, until: Callable[[], bool]) -> Iterator[int]:
        """Yield epoch numbers until `until()`. At each, all but bulk state is as the epoch began."""
        return self._driver.epochs(None, until)

    def run_epoch(self, loader: Iterable[Any], body: Callable[[], object], options: LoopOptions) -> None:
        """Run `body`, the library's code for one epoch, and run it again after each recovery.

        `body` must continue from the batch that the protected state names, which may be past the epoch's
        last. `options.start` is the epoch, and the position in it for a resume.
        """
        self._source = options.source
        with contextlib.closing(self._driver.steps(loader, replace(options, epochs=1))) as self._steps:
            self._step, self._ahead = None, [next(self._steps, None)]
            while True:
                try:
                    body()
                    self.end_steps()
                    return
                except _StateRestored:
                    continue
                except _StepDiscarded:
                    pass
                except BaseException as error:
                    step, self._step = self._step, None
                    if step is None or not step.__exit__(type(error), error, error.__traceback__):
                        raise
                self._ahead = [next(self._steps, None)]

    def next_batches(self) -> list[Any]:
        """End any open step, begin the next and return its batches, or an empty list if the epoch is over."""
        if (step := self._next_step()) is None:
            return []
        self._step = step.__enter__()
        return step.batches

    def more_batches(self) -> list[Any]:
        """Take the next batch from the epoch's `source` into the open step. The list is empty at the end."""
        assert self._step and self._source
        return self._driver.take_in_step(self._source, self._step.epoch)

    def look_ahead(self) -> bool:
        """Whether the epoch's `source` has run out. Unless its length tells, this loads a batch."""
        assert self._step and self._source
        return self._driver.look_ahead(self._source)

    def report(self, **metrics: SupportsFloat) -> None:
        """As `Step.report`, if a step is open."""
        if self._step:
            self._step.report(**metrics)

    def end_step(self) -> None:
        """End the open step, if any. Logging, evaluation and saving belong after this."""
        if step := self._step:
            self._step = None
            step.__exit__(None, None, None)
            if not step.committed:
                raise _StepDiscarded

    def end_steps(self) -> None:
        """Finish the epoch's steps. Call it before the library's end-of-epoch code."""
        if self._next_step() is not None:
            raise RuntimeError("the trainer has ended an epoch for a reason that endospore does not know of.")

    def _next_step(self) -> Step | None:
        assert self._steps is not None
        self.end_step()
        if self._ahead:
            return self._ahead.pop()
        before, step = self._job.restores, next(self._steps, None)
        if self._job.restores != before:
            self._ahead = [step]
            raise _StateRestored
        return step
