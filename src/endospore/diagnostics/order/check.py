"""Comparing the ranks' traces of collectives, in time linear in their length.

First the operations of each group, or pair of ranks, are compared. Then the job is simulated: a rank goes on
when its peers have reached the same operation, and ranks left waiting for each other are a deadlock.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import msgspec

from endospore.diagnostics.order import order_report
from endospore.diagnostics.order.order_report import Call, OrderFinding, OrderReport
from endospore.diagnostics.order.trace import Operation, Pairing, Trace
from endospore.host.cpulists import parse_cpus

_Packed = tuple[list[Operation], list[tuple[Pairing, int]]]
_MOST_FINDINGS = 3

_LOOKAHEAD = 8  # How many operations must line up again before a gap counts as one that was left out.


def check_traces(traces: Mapping[int, Trace], *, all_ranks: bool = True) -> OrderReport:
    """Find missing operations, mismatches and deadlocks. With `all_ranks`, an absent trace counts too."""
    queues, routes = _sort_into_queues(traces)
    for queue in queues:
        queue.settle()
    findings = [finding for queue in queues if (finding := queue.compare())]
    waits = _play(routes)
    findings += _cycles(waits)
    # A rank whose trace ends in a wait lacks what would have followed, which is only a consequence.
    held_up = {rank for rank, (queue, at) in waits.items() if queue.index(rank, at) == len(routes[rank]) - 1}
    findings += [finding for queue in queues if (finding := queue.shortfall(held_up))]
    if all_ranks and (unheard := {rank for queue in queues for rank in queue.ranks} - traces.keys()):
        findings.append(order_report.absent(unheard))
    return OrderReport(
        ranks=tuple(sorted(traces)),
        operations=sum(len(trace.operations) for trace in traces.values()),
        findings=tuple(findings),
    )


class _Queue:
    """The operations of one `Pairing` on each of its ranks. A position `at` counts from the job's start.

    Attributes:
        first: The earliest place that every rank remembers.
        broken: The place of the first disagreement.
        reached: How far each rank has come in the play.
    """

    def __init__(self, channel: Pairing, traces: Mapping[int, Trace]) -> None:
        ends = [end for end in (channel.sender, channel.receiver) if end is not None]
        self.channel, self.traces = channel, traces
        self.ranks = parse_cpus(channel.members) or tuple(ends)
        self.indices: dict[int, list[int]] = defaultdict(list)
        self.paired = True
        self.broken: int | None = None
        self.arrivals: dict[int, int] = defaultdict(int)
        self.waiters: dict[int, list[int]] = defaultdict(list)

    def settle(self) -> None:
        """Work out each rank's first and last position. Call it once `indices` is complete."""
        known = [rank for rank in dict.fromkeys((*self.ranks, *self.indices)) if rank in self.traces]
        self.before = {
            rank: self.traces[rank].before.get(self.channel, 0)
            for rank in known
            if self.channel in self.traces[rank].before or not self.traces[rank].forgetful
        }
        self.paired &= self.indices.keys() <= self.before.keys() and len(self.ranks) > 1
        self.ends = {rank: before + len(self.indices[rank]) for rank, before in self.before.items()}
        self.first = max(self.before.values(), default=0)
        self.reached = defaultdict(int, self.before)

    def index(self, rank: int, at: int) -> int:
        return self.indices[rank][at - self.before[rank]]

    def operations(self, rank: int, start: int, stop: int) -> list[Operation]:
        operations, before = self.traces[rank].operations, self.before[rank]
        return [operations[index] for index in self.indices[rank][start - before : max(0, stop - before)]]

    def call(self, ranks: Sequence[int], at: int) -> Call:
        trace, index = self.traces[ranks[0]], self.index(ranks[0], at)
        operation = trace.operations[index]
        return Call(
            ranks=tuple(ranks),
            operation=str(operation),
            group=operation.group,
            members=operation.members,
            number=at + 1,
            source=trace.source(index),
        )

    def compare(self) -> OrderFinding | None:
        """Find the first place where the ranks differ, and see whether some have skipped an operation."""
        if not self.paired:
            return None
        longest = max(self.ends, key=self.ends.__getitem__)
        model = self.operations(longest, self.first, self.ends[longest])
        places = [
            at for rank in self.ends if (at := self._first_difference(rank, longest, model)) is not None
        ]
        if not places:
            return None
        at = self.broken = min(places)
        there = sorted(rank for rank, end in self.ends.items() if end > at)
        if skippers := {rank for rank in there if self._skips(rank, longest, at)}:
            issuers = [rank for rank in there if rank not in skippers]
            return order_report.missing(sorted(skippers), self.call(issuers, at))
        variants: dict[object, list[int]] = defaultdict(list)
        for rank in there:
            variants[self.operations(rank, at, at + 1)[0].terms].append(rank)
        return order_report.mismatch([self.call(ranks, at) for ranks in variants.values()])

    def _first_difference(self, rank: int, longest: int, model: list[Operation]) -> int | None:
        mine = self.operations(rank, self.first, self.ends[rank])
        agreeing: set[tuple[Operation, Operation]] = set()
        for at, pair in enumerate(zip(mine, model, strict=False), self.first):
            if pair not in agreeing:
                if not _agree(*pair) or self._skips(rank, longest, at):
                    return at
                agreeing.add(pair)
        return None

    def _skips(self, rank: int, longest: int, at: int) -> bool:
        """Whether `rank` left out operations at `at`: its next ones match later ones of `longest`."""
        if not at < self.ends[rank] < self.ends[longest]:
            return False
        mine = self.operations(rank, at, at + _LOOKAHEAD)
        theirs = self.operations(longest, at, at + 2 * _LOOKAHEAD)
        same_lines = _agree(mine[0], theirs[0])  # Then only the source lines can show a gap.
        if same_lines and mine[0].source == theirs[0].source:
            return False
        return any(
            all(
                _agree(one, other) and (one.source == other.source or not same_lines)
                for one, other in zip(mine, theirs[gap:], strict=False)
            )
            for gap in range(1, 1 + min(_LOOKAHEAD, self.ends[longest] - self.ends[rank]))
        )

    def shortfall(self, excused: set[int]) -> OrderFinding | None:
        """Report the ranks, other than `excused`, that issued fewer operations than their peers."""
        if not self.paired or self.broken is not None:
            return None
        most = max(self.ends.values())
        short = sorted(rank for rank, end in self.ends.items() if end < most and rank not in excused)
        at = max(self.first, min((self.ends[rank] for rank in short), default=most))
        if at >= most:
            return None
        issuers = sorted(rank for rank, end in self.ends.items() if end > at)
        return order_report.missing([rank for rank in short if self.ends[rank] <= at], self.call(issuers, at))


Route = list[tuple[_Queue, bool]]
"""For each operation of a rank, its queue and whether it blocks."""


def _agree(one: Operation, other: Operation) -> bool:
    return all(a is None or b is None or a == b for a, b in zip(one.terms, other.terms, strict=True))


def _sort_into_queues(traces: Mapping[int, Trace]) -> tuple[list[_Queue], dict[int, Route]]:
    queues: dict[Pairing, _Queue] = {}
    routes: dict[int, Route] = {}
    for rank in sorted(traces):
        stops = {}
        for operation in dict.fromkeys(traces[rank].operations):
            if (channel := operation.channel(rank)) not in queues:
                queues[channel] = _Queue(channel, traces)
            stops[operation] = queues[channel], operation.blocking
        route = routes[rank] = [stops[operation] for operation in traces[rank].operations]
        for index, (queue, _) in enumerate(route):
            queue.indices[rank].append(index)
    for channel, queue in queues.items():  # A receive from any rank may have taken any of these sends.
        queue.paired = bool(channel.members) or channel._replace(sender=None) not in queues
    return list(queues.values()), routes


def _play(routes: Mapping[int, Route]) -> dict[int, tuple[_Queue, int]]:
    """Simulate the ranks until none can go on. Returns the queue and position of each blocked rank."""
    ahead = {rank: iter(route) for rank, route in routes.items()}
    ready = list(routes)
    waits: dict[int, tuple[_Queue, int]] = {}
    while ready:
        rank = ready.pop()
        waits.pop(rank, None)
        for queue, blocking in ahead[rank]:
            at = queue.reached[rank]
            queue.reached[rank] = at + 1
            if not queue.paired or at < queue.first:
                continue
            queue.arrivals[at] += 1
            if queue.arrivals[at] == len(queue.ends) and at != queue.broken:
                del queue.arrivals[at]
                ready += queue.waiters.pop(at, ())
            elif blocking or at == queue.broken:
                queue.waiters[at].append(rank)
                waits[rank] = queue, at
                break
    return waits


def _cycles(waits: Mapping[int, tuple[_Queue, int]]) -> Iterator[OrderFinding]:
    """Find the deadlocks: cycles of blocked ranks in which each waits for the next."""
    latecomers: dict[tuple[_Queue, int], int | None] = {}
    for queue, at in set(waits.values()):
        late = (rank for rank in sorted(queue.ends) if queue.reached[rank] <= at and rank in waits)
        latecomers[queue, at] = None if at == queue.broken else next(late, None)
    seen: set[int] = set()
    for start in sorted(waits):
        path, rank = [], None if start in seen else start
        while rank is not None and rank not in seen:
            seen.add(rank)
            path.append(rank)
            rank = latecomers[waits[rank]]
        if rank is not None and rank in path:
            yield order_report.cycle([waits[r][0].call([r], waits[r][1]) for r in path[path.index(rank) :]])


def pack(trace: Trace) -> bytes:
    return msgspec.msgpack.encode((trace.operations, list(trace.before.items())))


def unpack(data: bytes) -> Trace:
    operations, before = msgspec.msgpack.decode(data, type=_Packed)
    return Trace(operations=operations, before=dict(before))


def explain_hang(tails: Mapping[int, bytes]) -> str:
    """One line on what the ranks' packed traces disagree about, or nothing if they do not."""
    try:
        findings = check_traces(
            {rank: unpack(tail) for rank, tail in tails.items()}, all_ranks=False
        ).findings
    except ValueError:
        return ""
    lines = (finding.message.replace(":\n  ", ": ").replace("\n  ", "; ") for finding in findings)
    return "; ".join(list(lines)[:_MOST_FINDINGS])
