"""Whether this is a dry run, for scripts that need to know."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator
from typing import Any, NamedTuple

from endospore.errors import UsageError


class DryRunContext(NamedTuple):
    """The active dry run: a temporary `folder` for a job to use, and a stack that is closed at the end."""

    folder: str
    cleanup: contextlib.ExitStack


_active: DryRunContext | None = None


def is_dry_run() -> bool:
    return _active is not None


def current_dry_run() -> DryRunContext | None:
    return _active


def mock(value: Any, real: Any, /, *args: Any) -> Any:
    """In a dry run, `value`, with nothing evaluated. Otherwise `real(*args)`, or `real` if it is no function.

    if mock(False, lambda: loss.item() < goal):
        break
    """
    if args and not callable(real):
        raise UsageError(f"`mock` can pass arguments to a function, but not to a {type(real).__name__}.")
    return value if _active else real(*args) if callable(real) else real


@contextlib.contextmanager
def switched_on() -> Iterator[None]:
    global _active
    try:
        with tempfile.TemporaryDirectory(prefix="endospore-") as folder, contextlib.ExitStack() as cleanup:
            _active = DryRunContext(folder, cleanup)
            yield
    finally:
        _active = None
