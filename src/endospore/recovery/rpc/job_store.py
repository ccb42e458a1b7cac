"""A job's store on many nodes, which goes on in a new head's when the head is lost."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
import torch.distributed as dist

SCRIPT_PREFIX = "default"
"""Of the keys that the script and torch set. There may be any number of them, so they are not kept."""


class JobStore(dist.Store):
    """Passes each call on to `current`, and keeps what this rank sets in its slots, which outlive its node.

    A new head fills its store from there. So setting a key does not fail with the head.
    """

    def __init__(self, current: dist.Store, prefix: str) -> None:
        super().__init__()
        self.current, self._prefix = current, prefix
        self._kept: dict[str, bytes] = {}
        self._put: Callable[[bytes], object] | None = None
        self._has_changed = True

    def keep_with(self, put: Callable[[bytes], object], inherited: bytes | None) -> None:
        """Have `flush` write with `put`. A replacement has `inherited` what the worker before it wrote."""
        self._put = put
        if inherited:
            self._kept = msgspec.msgpack.decode(inherited, type=dict[str, bytes]) | self._kept

    def keep(self, keys: Mapping[str, bytes]) -> None:
        """Keep keys that were set in the launcher's store over another connection, with no prefix."""
        self._kept.update(keys)
        self._has_changed = True

    def flush(self) -> None:
        if self._has_changed and self._put:
            self._has_changed = False
            self._put(msgspec.msgpack.encode(self._kept))

    def set(self, key: str, value: str | bytes) -> None:
        self._write("set", key, value, b"")

    def append(self, key: str, value: str | bytes) -> None:
        self._write("append", key, value, self._kept.get(f"{self._prefix}/{key}", b""))

    def delete_key(self, key: str) -> bool:
        self._has_changed |= self._kept.pop(f"{self._prefix}/{key}", None) is not None
        with contextlib.suppress(dist.DistNetworkError):
            return self.current.delete_key(key)
        return False

    deleteKey = delete_key  # What torch's C++ looks for, here and below.

    def getNumKeys(self) -> int:
        return self.current.num_keys()

    def _write(self, verb: str, key: str, value: str | bytes, before: bytes) -> None:
        is_kept = not key.startswith(f"{SCRIPT_PREFIX}/")
        if is_kept:
            self.keep(
                {f"{self._prefix}/{key}": before + (value.encode() if isinstance(value, str) else value)}
            )
        with contextlib.suppress(*[dist.DistNetworkError] * is_kept):
            getattr(self.current, verb)(key, value)


def _passing_on(name: str) -> Any:
    return lambda self, *args: getattr(self.current, name)(*args)


for _name in "add check clone compare_set get has_extended_api multi_get multi_set num_keys wait".split():  # noqa: SIM905
    setattr(JobStore, _name, _passing_on(_name))
