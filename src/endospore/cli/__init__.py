"""The command line: parse, call, print. Each command's module is imported when the command is used."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Sequence

from cyclopts import App, CycloptsError

from endospore.cli.terminal import open_closed_streams, say
from endospore.errors import EndosporeError, UsageError

# Each command's name, the function behind it, and its line in the help.
_COMMANDS = {
    "demo": ("demo:demo", "Train a small GPT, kill a worker, and show that nothing was lost."),
    "run": ("run:run", "Start a script's workers, and replace those that die."),
    "ray": ("ray:ray", "Run a script on a Ray cluster, which replaces the nodes that are lost."),
    "drill": ("drill:drill", "Run a script clean and under faults, and compare its states."),
    "status": ("run_control:status", "Show how a run is doing."),
    "pause": ("run_control:pause", "Hold a run at its next step boundary."),
    "resume": ("run_control:resume", "Let a paused run go on."),
    "save": ("run_control:save", "Have a run save a checkpoint."),
    "stop": ("run_control:stop", "Have a run save and exit."),
    "report": ("report:report", "Write a page on a run's loss, faults and goodput."),
    "inspect": ("inspecting:inspect", "Show what a checkpoint holds."),
    "verify": ("checkpoint_commands:verify", "Check a checkpoint or a whole run for damage."),
    "diff": ("checkpoint_commands:diff", "Compare two checkpoints."),
    "convert": ("checkpoint_commands:convert", "Write a checkpoint in another format or layout."),
    "convert-summary": ("convert_summary:convert", "Write MindSpore's summaries for TensorBoard."),
    "doctor": ("doctor:doctor", "Test the CPUs, GPUs, memory, disk and links."),
    "order": ("order:order", "Find the missing collective or the deadlock in ranks' records."),
    "dryrun": ("dryrun:dryrun", "Estimate a script's memory, FLOPs and traffic on fake tensors."),
    "obfuscate": ("obfuscate:obfuscate", "Scramble weights to deter copying. It is not encryption."),
    "opgen": ("opgen:opgen", "Generate operator bindings from YAML."),
    "affinity": ("affinity:affinity", "Show which cores each worker would be bound to."),
}


def make_app() -> App:
    app = App(name="endospore", help="A training runtime for PyTorch that does not lose work.")
    for name, (function, summary) in _COMMANDS.items():
        app.command(f"endospore.cli.{function}", name=name, help=summary)
    return app


def prepare(tokens: Sequence[str]) -> list[str]:
    """Keep a script's own arguments from being read as ours."""
    if tokens and tokens[0] in ("run", "ray", "drill", "dryrun"):
        from endospore.cli.run import set_script_apart

        return [tokens[0], *set_script_apart(list(tokens[1:]))]
    return list(tokens)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command. The status is 0 for fine, 1 for a finding or a failure, and 2 for wrong usage."""
    open_closed_streams()
    app, tokens = make_app(), prepare(sys.argv[1:] if arguments is None else arguments)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: say(f"endospore: warning: {message}", error=True)
            return int(app(tokens, exit_on_error=False, result_action="return_value") or 0)
    except CycloptsError:
        return 2
    except EndosporeError as error:
        say(*f"endospore: {error}".split("\n"), error=True)
        return 2 if isinstance(error, UsageError) else 1
    except BrokenPipeError:  # as with `| head`; Python would complain again while flushing at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except KeyboardInterrupt:
        return 130
