"""`dry_run`: running a script with fake tensors, fake peers and no checkpoint I/O."""

from __future__ import annotations

import contextlib
import os
import runpy
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from endospore.api import checkpoint_series, loading, saving
from endospore.checkpoint.load_report import LoadReport
from endospore.checkpoint.save_group import SaveGroup, install_save_group
from endospore.diagnostics.dryrun import switch
from endospore.diagnostics.dryrun.dryrun_report import DryRunReport
from endospore.diagnostics.dryrun.usage import DryRunFinished, UsageTracker
from endospore.diagnostics.order.collective_log import CollectiveLogWriter
from endospore.errors import EndosporeError, UsageError
from endospore.host.cpulists import MAX_CPUS
from endospore.pytorch.tracing.fake_tensors import UnbackedTensorMode
from endospore.pytorch.tracing.fake_world import FakeWorld, answer


def dry_run(
    script: str | os.PathLike[str] | Callable[[], object],
    arguments: Sequence[str] = (),
    *,
    world_size: int = 1,
    rank: int = 0,
    steps: int = 3,
    gpu: bool = False,
    record: str | os.PathLike[str] | None = None,
) -> DryRunReport:
    """Play one rank of a script, or of a function, in this process and on tensors that have no data.

    Checkpoints are neither written nor loaded into its state. Its other side effects are real.

    Args:
        steps: After how many optimizer steps to end it. The first has no optimizer state yet.
        gpu: Have PyTorch choose as it does on a GPU, even if the script names none.
        record: A folder to write this rank's collectives to, for `check_order`.
    """
    if not (0 <= rank < world_size <= MAX_CPUS and steps > 0):
        raise UsageError(f"cannot play {steps} steps of rank {rank} in a world of {world_size}.")
    if dist.is_initialized() or switch.is_dry_run():
        raise UsageError("a dry run makes its own process group. Start it outside of any job.")
    if arguments if callable(script) else not Path(script).is_file():
        raise UsageError(
            "a function takes no arguments." if callable(script) else f"there is no script {script}."
        )
    usage = UsageTracker(steps)
    fake_world = FakeWorld(UnbackedTensorMode(usage), usage.read, gpu=gpu)
    try:
        with (
            _without_checkpoints(),
            usage.installed(),
            fake_world.installed(rank, world_size),
            switch.switched_on(),
        ):
            script() if callable(script) else _run_script(Path(script), arguments)
    except DryRunFinished:
        pass
    except SystemExit as stop:
        if stop.code:
            raise EndosporeError(f"the script exited with {stop.code!r:.300}.") from stop
    if record is not None:
        with contextlib.closing(CollectiveLogWriter(Path(record), rank, 0)) as writer:
            for operation in usage.operations:
                writer.write(operation)
    return usage.report(rank=rank, world_size=world_size, gpu=fake_world.gpu)


def _run_script(path: Path, arguments: Sequence[str]) -> None:
    with mock.patch.multiple(sys, argv=[str(path), *arguments], path=[str(path.resolve().parent), *sys.path]):
        runpy.run_path(str(path), run_name="__main__")


@contextlib.contextmanager
def _without_checkpoints() -> Iterator[None]:
    """Make saves and loads do nothing: a save would overwrite real checkpoints, and a load fill memory."""
    saved = SimpleNamespace(wait_staged=answer(None), result=answer(None), done=answer(True))
    skipped: dict[object, dict[str, Any]] = {
        saving.PreparedSave: {"__init__": None, "run": None, "start": saved},
        loading: {"fill": LoadReport()},
        checkpoint_series.Checkpoints: {
            "resume": None,
            "save": None,
            "save_async": saved,
            "rollback": None,
            "lock": None,
        },
        torch: {"save": None},
        dcp: {"save": None, "async_save": saved, "load": None},
    }
    with contextlib.ExitStack() as stack:
        for owner, results in skipped.items():
            for name, result in results.items():
                stack.enter_context(mock.patch.object(owner, name, answer(result)))
        with contextlib.suppress(ImportError):
            stack.enter_context(mock.patch("safetensors.torch.save_file", answer(None)))
        install_save_group(SaveGroup.alone())
        stack.callback(install_save_group, None)
        yield
