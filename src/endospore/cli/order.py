"""`endospore order`."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from endospore.cli.arguments import Json
from endospore.cli.terminal import say, say_json
from endospore.diagnostics.order.find_logs import check_order

_MOST_SHOWN = 50


def order(
    *paths: Path,
    all_ranks: Annotated[bool | None, Parameter(negative="--some-ranks")] = None,
    json: Json = False,
) -> int:
    """Check recorded collectives for one that is missing, one that differs, and a deadlock.

    Parameters
    ----------
    paths
        Folders of our records, of MindSpore's `rank_N` folders, or of flight-recorder dumps.
    all_ranks
        Whether every member of a group must have left a record. By default, when one path is given.
    """
    report = check_order(*paths, all_ranks=all_ranks)
    if json:
        say_json({"ok": report.ok, **asdict(report)})
    elif report.ok:
        say(str(report))
    else:
        for finding in report.findings[:_MOST_SHOWN]:
            first, *details = finding.message.split("\n  ")
            say(first, *(f"  {detail}" for detail in details))
        if len(report.findings) > _MOST_SHOWN:
            say(f"and {len(report.findings) - _MOST_SHOWN:,} more, which --json lists")
    return int(not report.ok)
