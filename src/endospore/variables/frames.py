"""The script's own frames: which variables the code still to run can read, and reading and writing them."""

from __future__ import annotations

import bisect
import contextlib
import ctypes
import dis
import functools
import inspect
import os
import re
import site
import sys
import sysconfig
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import CodeType, FrameType, FunctionType, GeneratorType, ModuleType
from typing import Any

UNBOUND: Any = object()
"""Stands for the value of a variable, attribute or key that is not there."""

_PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"
_INSTALLED = [f"{folder}{os.sep}" for folder in (sysconfig.get_path("stdlib"), *site.getsitepackages())]
_ENDS = re.compile("RETURN_(VALUE|CONST)|RAISE_VARARGS|RERAISE|JUMP_(FORWARD|BACKWARD)")
_ACCESS = re.compile("(LOAD|STORE|DELETE)_(FAST|DEREF|NAME|GLOBAL)")

_adopted: set[str] = set()


class Scope:
    """The locals of one call, or the globals of one module.

    Attributes:
        name: The function's or the module's, which is the same in every process.
        home: The frame, or the dict of globals.
        live: The variables that the code still to run may read before it assigns them.
        stored: The variables that the code assigns anywhere.
        prefix: What a variable's dotted path begins with, if it is an attribute.
    """

    def __init__(self, name: str, home: FrameType | dict[str, Any]) -> None:
        self.name, self.home, self.prefix = name, home, ""
        self.live: set[str] = set()
        self.stored: set[str] = set()

    def read(self) -> Mapping[str, Any]:
        if isinstance(self.home, dict):
            return self.home
        values = dict(self.home.f_locals)
        _drop_snapshot(self.home)
        return values

    def live_values(self) -> dict[str, Any]:
        values = self.read()
        return {name: values.get(name, UNBOUND) for name in sorted(self.live) if not name.startswith("__")}

    def write(self, name: str, value: Any) -> None:
        values = self.home if isinstance(self.home, dict) else self.home.f_locals
        if value is not UNBOUND:
            values[name] = value
        elif isinstance(values, dict):  # From Python 3.13 on, a function's local cannot be unbound.
            values.pop(name, None)
        if isinstance(self.home, FrameType) and sys.version_info < (3, 13):
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(self.home), ctypes.c_int(1))
            _drop_snapshot(self.home)


class Stack:
    """The user's code on the calling thread's stack.

    Attributes:
        scopes: Outermost first, and then the user's other modules whose globals that code uses.
        place: Tells this loop from the script's others.
        unpacked: The variables in use that the innermost `for` unpacks, as from `enumerate`.
        definitions: The user's classes and functions that this code reaches, by id.
        assigned: The names of the attributes that it assigns, on whatever object.
    """

    def __init__(self) -> None:
        frames = list(_own_frames())[::-1]
        self.scopes: list[Scope] = []
        self.place = tuple((frame.f_code, frame.f_lasti) for frame in frames)
        self.unpacked = _flow(frames[-1].f_code).unpacked(frames[-1].f_lasti) if frames else []
        self.definitions: dict[int, type | FunctionType] = {}
        self.assigned: set[str] = set()
        self._followed: set[int] = set()
        for frame in frames:
            code, scope = frame.f_code, self._module(frame.f_globals)
            if code.co_flags & inspect.CO_OPTIMIZED:
                calls = sum(other.name.partition("'")[0] == code.co_qualname for other in self.scopes)
                self.scopes.append(scope := Scope(code.co_qualname + "'" * calls, frame))
                scope.live.update(code.co_cellvars, code.co_freevars)
            scope.live |= _flow(code).live_at(frame.f_lasti)
            for outer in (other.f_code for other in frames[: frames.index(frame)]):
                if code.co_qualname.startswith(f"{outer.co_qualname}.<locals>."):  # It has the same cells.
                    scope.live -= {*code.co_freevars} & {*outer.co_cellvars, *outer.co_freevars}
            scope.stored |= _flow(code).stored
            self._use_globals(code, frame.f_globals)
            for value in scope.live_values().values():
                self._follow(value, code)

    def _module(self, names: dict[str, Any]) -> Scope:
        if not any(scope.home is names for scope in self.scopes):
            self.scopes.append(Scope(str(names.get("__name__")), names))
        return next(scope for scope in self.scopes if scope.home is names)

    def _use_globals(self, code: CodeType, names: dict[str, Any]) -> None:
        if id(code) in self._followed:
            return
        self._followed.add(id(code))
        scope, (used, stored, assigned) = self._module(names), _names_in(code)
        scope.live |= used
        scope.stored |= stored
        self.assigned |= assigned
        for name in sorted(used):
            self._follow(names.get(name), code)
        for nested in code.co_consts:
            if isinstance(nested, CodeType):
                self._use_globals(nested, names)

    def _follow(self, value: Any, user: CodeType) -> None:
        """Add the globals that the user's function, class or module `value` brings into reach."""
        kind = value if issubclass(type(value), type) else type(value)
        members = [value]
        if kind is ModuleType and is_own_module(vars(value)):
            names = sorted(vars(value).keys() & user.co_names)
            self._module(vars(value)).live.update(names)
            members = [vars(value)[name] for name in names]
        elif is_own_class(kind):
            members = [member for base in kind.__mro__ for member in vars(base).values()]
            self.definitions.update((id(base), base) for base in kind.__mro__ if is_own_class(base))
        for member in members:
            while type(member) in (FunctionType, staticmethod, classmethod):
                if type(member) is FunctionType and is_own_module(member.__globals__):
                    self.definitions[id(member)] = member
                    self._use_globals(member.__code__, member.__globals__)
                member = getattr(member, "__wrapped__", None)


def analyse_ahead(module: CodeType) -> None:
    """Do now, for a script that has not started, the analysis that its loops over a job will need."""
    _flow(module)
    for code in module.co_consts:
        if isinstance(code, CodeType) and not {"steps", "epochs"}.isdisjoint(code.co_names):
            _flow(code)


def script_digest() -> int:
    """Of the command line, and the text of the user's files that are on the stack."""
    value = zlib.crc32(repr(sys.argv[1:]).encode())
    for path in sorted({frame.f_code.co_filename for frame in _own_frames()}):
        with contextlib.suppress(OSError):
            value = zlib.crc32(Path(path).read_bytes(), value)
    return value


def is_breaking() -> bool:
    """Whether the user's code is dropping a loop's iterator, as a `break` or a `return` does."""
    frame = next(_own_frames(), None)
    return frame is not None and dis.opname[frame.f_code.co_code[frame.f_lasti]] in ("POP_TOP", "POP_ITER")


def uses_name(name: str) -> bool:
    """Whether any of the user's code on the stack has this global or attribute in its text."""
    return any(name in frame.f_code.co_names for frame in _own_frames())


def is_ours(code: CodeType) -> bool:
    return code.co_filename.startswith(_PACKAGE)


def generator_position(generator: GeneratorType[Any, Any, Any]) -> object:
    """A value that changes, in all likelihood, when a suspended generator is advanced."""
    frame = generator.gi_frame
    if frame is None or generator.gi_running:
        return None
    return frame.f_lasti, [id(value) for value in Scope("", frame).read().values()]


def adopt_package(names: Mapping[str, Any]) -> bool:
    """Count the package of the module with these globals as the user's, though it is installed.

    Returns whether that is new. Python's modules and ours are never adopted.
    """
    package = str(names.get("__package__") or names.get("__name__")).partition(".")[0]
    if package in (*_adopted, *sys.stdlib_module_names, "__main__", "endospore"):
        return False
    _adopted.add(package)
    return True


def is_own_module(names: Mapping[str, Any]) -> bool:
    """Whether the user wrote the module with these globals, as opposed to Python, a library or we."""
    path, name = str(names.get("__file__") or "<"), str(names.get("__name__"))
    if name == "__main__":
        return not path.startswith(_PACKAGE)
    return _is_own_file(path) or name.partition(".")[0] in _adopted


def is_own_class(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    return kind.__module__ == "__main__" or (module is not None and is_own_module(vars(module)))


@functools.cache
def _is_own_file(path: str) -> bool:
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(Path(path).parts)
    return not (is_installed or path.startswith(("<", _PACKAGE, *_INSTALLED)))


def _own_frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame:
        if is_own_module(frame.f_globals):
            yield frame
        frame = frame.f_back


def _drop_snapshot(frame: FrameType) -> None:
    """Before Python 3.13 a frame keeps the dict behind `f_locals`, and with it every tensor in it."""
    if sys.version_info < (3, 13):
        values = frame.f_locals
        # A debugger writes the dict back, and the script may hold it as the result of `locals()`.
        if frame.f_trace is None and sys.getrefcount(values) <= 3:
            values.clear()


def _accesses(instruction: dis.Instruction) -> list[tuple[str, str, str]]:
    """The verb, the kind of variable and its name. Some instructions access two."""
    names = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
    return [(*found, name) for found, name in zip(_ACCESS.findall(instruction.opname), names, strict=False)]


@functools.lru_cache(4096)
def _names_in(code: CodeType) -> tuple[set[str], set[str], set[str]]:
    """The globals that a function uses, those of them that it assigns, and the attributes that it assigns."""
    used, stored, argument = set[str](), set[str](), 0
    assigned = {text for text in code.co_consts if type(text) is str and "setattr" in code.co_names}
    # A replacement reads every function of the script, and `dis` takes ten times as long.
    for operation, byte in zip(code.co_code[::2], code.co_code[1::2], strict=True):
        argument, name = argument | byte, dis.opname[operation]
        if name == "LOAD_GLOBAL":
            used.add(code.co_names[argument >> 1])
        elif name in ("STORE_GLOBAL", "DELETE_GLOBAL"):
            (stored if name == "STORE_GLOBAL" else used).add(code.co_names[argument])
        elif name == "STORE_ATTR":
            assigned.add(code.co_names[argument])
        argument = argument << 8 if name == "EXTENDED_ARG" else 0
    return used | stored, stored, assigned


class _Flow:
    """Which of its own variables are live at each instruction of a function or a module."""

    def __init__(self, code: CodeType) -> None:
        kinds = ("FAST", "DEREF") if code.co_flags & inspect.CO_OPTIMIZED else ("NAME", "GLOBAL")
        self._code = instructions = list(dis.get_instructions(code))
        self._offsets = [instruction.offset for instruction in instructions]
        self._accesses = [
            [(v, name) for v, kind, name in _accesses(i) if kind in kinds] for i in instructions
        ]
        self.stored = {name for found in self._accesses for verb, name in found if verb == "STORE"}
        following = [[] if _ENDS.match(one.opname) else [at + 1] for at, one in enumerate(instructions)]
        for at, instruction in enumerate(instructions):
            if instruction.opcode in dis.hasjrel:
                following[at].append(self._index(instruction.argval))
        handlers: dict[int, int] = {}
        for entry in dis.Bytecode(code).exception_entries:  # type: ignore[attr-defined]
            target = self._index(entry.target)
            # If a `with` could swallow an error, all that its block assigns would be live before it.
            if all(one.opname != "WITH_EXCEPT_START" for one in instructions[target : target + 2]):
                handlers |= dict.fromkeys(
                    range(self._index(entry.start), self._index(entry.end - 1) + 1), target
                )
        self._live: list[set[str]] = [set() for _ in range(len(instructions) + 1)]
        is_growing = True
        while is_growing:
            is_growing = False
            for at in reversed(range(len(instructions))):
                live = set[str]().union(*(self._live[other] for other in following[at]))
                for verb, name in reversed(self._accesses[at]):
                    (live.discard if verb == "STORE" else live.add)(name)
                live |= self._live[handlers.get(at, -1)]
                if live != self._live[at]:
                    self._live[at], is_growing = live, True

    def live_at(self, offset: int) -> set[str]:
        return self._live[self._index(offset)]

    def unpacked(self, offset: int) -> list[str]:
        at = self._index(offset)
        if [one.opname for one in self._code[at : at + 2]] != ["FOR_ITER", "UNPACK_SEQUENCE"]:
            return []
        names = [name for _, name in self._accesses[at + 2][:1]]
        return [name for name in names if name in self._live[at + 3]]

    def _index(self, offset: int) -> int:
        return bisect.bisect_right(self._offsets, offset) - 1


_flow = functools.lru_cache(64)(_Flow)
