"""Returning to a recorded boundary: at the start, after a fault, and after a bad step."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Literal

import msgspec
from msgspec.structs import replace

from endospore.errors import CorruptCheckpointError, RecoveryError
from endospore.pytorch.state.fingerprints import Fingerprint
from endospore.recovery.hostmem.stores import RankStores
from endospore.recovery.protocol import messages as m
from endospore.recovery.runtime import peer_transfer
from endospore.recovery.runtime.boundaries import EPOCH, Boundaries
from endospore.recovery.runtime.checkpointer import Checkpointer
from endospore.recovery.runtime.cursor import for_another_world_size, from_checkpoint
from endospore.recovery.runtime.data_position import BatchSource
from endospore.recovery.runtime.diagnostics_hooks import DiagnosticsHooks
from endospore.recovery.runtime.session import WorkerSession, phase
from endospore.recovery.state import records
from endospore.recovery.state.job_state import JobState
from endospore.recovery.state.records import Entries, Position, Record
from endospore.recovery.state.registry import GENERATORS, LOADERS, Registry
from endospore.variables.discovery import AT_ENTRY

_log = logging.getLogger("endospore")


class Restorer:
    """Call `halt` to get a plan, and `restore` at the head of the loop that its `target` lies in.

    Attributes:
        target: The record that the plan leads to, until it is restored.
        on_rollback: Called with the step that the job is back at, if this process had finished a later one.
    """

    def __init__(
        self,
        session: WorkerSession,
        registry: Registry,
        checkpointer: Checkpointer,
        stores: RankStores,
        hooks: DiagnosticsHooks,
        boundaries: Boundaries,
    ) -> None:
        self.target: Record | None = None
        self.on_rollback: list[Callable[[int], object]] = []
        self._session, self._registry, self._checkpointer = session, registry, checkpointer
        self._stores, self._hooks, self._boundaries = stores, hooks, boundaries
        self._saved: JobState | None = None
        self._changed: Entries = {}  # The variables that the discarded work changed, as it left them.

    def halt(
        self, needs: Literal["state", "reconnect", "restart", "exit"] = "state", detail: str = ""
    ) -> None:
        """Say what this rank holds, and wait for a plan. If that names a boundary, `target` is its record."""
        session, checkpointer, worker = self._session, self._checkpointer, self._session.worker
        session.comm.settle()
        session.readbacks.join()
        self._registry.damaged |= not session.comm.finish_tasks()  # Return to before that save.
        checkpointer.settle()
        intact = self._boundaries.intact
        own = records.read(self._stores.records) if self._stores.records else {}
        own |= {intact[0].point: intact[0]} if intact else {}
        may_be_blamed = worker.fault or session.config.spike_factor
        self._changed = self._changed_variables() if needs == "state" and may_be_blamed else {}
        plan = session.halt(
            lambda order: self._last_breath(order, intact),
            at=intact[0].point if intact else None,
            records=tuple((point, record.fingerprint) for point, record in own.items()),
            snapshots=tuple(checkpointer.snapshots.held()),
            checkpoint=checkpointer.newest_checkpoint(),
            changed_variables=bool(self._changed),
            needs=needs,
            detail=detail[:500],
        )
        self.target = self._saved = None
        self._boundaries.note_plan(plan, own[max(own)] if own else None)
        if plan.source == "live":
            self.target = own[plan.point]
        elif plan.source == "snapshot":
            self.target = checkpointer.snapshots.record(plan.point)
        elif plan.source == "checkpoint":
            self._open_checkpoint()
        if plan.source not in (None, "setup") and self.target is None:
            checkpointer.snapshots.drop(lambda point: point == plan.point and plan.source == "snapshot")
            session.fail()
        elif self.target:
            worker.point = worker.next_point = self.target.point

    def restore_epoch_head(self) -> None:
        """Put back the rank-local state that the target's epoch began with, for its first lines to run."""
        assert self.target is not None
        data = self.target.entries.get(EPOCH)
        self._boundaries.epoch_entry = {EPOCH: data} if data else {}
        if data:
            entries = msgspec.msgpack.decode(data, type=Entries)
            self._registry.prepare(entries)
            self._registry.apply(entries)

    def restore(self, position: Position, source: BatchSource | None, finished: int) -> None:
        """Carry out the plan at the target's loop head, and vote. The worker's state tells if that worked.

        `finished` is the last step that this process saw commit.
        """
        session, boundaries = self._session, self._boundaries
        plan, left = session.worker.plan, boundaries.record and boundaries.record.point
        with phase("restore"):
            if self.target and not self._load(self.target, position):
                session.fail()
                return
        boundaries.drop_later(session.worker.point, all_snapshots=plan.source == "checkpoint")
        target, self.target = self.target, None
        if target and plan.source == "checkpoint":
            session.worker.replicas = m.Replicas(target.replica, (session.rank,))
        boundaries.mark(position, thorough=True, audit=plan.source == "setup")
        if target and plan.keep_variables and target.point == left:
            self._registry.found.apply(target.entries | self._changed)
        causes = self._registry.lost() if target else []
        if source and target:
            with phase("seek"):
                causes += source.seek(boundaries.cursor)
        if self._saved and self._saved.stale is not None:
            causes.append(
                "the checkpoint is from within a step, and the rest of that step's code is passed over"
            )
        host = min(self._stores.on_host) if len(self._stores.on_host) > 1 else -1 - session.rank
        if not boundaries.vote(
            "ready", host=host, replica=session.worker.replicas.lowest, inexact="; ".join(causes)[:500]
        ):
            session.fail()
            return
        assert boundaries.record is not None  # Only now does a replacement know whose snapshot it shares.
        boundaries.record = replace(boundaries.record, replica=session.worker.replicas.lowest)
        if session.worker.point.step < finished:
            for callback in self.on_rollback:
                callback(session.worker.point.step)

    def _load(self, target: Record, position: Position) -> bool:
        plan, registry, checkpointer = self._session.worker.plan, self._registry, self._checkpointer
        comm, keeps_own = self._session.comm, plan.source == "live" and plan.donor is None
        if keeps_own and not self._boundaries.intact:  # The code on the way here has changed it.
            return False
        registry.damaged = not keeps_own
        registry.prepare(target.entries)
        if plan.receivers:
            peer_transfer.send(comm, registry.capture(bulk_only=True), plan.receivers, self._stores.snapshots)
        if plan.donor is not None:
            shared = self._stores.on_host.get(plan.donor)
            if not peer_transfer.receive(comm, registry.bulk_state(), plan.donor, shared):
                return False
        if plan.source == "snapshot" and not checkpointer.load_snapshot(target.point):
            return False
        if self._saved:
            try:
                if not self._resume(target, self._saved):
                    return False
            except CorruptCheckpointError as error:
                return self._load_older_checkpoint(position, error)
        else:
            registry.apply(target.entries)
            registry.setups.inherit(target.entries)
        self._boundaries.cursor, registry.damaged = target.cursor, False
        return True

    def _open_checkpoint(self, before: int | None = None) -> None:
        self._saved = saved = self._checkpointer.open_checkpoint(before)
        self.target = record = saved.record if saved else None
        if saved and record and saved.world_size != self._session.size:
            # Rank 0's record stands in for all. Generators stay as seeded, so ranks still differ.
            entries = {
                name: data
                for name, data in record.entries.items()
                if name not in (GENERATORS, LOADERS, EPOCH) and not name.endswith(AT_ENTRY)
            }
            cursor = for_another_world_size(saved.cursors)
            self.target = replace(record, entries=entries, cursor=cursor, replica=0)
        elif record:
            self.target = replace(record, cursor=from_checkpoint(record.cursor))

    def _load_older_checkpoint(self, position: Position, error: CorruptCheckpointError) -> bool:
        assert self.target is not None
        damaged, worker = self.target, self._session.worker
        try:
            self._open_checkpoint(before=damaged.point.step)
        except CorruptCheckpointError:
            raise error from None
        if self.target is None:
            return False
        if self.target.position.order == damaged.position.order:
            worker.point = worker.next_point = self.target.point
            return self._load(self.target, position)
        self._checkpointer.set_aside_after(self.target.point.step)
        if not self._session.supervised:
            raise RecoveryError(
                f"{error} Start the script again to resume from step {self.target.point.step}."
            )
        return False

    def _resume(self, target: Record, saved: JobState) -> bool:
        """Load a checkpoint into a script that may have been edited since. Returns False after a fault."""

        def load(entries: Entries) -> bool:
            if not self._checkpointer.load_checkpoint(saved):
                return False
            self._registry.apply(entries)
            if saved.stale:
                self._checkpointer.load_by_name(target.point.step, set(saved.stale))
            return True

        with self._session.slow():
            notes = self._registry.resume(target, load)
        if notes and self._session.rank == 0:
            _log.warning("endospore: changed since the checkpoint: %s", "; ".join(notes))
        return notes is not None

    def _changed_variables(self) -> Entries:
        """Return the variables that the discarded step changed.

        Those that no committed step has changed are preferred, since that is how a flag looks.
        """
        before = self._boundaries.record.entries if self._boundaries.record else {}
        now = self._registry.found.entries(thorough=True)
        changed = {key: data for key, data in now.items() if before.get(key) != data}
        return {key: data for key, data in changed.items() if key not in before} or changed

    def _last_breath(self, order: m.Salvage | None, intact: tuple[Record, Fingerprint] | None) -> int:
        intact = None if intact and self._hooks.weights_are_bad() else intact
        if intact:  # Small objects are stored by name too, so they must be the boundary's.
            self._registry.prepare(intact[0].entries)
            self._registry.apply(intact[0].entries)
        return self._checkpointer.last_breath(order, intact)
