"""Drives a worker through the script: its loops and their boundaries."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn, TypeVar

import torch
from msgspec.structs import replace
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from endospore.errors import RecoveryError, UsageError
from endospore.pytorch.comm.gather import all_gather_bytes
from endospore.pytorch.state import optimizers
from endospore.recovery import observer
from endospore.recovery.protocol.worker import Event, State
from endospore.recovery.runtime import signals
from endospore.recovery.runtime.boundaries import Boundaries
from endospore.recovery.runtime.checkpointer import Checkpointer
from endospore.recovery.runtime.data_position import BatchSource, Cursor, Prefetch, Surroundings, Taken
from endospore.recovery.runtime.diagnostics_hooks import DiagnosticsHooks
from endospore.recovery.runtime.restorer import Restorer
from endospore.recovery.runtime.router import Router, Unwind
from endospore.recovery.runtime.session import WorkerSession, phase
from endospore.recovery.runtime.transaction import Transaction
from endospore.recovery.runtime.write_guard import EPOCHS_FIX, WriteGuard
from endospore.recovery.state.records import Position
from endospore.recovery.state.registry import Registry
from endospore.recovery.step import Step
from endospore.variables.counters import MISCOUNTED, LoopCount

T = TypeVar("T")

_log = logging.getLogger("endospore")


@dataclass(frozen=True, kw_only=True)
class LoopOptions:
    """What a loop over steps is to do. The first four are the arguments of `Job.steps`.

    Attributes:
        source: A trainer's batches, which go on from one loop to the next. See `Driver.reading`.
        until: Asked at each boundary, once the state is in place. It must depend on protected state alone.
        start: The place in the data to begin at, for a trainer that has resumed by itself.
        closures: An optimizer's closure computes the gradients, so the gate comes after that.
        defers_stop: If `until` ends the loop, a stop or a pause waits for the next loop's head.
    """

    total: int | None = None
    epochs: int | None = None
    accumulate: int = 1
    prefetch: Prefetch | None = None
    source: BatchSource | None = None
    until: Callable[[], bool] = lambda: False
    start: Cursor | None = None
    closures: bool = False
    defers_stop: bool = False


class Driver:
    def __init__(
        self,
        session: WorkerSession,
        registry: Registry,
        checkpointer: Checkpointer,
        boundaries: Boundaries,
        restorer: Restorer,
        hooks: DiagnosticsHooks,
        *,
        is_attached: bool,
    ) -> None:
        """A job that `is_attached` to a stock trainer gives no advice on editing the script."""
        self.stepping = False  # A loop over `job.steps` is open.
        self._session, self._registry, self._checkpointer = session, registry, checkpointer
        self._boundaries, self._hooks, self._worker = boundaries, hooks, session.worker
        self._restorer, self.router = restorer, Router(session, boundaries, restorer, hooks)
        self._next = Position()  # Of the next loop. In `job.epochs`, its `epoch` is the present one.
        self._finished = 0  # The last step that this process saw commit.
        self._loops = contextlib.ExitStack()
        self._write_guard = WriteGuard(self.router.escape if is_attached else None)
        self._is_attached = is_attached
        self._said: set[str] = set()

    @property
    def catching_up(self) -> bool:
        """Whether the job resumes further on, so that the loops here are passed over."""
        return self._worker.state is State.CATCHING_UP

    # Loops.

    def epochs(self, count: int | None, until: Callable[[], bool] = lambda: False) -> Generator[int]:
        """Yield epochs as `Job.epochs` does. A trainer counts for itself, and gives `until` for `count`."""
        if self.stepping or self._next.epoch >= 0:
            raise UsageError("`job.epochs` is the outermost loop. It cannot be inside another of the job's.")
        loop, epoch, counts = self._next, 0, LoopCount()
        with self._loop() as stack:
            stack.callback(setattr, self, "_next", Position(loop.loop + 1, loop.epoch_loops + 1))
            while True:
                self._next = here = replace(loop, epoch=epoch)
                self._enter([])
                if target := self._arrive(here, None, partial(_in_epochs, loop, count is None)):
                    if target.loop > loop.loop:
                        return self._write_guard.watch()
                    if target.inner < 0:  # At the head of another epoch.
                        epoch = target.epoch
                        continue
                    self._next = replace(loop, epoch=(epoch := target.epoch))
                    self._restorer.restore_epoch_head()
                elif not self._leave(final=(over := until() if count is None else epoch >= count)):
                    continue
                elif over:
                    return None
                self.router.log.begin_epoch(f"epoch-{loop.loop}-{epoch}")
                counts.expect(epoch)
                try:
                    yield epoch
                except GeneratorExit:
                    self._on_break(replace(loop, epoch=epoch + 1))
                    raise
                if self.catching_up:
                    self.raise_loop_not_found()
                observer.current.validating(self._worker.point.step)
                epoch += 1

    def steps(self, loader: Iterable[Any], options: LoopOptions, site: object = None) -> Generator[Step]:
        """Yield steps as `Job.steps` does. `site` tells one such loop in the script's text from another."""
        if self.stepping:
            raise UsageError("one loop over `job.steps` is still running. Finish it, or close its iterator.")
        boundaries, worker = self._boundaries, self._worker
        here, source = self._begin_steps(loader, options, site)
        with self._loop() as stack:
            self.stepping = True
            stack.callback(setattr, self, "stepping", False)
            if options.source is None:
                stack.enter_context(self.reading(source))
            hook = self._before_closure if options.closures else self._before_update
            stack.enter_context(register_optimizer_step_pre_hook(torch.compiler.disable(hook)))
            self._enter([loader, *source.parts])
            is_first, counts = True, LoopCount()
            defers_stop = options.until if options.defers_stop else lambda: False
            while True:
                if self._arrive(here, source, snapshot=is_first, defers_stop=defers_stop):
                    return self._write_guard.watch()
                assert boundaries.record is not None
                here, is_first = boundaries.record.position, False
                transaction = Transaction(self._session, self._registry, boundaries, self._hooks)
                cut_short = worker.point.step == observer.current.last_step
                taken = None if cut_short else self._fetch(source, here, options)
                if worker.state is State.DISCARDED:
                    continue
                if taken is None:
                    if self._end_steps(here, cut_short):
                        return None
                    continue
                self.router.transaction = transaction
                worker.handle(Event.HAND_OUT)
                replayed = transaction.number <= worker.plan.completed
                ends_epoch = partial(self._ends_epoch, source, transaction)
                if here.first_step:
                    counts.expect(transaction.number - here.first_step)
                try:
                    yield Step(transaction, taken, options.accumulate, loader, replayed, ends_epoch)
                except GeneratorExit:
                    self._on_break(here, source)
                    raise
                if not transaction.ended:
                    raise UsageError(
                        f"step {transaction.number} was not run. Do its work inside `with step:`."
                    )
                if worker.state is State.OUTSIDE:
                    self._finished = transaction.number

    def new_source(
        self, loader: Iterable[Any], first: Cursor, accumulate: int = 1, **options: Any
    ) -> BatchSource:
        track = self._registry.loaders.track
        return BatchSource(
            loader, first, accumulate=accumulate, seeking=self._session.slow, track=track, **options
        )

    def take_in_step(self, source: BatchSource, epoch: int) -> list[Any]:
        """Further batches of this epoch, for a trainer that loads each only when it is due."""
        taken = source.take(self._boundaries.cursor, epoch + 1)
        self._boundaries.cursor = taken.after
        return taken.batches

    def look_ahead(self, source: BatchSource) -> bool:
        """Return whether the epoch has no more batches, which may load the next one."""
        ends, self._boundaries.cursor = source.look_ahead(self._boundaries.cursor)
        return ends

    @contextlib.contextmanager
    def reading(self, source: BatchSource) -> Generator[BatchSource]:
        """Make a source the job's, so that records have its state. A trainer does so around all its loops."""
        source.surroundings = Surroundings(
            seek=self._session.config.seek,
            is_resume=lambda: self._worker.plan.source in ("checkpoint", "setup"),
            collectives=lambda: self._session.comm.issued,
            rank=self._session.rank,
            gather=partial(all_gather_bytes, device=torch.device("cpu")),
        )
        self._registry.loader_generators = source.generators
        try:
            with self._registry.loaders.in_use(source.parts):
                yield source
        finally:
            source.release()
            self._registry.loader_generators = ()

    def _begin_steps(
        self, loader: Iterable[Any], options: LoopOptions, site: object
    ) -> tuple[Position, BatchSource]:
        """Number a new loop, and put the cursor at its start. Epochs count on, or all would shuffle alike."""
        boundaries, at = self._boundaries, self._next
        last = Cursor.decode(boundaries.cursor) if boundaries.cursor else None
        if options.start:
            first = Cursor(epoch := options.start.epoch, epoch)
        elif options.source:
            first = last if last and at.epoch > 0 else Cursor.decode(options.source.first)
            epoch = first.epoch + first.spent
        else:
            epoch = last.epoch + (last.start is not None) if last else 0
            epoch = at.epoch if at.epoch >= 0 and options.total is options.epochs is None else epoch
            first = Cursor(first_epoch=epoch, epoch=epoch)
        if at.epoch >= 0:
            self._next = here = replace(at, inner=at.inner + 1)
        else:
            here, self._next = at, replace(at, loop=at.loop + 1)
            if repr(site) in self._said and site is not None:
                self._say(f"a resume cannot pass over this loop around `job.steps`. {EPOCHS_FIX}.")
            self._said.add(repr(site))
        source = options.source or self.new_source(
            loader, first, options.accumulate, prefetch=options.prefetch
        )
        boundaries.cursor = first.encode() if options.source else source.first
        if options.start and options.start.start:
            boundaries.cursor = options.start.encode()
        return replace(here, first_epoch=epoch, first_step=self._worker.point.step + 1), source

    def _fetch(self, source: BatchSource, here: Position, options: LoopOptions) -> Taken | None:
        """The next step's batches, or None if the loop is over or a fault has struck."""
        session, boundaries = self._session, self._boundaries
        if (options.total is not None and self._worker.point.step >= options.total) or options.until():
            return None
        try:
            with phase("fetch"):
                for _ in range(1 + self._worker.orders.skips):
                    taken = source.take(boundaries.cursor, _stop_epoch(here, options))
                    boundaries.cursor = taken.after
        except Exception as error:
            if not ((fault := self._hooks.explain(error)) or session.failed):
                raise
            session.fail(fault)
            return None
        if session.failed:
            session.fail()
        elif not taken.batches and (skips := self._worker.orders.skips) > 1:
            raise RecoveryError(
                f"step {self._worker.point.step + 1} was bad on each of the last {skips} batches of the data"
                f"{self._hooks.last_bad_step}, so the model is to blame and not a batch."
            )
        return taken if taken.batches else None

    def _ends_epoch(self, source: BatchSource, transaction: Transaction) -> bool:
        if transaction is not self.router.transaction:
            raise UsageError("ask for `step.ends_epoch` before the loop goes on to the next step.")
        return self.look_ahead(source)

    def _end_steps(self, here: Position, cut_short: bool) -> bool:
        """Leave a loop's last boundary. Its snapshot lets a fault in the code that follows cost no step."""
        self.router.transaction = None
        self._checkpointer.wait_staged()
        self._session.comm.finish_tasks()
        self._boundaries.mark(here, thorough=True)  # The data has been seen to end.
        self._boundaries.snapshot()
        if not self._leave(final=here.epoch < 0 or cut_short):
            return False
        observer.current.loop_ended(self._worker.point.step)
        if cut_short:
            raise SystemExit(0)  # What follows the loop would take the model for a finished one.
        return True

    @contextlib.contextmanager
    def _loop(self) -> Generator[contextlib.ExitStack]:
        with contextlib.ExitStack() as stack:
            self._loops.callback(stack.close)  # For an iterator that the script still holds at the end.
            if self._next.epoch < 0:
                stack.callback(self._loops.pop_all)
                stack.enter_context(
                    signals.stop_requests(partial(setattr, self._session, "stop_requested", True))
                )
            yield stack

    def _enter(self, known: list[object]) -> None:
        registry = self._registry
        with phase("discover"):
            registry.enter_loop(known)
        self._boundaries.break_point = None
        if self.stepping and "found" not in self._said and not self._is_attached:
            self._said.add("found")
            if found := registry.describe_found():
                self._say(f"found state: {found}")
            for name in registry.found.miscounted():
                self._say(f"{name}: {MISCOUNTED}.")

    # Boundaries.

    def _arrive(
        self,
        here: Position,
        source: BatchSource | None,
        locate: Callable[[Position, bytes], Position] | None = None,
        *,
        snapshot: bool = False,
        defers_stop: Callable[[], bool] = lambda: False,
    ) -> Position | None:
        """At a loop's head, record the state or bring it back, and follow the orders.

        Returns None once the job is at this boundary, or else the position that it resumes at. That is
        further on, or for an epoch's head anywhere in its loop. `locate` translates a stored position.
        """
        boundaries, worker = self._boundaries, self._worker
        self.router.log.go_to(None)
        while True:
            if worker.state is State.OUTSIDE:
                worker.handle(Event.ARRIVE)
                boundaries.mark(here, thorough=snapshot)
            elif worker.state in (State.SETUP, State.DISCARDED):
                self._hooks.before_halt()
                self._restorer.halt()
            elif worker.state is State.CATCHING_UP:
                worker.handle(Event.ARRIVE)
            elif worker.state is State.RESTORING:
                target = self._restorer.target
                if target and locate:
                    self._restorer.target = target = replace(
                        target, position=locate(target.position, target.cursor)
                    )
                wanted = target.position if target else here
                if wanted.order != here.order:
                    if wanted.order > here.order or (source is None and wanted.loop == here.loop):
                        worker.handle(Event.PASS_OVER)
                        return wanted
                    self.router.go_back(wanted)
                self._write_guard.close()
                self.router.transaction, finished, self._finished = None, self._finished, 0
                try:
                    self._restorer.restore(wanted, source, finished)
                except Exception:
                    if not self._session.failed or worker.state is not State.RESTORING:
                        raise
                    self._session.fail()  # A muted collective in the loader, say.
                self._finished = finished if self._session.failed else worker.point.step
                # A replacement joins a loop midway, where the others take no snapshot.
                snapshot &= worker.kept != worker.point and wanted.first_step in (0, worker.point.step + 1)
            elif worker.orders.hold and defers_stop():
                worker.orders = replace(worker.orders, hold=False)  # The next vote brings it again.
            elif boundaries.obey(snapshot=snapshot):
                return None
            else:
                self._session.fail()

    def _leave(self, *, final: bool) -> bool:
        """Vote to leave a boundary with no step. If it is a `final` one, it is saved first."""
        offers = self._worker.point if final and self._checkpointer.saves else None
        if not self._boundaries.vote_to_leave(offers):
            self._session.fail()
        return self._worker.state is State.OUTSIDE

    def _on_break(self, here: Position, source: BatchSource | None = None) -> None:
        """After a `break` or an exception has left a loop, keep what a save at the end will need."""
        boundaries, worker = self._boundaries, self._worker
        if (
            worker.state is State.DISCARDED
            and self.router.transaction
            and self.router.transaction.absorbed
            and source
        ):
            if self._session.size > 1 or self._session.supervised or self.router.run_from:
                return  # The next boundary, or the end of the job, recovers.
            self._arrive(here, source)
        is_whole = worker.state is State.OUTSIDE
        if worker.state in (State.AT_BOUNDARY, State.PREPARED):
            worker.handle(Event.LEAVE)
        if worker.state is not State.OUTSIDE or (source and here.epoch >= 0):
            return
        if self._checkpointer.saves:
            boundaries.break_point = boundaries.note_break(here if is_whole else None)

    def _before_closure(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
        if (closure := kwargs.get("closure")) is None:
            return self._before_update(optimizer)

        def compute_and_gate() -> Any:
            loss = closure()
            torch.compiler.disable(self._before_update)(optimizer)
            return loss

        return args, kwargs | {"closure": compute_and_gate}

    def _before_update(self, optimizer: Optimizer, *_: object) -> None:
        if self.router.transaction is None or not self.router.transaction.is_open:
            return
        if optimizer.state and "optimizer" not in self._said:
            known = [found for _, found in self._registry.optimizers()]
            if optimizer not in (*known, *map(optimizers.state_holder, known)) and not self._registry.opaque:
                self._said.add("optimizer")
                self._say(
                    f"a {type(optimizer).__name__} was not protected or found, so a fault loses its state."
                )
        self.router.transaction.gate(optimizer)

    def run(self, function: Callable[[], T]) -> T:
        """Return `function()`. After a fault that no loop head can mend, unwind and call it again."""
        if self.stepping or self._next.epoch >= 0:
            raise UsageError("`job.run` goes around the job's loops, and not inside one.")
        if self.router.run_from:
            return function()
        if self.router.log.mark[0] != "setup":
            self.router.log.go_to(f"run-{self._next.loop}")
        start, mark, protected = self._next, self.router.log.mark, dict(self._registry.protected)
        try:
            while True:
                self.router.run_from = start
                with contextlib.suppress(Unwind):
                    return self.router.call_on_all(function, "job.run")
                self._loops.close()
                assert self._boundaries.record is not None
                self._checkpointer.wait_staged()
                self._registry.prepare(self._boundaries.record.entries)  # A forward pass may be half done.
                self._next, self._registry.protected = start, dict(protected)
                self.router.log.go_to(*mark)
        finally:
            self.router.run_from = None

    def raise_loop_not_found(self) -> NoReturn:
        assert self._restorer.target is not None
        at, step = self._restorer.target.position, self._restorer.target.point.step
        place = f"loop {at.loop + 1}" + f", epoch {at.epoch}, loop {at.inner + 1} over `job.steps`" * (
            at.inner >= 0
        )
        raise UsageError(
            f"the state after step {step} is from the script's {place}, which it has not come to this time. "
            "Keep the loops that are finished, or start a new folder and load the weights with `load_into`."
        )

    def _say(self, text: str) -> None:
        if self._session.rank == 0 and text not in self._said and not self._worker.replays:
            _log.warning("endospore: %s", text)
        self._said.add(text)

    def end_loops(self) -> None:
        """Close the job's loops when the script has ended, even if it still holds their iterators."""
        self._write_guard.close()
        self._loops.close()


def _stop_epoch(here: Position, options: LoopOptions) -> int | None:
    """The epoch of the data that a loop ends before."""
    if options.epochs is None:
        return None if options.total is not None or options.source else here.first_epoch + 1
    counts_on = here.epoch < 0 and options.epochs > here.first_epoch
    return options.epochs if counts_on else here.first_epoch + options.epochs


def _in_epochs(loop: Position, is_trainers: bool, stored: Position, cursor: bytes) -> Position:
    """Where a stored position lies, for a script that has a `job.epochs` at `loop`.

    One that was saved with no such loop there goes on in the epoch that its data had reached.
    """
    without = stored.epoch < 0 and stored.epoch_loops == loop.epoch_loops
    if not without or stored.loop < loop.loop or (is_trainers and stored.loop > loop.loop):
        return stored
    epoch = Cursor.decode(cursor).epoch
    return replace(loop, epoch=epoch, inner=0, first_epoch=epoch)
