"""The command line: parse, call, print. Each command's module is imported when the command is used."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Sequence

from cyclopts import App, CycloptsError, Group

from endospore.cli.terminal import open_closed_streams, say
from endospore.errors import EndosporeError, UsageError

# For each task in the help: its commands' names, the functions behind them, and their summaries.
_COMMANDS = {
    "Train": {
        "run": ("run:run", "Run a script as torchrun does, and recover from faults."),
        "ray": ("ray:ray", "Run a script on a Ray cluster, and recover from faults."),
        "demo": ("demo:demo", "Train a small GPT, kill a worker, and show that nothing was lost."),
    },
    "Watch and control a run": {
        "status": ("run_control:status", "Show a run's state, its step and its last checkpoint."),
        "report": ("report:report", "Write an HTML page on a run's loss, recoveries and lost time."),
        "pause": ("run_control:pause", "Pause a run after its current step."),
        "resume": ("run_control:resume", "Let a paused run go on. To resume a stopped one, run it again."),
        "save": ("run_control:save", "Make a running job save a checkpoint."),
        "stop": ("run_control:stop", "Make a running job save a checkpoint and exit."),
    },
    "Work with checkpoints": {
        "inspect": ("inspecting:inspect", "List the tensors and values in a checkpoint."),
        "verify": ("checkpoint_commands:verify", "Check a checkpoint, or all of a run's, for damage."),
        "diff": ("checkpoint_commands:diff", "Show where two checkpoints differ."),
        "convert": ("checkpoint_commands:convert", "Copy a checkpoint into another format or sharding."),
        "obfuscate": ("obfuscate:obfuscate", "Scramble weights to deter copying. It is not encryption."),
    },
    "Check a script or a machine": {
        "drill": ("drill:drill", "Inject faults into a script, and check that it recovers exactly."),
        "dryrun": ("dryrun:dryrun", "Estimate a script's memory, FLOPs and traffic without training."),
        "doctor": ("doctor:doctor", "Test the CPUs, GPUs, memory, disk and network."),
        "order": ("order:order", "Find mismatched or deadlocked collectives in recorded calls."),
        "affinity": ("affinity:affinity", "Show which CPU cores `run --bind` would give each worker."),
    },
    "Other tools": {
        "convert-summary": ("convert_summary:convert", "Convert MindSpore summary files for TensorBoard."),
        "opgen": ("opgen:opgen", "Generate C++ and Python bindings for custom operators from YAML."),
    },
}


def make_app() -> App:
    app = App(name="endospore", help="A training runtime for PyTorch that does not lose work.")
    for place, (task, commands) in enumerate(_COMMANDS.items()):
        group = Group(task, sort_key=place)
        for order, (name, (function, summary)) in enumerate(commands.items()):
            app.command(f"endospore.cli.{function}", name=name, help=summary, group=group, sort_key=order)
    options = Group("Options", sort_key=len(_COMMANDS))
    app["--help"].group = app["--version"].group = options
    return app


def prepare(tokens: Sequence[str]) -> list[str]:
    """The arguments, with `--` before a script's name so that its own flags are not read as ours."""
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
