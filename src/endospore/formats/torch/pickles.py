"""Pickles as data. Reading one imports nothing and calls nothing: it gives a description of the calls."""

from __future__ import annotations

import io
import pickle
import pickletools
import struct
from dataclasses import dataclass, field
from typing import Any

#: Enough for the index of a DCP folder with 200,000 shards.
MAX_OPCODES = 25_000_000


@dataclass(frozen=True, slots=True)
class Global:
    """A class, function or constant, by its dotted name."""

    name: str


@dataclass(eq=False, slots=True, repr=False)
class PickleCall:
    """A call that unpickling would make, with the `state`, `items` and `pairs` that it would then set."""

    function: Any
    args: tuple[Any, ...] = ()
    state: Any = None
    items: list[Any] = field(default_factory=list)
    pairs: list[tuple[Any, Any]] = field(default_factory=list)
    #: Whether it is made by `__new__` alone.
    bare: bool = False

    @property
    def name(self) -> str:
        """The dotted name of the class or function that is called."""
        function = self.function
        if isinstance(function, Persistent) and function.is_class:
            function = function.id[1]
        if function == RECONSTRUCTOR and self.args:
            function = self.args[0]
        return function.name if isinstance(function, Global) else "a computed function"


@dataclass(eq=False, slots=True, repr=False)
class Persistent:
    """A reference to something outside the pickle: in torch's files, a storage."""

    id: Any

    @property
    def is_class(self) -> bool:
        return type(self.id) is tuple and len(self.id) == 4 and self.id[0] == "module"


DICT, _SET, _FROZENSET = (Global(f"builtins.{name}") for name in ("dict", "set", "frozenset"))
RECONSTRUCTOR = Global("copyreg._reconstructor")

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_LITERALS = frozenset(
    {"INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT", "BYTEARRAY8"}
    | {"UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8", "STRING", "BINSTRING", "SHORT_BINSTRING"}
    | {"BINBYTES", "SHORT_BINBYTES", "BINBYTES8"}
)


def read_pickle(file: io.BytesIO, references: list[Persistent] | None = None) -> Any:
    """The next pickle of a file, as scalars, lists, tuples and the records above. Raises `ValueError`.

    Each `Persistent` is also added to `references`.
    """
    machine = _PickleParser([] if references is None else references)
    try:
        for count, (opcode, argument, _) in enumerate(pickletools.genops(file)):
            if count > MAX_OPCODES:
                raise ValueError(f"it has more than {MAX_OPCODES} instructions, which is the limit")
            machine.step(opcode.name, argument)
        return machine.stack.pop()
    except (LookupError, AttributeError, TypeError, OverflowError) as error:
        raise ValueError(f"its instructions make no sense at byte {file.tell()}") from error


class _PickleParser:
    def __init__(self, references: list[Persistent]) -> None:
        self._references = references
        self.stack: list[Any] = []
        self._marked: list[list[Any]] = []
        self._memo: dict[int, Any] = {}

    def _since_mark(self) -> list[Any]:
        items, self.stack = self.stack, self._marked.pop()
        return items

    def _take(self, count: int) -> list[Any]:
        if len(items := self.stack[-count:]) < count:
            raise IndexError("the stack is empty")
        del self.stack[-count:]
        return items

    def step(self, name: str, argument: Any) -> None:
        if name in _LITERALS:
            self.stack.append(argument)
        elif name in ("BINPUT", "LONG_BINPUT", "PUT", "MEMOIZE"):
            self._memo[len(self._memo) if argument is None else argument] = self.stack[-1]
        elif name == "MARK":
            self._marked.append(self.stack)
            self.stack = []
        elif name in ("APPEND", "APPENDS", "ADDITEMS"):
            items = self._take(1) if name == "APPEND" else self._since_mark()
            (self.stack[-1] if type(self.stack[-1]) is list else self.stack[-1].items).extend(items)
        elif name in ("SETITEM", "SETITEMS"):
            items = self._take(2) if name == "SETITEM" else self._since_mark()
            self.stack[-1].pairs += zip(items[::2], items[1::2], strict=True)
        elif name == "BUILD":
            state = self.stack.pop()
            self.stack[-1].state = state
        elif name == "POP":
            self.stack.pop()
        elif name == "POP_MARK":
            self._since_mark()
        elif name not in ("PROTO", "FRAME", "STOP"):
            value = self._make(name, argument)
            self.stack.append(value)

    def _make(self, name: str, argument: Any) -> Any:
        match name:
            case "BINGET" | "LONG_BINGET" | "GET":
                return self._memo[argument]
            case "TUPLE":
                return tuple(self._since_mark())
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                return tuple(self._take(int(name[-1])))
            case "EMPTY_LIST":
                return []
            case "EMPTY_DICT" | "EMPTY_SET":
                return PickleCall(DICT if name == "EMPTY_DICT" else _SET)
            case "FROZENSET":
                return PickleCall(_FROZENSET, items=self._since_mark())
            case "GLOBAL" | "STACK_GLOBAL":
                parts = argument.split(" ", 1) if argument else self._take(2)
                return Global(
                    ".".join(parts).replace("__builtin__.", "builtins.").replace("copy_reg.", "copyreg.")
                )
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                function, args, *_ = self._take(3 if name == "NEWOBJ_EX" else 2)
                if type(args) is not tuple:
                    raise ValueError("a call's arguments are not a tuple")
                return PickleCall(function, args, bare=name != "REDUCE")
            case "BINPERSID":
                self._references.append(Persistent(self.stack.pop()))
                return self._references[-1]
            case _ if name in _CONSTANTS:
                return _CONSTANTS[name]
        raise ValueError(f"it uses the instruction {name}, which no checkpoint needs")


def write_pickle(value: Any) -> bytes:
    """The reverse of `read_pickle`, in the instructions that `torch.load(weights_only=True)` accepts."""
    writer = _PickleWriter()
    writer.emit(value)
    return pickle.PROTO + b"\x02" + writer.out + pickle.STOP


class _PickleWriter:
    def __init__(self) -> None:
        self.out = bytearray()
        #: For each text and global so far, the instruction that repeats it.
        self._recalls: dict[str | Global, bytes] = {}

    def emit(self, value: Any) -> None:
        match value:
            case str() | Global():
                self.out += self._recalls.get(value) or self._introduced(value)
            case None | True | False:
                self.out += {None: pickle.NONE, True: pickle.NEWTRUE, False: pickle.NEWFALSE}[value]
            case int() | float():
                self.out += pickle.dumps(value, 2)[2:-1]
            case ():
                self.out += pickle.EMPTY_TUPLE if type(value) is tuple else pickle.EMPTY_LIST
            case tuple():
                self._marked(value, pickle.TUPLE)
            case list():
                self.out += pickle.EMPTY_LIST
                self._marked(value, pickle.APPENDS)
            case Persistent():
                self.emit(value.id)
                self.out += pickle.BINPERSID
            case PickleCall():
                self._call(value)
            case _:
                raise TypeError(f"a {type(value).__name__} has no place in a pickle of ours")

    def _introduced(self, value: str | Global) -> bytes:
        place = struct.pack("<I", len(self._recalls))
        self._recalls[value] = pickle.LONG_BINGET + place
        if isinstance(value, Global):
            spelled = pickle.GLOBAL + "{}\n{}\n".format(*value.name.rsplit(".", 1)).encode()
        else:
            encoded = value.encode(errors="surrogatepass")
            spelled = pickle.BINUNICODE + struct.pack("<I", len(encoded)) + encoded
        return spelled + pickle.LONG_BINPUT + place

    def _marked(self, values: Any, closing: bytes) -> None:
        self.out += pickle.MARK
        for value in values:
            self.emit(value)
        self.out += closing

    def _call(self, call: PickleCall) -> None:
        if call.function == DICT:
            self.out += pickle.EMPTY_DICT
        else:
            self.emit(call.function)
            self.emit(call.args)
            self.out += pickle.NEWOBJ if call.bare else pickle.REDUCE
        if call.pairs:
            self._marked((item for pair in call.pairs for item in pair), pickle.SETITEMS)
        if call.state is not None:
            self.emit(call.state)
            self.out += pickle.BUILD
