"""The counts of `enumerate` objects around a job's loop, which no variable holds and Python cannot set."""

from __future__ import annotations

import ctypes
import functools
import gc
from types import GeneratorType
from typing import Any

from endospore.variables.frames import is_ours, uses_name

MISCOUNTED = (
    "it comes from a `zip` or another wrapper around the loop, which a fault does not take back. Put "
    "`enumerate` right around `job.steps`, or compute it from `step.number`"
)

_PROGRESS_BARS = "tqdm", "rich"  # Their generators hand on each item as it comes.


class LoopCount:
    """Keeps each `enumerate` around one of the job's loops in step with it, as it goes back or ahead."""

    def __init__(self) -> None:
        self._next = 0

    def expect(self, index: int) -> None:
        """Call just before yielding the item that an undisturbed loop would yield after `index` others."""
        if index != self._next:
            for counter in around_running_loop():
                _count_of(counter).value += index - self._next
        self._next = index + 1


def around_running_loop() -> list[Any]:
    """The `enumerate` objects that are waiting for an item from the job. This searches the whole heap."""
    if not (uses_name("enumerate") and _is_settable()):
        return []
    found = (one for one in gc.get_objects() if type(one) is enumerate)
    return [one for one in found if any(map(_runs_loop, gc.get_referents(one)))]


def _runs_loop(iterator: object) -> bool:
    if type(iterator) is not GeneratorType or not iterator.gi_running or not (frame := iterator.gi_frame):
        return False
    if str(frame.f_globals.get("__name__")).partition(".")[0] in _PROGRESS_BARS:
        return any(_runs_loop(value) for value in frame.f_locals.values() if value is not iterator)
    return is_ours(frame.f_code)


def _count_of(counter: object) -> ctypes.c_ssize_t:
    return ctypes.c_ssize_t.from_address(id(counter) + object.__basicsize__)


@functools.cache
def _is_settable() -> bool:
    """Whether this interpreter keeps the count where CPython does."""
    counter = enumerate("ab", 70_001)
    if _count_of(counter).value != 70_001:
        return False
    _count_of(counter).value = 5
    return [index for index, _ in counter] == [5, 6]
