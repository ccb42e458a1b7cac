"""`endospore report`."""

from __future__ import annotations

from pathlib import Path

import msgspec

from endospore.cli.arguments import Json
from endospore.cli.terminal import counted, say, say_json
from endospore.errors import EndosporeError, UsageError
from endospore.report import TimeAccount, read_run_log, render, summarize


def report(run: Path, /, *, out: Path | None = None, json: Json = False) -> None:
    """Write one HTML page on a run: its loss, its recoveries and saves, and where its time went.

    Parameters
    ----------
    run
        The run's folder, or its event log. The run may still be going on.
    out
        Where the page goes. By default `report.html` beside the log, or nowhere with --json.
    """
    if out and out.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"--out takes a name that ends in .html, not {str(out)!r}.")
    account = TimeAccount(read_run_log(run))
    figures, folder = summarize(account), run if run.is_dir() else run.parent
    if out or not json:
        out = out or folder / "report.html"
        try:
            out.write_text(
                render(folder.resolve().name, account, figures), encoding="utf-8", errors="replace"
            )
        except OSError as error:
            raise EndosporeError(
                f"cannot write {out}: {error.strerror}. Choose a place with --out."
            ) from error
    if json:
        say_json(msgspec.to_builtins(figures))
    else:
        faults = counted(sum(figures.faults.values()), "fault")
        say(f"{counted(figures.step, 'step')}, {faults}, goodput {figures.goodput:.1%}. Wrote {out}")
