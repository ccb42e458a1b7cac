"""Which cores each worker gets, and what it uses them for. Everything here is a pure function."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from endospore.errors import UsageError
from endospore.host.cpulists import ROLES, CpuList, format_cpus, parse_roles, parse_shares
from endospore.host.topology import Topology

Core = tuple[int, ...]

_CORES_FOR_ROLES = 4  # With fewer, setting a core aside costs more than it brings.


@dataclass(frozen=True, kw_only=True)
class Binding:
    """One worker's share of a host.

    Attributes:
        cpus: All of its CPUs, with hyperthread siblings side by side in an automatic plan.
        roles: The CPUs of its "main" thread, "compute" threads, "communication" threads and "loaders".
        threads: How many compute threads it should run.
        nodes: The NUMA nodes that its CPUs are on.
        device: The PCI address of its accelerator.
    """

    cpus: tuple[int, ...]
    roles: dict[str, tuple[int, ...]]
    threads: int
    nodes: tuple[int, ...] = ()
    device: str | None = None


@dataclass(frozen=True, kw_only=True)
class BindingPlan:
    """A `Binding` for each local rank, and what an operator should know of them."""

    workers: tuple[Binding, ...]
    warnings: tuple[str, ...] = ()


def plan_binding(
    topology: Topology,
    workers: int,
    *,
    cpus: CpuList | Mapping[Any, CpuList] | None = None,
    roles: str | Mapping[str, CpuList] | None = None,
) -> BindingPlan:
    """Give each of a host's workers an equal share of whole cores, as near to its device as can be.

    Args:
        cpus: One list to plan within, or a list for each worker: `"0-3;4-7"` or `{"device0": ["0-3"]}`.
            Workers that have no list share out what is left.
        roles: Positions in each worker's list, as `"main=0;loaders=2-3"` or `{"main": [0]}`. A role
            that is not named gets the positions that no role has, or else all of them.
    """
    if isinstance(workers, bool) or not isinstance(workers, int) or workers < 1:
        raise UsageError(f"the number of workers must be 1 or more, not {workers!r}.")
    given, positions = parse_shares(() if cpus is None else cpus), parse_roles(roles or {})
    shares = given if isinstance(given, dict) else {}
    _require_possible(shares if isinstance(given, dict) else {0: given} if given else {}, topology, workers)
    pool = set(topology.cpus).difference(*shares.values()) if shares or not given else set(given)
    warnings = []
    if rest := [worker for worker in range(workers) if worker not in shares]:
        if not pool:
            raise UsageError(f"no CPU is left for worker {rest[0]}, which the plan does not name.")
        if len(pool) < len(rest):
            warnings.append(
                f"{len(rest)} workers have {len(pool)} CPU{'s' * (len(pool) > 1)} between them, "
                f"so they share {format_cpus(pool)}"
            )
            shares |= dict.fromkeys(rest, tuple(sorted(pool)))
        elif len(rest) == 1 and given and not shares:
            shares[0] = tuple(given)  # Positions count in the order that was given.
        else:
            shares |= _deal(topology, pool, rest)
    most_threads = 1 if warnings else int(topology.quota / workers) if topology.quota else len(topology.cpus)
    bindings = (_binding(topology, w, shares[w], positions, max(1, most_threads)) for w in range(workers))
    return BindingPlan(workers=tuple(bindings), warnings=tuple(warnings))


def _require_possible(shares: Mapping[int, Sequence[int]], topology: Topology, workers: int) -> None:
    owners: dict[int, int] = {}
    for worker, cpus in shares.items():
        if worker >= workers:
            raise UsageError(f"the plan names worker {worker}, but the last one is {workers - 1}.")
        if not cpus:
            raise UsageError(f"the plan gives worker {worker} no CPU.")
        if absent := set(cpus).difference(topology.cpus):
            raise UsageError(
                f"CPU {format_cpus(absent)} is not available. The choice is {format_cpus(topology.cpus)}."
            )
        for cpu in cpus:
            if owners.setdefault(cpu, worker) != worker:
                raise UsageError(f"workers {owners[cpu]} and {worker} overlap at CPU {cpu}.")


def _deal(topology: Topology, pool: set[int], workers: list[int]) -> dict[int, tuple[int, ...]]:
    """Divide `pool` equally among workers: cores of each one's own NUMA node first, then of the nearest."""
    free = {node: _within(cores, pool) for node, cores in topology.nodes.items()}
    if sum(map(len, free.values())) < len(workers):
        free = {node: [(cpu,) for core in cores for cpu in core] for node, cores in free.items()}
    places = [node for node, cores in free.items() for _ in cores]
    each = len(places) // len(workers)
    homes = {}
    for turn, worker in enumerate(workers):
        near = topology.devices[worker].node if worker < len(topology.devices) else None
        homes[worker] = places[(2 * turn + 1) * len(places) // (2 * len(workers))] if near is None else near
    crowds = Counter(homes.values())
    fair = {node: min(each, len(free.get(node, ())) // crowd) for node, crowd in crowds.items()}
    taken = {worker: [free[home].pop(0) for _ in range(fair[home])] for worker, home in homes.items()}
    for worker, home in homes.items():
        distance = topology.distances.get(home, {})
        for node in sorted(free, key=lambda node: (node != home, distance.get(node, 0), node in crowds)):
            while free[node] and len(taken[worker]) < each:
                taken[worker].append(free[node].pop(0))
    return {worker: _flat(cores) for worker, cores in taken.items()}


def _binding(
    topology: Topology,
    worker: int,
    cpus: tuple[int, ...],
    positions: Mapping[str, Sequence[int]],
    most_threads: int,
) -> Binding:
    core_of = {cpu: core for cores in topology.nodes.values() for core in cores for cpu in core}
    cores = _within(dict.fromkeys(core_of[cpu] for cpu in cpus), set(cpus))
    device = topology.devices[worker].address if worker < len(topology.devices) else None
    roles = _given_roles(worker, cpus, positions) if positions else _usual_roles(cores, device is not None)
    return Binding(
        cpus=cpus,
        roles=roles,
        threads=min(most_threads, len({core_of[cpu] for cpu in (*roles["main"], *roles["compute"])})),
        nodes=tuple(node for node, there in topology.nodes.items() if _within(there, set(cpus))),
        device=device,
    )


def _usual_roles(cores: list[Core], has_device: bool) -> dict[str, tuple[int, ...]]:
    """The default CPUs of each role. "main" shares the compute CPUs, which the threads it starts inherit."""
    if len(cores) < _CORES_FOR_ROLES:
        return dict.fromkeys(ROLES, _flat(cores))
    if has_device:
        busy = max(2, len(cores) // 4)
        communication, loaders = cores[busy : busy + 1], cores[busy + 1 :]
    else:
        busy = len(cores) - max(1, len(cores) // 8)
        communication = loaders = cores[busy:]
    return dict(zip(ROLES, map(_flat, (cores[:busy], cores[:busy], communication, loaders)), strict=True))


def _given_roles(
    worker: int, cpus: tuple[int, ...], positions: Mapping[str, Sequence[int]]
) -> dict[str, tuple[int, ...]]:
    for role, places in positions.items():
        if max(places) >= len(cpus):
            raise UsageError(
                f"the role {role!r} wants position {max(places)}, but worker {worker} has only the "
                f"positions up to {len(cpus) - 1}, for CPUs {format_cpus(cpus)}."
            )
    everywhere = range(len(cpus))
    others = sorted(set(everywhere).difference(*positions.values())) or everywhere
    return {role: tuple(cpus[place] for place in positions.get(role, others)) for role in ROLES}


def _within(cores: Iterable[Core], cpus: set[int]) -> list[Core]:
    return [part for core in cores if (part := tuple(cpu for cpu in core if cpu in cpus))]


def _flat(cores: Iterable[Core]) -> tuple[int, ...]:
    return tuple(cpu for core in cores for cpu in core)
