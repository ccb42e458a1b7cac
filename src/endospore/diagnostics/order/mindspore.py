"""MindSpore's `comm_execute_order.csv`, as MindSpore writes it or as a spreadsheet saves it again."""

from __future__ import annotations

import csv
import functools
import io
import json
import re
from collections.abc import Iterator
from operator import itemgetter
from pathlib import Path

from endospore.diagnostics.order.trace import PAIRWISE, Operation, Trace, format_shapes, kind_of, shared_side
from endospore.host.cpulists import format_cpus, parse_cpus

FILE_NAME = "comm_execute_order.csv"

_COLUMNS = ("group", "comm_rank", "primitive", "src_rank", "dest_rank", "root_rank")
_COLUMNS_OF_DATA = ("input_shape", "output_shape", "input_type", "output_type")
_LINES_BEFORE_HEADER = 20
_CELL_LIMIT = 1 << 24  # The members of a large group are longer than the csv module's limit.


def read_csv(path: Path) -> Trace:
    """Read one rank's file. Raises `ValueError`, naming the line, if it is malformed."""
    data = path.read_bytes()
    text = io.StringIO(data.decode(json.detect_encoding(data), errors="replace"), newline=None)
    earlier_limit = csv.field_size_limit(_CELL_LIMIT)
    try:
        entries = list(_entries(text))
    except csv.Error as error:
        raise ValueError(str(error)) from error
    finally:
        csv.field_size_limit(earlier_limit)
    entries.sort(key=itemgetter(0))  # A spreadsheet may have sorted the rows by another column.
    return Trace(operations=[entry[2] for entry in entries], path=str(path), lines=[e[1] for e in entries])


def _entries(text: io.StringIO) -> Iterator[tuple[int, int, Operation]]:
    """The index, the line and the operation of each row."""
    header_line, delimiter, names = _header(text)
    cells_of = itemgetter(*(names.index(name) for name in (*_COLUMNS, *_COLUMNS_OF_DATA)))
    index_at, known = names.index("index"), {}
    rows = csv.reader(text, delimiter=delimiter, skipinitialspace=delimiter != "\t", strict=True)
    for row in rows:
        line = header_line + rows.line_num
        if len(row) != len(names):
            if "".join(row[len(names) :]).strip():
                raise ValueError(f"line {line} has more cells than the header. Put each shape in quotes")
            row += [""] * (len(names) - len(row))
        cells, index = cells_of(row), row[index_at]
        try:
            if cells not in known:
                if not "".join(cells[1:]).strip() or _names(row)[: len(names)] == names:
                    continue  # An empty row, a note, or the header again.
                known[cells] = _operation(*map(str.strip, cells))
            yield int(index) if index.isdecimal() else _number("index", index), line, known[cells]
        except ValueError as error:
            raise ValueError(f"line {line}: {error}") from error


def _header(text: io.StringIO) -> tuple[int, str, list[str]]:
    for number in range(1, _LINES_BEFORE_HEADER + 1):
        line = text.readline()
        for delimiter in ",;\t|":
            names = _names(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []))
            if "primitive" in names or "comm_rank" in names:
                for name in ("index", *_COLUMNS, *_COLUMNS_OF_DATA):
                    if names.count(name) != 1:
                        raise ValueError(f"its header must have one column {name!r}, not {names.count(name)}")
                return number, delimiter, names
    raise ValueError(f"it has no header with the columns index, {', '.join(_COLUMNS)} and so on")


def _names(row: list[str]) -> list[str]:
    return [re.sub(r"[\s-]+", "_", cell.strip().lower()) for cell in row]


def _operation(
    group: str, members: str, primitive: str, source: str, target: str, root: str, *data: str
) -> Operation:
    if not primitive:
        raise ValueError("the primitive is empty")
    kind = kind_of(primitive) or primitive
    column, peer = {"send": ("dest_rank", target), "recv": ("src_rank", source)}.get(
        kind, ("root_rank", root)
    )
    side = 0 if primitive == "AlltoAll" else shared_side(kind)
    shapes, dtypes = data[:2], data[2:]
    dtype = "" if kind == "barrier" else dtypes[side or 0].lower()
    return Operation(
        kind=kind,
        group=re.sub(r"^([0-9]+)\.0+$", r"\1", group),
        members=_members(members),
        shape=None if side is None else _shape(shapes[side]),
        dtype=None if dtype in ("", "unknowntype") else dtype,
        peer=_number(column, peer) if peer or kind in PAIRWISE else None,
    )


@functools.lru_cache(maxsize=1024)
def _members(text: str) -> str:
    try:
        if ranks := parse_cpus(re.sub(r"\.0+\b|[][()]", "", text)):
            return format_cpus(ranks)
    except ValueError:
        pass
    raise ValueError(f"comm_rank must be distinct ranks with spaces between them, not {text!r:.100}")


def _number(column: str, text: str) -> int:
    match = re.fullmatch(r"\+?([0-9]{1,3}(?:[,\s'][0-9]{3})+|[0-9]{1,18})(?:[.,]0{1,2})?", text.strip())
    if not match:
        raise ValueError(f"{column} must be a whole number, not {text!r:.100}")
    return int(re.sub(r"\D", "", match[1]))


def _shape(text: str) -> str | None:
    if text in ("", "UnknownShape"):
        return None
    if re.fullmatch(r"-[0-9]+", text):  # To a spreadsheet, "(8)" is an accountant's -8.
        text = text[1:]
    if re.fullmatch(r"[][(){},\s0-9-]*", text):
        return format_shapes([map(int, re.findall(r"-?[0-9]+", text))])
    return f" {text}"
