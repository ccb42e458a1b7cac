"""Finds how to get and set the state of an object: one with `state_dict`, or a random generator."""

from __future__ import annotations

import random
from collections.abc import Callable
from typing import Any, NamedTuple


class Accessors(NamedTuple):
    get: Callable[[], Any]
    #: None for an object that can be saved but not loaded.
    set: Callable[[Any], object] | None


def accessors(value: Any) -> Accessors | None:
    """The functions that get and set a value's state, or None if it is not a stateful object."""
    if isinstance(value, type):
        return None
    if callable(getattr(value, "state_dict", None)):
        return Accessors(value.state_dict, getattr(value, "load_state_dict", None))
    if isinstance(value, random.Random):
        return Accessors(value.getstate, value.setstate)
    if hasattr(value, "get_state") and hasattr(value, "set_state"):  # torch.Generator, NumPy's RandomState
        return Accessors(value.get_state, value.set_state)
    if (bits := getattr(value, "bit_generator", None)) is not None:  # NumPy's Generator
        return Accessors(lambda: bits.state, lambda state: setattr(bits, "state", state))
    return None
