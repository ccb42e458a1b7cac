"""The interface of torch's key-value stores, and a way to set a value that is too large for one request."""

from __future__ import annotations

from typing import Any, Protocol

_PART_BYTES = 4 << 20  # A TCPStore refuses 8 MiB in one request.


class KeyValueStore(Protocol):
    """The part of `torch.distributed.Store` that we need. `get` is only called for keys that exist."""

    def set(self, key: str, value: Any, /) -> None: ...
    def get(self, key: str, /) -> bytes: ...
    def multi_get(self, keys: list[str], /) -> list[bytes]: ...
    def add(self, key: str, amount: int, /) -> int: ...
    def check(self, keys: list[str], /) -> bool: ...
    def delete_key(self, key: str, /) -> bool: ...


def set_in_parts(store: KeyValueStore, key: str, value: bytes) -> None:
    """Set a value that one `get` then reads whole. Until this returns, a reader may find only its start."""
    store.set(key, value[:_PART_BYTES])
    for start in range(_PART_BYTES, len(value), _PART_BYTES):
        store.append(key, value[start : start + _PART_BYTES])  # type: ignore[attr-defined]
