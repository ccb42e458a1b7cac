"""The log of a rank's collectives, `rank-N.collectives.jsonl`: a header, then one operation a line."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import msgspec

from endospore.diagnostics.order.trace import Operation, Trace
from endospore.errors import EndosporeError
from endospore.host.cpulists import parse_cpus

SUFFIX = ".collectives.jsonl"
FORMAT_VERSION = 1


class LogHeader(msgspec.Struct):
    """A log's first line. `generation` is the job's; a new log is begun after each fault."""

    format: int
    generation: Annotated[int, msgspec.Meta(ge=0)] = 0


class CollectiveLogWriter:
    """Writes one rank's log without buffering, so that every line survives a kill of the process."""

    def __init__(self, folder: Path, rank: int, generation: int) -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._file = (folder / f"rank-{rank}{SUFFIX}").open("wb", buffering=0)
        except OSError as error:
            raise EndosporeError(f"cannot record in {folder}: {error.strerror}.") from error
        self.write(LogHeader(FORMAT_VERSION, generation))

    def write(self, line: Operation | LogHeader) -> None:
        self._file.write(msgspec.json.encode(line) + b"\n")

    def close(self) -> None:
        self._file.close()


def read_record(path: Path) -> tuple[Trace, int]:
    """Read a log, and return its trace and its generation. Raises `ValueError` if it is malformed."""
    known: dict[bytes, Operation] = {}
    operations = []
    with path.open("rb") as file:
        header = msgspec.json.decode(file.readline().removeprefix(b"\xef\xbb\xbf"), type=LogHeader)
        if header.format != FORMAT_VERSION:
            raise ValueError(f"it is in format {header.format}, which needs a newer release of endospore")
        for number, line in enumerate(file, 2):
            if line not in known and line.strip():
                try:
                    known[line] = msgspec.json.decode(line, type=Operation)
                    if not parse_cpus(known[line].members):
                        raise ValueError("the group has no members")
                except ValueError as error:
                    if not line.endswith(b"\n"):  # The writer was killed in mid-line.
                        break
                    raise ValueError(f"line {number}: {error}") from error
            if operation := known.get(line):
                operations.append(operation)
    return Trace(operations=operations), header.generation
