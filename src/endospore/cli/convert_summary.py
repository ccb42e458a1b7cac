"""`endospore convert-summary`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from endospore.cli.arguments import Json
from endospore.cli.terminal import counted, say, say_json
from endospore.train.summary.from_mindspore import convert_summary


def convert(
    source: Annotated[Path, Parameter(help="A summary file of MindSpore's, or a folder that has some.")],
    target: Annotated[Path, Parameter(help="The folder to give to `tensorboard --logdir`.")],
    /,
    *,
    json: Json = False,
) -> None:
    """Write MindSpore's summaries as events that TensorBoard reads."""
    counts = convert_summary(source, target)
    if json:
        say_json(counts)
        return
    kinds = ", ".join(
        counted(counts[f"{kind}s"], kind) for kind in ("scalar", "image", "histogram", "tensor")
    )
    say(f"{counted(counts['files'], 'file')} to {target}: {kinds}")
    if counts["left_out"]:
        say(f"left out: {counted(counts['left_out'], 'record')} of graphs or landscapes")
