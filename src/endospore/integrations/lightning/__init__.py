"""Lightning: a `Trainer` that survives faults, and checkpoint I/O for any trainer and for Fabric."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from endospore.integrations.lightning.attached_trainer import Trainer
    from endospore.integrations.lightning.plugin import CheckpointIO, load_from_checkpoint

__all__ = ["CheckpointIO", "Trainer", "load_from_checkpoint"]

_HOMES = {"CheckpointIO": "plugin", "Trainer": "attached_trainer", "load_from_checkpoint": "plugin"}


def __getattr__(name: str) -> Any:
    """Importing Lightning takes seconds, and the launcher needs a module of this package without it."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
