"""Lightning: a `Trainer` that survives faults, and checkpoint I/O for any trainer and for Fabric.

Each name is imported when it is first used, since the launcher needs `export` without Lightning.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from endospore.exports import lazy_exports

if TYPE_CHECKING:
    from endospore.integrations.lightning.attached_trainer import Trainer
    from endospore.integrations.lightning.plugin import CheckpointIO, load_from_checkpoint

__all__ = ["CheckpointIO", "Trainer", "load_from_checkpoint"]

__getattr__, __dir__ = lazy_exports(
    __name__, {"attached_trainer": ["Trainer"], "plugin": ["CheckpointIO", "load_from_checkpoint"]}
)
