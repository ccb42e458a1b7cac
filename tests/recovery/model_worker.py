"""A model of `recovery/runtime` and of a script, around the real `Worker`.

Its weights are the updates that it has applied, and its notes are all else that it has done, so a wrong,
missing or repeated one shows. Each `yield` is a point at which it can be killed, and others can overtake it.
"""

from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from endospore.recovery.protocol import messages as m
from endospore.recovery.protocol.worker import IN_BLOCK, Event, State, Worker

EPOCH_STEPS = 2


@dataclass(frozen=True)
class Script:
    epochs: bool = False  # `job.epochs`, with a collective at the head of each and a validation at its end.
    calls: bool = False  # A `job.call` after every second step.
    in_run: bool = False  # All of it is inside `job.run`.
    bare: bool = False  # A collective after each block, whether or not the step has committed.
    late: bool = False  # A collective after the update.
    breaks: bool = False  # It leaves the loop when it is handed one step too many.


class Record(NamedTuple):
    point: m.Point
    position: tuple  # The epoch, and -1 at its head or else 0.
    notes: tuple
    fingerprint: int
    replica: int


class Share(NamedTuple):
    record: Record
    sharers: tuple
    weights: tuple

    @property
    def split(self):
        return self.sharers, self.record.replica, self.record.fingerprint


class Unwind(BaseException):
    pass


class Ended(BaseException):
    pass


class PlannedError(Exception):
    pass


class WatchedWorker(Worker):
    def __init__(self, rank, welcome, transitions):
        super().__init__(rank, welcome)
        self._transitions = transitions

    def handle(self, event):
        self._transitions.add((self.state, event))
        super().handle(event)


class Process:
    def __init__(self, world, rank):
        self.world, self.rank, self.script = world, rank, world.script
        self.inbox, self.outbox = deque(), deque()
        self.worker = Worker(rank, m.Welcome(0, replay=False))
        self.cut, self.error, self.collectives = -1, False, 0
        self.weights, self.notes = (0 if world.replicated else rank,), ()
        self.record = self.target = self.snapshot_at = self.unsealed = self.left_at = self.result = None
        self.damaged = self.voted = self.warm = self.in_run = False
        self.waiting = self.frozen = self.stuck = False
        self.life = self.main()

    # The session.

    @property
    def failed(self):
        return self.cut >= self.worker.generation

    def deliver(self, message):
        if isinstance(message, m.Interrupt):
            self.cut = max(self.cut, message.generation)
        self.inbox.append(message)

    def receive(self, *kinds):
        while True:
            yield
            while self.inbox:
                message = self.inbox.popleft()
                if isinstance(message, m.Dismiss):
                    self.worker.handle(Event.EXIT)
                    raise Ended
                is_stale = isinstance(message, m.Interrupt) and message.generation != self.worker.generation
                if isinstance(message, kinds) and not is_stale:
                    return message

    def heartbeat(self):
        is_timed = self.worker.state in {*IN_BLOCK, State.AT_BOUNDARY, State.PREPARED}
        allowed_s = None if is_timed else self.world.config.timeout_s
        return m.Heartbeat(self.worker.generation, self.worker.toward, allowed_s, self.waiting)

    def disconnect(self):
        self.cut = max(self.cut, self.worker.generation)
        self.world.broken.add(self.worker.generation)

    def fail(self, fault=None):
        self.worker.fail(fault)
        self.disconnect()

    def vote(self, purpose, **details):
        if self.failed:
            return None
        if purpose not in ("call", "close"):
            may_lag = self.unsealed and self.worker.may_vote_unsealed(purpose)
            if not (may_lag and self.world.random.random() < self.world.slow_seals):
                self.seal()
            details |= {
                "fingerprint": self.record.fingerprint,
                "snapshot": self.snapshot_at,
                "sealing": self.unsealed is not None,
                "snapshot_s": self.world.snapshot_s,
                "synced": self.world.synced,
            }
        self.voted = purpose in ("gate", "leave")
        self.outbox.append(self.worker.vote(purpose, **details))
        answer = yield from self.receive(m.Proceed, m.Reject, m.Interrupt)
        if isinstance(answer, m.Reject):
            self.worker.fail()
            return None
        if isinstance(answer, m.Interrupt):
            return None
        self.worker.proceed(purpose, answer)
        return answer

    def exchange(self, name, value=None, pair=None):
        """Returns every rank's value, or None if the generation fails. A cut connection may tell first."""
        if self.failed:
            return None
        world, generation = self.world, self.worker.generation
        self.collectives += not pair
        first, box = world.boxes.setdefault((generation, pair or self.collectives), (name, {}))
        assert first == name or world.uneven, "the ranks are in different collectives"
        box[self.rank], self.waiting = value, True
        while len(box) < len(pair or world.ranks) and not self.failed:
            yield
            if generation in world.broken and not self.failed and world.random.random() < 0.2:
                self.error = True
                self.disconnect()
        self.waiting = False
        return None if self.failed and len(box) < len(pair or world.ranks) else box

    # Boundaries.

    @property
    def intact(self):
        return self.record and not self.damaged and self.record.fingerprint == hash(self.weights)

    def mark(self, position):
        worker, stored = self.worker, self.world.records[self.rank]
        self.record = Record(worker.point, position, self.notes, hash(self.weights), worker.replicas.lowest)
        stored.append(self.record)
        self.voted = False

    def snapshot(self, *, may_lag=False):
        slots, record, worker = self.world.snapshots[self.rank], self.record, self.worker
        if worker.kept == record.point:
            return
        self.seal()
        self.snapshot_at = None
        if record.point in slots:
            del slots[record.point]
        elif len(slots) == 2:
            del slots[self.world.random.choice([point for point in slots if point != worker.kept])]
        yield
        sharers = worker.replicas.on_host
        self.unsealed = Share(record, sharers, self.weights[sharers.index(self.rank) :: len(sharers)])
        if not (self.world.slow_seals and may_lag):
            self.seal()

    def seal(self):
        if share := self.unsealed:
            self.world.snapshots[self.rank][share.record.point] = share
            self.snapshot_at, self.unsealed = share.record.point, None

    def save(self, record):
        parts = yield from self.exchange("save", (record, self.weights))
        if parts and self.rank == 0:
            self.world.save(parts)
            yield
            self.outbox.append(m.SaveDone(record.point, 0.0))
        yield from self.exchange("saved")

    def obey(self, snapshot):
        worker = self.worker
        if snapshot:
            worker.orders = replace(worker.orders, snapshot=True)
        while not self.failed and (task := worker.next_task()):
            if task == "exit":
                worker.handle(Event.EXIT)
                self.result = self.weights, self.notes
                raise Ended
            if task == "hold":
                yield from self.vote("hold")
            else:
                yield from self.snapshot(may_lag=True) if task == "snapshot" else self.save(self.record)
        return not self.failed

    def halt(self, needs="state", detail=""):
        world, worker = self.world, self.worker
        self.seal()
        own = {record.point: record for record in world.records[self.rank]}
        if self.error and not worker.fault:
            worker.fault = m.LocalFault("collective", "a connection was cut")
        halt = worker.halt(
            failed=self.failed,
            at=self.record.point if self.intact else None,
            records=tuple((point, record.fingerprint) for point, record in own.items()),
            snapshots=world.held(self.rank),
            checkpoint=world.checkpoint,
            needs=needs,
            detail=detail,
        )
        self.outbox.append(halt)
        while isinstance(plan := (yield from self.receive(m.RankPlan, m.Salvage)), m.Salvage):
            self.outbox.append(m.Salvaged((yield from self.last_breath(plan))))
        if plan.generation != worker.generation:
            self.collectives, self.error = 0, False
        worker.follow(plan)
        self.target = None
        if plan.source == "live":
            self.target = own[plan.point]
        elif plan.source == "snapshot":
            self.target = world.snapshots[self.rank][plan.point].record
        elif plan.source == "checkpoint":
            self.target = world.saved[self.rank][0]
        if self.target:
            worker.point = worker.next_point = self.target.point

    def last_breath(self, order):
        world = self.world
        if order.point and order.point.step > world.checkpoint:
            assert self.intact and self.record.point == order.point
            records = [{r.point: r for r in world.records[rank]}.get(order.point) for rank in world.ranks]
            if all(records):
                parts = world.boxes.setdefault((self.worker.generation, order.point), {})
                parts[self.rank] = self.weights
                yield
                if len(parts) == len(order.writers):
                    bulk = {hash(weights): weights for weights in parts.values()}
                    world.save({rank: (r, bulk[r.fingerprint]) for rank, r in enumerate(records)})
                return order.point.step
        if self.rank == order.writers[0]:
            world.save_snapshot()
        return world.checkpoint

    def load(self, target):
        world, plan = self.world, self.worker.plan
        keeps_own = plan.source == "live" and plan.donor is None
        assert self.intact or not keeps_own
        self.damaged = not keeps_own
        for receiver in plan.receivers:
            yield from self.exchange("copy", self.weights, (self.rank, receiver))
        if plan.donor is not None:
            if not (box := (yield from self.exchange("copy", None, (plan.donor, self.rank)))):
                return False
            self.weights = box[plan.donor]
        elif plan.source == "snapshot":
            if target.point not in world.held(self.rank):
                return False
            self.weights = world.assemble(self.rank, target.point)
        elif plan.source == "checkpoint":
            if not (yield from self.exchange("resume")):
                return False
            self.weights = world.saved[self.rank][1]
        assert hash(self.weights) == target.fingerprint
        self.notes, self.damaged = target.notes, False
        return True

    def restore(self, position):
        world, worker, target = self.world, self.worker, self.target
        if target and not (yield from self.load(target)):
            return self.fail()
        slots, stored = world.snapshots[self.rank], world.records[self.rank]
        for point in [point for point in slots if point > worker.point or worker.plan.source == "checkpoint"]:
            del slots[point]
        for record in [record for record in stored if record.point != worker.point]:
            stored.remove(record)
        self.snapshot_at = None
        if worker.plan.source == "checkpoint":
            worker.replicas = m.Replicas(target.replica, (self.rank,))
        self.mark(position)
        yield
        if not (
            yield from self.vote("ready", host=self.rank // world.per_host, replica=worker.replicas.lowest)
        ):
            return self.fail()
        self.record = self.record._replace(replica=worker.replicas.lowest)
        return None

    # The driver.

    def arrive(self, here, *, snapshot=False):
        worker = self.worker
        while True:
            if worker.state is State.OUTSIDE:
                worker.handle(Event.ARRIVE)
                self.mark(here)
                yield
            elif worker.state in (State.SETUP, State.DISCARDED):
                yield from self.halt()
            elif worker.state is State.CATCHING_UP:
                worker.handle(Event.ARRIVE)
            elif worker.state is State.RESTORING:
                if (wanted := self.target.position if self.target else here) != here:
                    if here[1] < 0:
                        worker.handle(Event.PASS_OVER)
                        return wanted
                    assert wanted < here, "the script cannot pass over this loop"
                    yield from self.escape("the newest whole state is from an earlier loop")
                yield from self.restore(here)
                snapshot = snapshot and worker.kept != worker.point
            elif (yield from self.obey(snapshot)):
                return None
            else:
                self.fail()

    def vote_with_save(self, purpose, record):
        while answer := (yield from self.vote(purpose, offers=record and record.point)):
            if not answer.save_first:
                return True
            yield from self.save(record)
        return False

    def leave(self, *, final):
        if not (yield from self.vote_with_save("leave", self.record if final else None)):
            self.fail()
        return self.worker.state is State.OUTSIDE

    @property
    def can_unwind(self):
        return self.in_run and self.record and not self.worker.is_alone

    def escape(self, why):
        can_unwind = self.can_unwind
        self.fail()
        if can_unwind:
            self.worker.handle(Event.UNWIND)
            raise Unwind
        yield from self.halt("restart", why)
        raise AssertionError("a plan came for a rank that cannot follow one")

    def collective(self, name):
        """One outside a step."""
        logged = self.world.logged[self.rank]
        if self.worker.is_alone:
            if name not in logged:
                yield from self.escape("a collective was not logged")
            return
        if self.worker.state is State.DISCARDED and self.failed and not self.can_unwind:
            yield from self.halt("reconnect")
        if not (yield from self.exchange(name)):
            yield from self.escape("a fault met a collective outside of a step")
        logged.add(name)

    def call(self, function):
        yield from function
        if self.worker.state is State.DISCARDED or not (yield from self.vote("call")):
            yield from self.escape("a fault struck a call")

    def step(self, number):
        world, worker = self.world, self.worker
        update = number, worker.orders.skips
        worker.handle(Event.BEGIN)
        self.notes += (("forward", self.rank, number),)
        while self.stuck:
            yield
        batches = yield from self.exchange("gradients", update)
        assert not batches or world.uneven or set(batches.values()) == {update}
        if batches and world.is_bad(self.rank, update):
            worker.fault = m.LocalFault("bad-step", "planned")
        yield from self.place("backward", number)
        if (yield from self.vote("gate", bad=bool(worker.fault), in_flight=world.in_flight)):
            self.weights += (world.update(self, update),)
            self.warm = True
            yield
            if self.script.late and not (yield from self.exchange("late")):
                self.fail()
        elif worker.state is State.COMPUTING:
            self.fail()
            self.fail()  # Again, as the exception leaves the block.
        worker.handle(Event.END)
        if worker.state is State.OUTSIDE:
            self.outbox.append(m.Finished(worker.generation, number))

    def steps(self, epoch, last):
        worker, script, is_first = self.worker, self.script, True
        while True:
            yield from self.arrive((epoch, 0), snapshot=is_first)
            number, is_first = worker.point.step + 1, False
            if number > last and not script.breaks:
                yield from self.snapshot()
                if (yield from self.leave(final=not script.epochs)):
                    return
                continue
            worker.handle(Event.HAND_OUT)
            yield from self.place("prepared", number)
            if number > last:
                worker.handle(Event.LEAVE)
                self.left_at = self.record
                return
            yield from self.step(number)
            self.notes += (("after", number),)
            yield from self.place("after", number)
            if script.bare:
                yield from self.collective("bare")
            if script.calls and worker.state is State.OUTSIDE and number % 2 == 0:
                yield from self.call(self.validate())

    def epochs(self):
        epoch, count = 0, self.world.steps // EPOCH_STEPS
        while True:
            if target := (yield from self.arrive((epoch, -1))):
                epoch = target[0]
                if target[1] < 0:
                    continue
            elif not (yield from self.leave(final=epoch >= count)):
                continue
            elif epoch >= count:
                return
            yield from self.collective(("epoch", epoch))
            yield from self.steps(epoch, (epoch + 1) * EPOCH_STEPS)
            yield from self.validate()
            epoch += 1

    def validate(self):
        yield from self.collective("validation")
        self.notes += (("validation", hash(self.weights)),)

    def place(self, name, number):
        if self.world.raises(self.rank, name, number):
            raise PlannedError
        yield

    def train(self):
        yield from self.place("set-up", 0)
        yield from self.collective("set-up")
        last = self.world.steps + self.world.uneven.get(self.rank, 0)
        yield from self.epochs() if self.script.epochs else self.steps(0, last)

    def main(self):
        world = self.world
        self.outbox.append(m.Hello(self.rank, 0, self.rank, "run", world.save_every, world.config))
        try:
            welcome = yield from self.receive(m.Welcome)
            self.worker = WatchedWorker(self.rank, welcome, world.transitions)
            self.cut = max(self.cut, welcome.generation) if welcome.replay else self.cut
            yield from self.guarded()
        except Ended:
            return

    def guarded(self):
        worker, self.in_run = self.worker, self.script.in_run
        try:
            while True:
                try:
                    yield from self.call(self.train()) if self.in_run else self.train()
                    break
                except Unwind:
                    continue
            self.in_run = False
            if not (yield from self.vote_with_save("close", self.left_at)):
                yield from self.escape("a fault struck the code after the last loop")
            self.result = self.weights, self.notes
        except PlannedError:
            self.fail()
            if worker.state is State.ABORTING:
                worker.handle(Event.END)
            yield from self.halt("exit", "raised PlannedError")
