"""A training runtime for PyTorch that does not lose work.

Each name is imported when it is first used, so importing the package loads no torch and starts nothing.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from endospore.api.checkpoint_series import Checkpoints, Resumed
    from endospore.api.converting import Conversion, convert
    from endospore.api.loading import load, load_into
    from endospore.api.reader import Checkpoint, StoredTensor, open
    from endospore.api.saving import save, save_async
    from endospore.api.verifying import verify
    from endospore.checkpoint.load_report import LoadReport
    from endospore.checkpoint.objects import ForeignObject
    from endospore.checkpoint.pending import PendingSave
    from endospore.checkpoint.retention import Saved
    from endospore.checkpoint.verify import Verification
    from endospore.errors import (
        BadStepError,
        CheckpointError,
        CheckpointNotFoundError,
        CorruptCheckpointError,
        EndosporeError,
        LockedError,
        MismatchError,
        RankTimeoutError,
        RecoveryError,
        StorageError,
        UnknownFormatError,
        UnsupportedValueError,
        UsageError,
        WrongKeyError,
    )
    from endospore.recovery.config import RecoveryConfig
    from endospore.recovery.job import Job
    from endospore.recovery.protocol.policy import Fault, Policy
    from endospore.recovery.step import Step

__all__ = [
    "BadStepError",
    "Checkpoint",
    "CheckpointError",
    "CheckpointNotFoundError",
    "Checkpoints",
    "Conversion",
    "CorruptCheckpointError",
    "EndosporeError",
    "Fault",
    "ForeignObject",
    "Job",
    "LoadReport",
    "LockedError",
    "MismatchError",
    "PendingSave",
    "Policy",
    "RankTimeoutError",
    "RecoveryConfig",
    "RecoveryError",
    "Resumed",
    "Saved",
    "Step",
    "StorageError",
    "StoredTensor",
    "UnknownFormatError",
    "UnsupportedValueError",
    "UsageError",
    "Verification",
    "WrongKeyError",
    "convert",
    "load",
    "load_into",
    "open",
    "save",
    "save_async",
    "verify",
]

_HOMES = {
    "Checkpoint": "api.reader",
    "Checkpoints": "api.checkpoint_series",
    "Conversion": "api.converting",
    "Fault": "recovery.protocol.policy",
    "Job": "recovery.job",
    "ForeignObject": "checkpoint.objects",
    "LoadReport": "checkpoint.load_report",
    "PendingSave": "checkpoint.pending",
    "Policy": "recovery.protocol.policy",
    "RecoveryConfig": "recovery.config",
    "Resumed": "api.checkpoint_series",
    "Saved": "checkpoint.retention",
    "Step": "recovery.step",
    "StoredTensor": "api.reader",
    "Verification": "checkpoint.verify",
    "convert": "api.converting",
    "load": "api.loading",
    "load_into": "api.loading",
    "open": "api.reader",
    "save": "api.saving",
    "save_async": "api.saving",
    "verify": "api.verifying",
    **{name: "errors" for name in __all__ if name.endswith("Error")},
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return list(__all__)
