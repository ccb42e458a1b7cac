"""`endospore drill`."""

from __future__ import annotations

import contextlib
import signal
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import msgspec
from cyclopts import Parameter, validators

from endospore.cli.arguments import Json, Repeated, Switch
from endospore.cli.terminal import counted, say, say_json
from endospore.drill import FAULTS, Divergence, Drill, DrillConfig, FaultName, TrialVerdict
from endospore.errors import UsageError

_POSITIVE = Parameter(validator=validators.Number(gt=0))
_MOST_NAMES = 4
_SEEDS = {
    "generator.torch": "torch.manual_seed",
    "generator.cuda": "torch.manual_seed",
    "generator.numpy": "numpy.random.seed",
    "generator.python": "random.seed",
}


def drill(
    script: str,
    /,
    *arguments: Annotated[str, Parameter(allow_leading_hyphen=True)],
    nproc_per_node: Annotated[str, Parameter(name=("--nproc-per-node", "--nproc_per_node"))] = "1",
    fault: Annotated[tuple[FaultName, ...], Parameter(negative=(), show_default=False)] = FAULTS,
    steps: Annotated[int, Parameter(validator=validators.Number(gte=2))] = 20,
    at: Annotated[int | None, _POSITIVE] = None,
    rank: Annotated[int | None, Parameter(validator=validators.Number(gte=0))] = None,
    together: Switch = False,
    ignore: Repeated = (),
    keep: Path | None = None,
    timeout: Annotated[float, _POSITIVE] = 1800,
    module: Annotated[bool, Parameter(name=("--module", "-m"), negative=())] = False,
    json: Json = False,
) -> int:
    """Run a script clean and then under faults, in scratch folders, and compare its state at every step.

    Parameters
    ----------
    script
        The training script, as it is.
    arguments
        Its arguments.
    nproc_per_node
        How many workers: a number, `gpu`, `cpu` or `auto`.
    fault
        A fault to try. May be repeated; by default all.
    steps
        End the script after this many steps.
    at
        The step in which faults strike. By default the middle one.
    rank
        The rank that they strike. By default the last.
    together
        Let all the faults strike in one trial, one after the other. This is quicker.
    ignore
        Do not compare these names, prefixes or patterns. May be repeated.
    keep
        Keep each trial's output and run folder in this new folder.
    timeout
        Seconds that one start of the script may take.
    module
        The script is a module's name, as for `python -m`.
    """
    if not (module or Path(script).exists()):
        raise UsageError(f"there is no script {script!r}. For a module, pass -m.")
    config = DrillConfig(
        script=script,
        arguments=arguments,
        is_module=module,
        workers=nproc_per_node,
        faults=fault,
        steps=steps,
        at=at,
        rank=rank,
        together=together,
        ignored=ignore,
        timeout_s=timeout,
    )

    def tell(*lines: str) -> None:
        say(*lines, error=json)
        sys.stdout.flush()

    with _home(keep) as home:
        tell(f"Running {script} with no fault, for {counted(steps, 'step')} at most.")
        series, verdicts = Drill(config, home, keeps=keep is not None), []
        tell(f"It ran {counted(series.steps, 'step')} on {counted(series.world_size, 'worker')}.", "")
        for verdict in series.verdicts():
            verdicts.append(verdict)
            tell(*_describe(verdict))
    tell("", *_conclude(series, verdicts))
    if json:
        found = {"steps": series.steps, "world_size": series.world_size, "unrepeatable": series.unrepeatable}
        say_json(msgspec.to_builtins({"format": 1, **found, "verdicts": verdicts}))
    return int(any(verdict.outcome != "exact" for verdict in verdicts))


@contextlib.contextmanager
def _home(keep: Path | None) -> Iterator[Path]:
    """Yield the trials' folder. Within it, SIGTERM raises as Ctrl-C does, so that clean-up runs."""
    with contextlib.ExitStack() as stack:
        stack.callback(
            signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler)
        )
        if keep is None:
            scratch = tempfile.TemporaryDirectory(prefix="endospore-drill-", ignore_cleanup_errors=True)
            keep = Path(stack.enter_context(scratch))
        try:
            keep.mkdir(parents=True, exist_ok=True)
            is_used = any(keep.iterdir())
        except OSError as error:
            raise UsageError(f"cannot keep the trials in {str(keep)!r}: {error.strerror}") from error
        if is_used:
            raise UsageError(f"--keep needs a new or empty folder, and {str(keep)!r} is not.")
        yield keep


def _describe(verdict: TrialVerdict) -> list[str]:
    first, outcome = verdict.strikes[0], verdict.outcome
    title = first.fault if len(verdict.strikes) == 1 else "together"
    where = ", ".join(f"{s.fault} at {s.step}" for s in verdict.strikes[1:] and verdict.strikes)
    redone = f", {counted(verdict.steps_redone, 'step')} redone" * (outcome != "failed")
    shown = outcome if outcome in ("exact", "survived") else outcome.upper()
    details = verdict.problem.split("\n") if verdict.problem else []
    if verdict.divergence:
        details.append(f"first {_locate(verdict.divergence)}")
    details += [f"the job called it not exact: {cause}" for cause in verdict.causes]
    if verdict.suspects:
        details.append(f"not brought back, and different by then: {_list(verdict.suspects)}")
    if verdict.drifted:
        details.append(f"different at the end, with no effect so far: {_list(verdict.drifted)}")
    head = f"{title:<17}{shown:<10}rank {first.rank}, {where or f'step {first.step}'}{redone}"
    return [head, *(" " * 4 + line for line in details)]


def _conclude(series: Drill, verdicts: list[TrialVerdict]) -> Iterator[str]:
    outcomes = [verdict.outcome for verdict in verdicts]
    if found := series.unrepeatable:
        yield "The script is not repeatable, so the drill cannot tell whether it recovers exactly."
        yield f"Two clean trials first differ {_locate(found.divergence)}"
        if found.unseeded:
            yield f"It does not call {' or '.join(dict.fromkeys(_SEEDS[name] for name in found.unseeded))}."
        else:
            yield "Look for nondeterministic kernels, a clock or the order of a set. See also --ignore."
    if "differs" in outcomes:
        yield "The script is repeatable, but a recovery changes its course."
        if suspects := list(dict.fromkeys(name for verdict in verdicts for name in verdict.suspects)):
            yield f"Look at {_list(suspects)}, and pass what matters to `job.protect`."
        elif not any(verdict.causes for verdict in verdicts):
            yield "None of its variables shows why. Look at the attributes of modules, data sets and classes."
    if "failed" in outcomes:
        yield f"The script did not get through {counted(outcomes.count('failed'), 'trial')}."
    if set(outcomes) == {"exact"}:
        yield "Every trial was bit-identical to the clean one, at every step."
    if not series.has_folder:
        yield "Its Job has no folder. The drill lent it one; without, a stop or a crash starts from step 1."


def _locate(divergence: Divergence) -> str:
    job = f" of job {divergence.job}" * (divergence.job > 1)
    ranks = f"rank{'s' * (len(divergence.ranks) > 1)} {_list(list(map(str, divergence.ranks)))}"
    return f"{divergence.when} step {divergence.step}{job}, on {ranks}: {_list(divergence.names)}"


def _list(names: list[str]) -> str:
    return ", ".join(names[:_MOST_NAMES]) + f" and {len(names) - _MOST_NAMES:,} more" * (
        len(names) > _MOST_NAMES
    )
