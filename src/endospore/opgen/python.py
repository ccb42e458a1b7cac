"""The Python side: a package of functions and methods, and its stubs.

Every name of the generated code's own begins with an underscore, which no name from a specification can.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from endospore.opgen import value_types
from endospore.opgen.functions import Function, Overload
from endospore.opgen.operators import REQUIRED, Argument
from endospore.opgen.schema import schema, schema_defaults
from endospore.opgen.value_types import Type, source_of

_PREAMBLE = '''\
"""The operators of `torch.ops.{namespace}`, as functions."""

from builtins import int as _int, isinstance as _isinstance, len as _len, str as _str, type as _type

import torch as _torch
from torch import Tensor as _Tensor, dtype as _dtype

from . import _runtime
from ._runtime import BOOL as _BOOL, FLOAT as _FLOAT, NUMBER as _NUMBER, NO_MATCH as _NO_MATCH

_library = _runtime.Library({namespace!r}, __name__, __file__, fallbacks={fallbacks!r}, built={built!r})
'''

_INSTALL = '''\
def install_methods():
    """Make the operators with a tensor interface methods of `torch.Tensor`. Refuses to shadow any."""
    _runtime.install_methods(_METHODS)
'''

_STUB_PREAMBLE = """\
import builtins as _builtins
from collections.abc import Sequence as _Sequence
from typing import Any as _Any, Protocol as _Protocol, overload as _overload

from torch import Tensor, dtype as _dtype
"""


@dataclass(frozen=True)
class _Form:
    """One way to call an overload: as a function, or as a method, whose receiver then comes first."""

    overload: Overload
    positional: tuple[Argument, ...]
    is_method: bool

    @property
    def keyword_only(self) -> tuple[Argument, ...]:
        return self.overload.keyword_only

    def parameters(self) -> str:
        def spelled(argument: Argument) -> str:
            return argument.name + ("" if argument.default is REQUIRED else f"={source_of(argument.default)}")

        star = ["*_more"] if self.overload.spreads else ["*"] * bool(self.keyword_only)
        return ", ".join([*map(spelled, self.positional), *star, *map(spelled, self.keyword_only)])

    def described(self) -> str:
        """For messages."""
        parts = [
            f"{a.name}: {_annotation(a)}" + ("" if a.default is REQUIRED else f" = {source_of(a.default)}")
            for a in (*self.positional, *self.keyword_only)
        ]
        if self.keyword_only:
            parts.insert(len(self.positional), "*")
        return f"({', '.join(parts)})".replace("_torch.", "torch.")


def _forms(function: Function, *, method: bool) -> list[_Form]:
    if not method:
        return [_Form(o, o.positional, False) for o in function.overloads if o.is_function]
    return [
        _Form(
            o,
            (replace(o.receiver, default=REQUIRED), *(a for a in o.positional if a is not o.receiver)),
            True,
        )
        for o in function.overloads
        if o.receiver
    ]


def module(functions: Sequence[Function], namespace: str, fallbacks: str | None, built: str | None) -> str:
    """`built` is the fingerprint of the native library, or None if there is none."""
    blocks = [_PREAMBLE.format(namespace=namespace, fallbacks=fallbacks, built=built)]
    exported, methods = ["install_methods"], dict[str, str]()
    for number, function in enumerate(functions):
        handles = {o.label: f"_op_{number}_{at}" for at, o in enumerate(function.overloads)}
        blocks.append("".join(_definition(o, handles[o.label], bool(built)) for o in function.overloads))
        as_function, as_method = _forms(function, method=False), _forms(function, method=True)
        names = [function.name, *function.aliases]
        if as_function:
            blocks += _callable(function.name, f"_function_{number}", function, as_function, handles)
            blocks += [f"{alias} = {function.name}\n" for alias in function.plain_aliases]
            exported += [function.name, *function.plain_aliases]
        if as_method:
            shared = [replace(form, is_method=False) for form in as_method] == as_function
            name = function.name if shared else f"_method_{function.name}"
            blocks += () if shared else _callable(name, f"_method_{number}", function, as_method, handles)
            methods |= dict.fromkeys(names, name)
    table = "".join(f"    {name!r}: {value},\n" for name, value in sorted(methods.items()))
    listed = "".join(f"    {name!r},\n" for name in sorted(exported))
    return "\n\n".join([*blocks, _INSTALL, f"_METHODS = {{\n{table}}}\n__all__ = [\n{listed}]\n"])


def _definition(overload: Overload, handle: str, compiled: bool) -> str:
    defaults = ", ".join(f"{name!r}: {source_of(value)}" for name, value in schema_defaults(overload).items())
    options = [f"positional={tuple(a.name for a in overload.positional)!r}", f"defaults={{{defaults}}}"]
    if overload.native and compiled:
        options += ["native=True", *[f"fake={overload.fake!r}"] * bool(overload.fake)]
    options += ["differentiable=False"] * (not overload.operator.differentiable)
    lines = "".join(f"    {part},\n" for part in (repr(schema(overload)), repr(overload.fallback), *options))
    return f"{handle} = _library.define(\n{lines})\n"


def _callable(
    name: str, prefix: str, function: Function, forms: list[_Form], handles: dict[str, str]
) -> list[str]:
    signatures = tuple(form.described() for form in forms)
    doc = "\n".join([*(function.name + text for text in signatures), "", function.description]).strip()
    if len(forms) == 1:
        (form,) = forms
        body = _body(form, handles[form.overload.label], reports=True)
        return [_def(name, form.parameters(), [ascii(doc), *body])]
    blocks, lines = [], [ascii(doc), "_count = _len(_args)"]
    for at, form in enumerate(forms):
        blocks.append(
            _def(
                f"{prefix}_{at}", form.parameters(), _body(form, handles[form.overload.label], reports=False)
            )
        )
        names = tuple(argument.name for argument in form.positional)
        keywords = tuple(argument.name for argument in form.keyword_only)
        required = tuple(a.name for a in (*form.positional, *form.keyword_only) if a.default is REQUIRED)
        fits = f"_runtime.binds(_count, _kwargs, {names!r}, {keywords!r}, {required!r})"
        if set(required) <= set(names):
            fits = f"({fits} if _kwargs else _count >= {len(required)})"
        lines += [
            f"if {fits}:" if form.overload.spreads else f"if _count <= {len(names)} and {fits}:",
            f"    _result = {prefix}_{at}(*_args, **_kwargs)",
            "    if _result is not _NO_MATCH:",
            "        return _result",
        ]
    lines.append(f"raise _runtime.no_overload({function.name!r}, {signatures!a}, _args, _kwargs)")
    return [*blocks, _def(name, "*_args, **_kwargs", lines)]


def _def(name: str, parameters: str, lines: Sequence[str]) -> str:
    return f"def {name}({parameters}):\n" + "".join(f"    {line}\n" for line in lines)


def _body(form: _Form, handle: str, *, reports: bool) -> list[str]:
    overload, lines = form.overload, list[str]()
    for argument in overload.arguments:
        name, kind = argument.name, argument.type
        if overload.spreads and argument is overload.positional[-1]:
            assert kind.element
            lines += [f"if _more or {kind.element.test.format(name)}:", f"    {name} = ({name}, *_more)"]
        wrong = (
            f"raise _runtime.wrong_type({overload.function!r}, {name!r}, {_annotation(argument)!r}, {name})"
        )
        steps = list(_steps(argument, overload.function, wrong if reports else "return _NO_MATCH"))
        lines += (
            [f"if {name} is not None:", *(f"    {step}" for step in steps)] if argument.optional else steps
        )
    passed = [*(a.name for a in overload.positional), *(f"{a.name}={a.name}" for a in overload.keyword_only)]
    call, results = f"{handle}({', '.join(passed)})", overload.operator.results
    if not any(result.inplace for result in results):
        return [*lines, f"return {call}"]
    fresh = [f"_result_{at}" for at, result in enumerate(results) if not result.inplace]
    returned = ", ".join(result.inplace or f"_result_{at}" for at, result in enumerate(results))
    return [*lines, f"{', '.join(fresh)} = {call}" if fresh else call, f"return {returned}"]


def _steps(argument: Argument, function: str, otherwise: str) -> Iterator[str]:
    """The source lines that convert and type-check one argument. `otherwise` runs on a wrong type."""
    name, kind = argument.name, argument.type
    if argument.handler in value_types.REPEATING:
        count, long = value_types.REPEATING[argument.handler]
        yield f"{name} = _runtime.repeated({name}, {count}, {long})"
    elif argument.handler:
        home, _, handler = argument.handler.rpartition(".")
        yield f"from {home} import {handler} as _handler"
        yield f"{name} = _handler({function!r}, {name!r}, {name})"
    yield f"if not ({kind.test.format(name)}):"
    for at, source in enumerate(argument.casts):
        yield f"    {'elif' if at else 'if'} {source.test.format(name)}:"
        yield f"        {name} = {str(value_types.conversion(source, kind)).format(name)}"
    yield from ["    else:", f"        {otherwise}"] if argument.casts else [f"    {otherwise}"]


def _annotation(argument: Argument) -> str:
    if argument.handler and argument.handler not in value_types.REPEATING:
        return "Any"
    kinds = [argument.type, *argument.casts, *[value_types.INT] * bool(argument.handler)]
    return " | ".join(dict.fromkeys([*(kind.annotation for kind in kinds), *["None"] * argument.optional]))


def stubs(functions: Sequence[Function]) -> str:
    """The text of `__init__.pyi`. Tensor methods go in a protocol, as stubs cannot extend `Tensor`."""
    taken = {name for function in functions for name in (function.name, *function.aliases)}
    ours = "|".join(["Sequence", "Any", "dtype", *taken & {"int", "float", "bool", "str", "tuple", "list"}])

    def qualified(annotation: str) -> str:
        return re.sub(
            rf"\b({ours})\b",
            lambda m: ("_builtins." if m[0] in taken - {"Sequence", "Any", "dtype"} else "_") + m[0],
            annotation,
        )

    def declarations(method: bool) -> Iterator[str]:
        for function in functions:
            found = [
                text for form in _forms(function, method=method) for text in _signatures(form, qualified)
            ]
            for signature in found:
                yield from ["@_overload"] * (len(found) > 1)
                yield f"def {function.name}{signature}: ..."
            aliases = function.aliases if method else function.plain_aliases
            yield from (f"{alias} = {function.name}" for alias in aliases if found)

    lines = [_STUB_PREAMBLE, *declarations(False), "def install_methods() -> None: ...", ""]
    methods = [f"    {line}" for line in declarations(True)] or ["    ..."]
    return "\n".join([*lines, "class TensorMethods(_Protocol):", *methods, ""])


def _signatures(form: _Form, qualified: Callable[[str], str]) -> Iterator[str]:
    def spelled(argument: Argument) -> str:
        return f"{argument.name}: {qualified(_annotation(argument))}" + " = ..." * (
            argument.default is not REQUIRED
        )

    def result(kind: Type) -> str:
        return f"list[{kind.element.annotation}]" if kind.element else kind.annotation

    results = [result(one.type) for one in form.overload.operator.results]
    returned = qualified(
        results[0] if len(results) == 1 else f"tuple[{', '.join(results)}]" if results else "None"
    )
    positional = ["_self"] * form.is_method + list(map(spelled, form.positional[form.is_method :]))
    keywords = list(map(spelled, form.keyword_only))
    yield f"({', '.join([*positional, *['*'] * bool(keywords), *keywords])}) -> {returned}"
    if form.overload.spreads and (element := form.positional[-1].type.element):
        spread = f"*{form.positional[-1].name}: {qualified(element.annotation)}"
        yield f"({', '.join([*positional[:-1], spread, *keywords])}) -> {returned}"
