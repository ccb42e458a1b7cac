"""`endospore dryrun`."""

from __future__ import annotations

import contextlib
import os
import sys
import traceback
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from endospore.cli.arguments import Json, Switch, parse_size
from endospore.cli.terminal import columns, counted, say, say_json, size
from endospore.diagnostics.dryrun.dryrun_report import DryRunReport
from endospore.errors import EndosporeError


def dryrun(
    script: str,
    /,
    *arguments: Annotated[str, Parameter(allow_leading_hyphen=True)],
    world_size: Annotated[int, Parameter(name=("--world-size", "--world_size"))] = 1,
    rank: int = 0,
    steps: int = 3,
    gpu: Switch = False,
    memory: str | None = None,
    record: Path | None = None,
    json: Json = False,
) -> int:
    """Play one rank of a script on fake tensors, and report its memory, FLOPs and traffic.

    Parameters
    ----------
    script
        The training script. What follows it is passed to it.
    arguments
        Its arguments.
    world_size
        How many ranks the job would have.
    rank
        Which of them to play.
    steps
        After how many optimizer steps to end the script.
    gpu
        Have PyTorch choose as it does on a GPU, even if the script names none.
    memory
        What a device has, as 80GiB. The status is 1 if training needs more.
    record
        A folder to write this rank's collectives to, for `endospore order`.
    """
    limit = None if memory is None else parse_size(memory)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    from endospore.diagnostics.dryrun.runner import dry_run

    try:
        with contextlib.redirect_stdout(sys.stderr if json else sys.stdout):
            report = dry_run(
                script, arguments, world_size=world_size, rank=rank, steps=steps, gpu=gpu, record=record
            )
    except EndosporeError:
        raise
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != script:
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames or error.__traceback__)
        raise EndosporeError(
            "the script failed in the dry run. If a made-up value is the cause, use `diagnostics.mock`."
        ) from error
    fits = limit is None or report.peak_bytes <= limit
    if json:
        say_json({**asdict(report), "fits": None if limit is None else fits})
    else:
        say(*_describe(report))
        if limit is not None:
            say(f"It {'fits' if fits else 'does not fit'} in {size(limit)}.")
    return int(not fits)


def _describe(report: DryRunReport) -> list[str]:
    span = "a step" if report.steps else "in all"
    rows = [
        ("peak memory", size(report.peak_bytes)),
        *((f"  {kind}", size(nbytes)) for kind, nbytes in report.memory.items() if nbytes),
        ("peak in the set-up", size(report.setup_peak_bytes)),
        (f"FLOPs {span}", f"{report.flops:.4g}"),
        (f"sent {span}", size(sum(one.sent_bytes for one in report.traffic))),
        *(
            (
                f"  {one.kind} among {one.group_size}",
                f"{size(one.sent_bytes)} in {counted(one.calls, 'call')}",
            )
            for one in report.traffic
        ),
    ]
    title = f"Rank {report.rank} of {report.world_size}, {counted(report.steps, 'step')}"
    return [f"{title}, as on a {'GPU' if report.gpu else 'CPU'}", *columns(rows)]
