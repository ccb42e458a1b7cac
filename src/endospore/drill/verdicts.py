"""What the probes saw, and the verdicts that follow from comparing it. Nothing here does any I/O."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Literal, NamedTuple

import msgspec

from endospore.drill.trial_plan import Strike
from endospore.tensors.tree import prefixes

#: In the order of `pytorch.generators.capture`.
GENERATORS = ("generator.cuda", "generator.python", "generator.numpy", "generator.torch")
_LENGTH = "the number of steps"


class Moment(NamedTuple):
    """Just before a step's block, or just after it has committed. Jobs count from 1."""

    job: int
    step: int
    is_after: bool


class Observation(msgspec.Struct, frozen=True, kw_only=True):
    """One rank's checksums at one moment.

    Attributes:
        states: Of the batch, the global generators and all that is protected or found.
        variables: Of the script's other variables. They are taken only before a step.
        stateful: The variables that have a state of their own, as a model has.
        restored: The variables that the job puts back, so that a difference in them is only an effect.
    """

    moment: Moment
    states: dict[str, int]
    variables: dict[str, int] = {}
    stateful: list[str] = []
    restored: list[str] = []
    has_folder: bool = True


Trace = Mapping[int, Mapping[Moment, Observation]]
"""By rank, the last observation of each moment. A step that ran twice counts as it ran last."""


class Divergence(msgspec.Struct, frozen=True, kw_only=True):
    """The first moment at which two trials differ, and in what."""

    job: int
    step: int
    when: Literal["before", "after"]
    ranks: list[int]
    names: list[str]


class Unrepeatable(msgspec.Struct, frozen=True, kw_only=True):
    """Says that two clean trials differ. `unseeded` has the global generators that may be why."""

    divergence: Divergence
    unseeded: list[str]


class TrialVerdict(msgspec.Struct, frozen=True, kw_only=True):
    """How the script came through a trial.

    Attributes:
        outcome: "exact"; "differs", though the script is repeatable; "survived", when it is not; "failed".
        suspects: Variables that the job leaves alone, and that were already different at the divergence.
        drifted: Plain variables that end up different, with no effect on any state within the trial.
        causes: Why the job itself called a recovery not exact.
        problem: Why the trial failed.
    """

    strikes: tuple[Strike, ...]
    outcome: Literal["exact", "differs", "survived", "failed"]
    steps_redone: int = 0
    divergence: Divergence | None = None
    suspects: list[str] = []
    drifted: list[str] = []
    causes: list[str] = []
    problem: str = ""


class Comparison:
    """Another trial beside the clean one. Names that match an `ignored` pattern do not count."""

    def __init__(self, clean: Trace, other: Trace, ignored: Sequence[str] = ()) -> None:
        self._clean, self._other, self._ignored = clean, other, ignored
        self._moments = sorted({moment for seen in clean.values() for moment in seen})
        self._first, self.last = self._moments[0], self._moments[-1]
        # A generator that was never seeded differs in every trial, which matters only if the state shows it.
        self._unseeded = set(self._differences(self._first, "states")) & set(GENERATORS)

    def divergence(self) -> Divergence | None:
        for moment in self._moments:
            found = self._differences(moment, "states")
            if divergence := _divergence(moment, {n: r for n, r in found.items() if n not in self._unseeded}):
                return divergence
        ends = {rank: max(self._other.get(rank) or [self._first]) for rank in self._clean}
        ranks = [rank for rank, seen in self._clean.items() if ends[rank] != max(seen)]
        return _divergence(min(self.last, *ends.values()), {_LENGTH: ranks} if ranks else {})

    def strays(self, moment: Moment) -> dict[str, list[int]]:
        """The variables that differ at a moment, of those that the loop began with and began equal in.

        That leaves out the loop's own temporaries, and such things as the time at which the script started.
        """
        firsts = [seen[self._first] for seen in self._clean.values() if self._first in seen]
        began = {name for first in firsts for name in first.variables}
        began -= self._differences(self._first, "variables").keys()
        return {
            name: ranks for name, ranks in self._differences(moment, "variables").items() if name in began
        }

    def is_restored(self, name: str) -> bool:
        firsts = (seen[self._first] for seen in self._clean.values() if self._first in seen)
        return any(name.partition(".")[0] in first.restored for first in firsts)

    def unseeded(self) -> list[str]:
        """Return the unseeded generators that the loop draws from, or all if it draws from none."""
        drawn = {
            name
            for seen in self._clean.values()
            for name in self._unseeded
            if len({observation.states.get(name) for observation in seen.values()}) > 1
        }
        began_apart = self._differences(self._first, "states").keys() - self._unseeded
        return sorted(self._unseeded if began_apart and not drawn else drawn)

    def stray_objects(self, steady: Comparison) -> Divergence | None:
        """Where objects with a state of their own went astray for good, as they did not in `steady`."""
        stateful = {name for seen in self._clean.values() for name in seen[max(seen)].stateful}
        lasting = (self.strays(self.last).keys() - steady.strays(self.last).keys()) & stateful
        found = ({n: r for n, r in self.strays(at).items() if n in lasting} for at in self._moments)
        return next(filter(None, map(_divergence, self._moments, found)), None)

    def _differences(self, moment: Moment, kind: Literal["states", "variables"]) -> dict[str, list[int]]:
        """The names that differ, each with the ranks on which it does."""
        found: dict[str, list[int]] = {}
        for rank, mine, theirs in self._pairs(moment):
            ours, others = getattr(mine, kind), getattr(theirs, kind)
            for name in {**ours, **others}:
                if ours.get(name) != others.get(name) and not self._is_ignored(name):
                    found.setdefault(name, []).append(rank)
        return found

    def _pairs(self, moment: Moment) -> Iterator[tuple[int, Observation, Observation]]:
        """Pair the two trials' observations. A killed worker may have left none of its last moment."""
        for rank in sorted(self._clean):
            mine, theirs = self._clean[rank].get(moment), self._other.get(rank, {}).get(moment)
            if mine and theirs:
                yield rank, mine, theirs

    def _is_ignored(self, name: str) -> bool:
        return any(fnmatchcase(prefix, pattern) for pattern in self._ignored for prefix in prefixes(name))


def _divergence(moment: Moment, found: Mapping[str, list[int]]) -> Divergence | None:
    if not found:
        return None
    return Divergence(
        job=moment.job,
        step=moment.step,
        when="after" if moment.is_after else "before",
        ranks=sorted({rank for ranks in found.values() for rank in ranks}),
        names=list(found),
    )


def looks_exact(faulted: Comparison) -> bool:
    """Whether a verdict can be given without a second clean trial."""
    return faulted.divergence() is None and not faulted.strays(faulted.last)


def check_repeatable(again: Comparison) -> Unrepeatable | None:
    divergence = again.divergence()
    return Unrepeatable(divergence=divergence, unseeded=again.unseeded()) if divergence else None


def judge(verdict: TrialVerdict, faulted: Comparison, again: Comparison) -> TrialVerdict:
    """Complete the verdict on a trial that does not look exact, by what a second clean one shows."""
    if again.divergence():
        return msgspec.structs.replace(verdict, outcome="survived")

    def strays(moment: Moment) -> list[str]:
        unsteady = again.strays(moment)
        return [name for name in faulted.strays(moment) if name not in unsteady]

    if divergence := faulted.divergence() or faulted.stray_objects(again):
        suspects = strays(Moment(divergence.job, divergence.step, is_after=False))
        suspects = [name for name in suspects if name in divergence.names or not faulted.is_restored(name)]
        return msgspec.structs.replace(verdict, outcome="differs", divergence=divergence, suspects=suspects)
    return msgspec.structs.replace(verdict, drifted=strays(faulted.last))
