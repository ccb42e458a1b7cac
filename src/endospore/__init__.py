"""A training runtime for PyTorch that does not lose work.

Each name is imported when it is first used, so importing the package loads no torch and starts nothing.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from endospore.exports import lazy_exports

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

__getattr__, __dir__ = lazy_exports(
    __name__,
    {
        "api.reader": ["Checkpoint", "StoredTensor", "open"],
        "api.checkpoint_series": ["Checkpoints", "Resumed"],
        "api.converting": ["Conversion", "convert"],
        "recovery.protocol.policy": ["Fault", "Policy"],
        "recovery.job": ["Job"],
        "checkpoint.objects": ["ForeignObject"],
        "checkpoint.load_report": ["LoadReport"],
        "checkpoint.pending": ["PendingSave"],
        "recovery.config": ["RecoveryConfig"],
        "checkpoint.retention": ["Saved"],
        "recovery.step": ["Step"],
        "checkpoint.verify": ["Verification"],
        "api.loading": ["load", "load_into"],
        "api.saving": ["save", "save_async"],
        "api.verifying": ["verify"],
        "errors": [name for name in __all__ if name.endswith("Error")],
    },
)
