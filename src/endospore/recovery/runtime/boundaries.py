"""Recording the state at a boundary, voting on it, and starting its snapshot or save."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec
from msgspec.structs import replace
from zlib_ng.zlib_ng import crc32

from endospore.diagnostics.dryrun.switch import is_dry_run
from endospore.errors import RecoveryError
from endospore.pytorch.state.aliases import ALIASES
from endospore.pytorch.state.fingerprints import Fingerprint, Fingerprinter
from endospore.pytorch.state.readback import Later, Readback
from endospore.recovery.hostmem.stores import RankStores
from endospore.recovery.protocol import messages as m
from endospore.recovery.protocol.worker import Event
from endospore.recovery.runtime.checkpointer import Checkpointer
from endospore.recovery.runtime.data_position import Cursor
from endospore.recovery.runtime.diagnostics_hooks import DiagnosticsHooks
from endospore.recovery.runtime.session import WorkerSession, phase
from endospore.recovery.state.rank_state import STATE
from endospore.recovery.state.records import Entries, Position, Record, RecordWriter
from endospore.recovery.state.registry import GENERATORS, Registry
from endospore.variables.frames import is_breaking

EPOCH = "epoch"  # The entry that holds the entries from the head of the present epoch.
_CHECKED_LATER_BYTES = 32 << 20
_DEVICE_BYTES_PER_S = 500e9  # About how fast a GPU sums. The host does not wait for that, so cannot time it.
_LOST_GRADIENTS = (
    "the script adds to gradients that an update has used, and the job went back to before it had seen that. "
    "Is a `zero_grad` missing?"
)


class Boundaries:
    """Records this rank's state at each loop head.

    Attributes:
        record: Of the boundary that the live state last came from.
        cursor: The present place in the data.
        epoch_entry: The entries from the head of the present epoch, as one entry of its later records.
        break_point: The boundary that a `break` out of the last loop stands for.
    """

    def __init__(
        self,
        session: WorkerSession,
        registry: Registry,
        checkpointer: Checkpointer,
        stores: RankStores,
        hooks: DiagnosticsHooks,
    ) -> None:
        self.record: Record | None = None
        self.cursor = b""
        self.break_point: m.Point | None = None
        self._session, self._registry, self._checkpointer = session, registry, checkpointer
        self._hooks = hooks
        self._writer = stores.records and RecordWriter(stores.records)
        self._fingerprinter = Fingerprinter(registry.tensors)
        self._fingerprint: Fingerprint | None = None
        self.epoch_entry: Entries = {}
        self._audit_s = 0.0
        self._is_finite = False  # The weights have been checked at this boundary, or are being checked.
        self._is_deferred = False  # The training went on without waiting for this boundary's record.
        self._is_recorded = self._is_void = False
        self._writes_unseen = False  # An audit has found a write before the gate that the sample missed.
        self._undone: Record | None = None  # The newest boundary that a rollback went back from.
        self._untold = ""  # Why the replay was not exact, until a vote that says so is answered.

    # Going forward.

    def _take(
        self, point: m.Point, position: Position, readback: Readback, *, thorough: bool, audit: bool
    ) -> tuple[Later[Record], Fingerprint]:
        """Return a function that gives the boundary's record, and the bulk state's fingerprint.

        Unless the record is `thorough` or for a save, this does not wait for a device.
        """
        worker, registry = self._session.worker, self._registry
        is_epoch_head, thorough = position.epoch >= 0 and position.inner < 0, thorough or worker.orders.save
        if waits := thorough or is_epoch_head:
            self._session.readbacks.join()
        entries = registry.entries(
            thorough=thorough or worker.orders.snapshot, readback=None if waits else readback
        )
        if is_epoch_head:
            self.epoch_entry = {EPOCH: msgspec.msgpack.encode(entries)}
        elif position.inner >= 0:
            entries |= self.epoch_entry
        began = time.perf_counter()
        fingerprint = self._fingerprinter.take(readback, audit=audit and not is_dry_run())
        self._checkpointer.writes_early |= ALIASES.are_arrays_held  # A write may be undone before a check.
        self._audit_s = 2 * (time.perf_counter() - began) if audit else self._audit_s
        if audit and readback.is_needed:
            self._audit_s += 2 * fingerprint.size[1] / _DEVICE_BYTES_PER_S
        # An object that cannot be watched may differ between ranks.
        apart = registry.opaque * (1 + self._session.rank) << 32
        cursor, bulk, replica = self.cursor, tuple(registry.bulk_state()), worker.replicas.lowest
        before = self.record.entries if self.record else {}

        def record() -> Record:
            if readback.is_needed:
                entries.update({k: readback.fill(v) for k, v in entries.items() if before.get(k) is not v})
            return Record(point, position, cursor, entries, bulk, fingerprint.value + apart, replica)

        return record, fingerprint

    def mark(self, position: Position, *, thorough: bool = False, audit: bool | None = None) -> None:
        """Write this rank's record where a replacement can read it. Call before the boundary's vote.

        What is on a device is copied as the device gets here. Until then, `record` has no entries.
        """
        session, point, readback = self._session, self._session.worker.point, Readback()
        audit = session.worker.orders.audit if audit is None else audit

        if session.job_store:
            session.job_store.flush()

        def write() -> None:
            self.record, self._is_recorded = record(), not (self._is_void or readback.is_stale)
            if self._writer and self._is_recorded:
                self._writer.write(self.record)
            self._compare_with_first_pass(self.record)

        with phase("record"):
            record, self._fingerprint = self._take(point, position, readback, thorough=thorough, audit=audit)
            self.record, self._is_finite = Record(point, position, self.cursor, {}), False
            self._is_deferred = readback.is_needed and not thorough
            session.readbacks.submit(readback, write)
            if thorough:
                session.readbacks.join()

    def _compare_with_first_pass(self, record: Record) -> None:
        """Note if replayed steps have left the global generators otherwise than they first did."""
        if (first := self._undone) is None or record.point < first.point:
            return
        self._undone = None
        if _place(record) == _place(first) and _draws(record) != _draws(first):
            self._untold = (
                f"the steps up to {record.point.step} drew other random numbers when they ran again. "
                "Code that draws, such as sampling, must not depend on `step.replayed` or on a clock"
            )

    def void(self, fault: m.LocalFault | None) -> None:
        """Mark the last update as bad, so that no later record or snapshot is kept. Thread-safe."""
        worker, comm = self._session.worker, self._session.comm
        self._is_void = self._registry.damaged = True
        worker.fault = worker.fault or fault
        comm.fail(comm.generation)

    def note_break(self, position: Position | None) -> m.Point | None:
        """Snapshot the state as a `break` leaves it, and return its boundary if it can be saved.

        With no `position`, that is the last boundary, if the state is still intact.

        A later run may go on from there. This one never returns to it, since the others have left the loop.
        """
        point, readback = self._session.worker.next_point, Readback()
        self._session.readbacks.join()
        if self._is_void or not self._session.comm.finish_tasks():
            return None
        if position:
            record, fingerprint = self._take(point, position, readback, thorough=True, audit=False)
            readback.start()
            readback.wait()
        kept = (record(), fingerprint) if position else self.intact
        if kept is None or is_dry_run() or self._hooks.weights_are_bad():
            return None
        # An exception closes the loop just as a `break` does, and may have cut the step's code short.
        self._checkpointer.snapshot(*kept, use="save" if is_breaking() or not position else "close")
        self._checkpointer.wait_staged()
        return kept[0].point

    def vote_to_leave(self, offers: m.Point | None) -> bool:
        """Leave a boundary with no step. If it is one that this rank `offers`, it may be saved first."""
        return self._vote_after_save(partial(self.vote, "leave", offers=offers), self.save)

    def vote_to_close(self) -> bool:
        """Wait for every rank to end, and save what a `break` left unsaved. False if a fault interrupts."""

        def save() -> None:
            assert self.break_point is not None
            self._checkpointer.save_snapshot(self.break_point)

        return self._vote_after_save(partial(self._session.vote, "close", offers=self.break_point), save)

    def _vote_after_save(self, vote: Callable[[], m.Proceed | None], save: Callable[[], object]) -> bool:
        while True:
            self._checkpointer.finish_save()
            if (answer := vote()) is None or not answer.save_first:
                return answer is not None
            save()

    def obey(self, *, snapshot: bool = False) -> bool:
        """Carry out the orders for this boundary. Returns False if a fault interrupts."""
        session, checkpointer = self._session, self._checkpointer
        if snapshot:
            session.worker.orders = replace(session.worker.orders, snapshot=True)
        while not session.failed and (task := session.worker.next_task()):
            if task == "exit":
                session.worker.handle(Event.EXIT)
                raise SystemExit(m.RESUME_ME)
            if task == "hold":
                checkpointer.finish_save()
                self.vote("hold")
            else:
                self.snapshot() if task == "snapshot" else self.save()
        return not session.failed

    def snapshot(self) -> None:
        """Start a snapshot of this boundary, unless every rank holds one of it already.

        Taking that again would leave none if a rank died meanwhile.
        """
        assert self.record and self._fingerprint
        if self._session.comm.has_open_task:
            return
        if is_dry_run() or self.record.point == self._session.worker.kept:
            return
        self._check_weights()
        arrive = self._session.readbacks.so_far()

        def whole() -> Record | None:
            arrive()
            return self.record if self._is_recorded and not self._is_void else None

        if self._is_deferred:
            self._checkpointer.snapshot(self.record, self._fingerprint, whole=whole)
        elif record := whole():
            self._checkpointer.snapshot(record, self._fingerprint)

    def save(self) -> None:
        if not self._session.comm.finish_tasks():
            return
        assert self._fingerprint
        # Reading large weights on the host takes as long as copying them, so that too runs beside the step.
        is_later = not self._is_finite and self._fingerprint.host_bytes > _CHECKED_LATER_BYTES

        def verify() -> None:
            if is_later and (fault := Readback.now(self._hooks.check_weights)):
                self.void(fault)
                raise RecoveryError(fault.detail)

        if not is_later:
            self._check_weights()
        self._session.readbacks.join()
        assert self.record
        if not self._is_void:
            self._checkpointer.save(self.record, self._fingerprint, verify)

    def _check_weights(self) -> None:
        """Void this boundary if this rank's share of the weights is not finite.

        A copy needs every rank's part, so one rank's finding keeps it from being used.
        """
        if not self._is_finite:
            self._is_finite, check = True, self._hooks.check_weights(readback := Readback())
            self._session.readbacks.submit(readback, lambda: self.void(fault) if (fault := check()) else None)

    @property
    def is_audited(self) -> bool:
        """Whether the step from this boundary gets the checks that are too costly for each."""
        return bool(self._fingerprint and self._fingerprint.is_audit)

    def look_for_writes(self, readback: Readback) -> Later[bool]:
        """At an audited step's gate, check that the bulk state has not changed since the boundary."""
        assert self._fingerprint
        return self._fingerprint.is_unchanged(readback) if self.is_audited else lambda: True

    def vote(
        self, purpose: m.Purpose, *, unchanged: Later[bool] = lambda: True, **details: Any
    ) -> m.Proceed | None:
        """Vote with what is known of the boundary's state, once it is recorded and no copy is under way."""
        self._session.readbacks.join()
        record, fingerprint, checkpointer = self.record, self._fingerprint, self._checkpointer
        assert record and fingerprint
        is_each_step = self._session.config.snapshot_every == 1  # Which promises to lose one at most.
        checkpointer.wait_staged(sealed=is_each_step or not self._session.worker.may_vote_unsealed(purpose))
        if not unchanged():
            self._note_early_write(fingerprint)
        if fingerprint.parts:
            settings = {
                f"{name}'s settings": record.entries[STATE + name] for name, _ in self._registry.optimizers()
            }
            details["parts"] = fingerprint.parts | {name: crc32(data) for name, data in settings.items()}
            details["synced"] = all(flags := self._registry.wrappers.flags()) and bool(flags)
        if self._registry.old_gradients.take_loss():
            self._untold = _LOST_GRADIENTS
        if untold := self._untold:
            details["inexact"] = details.get("inexact") or untold
        answer = self._session.vote(
            purpose,
            fingerprint=record.fingerprint,
            snapshot=None if checkpointer.is_sealing else checkpointer.snapshot_at,
            sealing=checkpointer.is_sealing,
            snapshot_s=checkpointer.snapshot_s(fingerprint),
            audit_s=self._audit_s,
            **details,
        )
        self._untold = "" if answer else untold
        return answer

    def _note_early_write(self, fingerprint: Fingerprint) -> None:
        checkpointer, point = self._checkpointer, self._session.worker.point
        if fingerprint.looks_unchanged():
            self._writes_unseen = True
            if not checkpointer.writes_early:  # A copy beside the step may have missed it too.
                checkpointer.drop_if_copied_beside(point)
        checkpointer.writes_early = True

    @property
    def intact(self) -> tuple[Record, Fingerprint] | None:
        """The last boundary, if the live bulk state is shown to be still that boundary's."""
        record, fingerprint, registry = self.record, self._fingerprint, self._registry
        if not (record and fingerprint) or registry.damaged or registry.opaque or self._writes_unseen:
            return None
        return (record, fingerprint) if self._is_recorded and Readback.now(fingerprint.is_unchanged) else None

    # Going back.

    def note_plan(self, plan: m.RankPlan, newest: Record | None) -> None:
        """Hear where the job returns to, from this rank's `newest` record."""
        self._is_void &= plan.source is None
        if plan.source == "snapshot" and newest and newest.point > plan.point:
            self._undone = self._undone or newest

    def drop_later(self, point: m.Point, *, all_snapshots: bool) -> None:
        """Drop the snapshots after a boundary that has been restored, and all other records."""
        self._checkpointer.snapshots.drop(lambda at: at > point or all_snapshots)
        self._checkpointer.snapshot_at = None
        if self._writer:
            self._writer.keep_only(point)

    def forget(self) -> None:
        """Drop this rank's records and snapshots, so that a later worker does not restore an ended job."""
        self._checkpointer.wait_staged()
        self.drop_later(m.Point(-1), all_snapshots=True)


def _place(record: Record) -> tuple[object, ...]:
    """Tells two records of one boundary apart if batches were skipped, or the data was seen to end."""
    cursor = Cursor.decode(record.cursor) if record.cursor else Cursor()
    return record.point, cursor.epoch, cursor.taken, cursor.spent


def _draws(record: Record) -> list[Any]:
    """The states of the global generators, without those of loaders."""
    states: list[Any] = msgspec.msgpack.decode(record.entries[GENERATORS])
    return states[:4]
