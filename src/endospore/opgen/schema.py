"""An overload in the schema language of torch's dispatcher."""

from __future__ import annotations

import re
from typing import Any

from endospore.opgen import value_types
from endospore.opgen.functions import Overload
from endospore.opgen.operators import REQUIRED, Argument

_PLAIN_TEXT = re.compile(r"[A-Za-z0-9_ .+-]*")


def schema(overload: Overload) -> str:
    """Such as `softcap(Tensor input, float limit=30.0, *, str curve="tanh") -> Tensor`."""
    defaults, operator, parts = schema_defaults(overload), overload.operator, []
    for at, argument in enumerate(overload.arguments):
        kind = argument.type.schema
        if argument.mutated or (operator.is_view and at == 0):
            kind = kind.replace("Tensor", f"Tensor(a{at}{'!' * argument.mutated})")
        default = f"={_spelled(defaults[argument.name])}" if argument.name in defaults else ""
        parts.append(f"{kind}{'?' * argument.optional} {argument.name}{default}")
    if overload.keyword_only:
        parts.insert(len(overload.positional), "*")
    tensor = "Tensor(a0)" if operator.is_view else "Tensor"
    returned = [kind.schema.replace("Tensor", tensor).replace("SymInt", "int") for kind in operator.returned]
    return f"{overload.name}({', '.join(parts)}) -> {returned[0] if len(returned) == 1 else _tuple(returned)}"


def _tuple(parts: list[str]) -> str:
    return f"({', '.join(parts)})"


def schema_defaults(overload: Overload) -> dict[str, Any]:
    """The defaults that a schema can spell. The Python function supplies all of them in any case."""
    found: dict[str, Any] = {}
    for argument in overload.arguments:
        if _is_plain(argument):
            found[argument.name] = argument.default
        elif argument in overload.positional:
            found.clear()
    return found


def _is_plain(argument: Argument) -> bool:
    value = argument.default
    if value is None or value is REQUIRED:
        return value is None
    if (
        argument.handler
        or not argument.type.holds(value)
        or argument.type.element not in (None, value_types.INT)
    ):
        return False
    if type(value) is str:
        return bool(_PLAIN_TEXT.fullmatch(value))
    return type(value) in (bool, tuple) or (
        type(value) in (int, float) and (not value or 1e-30 < abs(value) < 1e15)
    )


def _spelled(value: Any) -> str:
    if type(value) is str:
        return f'"{value}"'
    return repr(list(value) if type(value) is tuple else value)
