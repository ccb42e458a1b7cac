"""Values that a rank's first worker chooses, such as a log folder, kept for that rank's later workers.

They live in the launcher's store, as they are needed before any job is open and after every worker restarts.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import msgspec
import torch.distributed as dist

from endospore.launcher.store import KEPT_PREFIX
from endospore.recovery.rpc.environment import LAUNCH_VARIABLE

T = TypeVar("T")

_TIMEOUT = timedelta(seconds=300)
_TRAINING = f"{KEPT_PREFIX}lightning/training"
_has_trained = False
_keys: dict[str, bytes] = {}


def is_launched() -> bool:
    return LAUNCH_VARIABLE in os.environ


def is_heir() -> bool:
    """Whether this worker was started after a fault in an attached fit. The first answer is cached."""
    return is_launched() and _was_training(os.getpid())


def set_training(is_under_way: bool) -> dict[str, bytes]:
    """Record in the launcher's store whether a fit is under way. Returns this rank's entries there."""
    if is_launched():
        is_heir()  # Asked before the answer changes.
        _keys[_TRAINING] = b"1" if is_under_way else b"0"
        _store().set(_TRAINING, _keys[_TRAINING])
    return _keys


def stop_choosing() -> None:
    """Call when the attached fit is over. From then on, `first_choice` keeps and reuses nothing."""
    global _has_trained
    _has_trained = True


def first_choice(name: str, choose: Callable[[], T]) -> T:
    """Return `choose()`, which must be plain data, or after a fault what this rank chose under `name`."""
    if _has_trained or not is_launched():
        return choose()
    store, key = _store(), f"{KEPT_PREFIX}lightning/{os.environ['RANK']}/{name}"
    if not (is_heir() and store.check([key])):
        store.set(key, msgspec.msgpack.encode(choose()))
    _keys[key] = store.get(key)
    chosen: T = msgspec.msgpack.decode(_keys[key])
    return chosen


def _store() -> Any:
    """A connection to the launcher's store. Its address is read each time, since the head node may change."""
    return _connect(os.getpid(), os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))


@functools.cache
def _connect(pid: int, host: str, port: int) -> Any:
    return dist.TCPStore(host, port, timeout=_TIMEOUT)


@functools.cache
def _was_training(pid: int) -> bool:
    return bool(_store().check([_TRAINING]) and _store().get(_TRAINING) == b"1")
