"""`check_order`: finding and reading each rank's log, MindSpore CSV file or flight-recorder dump."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from endospore.diagnostics.order import collective_log, flight, mindspore
from endospore.diagnostics.order.check import check_traces
from endospore.diagnostics.order.order_report import OrderReport
from endospore.diagnostics.order.trace import Trace
from endospore.errors import EndosporeError, UsageError
from endospore.host.cpulists import MAX_CPUS


def check_order(*paths: str | os.PathLike[str], all_ranks: bool | None = None) -> OrderReport:
    """Check recorded collectives for one that is missing, one that differs, and a deadlock.

    Args:
        paths: Folders or files: our records, MindSpore's `rank_N/execute_order/comm_execute_order.csv`,
            or flight-recorder dumps whose names end in the rank.
        all_ranks: Whether a member of a group that left no record is a finding. By default it is when
            one path is given.
    """
    if not paths:
        raise UsageError("name a folder of records to check.")
    files: dict[int, Path] = {}
    for path in map(Path, paths):
        with _reading(path):
            found = list(_find(path))
        if not found:
            raise UsageError(
                f"{path} holds no rank-N{collective_log.SUFFIX}, "
                f"no rank_N/execute_order/{mindspore.FILE_NAME} "
                "and no flight-recorder dump whose name ends in its rank."
            )
        for rank, file in found:
            if not files.setdefault(rank, file).samefile(file):
                raise UsageError(f"rank {rank} has two records, {files[rank]} and {file}. Leave one out.")
    return check_traces(_read(files), all_ranks=len(paths) == 1 if all_ranks is None else all_ranks)


def _find(path: Path) -> Iterator[tuple[int, Path]]:
    if not path.exists():
        raise UsageError(f"{path} does not exist.")
    within = ("", "execute_order/", "rank_*/", "rank_*/execute_order/")
    tables = [file for prefix in within for file in path.glob(prefix + mindspore.FILE_NAME)]
    for file in sorted({*path.iterdir(), *tables}) if path.is_dir() else [path]:
        if not file.is_file():
            continue
        if file.name == mindspore.FILE_NAME:
            match = re.search(r"/rank_([0-9]{1,9})(/execute_order)?$", file.absolute().parent.as_posix())
        elif file.name.endswith(collective_log.SUFFIX):
            match = re.fullmatch(r"rank-([0-9]{1,9})", file.name.removesuffix(collective_log.SUFFIX))
        else:
            match = re.search(r"([0-9]{1,9})(\.json|\.pkl|\.pickle)?$", file.name)
            match = match if match and flight.looks_like_dump(file) else None
        if match and int(match[1]) < MAX_CPUS:
            yield int(match[1]), file


def _read(files: dict[int, Path]) -> dict[int, Trace]:
    tables, ours, dumps = {}, {}, {}
    for rank, file in files.items():
        with _reading(file):
            if file.name == mindspore.FILE_NAME:
                tables[rank] = mindspore.read_csv(file)
            elif file.name.endswith(collective_log.SUFFIX):
                ours[rank] = collective_log.read_record(file)
            else:
                dumps[rank] = flight.read_dump(file)
    if len(files) not in (len(tables), len(ours), len(dumps)):
        raise UsageError(
            "these records are of different kinds, whose groups cannot be compared. Name one kind."
        )
    if ours:  # A rank that is behind has issued nothing since the job's last fault.
        newest = max(generation for _, generation in ours.values())
        return {rank: trace if age == newest else Trace(operations=()) for rank, (trace, age) in ours.items()}
    with _reading(next(iter(files.values())).parent):
        return tables or flight.traces_of(dumps)


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except (OSError, ValueError, RecursionError) as error:
        raise EndosporeError(f"cannot read {path}: {error!s:.400}.") from error
