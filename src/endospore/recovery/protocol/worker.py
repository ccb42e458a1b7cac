"""A worker's side of the protocol, as a state machine with no I/O. `TRANSITIONS` is all that it can do."""

from __future__ import annotations

import logging
from enum import Enum, auto
from typing import Any, Literal

from msgspec.structs import replace

from endospore.recovery.protocol import messages as m
from endospore.recovery.protocol.messages import Point

_log = logging.getLogger("endospore.worker")


class State(Enum):
    SETUP = auto()  # Before the first loop, or in a function that `job.run` has called again.
    HALTED = auto()  # Waiting for a plan.
    CATCHING_UP = auto()  # Following the script to the loop that the plan's boundary lies in.
    RESTORING = auto()  # Putting that boundary's state in place.
    AT_BOUNDARY = auto()  # The boundary is recorded. Following orders, and fetching batches.
    PREPARED = auto()  # The script has a step, and has not entered it.
    COMPUTING = auto()  # In the step's block, before the gate.
    UPDATING = auto()  # In the block, after the gate.
    ABORTING = auto()  # In the block of a step that cannot commit.
    OUTSIDE = auto()  # In the script's own code, on the way to the next boundary.
    DISCARDED = auto()  # The state is void. The next loop head recovers.
    ENDED = auto()  # Stopped, closed or dismissed.


class Event(Enum):
    HALT = auto()
    PLAN = auto()
    RECONNECT = auto()  # A plan that only connects the ranks again.
    PASS_OVER = auto()  # The plan's boundary lies further on in the script.
    ARRIVE = auto()  # At a loop's head.
    READY = auto()  # Every rank has its state back.
    HAND_OUT = auto()
    BEGIN = auto()
    GATE = auto()  # Every rank has reached the gate.
    END = auto()
    LEAVE = auto()  # A boundary, with no step.
    FAULT = auto()
    UNWIND = auto()
    EXIT = auto()


_S, _E = State, Event
TRANSITIONS: dict[State, dict[Event, State]] = {
    _S.SETUP: {_E.HALT: _S.HALTED, _E.FAULT: _S.SETUP},
    _S.HALTED: {_E.PLAN: _S.RESTORING, _E.RECONNECT: _S.DISCARDED},
    _S.RESTORING: {_E.READY: _S.AT_BOUNDARY, _E.PASS_OVER: _S.CATCHING_UP, _E.FAULT: _S.DISCARDED},
    _S.CATCHING_UP: {_E.ARRIVE: _S.RESTORING, _E.FAULT: _S.DISCARDED},
    _S.AT_BOUNDARY: {_E.HAND_OUT: _S.PREPARED, _E.LEAVE: _S.OUTSIDE, _E.FAULT: _S.DISCARDED},
    _S.PREPARED: {_E.BEGIN: _S.COMPUTING, _E.LEAVE: _S.OUTSIDE, _E.FAULT: _S.DISCARDED},
    _S.COMPUTING: {_E.GATE: _S.UPDATING, _E.FAULT: _S.ABORTING},
    _S.UPDATING: {_E.END: _S.OUTSIDE, _E.FAULT: _S.ABORTING},
    _S.ABORTING: {_E.END: _S.DISCARDED, _E.FAULT: _S.ABORTING},
    _S.OUTSIDE: {_E.ARRIVE: _S.AT_BOUNDARY, _E.FAULT: _S.DISCARDED},
    _S.DISCARDED: {_E.HALT: _S.HALTED, _E.UNWIND: _S.SETUP, _E.FAULT: _S.DISCARDED},
    _S.ENDED: {},
}
"""Besides these, `EXIT` leads from every state to `ENDED`."""

IN_BLOCK = frozenset({_S.COMPUTING, _S.UPDATING, _S.ABORTING})
_REPEATABLE = IN_BLOCK | {_S.HALTED, _S.RESTORING, _S.AT_BOUNDARY}

Task = Literal["exit", "snapshot", "save", "hold"]


class Worker:
    """One rank's place in the protocol.

    Attributes:
        point: The boundary that it last recorded or restored, and `next_point` the one that it heads for.
        orders: What remains to be done at the present boundary, or is to be done at the next.
        kept: The snapshot that must not be overwritten.
        plan: The plan that it follows, or last followed, and `plans` how many there have been.
        replays: The others do not run the code that leads to its next boundary.
        fault: What it ran into by itself, until a plan has answered that.
    """

    def __init__(self, rank: int, welcome: m.Welcome) -> None:
        self.state = State.SETUP
        self.generation, self.replays = welcome.generation, welcome.replay
        self.point = self.next_point = Point(0)
        self.orders = m.Orders()
        self.kept: Point | None = None
        self.replicas = m.Replicas(0, (rank,))
        self.plan, self.plans = m.RankPlan(welcome.generation, None), 0
        self.fault: m.LocalFault | None = None
        self._fresh, self._completed = not welcome.replay, 0

    @property
    def is_repeatable(self) -> bool:
        """Whether the work at hand is dropped after a fault, so that a collective may give nonsense."""
        return self.state in _REPEATABLE

    @property
    def is_alone(self) -> bool:
        """Whether it runs code that the other ranks have behind them."""
        return self.replays and self.state in (State.SETUP, State.CATCHING_UP)

    @property
    def toward(self) -> Point | None:
        return self.point if self.state in (State.PREPARED, State.COMPUTING) else None

    def may_vote_unsealed(self, purpose: m.Purpose) -> bool:
        """Whether a vote need not wait for the last snapshot to be whole. A loop's first and last must be."""
        return purpose == "gate" and self.kept is not None and not self.point.turn

    def handle(self, event: Event) -> None:
        """Make a transition. Raises `RuntimeError`, which means a bug here, if there is none."""
        before = self.state
        after = State.ENDED if event is Event.EXIT else TRANSITIONS[before].get(event)
        if after is None:
            raise RuntimeError(f"a worker cannot {event.name} in the state {before.name}")
        self.state = after
        if event is Event.ARRIVE and after is State.AT_BOUNDARY:
            self.point, self._completed = self.next_point, self.next_point.step
        elif event is Event.GATE:
            self.next_point = self.point.after_step()
        elif event is Event.LEAVE:
            self.next_point = self.point.after_turn()
        elif event is Event.READY:
            self._fresh, self.next_point = False, self.point
        elif event is Event.UNWIND:
            self.replays = True
        _log.debug("%s: %s -> %s at %s", event.name, before.name, after.name, self.point)

    def fail(self, fault: m.LocalFault | None = None) -> None:
        """Note that the work since the last boundary is void, and why, if this rank knows."""
        self.fault = self.fault or fault
        self.handle(Event.FAULT)

    def next_task(self) -> Task | None:
        """Take the next of the orders for this boundary. After "hold", a vote brings further orders."""
        for task in ("exit", "snapshot", "save", "hold"):
            if getattr(self.orders, task):
                self.orders = replace(self.orders, **{task: False})
                return task
        return None

    def vote(self, purpose: m.Purpose, **details: Any) -> m.Vote:
        point = self.next_point if purpose in ("call", "close") else self.point
        return m.Vote(self.generation, point, purpose, **details)

    def proceed(self, purpose: m.Purpose, answer: m.Proceed) -> None:
        """Take the answer to a vote."""
        self.kept, self.replicas = answer.kept, answer.replicas or self.replicas
        if answer.save_first or purpose == "call":
            return
        self.orders = answer.orders
        events = {"ready": Event.READY, "gate": Event.GATE, "leave": Event.LEAVE, "close": Event.EXIT}
        if purpose in events:
            self.handle(events[purpose])

    def halt(self, **holdings: Any) -> m.Halt:
        self.handle(Event.HALT)
        return m.Halt(
            self.generation,
            fresh=self._fresh,
            highest=self.plan.highest,
            completed=max(self.plan.completed, self._completed),
            fault=self.fault,
            **holdings,
        )

    def follow(self, plan: m.RankPlan) -> None:
        self.generation = plan.generation
        if plan.source is None:
            self.handle(Event.RECONNECT)
            return
        self.plan, self.replays, self.fault, self.orders = plan, plan.replay, None, m.Orders()
        self.plans += 1
        self.handle(Event.PLAN)
