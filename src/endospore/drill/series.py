"""A drill: a clean trial, one for each fault, and a second clean one if anything differs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

from endospore.drill import verdicts
from endospore.drill.trial import Trial, discard_checkpoints, run_trial
from endospore.drill.trial_plan import FAULTS, DrillConfig, Site, Strike
from endospore.drill.verdicts import Comparison, TrialVerdict, Unrepeatable
from endospore.errors import EndosporeError, UsageError

_LEAST_HANG_TIMEOUT_S = 4.0


class Drill:
    """Runs the clean trial when made. Trials have folders in `home`, with checkpoints if it `keeps`.

    Attributes:
        steps, world_size: Of the clean trial.
        has_folder: The script gives its `Job` a folder. In a drill it has one in any case.
        unrepeatable: Set once two clean trials have been seen to differ.
    """

    def __init__(self, config: DrillConfig, home: Path, *, keeps: bool = False) -> None:
        self._config, self._home, self._keeps = config, home.resolve(), keeps
        self._clean = self._run_clean("clean")
        self._again: Comparison | None = None
        self.unrepeatable: Unrepeatable | None = None
        self.steps = max(event.step for event in self._clean.steps)
        self.world_size = len(self._clean.trace)
        self.has_folder = all(o.has_folder for seen in self._clean.trace.values() for o in seen.values())
        self.trials = schedule(config, self.steps, self.world_size, self._clean.validations)

    def verdicts(self) -> Iterator[TrialVerdict]:
        """Run the faulted trials, one for each verdict that is asked for."""
        return map(self._try, self.trials)

    def _try(self, strikes: tuple[Strike, ...]) -> TrialVerdict:
        # The slowest step is mostly the first, whose compiling a replacement has to do again.
        slowest_s = max(event.duration_s for event in self._clean.steps)
        hangs = any(strike.fault == "hang" for strike in strikes)
        name = "together" if len(strikes) > 1 else strikes[0].fault
        trial = self._run(name, strikes, max(_LEAST_HANG_TIMEOUT_S, 3 * slowest_s) if hangs else None)
        if trial.problem:
            return TrialVerdict(strikes=strikes, outcome="failed", problem=trial.problem)
        redone = max(0, len(trial.steps) - len(self._clean.steps))
        verdict, faulted = (
            TrialVerdict(strikes=strikes, outcome="exact", steps_redone=redone, causes=trial.causes),
            self._compare(trial),
        )
        if verdicts.looks_exact(faulted):
            return verdict
        if self._again is None:
            self._again = self._compare(self._run_clean("clean-again"))
            self.unrepeatable = verdicts.check_repeatable(self._again)
        return verdicts.judge(verdict, faulted, self._again)

    def _run_clean(self, name: str) -> Trial:
        trial = self._run(name)
        if trial.problem:
            raise EndosporeError(f"with no fault at all, {trial.problem}")
        if not (trial.trace and trial.steps):
            raise UsageError(
                f"{self._config.script} committed no step of a Job, so there is nothing to compare. "
                "Its loop must be `for step in job.steps(loader)`."
            )
        return trial

    def _run(self, name: str, strikes: tuple[Strike, ...] = (), hang_timeout_s: float | None = None) -> Trial:
        site = Site(self._home / name)
        trial = run_trial(self._config, site, strikes, hang_timeout_s=hang_timeout_s)
        if not self._keeps:
            discard_checkpoints(site)
        return trial

    def _compare(self, trial: Trial) -> Comparison:
        return Comparison(self._clean.trace, trial.trace, self._config.ignored)


def schedule(
    config: DrillConfig, steps: int, world_size: int, validations: Sequence[int] = ()
) -> list[tuple[Strike, ...]]:
    """Each trial's faults. At least one step follows the last, to show what came of it."""
    rank, faults = world_size - 1 if config.rank is None else config.rank, list(dict.fromkeys(config.faults))
    if rank >= world_size:
        raise UsageError(f"--rank is {rank}, but the last rank is {world_size - 1}. See --nproc-per-node.")
    validations = [step for step in validations if 0 < step < steps]
    if not validations and "kill-validation" in faults:
        if config.faults != FAULTS:
            raise UsageError(
                f"kill-validation needs a `job.call` or the end of one of `job.epochs` before step {steps}, "
                "and the script had none. See --steps."
            )
        faults.remove("kill-validation")
    turns = len(faults) if config.together else 1
    first = config.at or max(1, min(steps - turns, steps // (turns + 1) + 1))
    if first + turns > steps:
        raise UsageError(
            f"these faults need {first + turns} steps, but the script ran {steps}. "
            "Let it run more (see --steps), or choose an earlier step with --at."
        )
    gap = (steps - first) // turns if config.together else 0

    def place(fault: str, step: int) -> int:
        return min(validations, key=lambda at: abs(at - step)) if fault == "kill-validation" else step

    strikes = tuple(Strike(f, place(f, first + turn * gap), rank) for turn, f in enumerate(faults))
    return [strikes] if config.together else [(strike,) for strike in strikes]
