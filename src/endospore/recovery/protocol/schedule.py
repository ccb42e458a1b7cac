"""What is due at each boundary: saves, snapshots, audits, skipped batches, a pause or a stop."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from endospore.recovery.protocol.messages import Orders, Point


@dataclass
class Schedule:
    save_every: int | None = None
    has_folder: bool = False
    point: Point = field(default=Point(0))  # The boundary that the ranks are at, or last left with a step.
    highest: int = 0
    completed: Counter[int] = field(default_factory=Counter)  # As in `RankPlan`, by rank.
    saved: int = 0
    kept: Point | None = None  # The newest snapshot that every rank holds.
    sealing: bool = False  # A newer one is not yet whole on some rank, and the next would overwrite it.
    parted: Point | None = None  # Where replicas were last found to differ.
    paused: bool = False
    stopping: bool = False
    save_requested: bool = False
    skips: Counter[Point] = field(default_factory=Counter)  # They hold again after a rollback.
    _saved_point: Point | None = None
    _save_due: int = 0
    _save_ordered: int = 0
    _snapshot_interval: int = 1
    _audited: int = 0
    _audit_due: int = 0

    @property
    def committed(self) -> int:
        return self.point.step

    @property
    def unsaved(self) -> bool:
        return self.has_folder and self.committed > self.saved

    def note_saved(self, point: Point) -> None:
        self.saved, self._saved_point = point.step, point

    def is_awaiting_save(self, step: int) -> bool:
        """Whether the checkpoint of `step` is due, and has not been reported."""
        return self.has_folder and self.saved < step == self._save_due

    def is_unsaved(self, point: Point) -> bool:
        """Whether a boundary has no checkpoint. A saved step's later one may hold a validation's result."""
        return self.has_folder and point.step > 0 and point != self._saved_point

    def after_gate(self, snapshot_interval: int, audit_interval: int) -> Orders:
        point = self.point.after_step()
        if self.save_every and point.step % self.save_every == 0:
            self._save_due = point.step
        self._snapshot_interval = snapshot_interval
        audit = point.step == self._audit_due or point.step - self._audited >= audit_interval
        self._audited = point.step if audit else self._audited
        return self._orders(point, snapshot=self._needs_snapshot(point), audit=audit)

    def after_leave(self) -> Orders:
        self.point = self.point.after_turn()
        return self._orders(self.point, snapshot=self.kept is None)

    def after_restore(self, point: Point) -> Orders:
        """Return the orders after a restore: any save or snapshot that the fault cut short is made now."""
        self.point, self._audited, self._audit_due = point, point.step, point.step + 1
        self._save_ordered, self.sealing, self.parted = 0, False, None
        if self._save_due > point.step:  # Training comes by that step again.
            self._save_due = 0
        if self.save_every:  # A coordinator that has taken over did not order the last one.
            self._save_due = max(self._save_due, point.step - point.step % self.save_every)
        return self._orders(point, snapshot=self._needs_snapshot(point))

    def after_hold(self) -> Orders | None:
        """Return the orders for ranks that hold with their saves finished, or None to keep them there."""
        if self.stopping and not self.is_unsaved(self.point):
            return Orders(exit=True)
        if self.paused and not (self.stopping or self.save_requested):
            return None
        return self._orders(self.point)

    def _needs_snapshot(self, point: Point) -> bool:
        return self.kept is None or point.step - self.kept.step >= self._snapshot_interval

    def _orders(self, point: Point, *, snapshot: bool = False, audit: bool = False) -> Orders:
        if self.save_requested:
            self._save_due, self.save_requested = point.step, False
        due = self._save_due > max(self.saved, self._save_ordered)
        self._save_ordered = point.step if due else self._save_ordered
        return Orders(
            save=(due or self.stopping) and self.is_unsaved(point),
            snapshot=snapshot and not self.sealing,
            audit=audit,
            hold=self.paused or self.stopping,
            skips=self.skips[point],
        )
