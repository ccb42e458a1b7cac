"""How the ranks of a collective save or load communicate: through a key-value store, with deadlines."""

from __future__ import annotations

import contextlib
import hashlib
import logging
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any, TypeAlias, TypeVar

import msgspec
from zlib_ng import zlib_ng

from endospore import errors
from endospore.checkpoint.keyvalue import KeyValueStore, set_in_parts
from endospore.errors import CheckpointError, EndosporeError, RankTimeoutError, UsageError

T = TypeVar("T")
#: From all ranks' reports to one answer for all, or to one for each.
Decide: TypeAlias = Callable[[list[bytes]], bytes | list[bytes]]

TIMEOUT_S = 600.0
_WARN_AFTER_S = 5.0
_COLLECT_S = 5.0
_POLL_S = 0.01
_BATCH_KEYS = 256
_PLAIN_BYTES = 4 << 10
_INLINE_BYTES = 1 << 20
_PLAIN, _COMPRESSED, _SEPARATE = b"p", b"c", b"a"

_log = logging.getLogger("endospore")


class SaveGroup:
    """The ranks that save or load together, and their store. The lowest rank is the leader.

    `ranks` need not be consecutive, so the survivors of a fault can form a group. `check` is called about
    every 10 ms of waiting, and ends the wait by raising. Each group on a store needs its own `prefix`.
    """

    def __init__(
        self,
        store: KeyValueStore | None,
        rank: int,
        ranks: Sequence[int],
        *,
        prefix: str = "endospore",
        check: Callable[[], object] = lambda: None,
    ) -> None:
        if rank not in ranks or (store is None and len(ranks) > 1):
            raise UsageError(
                f"rank {rank} cannot form a group of {list(ranks)}: it needs a place and a store"
            )
        self.store = store
        self.rank = rank
        self.ranks = sorted(ranks)
        self.prefix = prefix
        self.check = check
        self._exchanges: Counter[str] = Counter()

    @classmethod
    def alone(cls) -> SaveGroup:
        return cls(None, 0, [0])

    @property
    def size(self) -> int:
        return len(self.ranks)

    @property
    def is_leader(self) -> bool:
        return self.rank == self.ranks[0]

    def new_exchange(self, purpose: str, *, timeout_s: float = TIMEOUT_S) -> Exchange:
        """Begin this rank's next exchange for a purpose, such as "save PATH". This does not wait.

        The n-th exchange for a purpose pairs up with the other ranks' n-th. Counting by purpose means that a
        call which one rank skipped cannot pair later, different calls wrongly.
        """
        if not (isinstance(timeout_s, int | float) and timeout_s > 0):
            raise UsageError(f"timeout_s must be a positive number of seconds, got {timeout_s!r}")
        digest = hashlib.sha256(os.fsencode(purpose)).hexdigest()[:16]
        if self.size > 1:
            self._exchanges[digest] += 1
        return Exchange(self, f"{self.prefix}/{digest}/{self._exchanges[digest]}", purpose, timeout_s)


class _RoundMessage(msgspec.Struct, array_like=True, gc=False):
    payload: bytes = b""
    #: The class, text and attributes of an error that the sender met.
    error: tuple[str, str, dict[str, Any]] | None = None


_read_message = msgspec.msgpack.Decoder(_RoundMessage).decode


class Exchange:
    """The messages of one collective call, in rounds: a gather to the leader, then a scatter back."""

    def __init__(self, group: SaveGroup, prefix: str, purpose: str, timeout_s: float) -> None:
        self.group = group
        self._prefix = prefix
        self._purpose = purpose
        self._timeout_s = timeout_s
        self._round = 0

    def round(self, work: Callable[[], bytes], decide: Decide) -> bytes:
        """Call `work` on every rank and `decide` on the leader, and return this rank's answer.

        Every rank must call this. `decide` gets the results of `work` in rank order. If either raises on any
        rank, every rank raises an error of that class. A rank that keeps the others waiting too long is named
        in a `RankTimeoutError`.
        """
        if self.group.size == 1:
            return self._for_each(decide([work()]))[0].payload
        self._round += 1
        failure = None
        try:
            report = _RoundMessage(work())
        except Exception as error:
            failure, report = error, self._describe(error)
        try:
            answer = self._lead(report, decide) if self.group.is_leader else self._follow(report)
        except RankTimeoutError:
            if failure is None:
                raise
            answer = report
        if answer.error is None:
            return answer.payload
        # All raise the same class, so that callers who catch some errors stay in step.
        if failure is not None and type(failure).__name__ == answer.error[0]:
            raise failure
        raise _rebuild(*answer.error) from failure

    def decline(self, error: Exception) -> None:
        """Fail the next round with `error`, so that the other ranks raise it too. This never raises."""

        def fail() -> bytes:
            raise error

        with contextlib.suppress(Exception):
            self.round(fail, lambda _: b"")

    def from_leader(self, decide: Callable[[], T], kind: Any) -> T:
        """Call `decide` on the leader, and return its result, decoded as `kind`, on every rank."""
        answer = self.round(bytes, lambda _: msgspec.json.encode(decide()))
        result: T = msgspec.json.decode(answer, type=kind)
        return result

    def _for_each(self, decided: bytes | list[bytes]) -> list[_RoundMessage]:
        return (
            [_RoundMessage(decided)] * self.group.size
            if isinstance(decided, bytes)
            else list(map(_RoundMessage, decided))
        )

    def _lead(self, report: _RoundMessage, decide: Decide) -> _RoundMessage:
        me, *others = self.group.ranks
        self._put("from", [me], [_RoundMessage()])  # shows the others that the leader has come
        batches, failure = _batches(others), None

        def all_have_come() -> bool:
            while batches and self._has("from", *batches[-1]):
                batches.pop()
            return not batches

        def absent() -> list[int]:
            return [rank for batch in batches for rank in batch if not self._has("from", rank)]

        try:
            self._wait(all_have_come, absent, self._timeout_s)
            reports = [report, *self._get("from", others)]
            if failed := next((report for report in reports if report.error), None):
                answers = [failed] * self.group.size
            else:
                answers = self._for_each(decide([report.payload for report in reports]))
        except Exception as error:
            failure, answers = error, [self._describe(error)] * self.group.size
        present = len(others) - len(absent())
        self._put("to", others, answers[1:])  # a latecomer, too, learns at once what happened
        self._remove("from", me)
        self._wait_until_collected(present)
        if failure is not None:
            raise failure
        return answers[0]

    def _wait_until_collected(self, present: int) -> None:
        """Wait briefly for the others to read their answers, since the store may end with this process."""
        with contextlib.suppress(Exception), self._store() as store:
            try:
                self._wait(lambda: store.add(self._collected, 0) >= present, list, _COLLECT_S)
            finally:
                store.delete_key(self._collected)

    def _follow(self, report: _RoundMessage) -> _RoundMessage:
        me, leader = self.group.rank, self.group.ranks[0]
        answered = partial(self._has, "to", me)
        self._put("from", [me], [report])
        try:
            # The leader's own deadline comes first, and its answer then names the ranks that are missing.
            self._wait(answered, lambda: [leader], self._timeout_s)
        except RankTimeoutError:
            if not self._has("from", leader) and not answered():
                self._remove("from", me)
                raise
            self._wait(answered, lambda: [leader], self._timeout_s + 1)
        (answer,) = self._get("to", [me])
        self._remove("from", me)
        self._remove("to", me)
        with contextlib.suppress(CheckpointError), self._store() as store:
            store.add(self._collected, 1)
        return answer

    def _wait(self, is_over: Callable[[], bool], absent: Callable[[], list[int]], timeout_s: float) -> None:
        """Poll until `is_over`, or raise `RankTimeoutError` with the ranks that `absent` names."""
        start, pause, warn = time.monotonic(), 1e-4, self._round == 1
        while not is_over():
            self.group.check()
            waited = time.monotonic() - start
            if waited > timeout_s:
                if ranks := absent():
                    message = f"gave up after {timeout_s:g} s: {self._waiting(ranks)}"
                    raise RankTimeoutError(message, ranks=ranks)
                return
            if warn and waited > _WARN_AFTER_S:
                warn = False
                if (self.group.is_leader or not self._has("from", self.group.ranks[0])) and (
                    ranks := absent()
                ):
                    _log.warning("endospore: %s", self._waiting(ranks))
            time.sleep(pause)
            pause = min(1.5 * pause, _POLL_S)

    def _waiting(self, ranks: list[int]) -> str:
        who = f"rank{'s' if len(ranks) > 1 else ''} {', '.join(map(str, ranks))}"
        advice = " Every rank must make this call with the same path; pass local=True to go it alone."
        return f"rank {self.group.rank} is waiting for {who} to {self._purpose}.{advice * (self._round == 1)}"

    def _describe(self, error: Exception) -> _RoundMessage:
        ours = isinstance(error, EndosporeError)
        facts = {k: v for k, v in vars(error).items() if ours and isinstance(v, str | tuple | None)}
        text = f"{error if ours else repr(error)} (on rank {self.group.rank})"
        return _RoundMessage(
            error=(type(error).__name__, text.encode(errors="backslashreplace").decode(), facts)
        )

    # A message's key holds a mark of its form, and the message. A long one is apart, under a second key.

    def _key(self, way: str, rank: int) -> str:
        return f"{self._prefix}/{self._round}/{way}/{rank}"

    @property
    def _collected(self) -> str:
        """The key that counts the ranks that have their answer."""
        return f"{self._prefix}/{self._round}/collected"

    @contextlib.contextmanager
    def _store(self) -> Iterator[KeyValueStore]:
        assert self.group.store is not None
        try:
            yield self.group.store
        except (RuntimeError, OSError) as error:
            raise CheckpointError(
                f"lost the ranks' store while trying to {self._purpose}: {error}"
            ) from error

    def _has(self, way: str, *ranks: int) -> bool:
        with self._store() as store:
            return store.check([self._key(way, rank) for rank in ranks])

    def _put(self, way: str, ranks: list[int], messages: list[_RoundMessage]) -> None:
        pack = cache(_pack)  # ranks often get the same
        with self._store() as store:
            for batch in _batches(list(zip(ranks, messages, strict=True))):
                keys = [self._key(way, rank) for rank, _ in batch]
                values = [pack(msgspec.msgpack.encode(message)) for _, message in batch]
                for index, value in enumerate(values):
                    if len(value) > _INLINE_BYTES:
                        set_in_parts(store, f"{keys[index]}/body", value)
                        values[index] = _SEPARATE
                store.multi_set(keys, values)  # type: ignore[attr-defined]

    def _get(self, way: str, ranks: list[int]) -> list[_RoundMessage]:
        unpack, found = cache(_unpack), []
        with self._store() as store:
            for keys in _batches([self._key(way, rank) for rank in ranks]):
                for key, value in zip(keys, store.multi_get(keys), strict=True):
                    found.append(unpack(store.get(f"{key}/body") if value == _SEPARATE else value))
        return found

    def _remove(self, way: str, rank: int) -> None:
        with contextlib.suppress(CheckpointError), self._store() as store:  # its host may have finished
            store.delete_key(self._key(way, rank))
            store.delete_key(f"{self._key(way, rank)}/body")


def _batches(items: list[T]) -> list[list[T]]:
    """Cut a list into parts that each fit in one request to the store."""
    return [items[first : first + _BATCH_KEYS] for first in range(0, len(items), _BATCH_KEYS)]


def _pack(data: bytes) -> bytes:
    return _PLAIN + data if len(data) <= _PLAIN_BYTES else _COMPRESSED + zlib_ng.compress(data, 1)


def _unpack(value: bytes) -> _RoundMessage:
    return _read_message(value[1:] if value[:1] == _PLAIN else zlib_ng.decompress(value[1:]))


def _rebuild(kind: str, text: str, facts: dict[str, Any]) -> EndosporeError:
    """Make another rank's error again: of the same class if that is ours, and else a `CheckpointError`."""
    known = getattr(errors, kind, None)
    error = known(text) if isinstance(known, type) and issubclass(known, EndosporeError) else None
    error = error or CheckpointError(text)
    for name in vars(error).keys() & facts.keys():
        setattr(error, name, tuple(facts[name]) if isinstance(facts[name], list) else facts[name])
    return error


_installed: tuple[int, SaveGroup] | None = None


def install_save_group(group: SaveGroup | None) -> None:
    """Have this process's saves and loads use `group`, or with None the default process group again."""
    global _installed
    _installed = None if group is None else (os.getpid(), group)


def installed_save_group() -> SaveGroup | None:
    if _installed is None:
        return None
    pid, group = _installed
    return group if pid == os.getpid() else SaveGroup.alone()  # a forked child is not one of the ranks
