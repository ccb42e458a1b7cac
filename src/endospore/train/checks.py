"""Raising a clear `UsageError` for a bad argument, or for an extra that is not installed."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Collection, Iterator
from numbers import Real
from typing import Any

from endospore.errors import UsageError
from endospore.recovery.config import require_count

__all__ = ["needs", "require_choice", "require_count", "require_number"]


def require_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    if value not in tuple(choices):
        *others, last = map(repr, choices)
        raise UsageError(f"{name} must be {', '.join(others)} or {last}, not {value!r}.")


def require_number(name: str, value: Any, *, above: float | None = None, least: float | None = None) -> None:
    """Refuse a setting that is neither None nor a finite number within the bound."""
    if value is None:
        return
    finite = isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
    if not finite or (above is not None and value <= above) or (least is not None and value < least):
        bound = f" above {above}" if above is not None else "" if least is None else f" of at least {least}"
        raise UsageError(f"{name} must be a number{bound}, not {value!r}.")


@contextlib.contextmanager
def needs(extra: str, purpose: str) -> Iterator[None]:
    """Turn a failed import in the block into a `UsageError` that names the extra to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise UsageError(f"{purpose} needs {error.name}: pip install 'endospore[{extra}]'") from error
