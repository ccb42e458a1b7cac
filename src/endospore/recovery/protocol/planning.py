"""The time between a fault and a plan: who has halted, what went wrong, and where state comes from."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from endospore.recovery.protocol.messages import Halt, IdleGroup, LocalFault, Point, Salvage, Source
from endospore.recovery.protocol.policy import Fault, Response

Halts = Mapping[int, Halt]


@dataclass(frozen=True)
class RecoveryPlan:
    """How every rank gets to `point`. `donors` maps each rank that needs bulk state to one that has it."""

    source: Source
    point: Point
    donors: dict[int, int] = field(default_factory=dict)


@dataclass
class RecoveryRound:
    halts: dict[int, Halt] = field(default_factory=dict)
    faults: list[tuple[Fault, Response]] = field(default_factory=list)
    spike: tuple[LocalFault, list[int]] | None = None
    interrupted: bool = False  # The generation has ended.
    replaced: set[int] = field(default_factory=set)
    lost: set[int] = field(default_factory=set)  # Ranks that are not coming back.
    regrouping: bool = False  # The launcher wants every worker restarted, which the budget does not pay for.
    give_up: str | None = None
    writers: set[int] | None = None  # Those still writing the last-breath checkpoint.
    _needs: Counter[str] = field(default_factory=Counter)

    def add_halt(self, rank: int, halt: Halt) -> None:
        self.drop_halt(rank)
        self.halts[rank] = halt
        self._needs[halt.needs] += 1

    def drop_halt(self, rank: int) -> None:
        if halt := self.halts.pop(rank, None):
            self._needs[halt.needs] -= 1

    def accounts_for(self, size: int) -> bool:
        """Whether every rank has halted or is dead."""
        if len(self.halts) + len(self.lost) + len(self.replaced) < size:
            return False
        return len(self.halts.keys() | self.lost | self.replaced) >= size

    @property
    def responses(self) -> set[Response]:
        return {response for _, response in self.faults}

    @property
    def needs(self) -> set[str]:
        return {needs for needs, count in self._needs.items() if count}

    @property
    def is_final(self) -> bool:
        """Whether these workers will not train again, so that a dead one is not replaced."""
        return bool(self.give_up) or self.regrouping or self.writers is not None

    @property
    def needs_fresh_workers(self) -> bool:
        needs = self.needs
        out_of_step = "reconnect" in needs and (len(needs) > 1 or bool(self.replaced))
        return self.is_final or bool(self.lost) or out_of_step or "restart" in needs | self.responses

    @property
    def reason(self) -> str:
        """Why fresh workers are needed. A rank that needs a restart knows best."""
        details = [
            *(halt.detail for halt in self.halts.values()),
            *(fault.detail for fault, _ in self.faults),
        ]
        return next(filter(None, details), "")

    def complaint(self) -> tuple[LocalFault, list[int]] | None:
        """Make one fault of what the ranks ran into. A failed collective counts only if unexplained."""
        found = {rank: halt.fault for rank, halt in sorted(self.halts.items()) if halt.fault}
        for kind in ("hardware", "corruption", "bad-step", "device", "collective"):
            ranks = [rank for rank, fault in found.items() if fault.kind == kind]
            if ranks and (kind != "collective" or not (self.faults or self.is_final)):
                return found[ranks[0]], ranks
        return self.spike

    def plan(self, replicas: Sequence[int], committed: int, limit: int | None) -> RecoveryPlan | None:
        """Find the way on that loses least with the present workers, to no later step than `limit`."""
        if self.needs_fresh_workers:
            return None
        if "rollback" in self.responses and (earlier := _from_storage(self.halts, committed - 1)):
            return earlier
        return (limit is None and _from_replicas(self.halts, replicas)) or _from_storage(self.halts, limit)

    def live_salvage(self, replicas: Sequence[int]) -> Salvage | None:
        """Choose a last-breath writer for each distinct bulk state, if all are whole at one boundary."""
        for point in sorted({halt.at for halt in self.halts.values() if halt.at}, reverse=True):
            holders = {replicas[rank]: rank for rank, halt in sorted(self.halts.items()) if halt.at == point}
            if point.step and holders.keys() == set(replicas):
                return Salvage(tuple(sorted(holders.values())), point)
        return None


def common_snapshots(halts: Halts) -> set[Point]:
    return set.intersection(*(set(halt.snapshots) for halt in halts.values()))


def groups_to_keep(halts: Halts) -> dict[tuple[int, ...], list[int]]:
    """Find the groups that are idle and in step on every member. A replacement has none.

    Returns the ranks by which of their `Halt.idle` those are, so that ranks alike can get one message.
    """
    reports = defaultdict[tuple[str, int], list[IdleGroup]](list)
    for halt in halts.values():
        for group in halt.idle:
            reports[group.name, group.generation].append(group)
    agreed = {
        key
        for key, found in reports.items()
        if all((group.size, group.collectives) == (len(found), found[0].collectives) for group in found)
        and not sum(group.unreceived for group in found)
    }
    ranks = defaultdict[tuple[int, ...], list[int]](list)
    for rank, halt in sorted(halts.items()):
        places = (at for at, group in enumerate(halt.idle) if (group.name, group.generation) in agreed)
        ranks[tuple(places)].append(rank)
    return ranks


def _from_replicas(halts: Halts, replicas: Sequence[int]) -> RecoveryPlan | None:
    """Plan a recovery from live state, or return None if some rank has no donor.

    Each rank needs its own record of one boundary, and bulk state that matches it by content.
    """
    point = max((halt.at for halt in halts.values() if halt.at), default=None)
    if point is None:
        return None
    holders: defaultdict[tuple[int, int | None], list[int]] = defaultdict(list)
    for rank, halt in sorted(halts.items()):
        if halt.at == point:
            holders[replicas[rank], dict(halt.records).get(point)].append(rank)
    donors: dict[int, int] = {}
    for rank, halt in sorted(halts.items()):
        if halt.at == point:
            continue
        if (fingerprint := dict(halt.records).get(point)) is None:
            return None
        choice = holders.get((replicas[rank], fingerprint))
        if halt.fault and halt.fault.kind == "corruption":  # Its fingerprint may be that of the damage.
            choice = next((ranks for key, ranks in holders.items() if key[0] == replicas[rank]), None)
        if not choice:
            return None
        donors[rank] = choice[len(donors) % len(choice)]
    return RecoveryPlan("live", point, donors)


def _from_storage(halts: Halts, limit: int | None) -> RecoveryPlan | None:
    checkpoint = halts[0].checkpoint  # The others may have looked while it waited for the folder's lock.
    snapshots = [at for at in common_snapshots(halts) if limit is None or at.step <= limit]
    if snapshots and max(snapshots).step >= checkpoint:
        return RecoveryPlan("snapshot", max(snapshots))
    if checkpoint:
        return RecoveryPlan("checkpoint", Point(checkpoint))
    return RecoveryPlan("setup", Point(0)) if all(halt.fresh for halt in halts.values()) else None
