"""Importing and patching parts of a trainer's own Lightning: `lightning.pytorch` or `pytorch_lightning`."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

PACKAGES = {"lightning.pytorch": "lightning.fabric", "pytorch_lightning": "lightning_fabric"}
"""Each has a Fabric of its own."""


def package_of(trainer: object) -> str:
    homes = (base.__module__.removesuffix(".trainer.trainer") for base in type(trainer).__mro__)
    return next(home for home in homes if home in PACKAGES)


def part(trainer: object, name: str) -> Any:
    """Import from the trainer's package: a module like "loops.fit_loop", or a name as "callbacks:Timer"."""
    module, _, attribute = name.partition(":")
    found = importlib.import_module(f"{package_of(trainer)}.{module}".rstrip("."))
    return getattr(found, attribute) if attribute else found


def overrides(value: object, base: type, name: str) -> bool:
    return getattr(type(value), name) is not getattr(base, name)


@contextlib.contextmanager
def replaced(owner: object, name: str, value: Any) -> Iterator[None]:
    """Set an existing attribute on one object or module for the length of the block."""
    getattr(owner, name)
    own = {name: vars(owner)[name]} if name in vars(owner) else {}
    vars(owner)[name] = value
    try:
        yield
    finally:
        vars(owner).pop(name, None)
        vars(owner).update(own)


def wrapped(owner: object, name: str, wrapper: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """Send one object's calls of a method to `wrapper`, which gets the original as its first argument."""
    return replaced(owner, name, functools.partial(wrapper, getattr(owner, name)))
