"""`Job`: the part of a training script that survives faults."""

from __future__ import annotations

import atexit
import contextlib
import itertools
import logging
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import TracebackType
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist

from endospore.api.checkpoint_series import Checkpoints
from endospore.diagnostics.dryrun.switch import current_dry_run
from endospore.errors import EndosporeError, RecoveryError, UsageError
from endospore.pytorch.activity import watching_debugger
from endospore.pytorch.comm import nccl
from endospore.pytorch.comm.ddp import Wrappers
from endospore.pytorch.comm.group import choose_backend, choose_device, claim_device, default_group
from endospore.pytorch.data import workers
from endospore.pytorch.state import optimizers
from endospore.pytorch.state.aliases import noting_aliases
from endospore.pytorch.state.training import refusing_captured_updates
from endospore.recovery import observer
from endospore.recovery.config import RecoveryConfig, apply_ms_enable_tft, require_count
from endospore.recovery.hostmem.slots import KEYS_SLOT
from endospore.recovery.hostmem.stores import open_stores
from endospore.recovery.protocol.messages import RESUME_ME, Opened, Standby
from endospore.recovery.protocol.worker import State
from endospore.recovery.rpc.environment import Environment
from endospore.recovery.rpc.job_store import SCRIPT_PREFIX
from endospore.recovery.runtime.boundaries import Boundaries
from endospore.recovery.runtime.checkpointer import Checkpointer
from endospore.recovery.runtime.data_position import Prefetch
from endospore.recovery.runtime.diagnostics_hooks import DiagnosticsHooks
from endospore.recovery.runtime.driver import Driver, LoopOptions
from endospore.recovery.runtime.ending import Ending
from endospore.recovery.runtime.restorer import Restorer
from endospore.recovery.runtime.run_folder import await_last_breath, prove_shared, take_first_lock
from endospore.recovery.runtime.session import WorkerSession
from endospore.recovery.state.registry import Registry
from endospore.recovery.step import Step
from endospore.storage.locate import locate
from endospore.storage.location import PathLike
from endospore.variables.discovery import note_loop_owner, stateful_objects
from endospore.variables.frames import Stack

T = TypeVar("T")

_LOCK_WAIT_S = 2.0  # A killed job's lock can outlast the news of its death by a moment.

_log = logging.getLogger("endospore")
_ordinals = itertools.count()
_open: tuple[int, Job] | None = None  # With the id of the process that opened it.


class Job:
    """Makes the default process group, and keeps a training loop going through faults.

    Every rank opens one, before anything else that is distributed. Under `endospore run`, a worker that
    dies is replaced and the run ends as if it had not. Under `python` and `torchrun`, the next run resumes.

        job = endospore.Job("runs/gpt", save_every=100)
        model = DistributedDataParallel(Net())
        optimizer = torch.optim.AdamW(model.parameters())
        job.protect(model=model, optimizer=optimizer)
        for step in job.steps(loader, total=10_000):
            with step:
                optimizer.zero_grad()
                loss = model(step.batch)
                step.report(loss=loss)
                loss.backward()
                optimizer.step()

    Args:
        folder: Holds the checkpoints and the event log, and is resumed from. None keeps nothing on disk.
        save_every: Steps between checkpoints. The last step is saved in any case.
        keep: How many checkpoints stay, or None for all.
        backend: "gloo" or "nccl". By default NCCL where there is a GPU.
        recovery: How faults are met.

    Attributes:
        rank, world_size: This worker's place in the job.
        folder: The folder's absolute path or URL, or None.
        device: The device that this rank should train on.
    """

    rank: int
    world_size: int
    folder: str | None
    device: torch.device

    _is_attached = False  # See `AttachedJob`.

    def __init__(
        self,
        folder: PathLike | None,
        *,
        save_every: int | None = None,
        keep: int | None = 3,
        backend: str | None = None,
        recovery: RecoveryConfig | None = None,
    ) -> None:
        global _open
        require_count("save_every", save_every, least=1)
        require_count("keep", keep, least=1)
        if folder is None and save_every is not None:
            raise UsageError("save_every needs a folder to save in, but the folder is None.")
        _require_no_other_group()
        environment, dry_run = Environment.read(), current_dry_run()
        backend = choose_backend("gloo" if dry_run else backend)
        config = recovery or RecoveryConfig()
        self.rank, self.world_size = environment.rank, environment.size
        if dry_run:  # A dry run has only this rank, in a group that pretends to have the others.
            environment, config = Environment(0, 1, 0, None), RecoveryConfig()
            folder = folder and dry_run.folder
            dry_run.cleanup.push(self)
        elif text := os.environ.get("MS_ENABLE_TFT"):
            config = apply_ms_enable_tft(config, text, supervised=environment.launch is not None)
        self.device = choose_device(backend, environment.local_rank)
        if backend == "nccl":
            torch.cuda.set_device(self.device)
        self._named_folder = None if folder is None else str(locate(folder))
        self.folder = None if self._is_attached else observer.current.folder(self._named_folder)
        self._is_redirected = self.folder != self._named_folder
        with contextlib.ExitStack() as stack:
            saves_in = None if dry_run else self.folder  # Its tensors have no data to save.
            self._assemble(stack, environment, saves_in, save_every, keep, backend, config)
            self._resources = stack.pop_all()
        if dry_run:
            self.folder = self._named_folder
        _open = os.getpid(), self
        if not self._is_attached:
            observer.current.opened(self, self._registry)

    def _assemble(
        self,
        stack: contextlib.ExitStack,
        environment: Environment,
        folder: str | None,
        save_every: int | None,
        keep: int | None,
        backend: str,
        config: RecoveryConfig,
    ) -> None:
        launch, ordinal = environment.launch, next(_ordinals)
        self._closed_last = stack.enter_context(contextlib.ExitStack())
        if backend == "nccl":
            stack.enter_context(nccl.environment())
        session = self._session = WorkerSession(environment, ordinal, config, backend)
        stack.callback(session.close)
        named, folder = folder, session.join(folder, save_every, attached=self._is_attached)
        if named and folder != named and not session.worker.replays:
            _log.warning(
                "endospore: rank %d names the folder %s, and uses the run's: %s", self.rank, named, folder
            )
        self.folder = folder
        home = folder or (f"{launch.scratch}/job-{ordinal}" if launch and launch.scratch else None)
        try:
            claim_device(self.device, environment.local_rank, session.store)
            series = None if self._is_attached else self._take_folder(home, keep)
            if series and folder:
                prove_shared(stack, folder, environment, session.store)
        except EndosporeError as error:
            if self.world_size > 1 and not session.worker.replays:  # Or the others would take it for a fault.
                with contextlib.suppress(RecoveryError):
                    session.halt(lambda _: 0, needs="exit", detail=f"cannot open its job: {error}"[:500])
            raise

        stores, wrappers = open_stores(stack, environment, ordinal, session.store), Wrappers()
        if (store := session.job_store) and (slots := stores.records):
            put, is_heir = partial(slots.put, KEYS_SLOT), session.worker.replays
            session.when_active(lambda: store.keep_with(put, slots.get(KEYS_SLOT) if is_heir else None))
        registry = self._registry = Registry(wrappers, self)
        checkpointer = self._checkpointer = Checkpointer(session, registry, stores)
        stack.callback(checkpointer.close)
        if series and home:
            checkpointer.use_folder(home, series, saves=folder is not None)
        hooks = DiagnosticsHooks(session, registry, checkpointer, save_every)
        boundaries = self._boundaries = Boundaries(session, registry, checkpointer, stores, hooks)
        restorer = self._restorer = Restorer(session, registry, checkpointer, stores, hooks, boundaries)
        self._driver = Driver(
            session, registry, checkpointer, boundaries, restorer, hooks, is_attached=self._is_attached
        )
        self._ending = Ending(session, boundaries, restorer, hooks, self._driver)
        stack.enter_context(default_group(session.comm, dist.PrefixStore(SCRIPT_PREFIX, session.store)))
        stack.enter_context(refusing_captured_updates())
        stack.enter_context(noting_aliases(lambda: checkpointer.wait_staged(sealed=False)))
        stack.enter_context(wrappers.installed())
        stack.enter_context(workers.watching(registry.loaders.track))
        stack.enter_context(watching_debugger())
        session.comm.await_handshakes()

    def _take_folder(self, home: str | None, keep: int | None) -> Checkpoints | None:
        """Open the checkpoints in `home`. Rank 0 locks the job's folder, and tells the coordinator of it."""
        timeout_s = self._session.config.timeout_s
        series = Checkpoints(home, keep=keep, timeout_s=timeout_s) if home else None
        if series:
            self._closed_last.enter_context(series)

        def claim() -> None:
            if series and self.folder:
                await_last_breath(locate(self.folder), wait_s=timeout_s)
                # A node that was cut off from this run may be writing its last breath.
                is_later = (launch := Environment.read().launch) and launch.incarnation > self.world_size
                take_first_lock(
                    series.lock, locate(self.folder), wait_s=timeout_s if is_later else _LOCK_WAIT_S
                )
            self._session.send(Opened(self.folder))

        if self.rank == 0:
            self._session.when_active(claim)
        return series

    def standby(self) -> None:
        """Let spares run the script up to here ahead of any fault, so that a recovery skips all of that.

        In a worker this returns at once. Put it after the slow preparation, and before anything that two
        processes of one rank must not both do. Each spare holds a copy of what the script has built.
        """
        self._require_open()
        if self._session.worker.state is not State.SETUP or self._driver.router.run_from:
            raise UsageError("`job.standby()` belongs in the set-up, before the job's loops and `job.run`.")
        if self._session.stands_by:
            variables = (item for scope in Stack().scopes for item in scope.read().items())
            for found in (*stateful_objects(variables, {}).values(), *self._registry.protected.values()):
                if isinstance(found, torch.optim.Optimizer):
                    optimizers.allocate_state(found)
            self._session.activate()
        if self.rank == 0 or self._session.worker.replays:  # The coordinator may be a new one.
            self._session.send(Standby())

    def protect(self, **objects: Any) -> None:
        """Name state: anything with `state_dict`, tensors, generators, dicts and lists.

        Objects are restored in place when the loop starts. The job finds by itself what the loop's code can
        reach, so this is for the names in checkpoints, and for what it cannot find.
        """
        self._require_open()
        if self._driver.stepping:
            raise UsageError("`protect` belongs before the loop over `job.steps`.")
        self._registry.protect(objects)

    def ignore(self, *names: str) -> None:
        """Leave found state alone: variables by name, or parts of them such as "args.lr"."""
        self._require_open()
        if strangers := [name for name in names if not isinstance(name, str)]:
            raise UsageError(f"`ignore` takes the names of variables, not a {type(strangers[0]).__name__}.")
        self._registry.found.ignore(names)

    def epochs(self, count: int) -> Iterator[int]:
        """Yield 0 to `count` - 1 as `range` does, for the loop around `steps`.

        A run that resumes passes over the epochs that are over, with their validation and saving.
        """
        self._require_open()
        require_count("the number of epochs", -1 if count is None else count, least=0)
        note_loop_owner(sys._getframe(1))
        return self._driver.epochs(count)

    def steps(
        self,
        loader: Iterable[Any],
        *,
        total: int | None = None,
        epochs: int | None = None,
        accumulate: int = 1,
        prefetch: int = 0,
    ) -> Iterator[Step]:
        """Yield steps until step number `total` has committed or `epochs` are over; with neither, one epoch.

        This cycles the loader, calls `set_epoch` where there is one, and starts where the folder's newest
        checkpoint left off. Each step gets `accumulate` batches. All ranks must get equally many.
        With `prefetch`, a thread keeps up to that many batches ready on the job's device.

        Raises:
            SystemExit: With status 75 after a request to stop, once the checkpoint is durable.
            RecoveryError: After a fault that this process cannot recover from.
        """
        self._require_open()
        require_count("total", total, least=0)
        require_count("epochs", epochs, least=0)
        require_count("accumulate", 0 if accumulate is None else accumulate, least=1)
        require_count("prefetch", prefetch, least=0)
        require_loader(loader)
        options = LoopOptions(
            total=total,
            epochs=epochs,
            accumulate=accumulate,
            prefetch=Prefetch(prefetch, self.device) if prefetch else None,
        )
        note_loop_owner(caller := sys._getframe(1))
        return self._driver.steps(loader, options, (caller.f_code.co_filename, caller.f_lineno))

    def run(self, function: Callable[[], T]) -> T:
        """Return `function()`, which holds the job's loops. Every rank calls this.

        After a fault outside a step, as in a validation, survivors unwind the function and call it again,
        as a replacement does. Without this, such a fault restarts every worker.
        """
        self._require_open()
        _require_function("run", function)
        return self._driver.run(function)

    def call(self, function: Callable[[], T], *, timeout_s: float | None = None) -> T:
        """Return `function()` once it has returned on all ranks. Every rank calls this.

        After `timeout_s`, by default that of the `RecoveryConfig`, the call counts as hung. A call on the way
        to a loop is not made again by a replacement, which gets its predecessor's result.
        """
        self._require_open()
        _require_function("call", function)
        if timeout_s is not None and not timeout_s > 0:
            raise UsageError(f"timeout_s must be above 0, not {timeout_s!r}.")
        return self._driver.router.call(function, timeout_s)

    def on_rollback(self, function: Callable[[int], object]) -> None:
        """Have `function(step)` called when committed steps are undone, with the last that stands."""
        self._restorer.on_rollback.append(function)

    def request_save(self) -> None:
        """Have all ranks save after the next update. Any one rank may ask."""
        if self.folder is None:
            raise UsageError("this job has no folder to save in.")
        self._session.save_requested = True

    def request_stop(self) -> None:
        """Do what SIGTERM does: all ranks save the same step and exit with 75. Any rank or thread may ask."""
        self._session.stop_requested = True

    def close(self) -> None:
        """Finish any save, wait for the other ranks, and take down the process group. Exit does this too."""
        self._close(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self._close(error)

    def _close(self, error: BaseException | None) -> None:
        global _open
        if _open != (os.getpid(), self):
            return
        _open = None
        with self._resources:
            if error is None or (isinstance(error, SystemExit) and error.code in (None, 0, RESUME_ME)):
                self._ending.finish()
                return
            try:
                self._ending.fail(error)
            except EndosporeError as second:  # The script's own error is the one to raise.
                _log.error("endospore: %s", second)

    def _require_open(self) -> None:
        if _open != (os.getpid(), self):
            raise UsageError("this Job is closed, or belongs to the process that this one was forked from.")


def open_job() -> Job | None:
    """The job that this process has open."""
    return _open[1] if _open is not None and _open[0] == os.getpid() else None


def driver_of(job: Job) -> Driver:
    """For trainers, whose loops have more to them than `Job.steps` offers."""
    job._require_open()
    return job._driver


def named_folder(job: Job) -> str | None:
    """The folder that the script asked for. In a drill, the job works in another."""
    return job._named_folder


def scratch_folder(job: Job | None) -> str | None:
    """In a drill or a dry run, the place for output that would spoil the real run's."""
    if dry_run := current_dry_run():
        return dry_run.folder
    return job.folder if job and job._is_redirected else None


def require_loader(loader: object) -> None:
    if not (hasattr(loader, "__iter__") or hasattr(loader, "__getitem__")):
        raise UsageError(f"the loader must be iterable, not a {type(loader).__name__}.")


def close_open_job(error: BaseException | None) -> None:
    """Close the job that a script left open when it ended, with `error` or without."""
    if _open is not None:
        _open[1]._close(error)


def _require_function(verb: str, function: object) -> None:
    if not callable(function):
        raise UsageError(
            f"`{verb}` takes a function, not a {type(function).__name__}. Write `job.{verb}(lambda: ...)`."
        )


def _require_no_other_group() -> None:
    if open_job():
        raise UsageError("a Job is open already. Call its `close()` first, or use it in a `with` statement.")
    if dist.is_initialized():
        raise UsageError(
            "the script made its own process group, which could not survive a fault. A Job makes the default "
            "group itself, so replace\n    dist.init_process_group(...)\nwith\n"
            "    job = endospore.Job(folder)"
        )


def _close_at_exit() -> None:
    try:
        close_open_job(None if hasattr(sys, "ps1") else getattr(sys, "last_value", None))
    except EndosporeError as error:
        print(f"endospore: {error}", file=sys.stderr, flush=True)
        sys.stdout.flush()
        os._exit(1)  # An exit handler has no other way to set the status.


# A last save needs threads, which the interpreter no longer starts once `atexit` handlers run.
getattr(threading, "_register_atexit", atexit.register)(_close_at_exit)
