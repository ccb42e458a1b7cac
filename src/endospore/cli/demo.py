"""`endospore demo`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import msgspec
from cyclopts import Parameter, validators
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.text import Text

from endospore.demo import text as texts
from endospore.demo.comparison import WORKERS, DemoResult, Kill, compare_runs
from endospore.events import Event, kinds


def demo(
    *,
    steps: Annotated[int, Parameter(validator=validators.Number(gte=1))] = 600,
    text: Path | None = None,
    json: Annotated[bool, Parameter(negative=())] = False,
) -> int:
    """Train a small GPT, kill a worker, and show that nothing was lost.

    Parameters
    ----------
    steps
        How long to train.
    text
        A text file to learn from, in place of Python's documentation.
    json
        Print the result as JSON.
    """
    corpus = texts.read(text) if text else texts.python_documentation()
    console = Console(stderr=json, highlight=False, markup=False)
    console.print(f"Training a GPT on {len(corpus):,} characters with {WORKERS} workers, twice.")
    columns = (
        TextColumn("{task.description}"),
        BarColumn(),
        MofNCompleteColumn(),
        TextColumn("{task.fields[loss]}"),
    )
    with Progress(
        *columns, console=console, disable=not console.is_terminal, refresh_per_second=4
    ) as progress:
        titles = {"killed": "with a kill", "clean": "undisturbed"}
        bars = {run: progress.add_task(title, total=steps, loss="") for run, title in titles.items()}

        def listen(run: str, event: Event | Kill) -> None:
            if isinstance(event, Kill):
                console.print(
                    f"SIGKILL to rank 1 (pid {event.pid}) in the middle of step {event.step}",
                    style="red",
                )
            elif isinstance(event, kinds.RecoveredEvent):
                console.print("A spare has taken its rank. Rank 0 never stopped.", style="green")
            elif isinstance(event, kinds.StepEvent):
                loss = f"loss {event.metrics['loss']:.2f}"
                progress.update(bars[run], completed=event.step, loss=loss)
                if not console.is_terminal and event.step % max(1, steps // 5) == 0:
                    console.print(f"{titles[run]}: step {event.step}/{steps}, {loss}")

        verdict = compare_runs(corpus, steps, listen)
    if json:
        print(msgspec.json.encode(verdict).decode())
    else:
        _show(console, verdict)
    return 0 if verdict.weights_equal and not verdict.steps_lost else 1


def _show(console: Console, verdict: DemoResult) -> None:
    console.print(
        f"\nThe loss went from {verdict.first_loss:.2f} to {verdict.last_loss:.2f}. The model writes:\n"
    )
    for line in filter(str.strip, verdict.sample.split("\n")):
        console.print(Text("    " + "".join(c if c.isprintable() else " " for c in line), style="italic"))
    console.print(f"\nRecovery time: {verdict.recovery_s:.2f} s from the kill to the next step")
    console.print(f"Steps lost:    {verdict.steps_lost}")
    if verdict.weights_equal:
        console.print("Weights:       bit-identical to the undisturbed run's", style="bold green")
    else:
        console.print("Weights:       DIFFERENT from the undisturbed run's", style="bold red")
