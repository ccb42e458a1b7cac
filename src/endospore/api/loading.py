"""`load` and `load_into`."""

from __future__ import annotations

import contextlib
import warnings
from typing import Any

import msgspec

from endospore.api import live
from endospore.api.live import Arrays
from endospore.checkpoint import pending
from endospore.checkpoint.load_report import LoadReport
from endospore.checkpoint.materialize import materialize
from endospore.checkpoint.save_group import TIMEOUT_S, Exchange
from endospore.checkpoint.selection import Rename, Select, Selection
from endospore.checkpoint.state_restore import Restore
from endospore.formats import catalog
from endospore.formats.options import Options
from endospore.formats.readers import closing_on_error
from endospore.storage.locate import locate
from endospore.storage.location import Location, PathLike
from endospore.tensors.tensor_source import Contents
from endospore.tensors.tree import foreign_objects


def open_selected(location: Location, options: Options, selection: Selection | None = None) -> Contents:
    """Open a checkpoint of any format, or the selected part of it. The caller closes the result.

    This first waits for the process's background save, and raises its error if it was saving to this path.
    """
    pending.wait_for_save(about=str(location))
    with closing_on_error() as opened:
        contents = opened.enter_context(catalog.open_contents(location, options))
        return selection.of(contents) if selection else contents


def load(
    path: PathLike,
    *,
    arrays: Arrays = None,
    key: bytes | None = None,
    cipher: str | None = None,
    select: Select | None = None,
    rename: Rename | None = None,
    verify: bool = True,
    format: str | None = None,
    strategy: PathLike | None = None,
) -> Any:
    """The state as it was saved, with whole tensors in host memory and objects as their state dicts.

    `arrays="numpy"` gives NumPy arrays and never imports torch; `arrays="torch"` gives only tensors.

        weights = endospore.load("run/step-400", select="model")["model"]
    """
    options = Options(key=key, cipher=cipher, verify=verify, format=format, strategy=strategy)
    values = live.values(arrays)
    with open_selected(locate(path), live.as_this_rank(options), Selection(select, rename)) as contents:
        warn_of_foreign(contents, locate(path))
        return materialize(contents, values)


def warn_of_foreign(contents: Contents, location: Location) -> None:
    """Warn of the objects in a pickled checkpoint that are loaded as data, not as their classes."""
    if contents.format in ("torch", "dcp") and (found := foreign_objects(contents.tree)):
        listed = ", ".join(
            f"{name or 'the state'!r:.80} ({kind!r:.80})" for name, kind in list(found.items())[:5]
        )
        more = f" and {len(found) - 5} more" if len(found) > 5 else ""
        warnings.warn(
            f"{location}: no code from a file is run, so these are given as data: {listed}{more}",
            stacklevel=3,
        )


def load_into(
    state: Any,
    path: PathLike,
    *,
    strict: bool = True,
    key: bytes | None = None,
    cipher: str | None = None,
    select: Select | None = None,
    rename: Rename | None = None,
    verify: bool = True,
    format: str | None = None,
    strategy: PathLike | None = None,
    collective: bool = False,
    timeout_s: float = TIMEOUT_S,
) -> LoadReport:
    """Fill live objects in place, reading only the slices that this rank holds, and replace plain values.

    Names, shapes and dtypes are compared first, and a `MismatchError` changes nothing. `strict=False`
    loads what matches and casts dtypes. Damage found while reading can leave a partial load.

    Each rank loads by itself. With `collective`, every rank must call this: all succeed or all raise,
    and a name is unexpected only if no rank has a place for it.

        state = {"model": model, "optimizer": optimizer, "step": 0}
        endospore.load_into(state, "run/step-400")
    """
    location = locate(path)
    options = Options(key=key, cipher=cipher, verify=verify, format=format, strategy=strategy)
    exchange = live.current_save_group(local=not collective).new_exchange(
        f"load {location}", timeout_s=timeout_s
    )
    return fill(state, location, options, Selection(select, rename), exchange, strict=strict)


def fill(
    state: Any,
    location: Location,
    options: Options,
    selection: Selection,
    exchange: Exchange,
    *,
    strict: bool,
) -> LoadReport:
    """Load a checkpoint into a live state. Every rank of the exchange calls this.

    There are three rounds: match names, check the match, and read. If any rank fails one, all raise, so a
    mismatch on one rank changes the state of none.
    """
    restore: Restore
    report = LoadReport()

    def plan() -> bytes:
        nonlocal restore
        contents = opened.enter_context(open_selected(location, live.as_this_rank(options, exchange.group)))
        restore = live.restorer(contents, selection, strict=strict)
        restore.path = str(location)
        restore.plan(state)
        if exchange.group.size == 1 and restore.unexpected and live.current_save_group().size > 1:
            restore.ignore_unexpected(contents.partial)  # such as another pipeline stage's layers
        return msgspec.json.encode(restore.unexpected)

    def claimed_by_none(reports: list[bytes]) -> bytes:
        return msgspec.json.encode(set.intersection(*(set(msgspec.json.decode(r)) for r in reports)))

    def check() -> bytes:
        restore.unexpected = [name for name in restore.unexpected if name in unclaimed]
        restore.check()
        return b""

    def apply() -> bytes:
        nonlocal report
        report = restore.apply()
        return b""

    with contextlib.ExitStack() as opened:
        unclaimed = set(msgspec.json.decode(exchange.round(plan, claimed_by_none)))
        exchange.round(check, lambda _: b"")
        exchange.round(apply, lambda _: b"")
    return report
