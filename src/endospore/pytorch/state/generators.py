"""The state of random generators: the global ones, and those that a loader carries."""

from __future__ import annotations

import contextlib
import ctypes
import random
import struct
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

Generator = torch.Generator | random.Random | np.random.Generator | np.random.RandomState

_TWISTER = struct.Struct("<625I")  # A Mersenne Twister's words, and its place among them.
_RANDOM_FIELD_BYTES = random.Random.__mro__[1].__basicsize__ - object.__basicsize__  # Of its base class in C.
_SEARCH_DEPTH = 6
_SEARCH_WIDTH = 64  # Longer containers hold data, not transforms.
_NOT_SEARCHED = ("_iterator", "worker_init_fn")  # A loader has these only once it has been read.

_last_python: tuple[object, Any] = (None, None)
_last_legacy: tuple[bytes, Any] = (b"", None)


def capture(extra: Sequence[Generator] = ()) -> list[Any]:
    """Return the state of Python's, NumPy's and torch's generators, then of `extra`, as plain values."""
    cuda = _bytes_of(torch.cuda.get_rng_state()) if torch.cuda.is_initialized() else None
    return [cuda, *(get_state(generator) for generator in (*_global_generators(), *extra))]


def restore(states: Sequence[Any], extra: Sequence[Generator] = ()) -> None:
    cuda, *others = states
    if cuda is not None and torch.cuda.is_available():
        torch.cuda.set_rng_state(_byte_tensor(cuda))
    for generator, state in zip((*_global_generators(), *extra), others, strict=False):
        set_state(generator, state)


@contextlib.contextmanager
def preserved(extra: Sequence[Generator] = ()) -> Iterator[None]:
    """Undo the block's draws."""
    states = capture(extra)
    try:
        yield
    finally:
        restore(states, extra)


def reseed() -> None:
    """Give a forked process the unpredictable generators of a fresh one."""
    random.seed()
    np.random.seed()
    torch.default_generator.seed()


def find(*roots: object) -> list[Generator]:
    """Find the generators that samplers, datasets and their transforms hold, in a fixed order."""
    return list(find_by_path(*roots).values())


def find_by_path(*roots: object) -> dict[str, Generator]:
    """Like `find`, with the way to each. Those that functions hold come last, as stored states expect."""
    found: dict[str, Generator] = {}
    seen = {id(generator): generator for generator in _global_generators()}
    queue: deque[tuple[Any, str, int]] = deque((root, str(index), 0) for index, root in enumerate(roots))
    in_functions: deque[tuple[Any, str, int]] = deque()
    while queue or in_functions:
        value, path, depth = (queue or in_functions).popleft()
        if id(value) in seen or isinstance(value, type | ModuleType | random.SystemRandom):
            continue
        seen[id(value)] = value
        if isinstance(value, Generator):
            found[path] = value
        elif depth < _SEARCH_DEPTH:
            for into, inside in ((queue, _members(value)), (in_functions, _bound_values(value))):
                into.extend((item, f"{path}.{key}", depth + 1) for key, item in inside)
    return found


def _members(value: Any) -> Iterable[tuple[object, Any]]:
    inside = value if isinstance(value, dict | list | tuple) else getattr(value, "__dict__", ())
    if isinstance(value, list | tuple) and type(value).__iter__ not in (list.__iter__, tuple.__iter__):
        inside = getattr(value, "__dict__", {})  # Its own iteration may draw, or use a collective.
    if len(inside) > _SEARCH_WIDTH or isinstance(value, FunctionType):
        return ()
    if not isinstance(inside, dict):
        return enumerate(inside)
    named = (
        (key if isinstance(key, str) else index, item) for index, (key, item) in enumerate(inside.items())
    )
    return ((key, item) for key, item in named if key not in _NOT_SEARCHED)


def _bound_values(value: Any) -> Iterable[tuple[object, Any]]:
    """What a callable brings along: arguments, its object, and the generators that its code names."""
    if isinstance(value, partial):
        return ("func", value.func), ("args", value.args), ("keywords", value.keywords)
    if isinstance(value, MethodType):
        return (("self", value.__self__),)
    if not isinstance(value, FunctionType):
        return ()
    named = {name: value.__globals__.get(name) for name in value.__code__.co_names}
    for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable is not bound yet.
            named[name] = cell.cell_contents
    named |= {str(i): item for i, item in enumerate(value.__defaults__ or ())} | (value.__kwdefaults__ or {})
    return ((name, item) for name, item in named.items() if isinstance(item, Generator))


def _global_generators() -> tuple[Generator, ...]:
    return random._inst, np.random.mtrand._rand, torch.default_generator


def get_state(generator: Generator) -> Any:
    if isinstance(generator, random.Random):
        return _python_state(generator)
    if isinstance(generator, np.random.RandomState):
        return _legacy_state(generator)
    if isinstance(generator, np.random.Generator):
        return _plain(generator.bit_generator.state)
    return _bytes_of(generator.get_state())


def _python_state(generator: random.Random) -> Any:
    """Return a `Random`'s state. That is slow, so the last answer serves while its memory is the same."""
    global _last_python
    fields = ctypes.string_at(id(generator) + object.__basicsize__, _RANDOM_FIELD_BYTES)
    key = (fields, vars(generator)["gauss_next"]) if type(generator) is random.Random else None
    seen, state = _last_python
    if key is None or key != seen:
        version, words, gauss = generator.getstate()
        _last_python = key, (state := [version, _TWISTER.pack(*words), gauss])
    return state


def _legacy_state(generator: np.random.RandomState) -> Any:
    """Return a `RandomState`'s state. That is slow, so the last answer serves until it draws.

    With no normal number in hand, any draw moves it.
    """
    global _last_legacy
    bits: Any = generator._bit_generator
    if type(bits) is not np.random.MT19937:
        return _plain(generator.get_state(legacy=False))
    words, (seen, state) = ctypes.string_at(bits.ctypes.state_address, _TWISTER.size), _last_legacy
    if words != seen or state["has_gauss"]:
        _last_legacy = words, (state := _plain(generator.get_state(legacy=False)))
    return state


def set_state(generator: Generator, state: Any) -> None:
    """Set a generator's state. None, or the state of another kind of generator, changes nothing."""
    global _last_legacy
    if isinstance(generator, torch.Generator):
        if isinstance(state, bytes):
            generator.set_state(_byte_tensor(state))
    elif isinstance(generator, random.Random):
        if isinstance(state, list):
            generator.setstate((state[0], _TWISTER.unpack(state[1]), state[2]))
    elif isinstance(state, dict) and ("has_gauss" in state) == isinstance(generator, np.random.RandomState):
        if isinstance(generator, np.random.RandomState):
            generator.set_state(_from_plain(state))
            _last_legacy = b"", None
        elif state["bit_generator"] == type(generator.bit_generator).__name__:
            generator.bit_generator.state = _from_plain(state)


def _plain(state: Any) -> Any:
    """Rewrite NumPy's state in what MessagePack holds: arrays and 128-bit integers become tagged lists."""
    if isinstance(state, dict):
        return {key: _plain(value) for key, value in state.items()}
    if isinstance(state, np.ndarray):
        return [state.dtype.str, state.tobytes()]
    return ["int", hex(state)] if isinstance(state, int) and state >= 1 << 63 else state


def _from_plain(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _from_plain(value) for key, value in state.items()}
    if isinstance(state, list):
        return int(state[1], 16) if state[0] == "int" else np.frombuffer(state[1], state[0]).copy()
    return state


def _bytes_of(state: torch.Tensor) -> bytes:
    return ctypes.string_at(state.data_ptr(), state.nbytes)  # A job would follow the array from `numpy`.


def _byte_tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
