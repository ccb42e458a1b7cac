"""Reading and checking a folder of YAML files: the public functions, and the operators of their overloads."""

from __future__ import annotations

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from endospore.errors import UsageError
from endospore.opgen import value_types
from endospore.opgen.document import Faults, SpecError, YamlNode, is_import_path, is_special, read, suggestion
from endospore.opgen.operators import DEVICES, REQUIRED, Argument, OperatorSpec, parse_operator

T = TypeVar("T")

_RECEIVERS = ("input", "x", "input_x", "self")
_OVERLOAD_KEYS = (
    "op_yaml",
    "py_method",
    "py_fake",
    "kwonlyargs",
    "varargs",
    "disable_scalar_tensor",
    "interface",
)
#: Names that `torch.ops` and the generated package have a use for.
_TAKEN_FUNCTIONS = ("name", "install_methods", "Tensor", "TensorMethods")
_TAKEN_OVERLOADS = ("default", "op", "overloads")


@dataclass(frozen=True)
class Overload:
    """One operator in torch's dispatcher: `torch.ops.<namespace>.<function>.<label>`."""

    function: str
    label: str
    operator: OperatorSpec
    positional: tuple[Argument, ...]
    keyword_only: tuple[Argument, ...]
    fallback: str
    fake: str | None
    #: Whether the last positional argument may be spread.
    spreads: bool
    #: The dispatch keys that have a kernel in C++.
    native: tuple[str, ...]
    is_function: bool
    #: The argument that is `self`, if it is a tensor's method.
    receiver: Argument | None
    node: YamlNode

    @property
    def name(self) -> str:
        return self.function if self.label == "default" else f"{self.function}.{self.label}"

    @property
    def arguments(self) -> tuple[Argument, ...]:
        return self.positional + self.keyword_only


@dataclass(frozen=True)
class Function:
    name: str
    overloads: tuple[Overload, ...]
    aliases: tuple[str, ...] = ()
    description: str = ""

    @property
    def plain_aliases(self) -> list[str]:
        """Those that name a function too. The others, such as `__mul__`, only name a method."""
        return [alias for alias in self.aliases if not is_special(alias)]


class _BrokenError(Exception):
    """Skips an entry that depends on another whose error has been reported already."""


class _Operators:
    """A folder's operators, by name and by each way to spell their file's path."""

    def __init__(self) -> None:
        self.by_name: dict[str, OperatorSpec] = {}
        self._by_file: defaultdict[str, list[OperatorSpec]] = defaultdict(list)
        #: The names of operators with a fault, and the spellings of their files.
        self.broken: set[str] = set()

    def add(self, name: str, node: YamlNode, spellings: list[str]) -> None:
        earlier = self.by_name.get(name)
        if earlier and node.path.stem.endswith("_method") and not earlier.is_deprecated:
            name = f"deprecated_{name}"
        try:
            if name in self.by_name:
                first = self.by_name[name].node.place
                raise node.error(f"the operator {name!r} is defined twice; first at {first}")
            self.by_name[name] = parse_operator(name, node)
        except SpecError:
            self.broken |= {name, *spellings}
            raise
        for spelling in spellings:
            self._by_file[spelling].append(self.by_name[name])

    def in_file(self, node: YamlNode) -> OperatorSpec:
        """The one operator of a file, or else the operator that the file is named for."""
        file = node.text()
        candidates, name = self._by_file.get(file, []), file.removesuffix("_op.yaml")
        if not self.broken.isdisjoint((file, name)):
            raise _BrokenError
        if len(candidates) == 1:
            return candidates[0]
        if name != file and name in self.by_name:
            return self.by_name[name]
        if candidates:
            raise node.error(f"{file!r} must name one operator, not {[c.name for c in candidates]}")
        raise node.error(f"no operator is defined in {file!r:.80}. {suggestion(file, self._by_file)}")


def read_spec(folder: Path) -> list[Function]:
    """All the functions, sorted by name. A `SpecError` has the first fault of each bad file or entry."""
    if not folder.is_dir():
        raise UsageError(f"{folder} is not a folder. Name the one that holds the YAML files.")
    operators, faults = _Operators(), Faults()
    public: list[tuple[str, YamlNode]] = []
    unread = False
    # A deprecated method gives way to an operator of its name, so it is read later.
    for path in sorted(folder.rglob("*"), key=lambda path: (path.stem.endswith("_method"), path.parts)):
        parts = path.relative_to(folder).parts
        if path.suffix.lower() not in (".yaml", ".yml") or any(part.startswith(".") for part in parts):
            continue
        spellings, entries = ["/".join(parts[start:]) for start in range(len(parts))], None
        with faults.noted():
            entries = [entry for document in read(path) for entry in document.entries().items()]
        if entries is None:
            operators.broken.update(spellings)
            unread = True
        elif not path.stem.endswith(("_op", "_method")):
            public += entries
        else:
            for name, node in entries:
                with faults.noted():
                    operators.add(name, node, spellings)
    functions = _Functions(operators, faults, complete=not unread).of(public)
    _check_kernels(functions, faults)
    faults.raise_any()
    if not functions:
        raise UsageError(f"{folder} defines no function. Operators go in files whose names end in _op.yaml.")
    return functions


class _Functions:
    """Builds the functions. If some file was unreadable (not `complete`), unknown names are not reported."""

    def __init__(self, operators: _Operators, faults: Faults, *, complete: bool) -> None:
        self._operators, self._faults, self._complete = operators, faults, complete
        self._made: dict[str, Function] = {}
        self._aliases: dict[str, YamlNode] = {}
        #: Where each public name is defined, even if that has a fault.
        self._places: dict[str, YamlNode] = {}
        self._descriptions: list[tuple[str, YamlNode]] = []

    def of(self, public: list[tuple[str, YamlNode]]) -> list[Function]:
        self._each(self._define, public)
        named, used = {*self._places}, {o.operator.name for f in self._made.values() for o in f.overloads}
        for operator in self._operators.by_name.values():
            if operator.name not in used and operator.function and operator.function not in named:
                self._each(self._define_alone, [(operator.function, operator)])
        self._each(self._attach_alias, sorted(self._aliases.items()))
        self._each(self._describe, self._descriptions)
        return [self._made[name] for name in sorted(self._made)]

    def _each(self, step: Callable[[str, T], None], entries: Iterable[tuple[str, T]]) -> None:
        for name, entry in entries:
            with self._faults.noted(), contextlib.suppress(_BrokenError):
                step(name, entry)

    def _claim(self, name: str, node: YamlNode) -> None:
        if not is_special(name) and node.name(name) in _TAKEN_FUNCTIONS:
            raise node.error(f"a function cannot be called {name!r}, which has another use")
        if self._places.setdefault(name, node) is not node:
            raise node.error(f"the function {name!r} is defined twice; first at {self._places[name].place}")

    def _define(self, name: str, node: YamlNode) -> None:
        items = node.items()
        keys = items[0].entries() if len(items) == 1 else {}
        if "args" in keys:
            raise node.error(f"{name!r:.80} looks like an operator. Its file's name must end in _op.yaml.")
        self._descriptions += [(name, text) for item in items if (text := item.entries().get("description"))]
        if keys.keys() == {"description"}:
            return
        self._claim(name, node)
        if "alias" in keys:
            self._aliases[name] = items[0].fields(("alias", "description"))["alias"]
            return
        if is_special(name):  # torch's dispatcher and the package need an ordinary name for it.
            special, name = name, f"operator_{name.strip('_')}"
            self._claim(name, node)
            self._aliases[special] = node.beside(name)
        self._made[name] = Function(name, _overloads(name, node, self._operators))

    def _define_alone(self, name: str, operator: OperatorSpec) -> None:
        """Define a function for an operator that no API file uses.

        Its keyword-only arguments begin at the first required argument that follows a default.
        """
        self._claim(name, operator.node)
        arguments = operator.arguments
        pairs = enumerate(itertools.pairwise(a.default is REQUIRED for a in arguments), 1)
        count = next((at for at, pair in pairs if pair == (False, True)), len(arguments))
        native = operator.has_kernels and operator.can_be_native and "CPU" not in operator.without_kernel
        overload = Overload(
            function=name,
            label="default",
            operator=operator,
            positional=arguments[:count],
            keyword_only=arguments[count:],
            fallback=name,
            fake=None,
            spreads=False,
            native=("CPU",) if native else (),
            is_function=True,
            receiver=None,
            node=operator.node,
        )
        self._made[name] = Function(name, (_checked(overload),))

    def _attach_alias(self, name: str, node: YamlNode) -> None:
        function = self._function(name, node, "")
        if is_special(name) and not any(overload.receiver for overload in function.overloads):
            raise node.error(f"{name} can only be a method, and {function.name!r} has no tensor interface")
        self._made[function.name] = replace(function, aliases=(*function.aliases, name))

    def _describe(self, name: str, node: YamlNode) -> None:
        """Add a description to a function. That of an operator goes to its function, if it has one."""
        operator = None if name in self._places else self._operators.by_name.get(name)
        if operator and (name := operator.function or "") not in self._made:
            return
        function = self._function(name, node, " to describe")
        joined = f"{function.description}\n\n{node.text()}".strip()
        self._made[function.name] = replace(function, description=joined)

    def _function(self, name: str, node: YamlNode, purpose: str) -> Function:
        """The function of this name, or the one that its aliases lead to."""
        seen: set[str] = set()
        while name in self._aliases:
            if name in seen:
                raise node.error(f"the aliases {sorted(seen)} lead only to each other")
            seen.add(name)
            name = (node := self._aliases[name]).text()
        if name in self._made:
            return self._made[name]
        if name in self._places or name in self._operators.broken or not self._complete:
            raise _BrokenError
        raise node.error(f"there is no function {name!r:.80}{purpose}. {suggestion(name, self._places)}")


def _overloads(name: str, node: YamlNode, operators: _Operators) -> tuple[Overload, ...]:
    found: dict[str, Overload] = {}
    if not node.items():
        raise node.error(f"{name!r} needs at least one overload")
    for item in node.items():
        overload = _overload(name, item, operators, alone=len(node.items()) == 1)
        for earlier in found.values():
            if earlier.label == overload.label or _hides(earlier, overload):
                raise item.error(
                    f"this overload is never chosen: the one at {earlier.node.place} takes the same"
                )
        found[overload.label] = _checked(overload)
    return tuple(found.values())


def _hides(earlier: Overload, later: Overload) -> bool:
    if later.operator.is_deprecated and later.operator is not earlier.operator:
        return False  # MindSpore repeats signatures in those, for its graph mode.
    shared = (earlier.is_function and later.is_function) or bool(earlier.receiver and later.receiver)
    return shared and (earlier.positional, earlier.keyword_only) == (later.positional, later.keyword_only)


def _overload(name: str, node: YamlNode, operators: _Operators, *, alone: bool) -> Overload:
    fields = node.fields((*_OVERLOAD_KEYS, *DEVICES, "description"), required=("op_yaml", "py_method"))
    operator = operators.in_file(fields["op_yaml"])

    def arguments_in(key: str) -> list[str]:
        words = fields[key].words() if key in fields else []
        if unknown := [word for word in words if all(word != a.name for a in operator.arguments)]:
            raise fields[key].error(f"the operator {operator.name!r} has no argument {unknown[0]!r:.80}")
        return words

    strict, keywords = arguments_in("disable_scalar_tensor"), set(arguments_in("kwonlyargs"))
    arguments = tuple(
        replace(a, casts=tuple(c for c in a.casts if c is not value_types.TENSOR)) if a.name in strict else a
        for a in operator.arguments
    )
    positional, keyword_only = (
        arguments[: len(arguments) - len(keywords)],
        arguments[len(arguments) - len(keywords) :],
    )
    if {argument.name for argument in keyword_only} != keywords:
        raise fields["kwonlyargs"].error("keyword-only arguments must be the operator's last ones")
    if (spread := arguments_in("varargs")) and not (
        positional and spread == [positional[-1].name] and positional[-1].type.element
    ):
        raise fields["varargs"].error("varargs must name one sequence, the last positional argument")
    interface = fields["interface"].words() if "interface" in fields else ["function"]
    if not interface or not {"tensor", "function"}.issuperset(interface):
        raise fields["interface"].error("the interface is 'tensor', 'function' or 'tensor, function'")
    receivers = [a for a in positional if a.name in _RECEIVERS and a.type is value_types.TENSOR]
    if "tensor" in interface and len(receivers) != 1:
        raise fields["interface"].error(
            f"a method needs exactly one positional tensor named {', '.join(_RECEIVERS)}, and "
            f"{operator.name!r} has {len(receivers)}"
        )
    label = "default" if alone or operator.name == name else operator.name
    if label == operator.name and label in _TAKEN_OVERLOADS:
        raise operator.node.error(f"an overload's operator cannot be called {label!r}, which has another use")
    return Overload(
        function=name,
        label=label,
        operator=operator,
        positional=positional,
        keyword_only=keyword_only,
        fallback=_import_path(fields["py_method"]),
        fake=_import_path(fields["py_fake"]) if "py_fake" in fields else None,
        spreads=bool(spread),
        native=tuple(
            sorted({DEVICES[key] for key in DEVICES if key in fields and _is_native(fields[key], operator)})
        ),
        is_function="function" in interface,
        receiver=receivers[0] if "tensor" in interface else None,
        node=node,
    )


def _import_path(node: YamlNode) -> str:
    if not is_import_path(node.text()):
        raise node.error(f"{node.text()!r:.80} is neither a function's name nor a dotted path to one")
    return node.text()


def _is_native(node: YamlNode, operator: OperatorSpec) -> bool:
    """Whether a device gets a C++ kernel: always for "native", and for "pyboost" if the operator can."""
    if node.text() not in ("pyboost", "native", "py_method"):
        raise node.error(f"a device takes 'native' (or 'pyboost') or 'py_method', not {node.text()!r:.80}")
    return node.text() == "native" or (node.text() == "pyboost" and operator.can_be_native)


def _checked(overload: Overload) -> Overload:
    operator, node = overload.operator, overload.node
    for earlier, later in itertools.pairwise(overload.positional):
        if earlier.default is not REQUIRED and later.default is REQUIRED:
            raise node.error(f"{later.name!r} follows {earlier.name!r}, so it needs a default or kwonlyargs")
    if overload.native and operator.has_kernels is False:
        raise node.error(f"a native kernel is asked for, but {operator.node.place} does not enable dispatch")
    if overload.native and operator.is_view:
        raise node.error(f"{operator.name!r} is a view, which only a Python fallback can be under autograd")
    if overload.native and not operator.can_be_native:
        raise node.error(f"a kernel is chosen by its tensors' device, and {operator.name!r} takes no tensor")
    if overload.fake and not overload.native:
        raise node.error("py_fake stands in for a native kernel, and this overload has none")
    return overload


def _check_kernels(functions: list[Function], faults: Faults) -> None:
    owners: dict[str, OperatorSpec] = {}
    for overload in (overload for function in functions for overload in function.overloads):
        for device in overload.native:
            operator, kernel = overload.operator, overload.operator.kernel(device)
            if (owner := owners.setdefault(kernel, operator)) is not operator:
                with faults.noted():
                    raise operator.node.error(f"the kernel {kernel!r} also belongs to {owner.node.place}")
