"""Which launcher each actor should run, and how the run ends. This is pure: it is told reports and time."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass

from endospore.integrations.ray.actor_messages import Order, Report
from endospore.recovery.protocol.messages import RESUME_ME

SILENCE_S = 15.0  # After which the launcher of an actor that Ray cannot reach counts as dead.
_OWN_END_S = 2.0  # For the launchers of a run that has ended to exit unasked.
_LONGEST_END_S = 3600.0  # Launchers have deadlines of their own, so this is for one that is frozen.


@dataclass(eq=False)
class _Launcher:
    order: Order
    endpoint: str | None = None
    has_folder: bool = False
    status: int | None = None


@dataclass
class _Seat:
    """One node of the run, whichever actor fills it."""

    actor: str | None = None
    missing_since: float | None = None
    launcher: _Launcher | None = None


class Roster:
    """The launchers recover by themselves. This starts the missing ones, and tells them where the head is.

    Attributes:
        waiting_since: From when no launcher has run, for want of actors.
    """

    def __init__(self, least: int, most: int, max_restarts: int, remark: Callable[[str], object]) -> None:
        self.waiting_since: float | None = None
        self._least, self._restarts_left, self._remark = least, max_restarts, remark
        self._seats = [_Seat() for _ in range(most)]
        self._numbers, self._attempt = itertools.count(), 0
        self._head: _Launcher | None = None
        self._ending: int | None = None
        self._stop_at = float("inf")

    @property
    def present(self) -> int:
        return len(self._present())

    def order(self, index: int) -> Order | None:
        return launcher.order if (launcher := self._seats[index].launcher) else None

    def must_stop(self, now: float) -> bool:
        return now >= self._stop_at

    def request_stop(self, at: float, status: int = RESUME_ME) -> None:
        """Start no more launchers, and have the others save and exit. The first failure gives the status."""
        if self._ending is None or (self._ending == RESUME_ME and status != 0):
            self._ending = status
        self._stop_at = min(self._stop_at, at)

    def miss(self, index: int, now: float) -> None:
        if self._seats[index].missing_since is None:
            self._seats[index].missing_since = now

    def hear(self, index: int, report: Report, now: float) -> None:
        seat = self._seats[index]
        if seat.actor not in (None, report.actor):
            self._remark(f"Ray has restarted a lost actor on {report.host}")
            seat.launcher = None
        seat.actor, seat.missing_since = report.actor, None
        if (launcher := seat.launcher) is None or launcher.order != report.order:
            return
        if report.endpoint != launcher.endpoint:
            self._head = launcher
        launcher.endpoint, launcher.has_folder = report.endpoint, report.has_folder
        if report.problem and self._ending != 2:
            self._remark(report.problem)
            self._ending, self._stop_at = 2, now
        if report.status is None:
            return
        seat.launcher = None
        if report.status >= 0:
            launcher.status = report.status
            self.request_stop(now + _OWN_END_S, report.status)
        elif self._ending is None and launcher is not self._head:
            self._count_restart(f"the launcher on {report.host} was killed", now)

    def review(self, now: float) -> int | None:
        """Bring the orders up to date. Returns the run's status once it is over."""
        living = [
            seat.launcher
            for seat in self._seats
            if seat.launcher and (seat.missing_since is None or now < seat.missing_since + SILENCE_S)
        ]
        head = self._head
        if self._ending is not None:
            if living and now > self._stop_at + _LONGEST_END_S:
                self._remark(f"{len(living)} of the launchers have not exited after {_LONGEST_END_S:g} s")
                return 1
            if living:
                return None
            is_heads = self._ending in (0, RESUME_ME) and head and head.status is not None
            return head.status if head and is_heads else self._ending
        if head not in living and not any(launcher.has_folder for launcher in living):
            self._begin_anew(now)
        elif head and head.endpoint and any(seat.launcher is head for seat in self._present()):
            for seat in self._present():
                if (own := seat.launcher) is None or not (
                    own is head or own.has_folder or own.order.head == head.endpoint
                ):
                    self._start(seat, head.endpoint)
        return None

    def _begin_anew(self, now: float) -> None:
        if self._head:
            self._head = None
            for seat in self._seats:
                seat.launcher = None
            self._count_restart("the head is lost, and no launcher can take over", now)
        elif len(present := self._present()) >= self._least:
            self._attempt += 1
            self._head, self.waiting_since = self._start(present[0], None), None
        elif self.waiting_since is None:
            self.waiting_since = now

    def _start(self, seat: _Seat, head: str | None) -> _Launcher:
        assert seat.actor is not None
        seat.launcher = _Launcher(Order(next(self._numbers), seat.actor, self._attempt, head))
        return seat.launcher

    def _count_restart(self, cause: str, now: float) -> None:
        self._restarts_left -= 1
        if self._restarts_left < 0:
            self._remark(f"{cause}, and no restart is left (see --max-restarts)")
            self.request_stop(now, 1)
        else:
            self._remark(f"{cause}; starting again")

    def _present(self) -> list[_Seat]:
        return [seat for seat in self._seats if seat.actor and seat.missing_since is None]
