"""The trainer, and its parts, each of which also works in a plain loop.

Each name is imported when it is first used, so an extra is needed only by what uses it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from endospore.exports import lazy_exports

if TYPE_CHECKING:
    from endospore.train.amp import (
        auto_mixed_precision,
        custom_mixed_precision,
        get_black_list,
        get_white_list,
    )
    from endospore.train.callbacks.collector import SummaryCollector
    from endospore.train.callbacks.flops_utilization import FlopsUtilizationCollector
    from endospore.train.callbacks.interruption import BackupAndRestore, OnRequestExit
    from endospore.train.callbacks.lr_and_stopping import (
        EarlyStopping,
        LearningRateScheduler,
        ReduceLROnPlateau,
    )
    from endospore.train.callbacks.model_checkpoint import CheckpointConfig, ModelCheckpoint
    from endospore.train.callbacks.monitors import History, LossMonitor, TimeMonitor
    from endospore.train.context import Callback, LambdaCallback, RunContext
    from endospore.train.scaling import (
        DynamicLossScaleManager,
        FixedLossScaleManager,
        LossScaleError,
        LossScaleManager,
    )
    from endospore.train.sink import DataSink, data_sink
    from endospore.train.summary.from_mindspore import convert_summary
    from endospore.train.summary.landscape import SummaryLandscape
    from endospore.train.summary.record import SummaryRecord
    from endospore.train.summary.summary_layers import (
        HistogramSummary,
        ImageSummary,
        ScalarSummary,
        TensorSummary,
    )
    from endospore.train.thor import Thor
    from endospore.train.trainer import Trainer
    from endospore.train.update import build_train_network

__all__ = [
    "BackupAndRestore",
    "Callback",
    "CheckpointConfig",
    "DataSink",
    "DynamicLossScaleManager",
    "EarlyStopping",
    "FixedLossScaleManager",
    "FlopsUtilizationCollector",
    "HistogramSummary",
    "History",
    "ImageSummary",
    "LambdaCallback",
    "LearningRateScheduler",
    "LossMonitor",
    "LossScaleError",
    "LossScaleManager",
    "ModelCheckpoint",
    "OnRequestExit",
    "ReduceLROnPlateau",
    "RunContext",
    "ScalarSummary",
    "SummaryCollector",
    "SummaryLandscape",
    "SummaryRecord",
    "TensorSummary",
    "Thor",
    "TimeMonitor",
    "Trainer",
    "auto_mixed_precision",
    "build_train_network",
    "convert_summary",
    "custom_mixed_precision",
    "data_sink",
    "get_black_list",
    "get_white_list",
]

__getattr__, __dir__ = lazy_exports(
    __name__,
    {
        "amp": ["auto_mixed_precision", "custom_mixed_precision", "get_black_list", "get_white_list"],
        "callbacks.collector": ["SummaryCollector"],
        "callbacks.flops_utilization": ["FlopsUtilizationCollector"],
        "callbacks.interruption": ["BackupAndRestore", "OnRequestExit"],
        "callbacks.lr_and_stopping": ["EarlyStopping", "LearningRateScheduler", "ReduceLROnPlateau"],
        "callbacks.model_checkpoint": ["CheckpointConfig", "ModelCheckpoint"],
        "callbacks.monitors": ["History", "LossMonitor", "TimeMonitor"],
        "context": ["Callback", "LambdaCallback", "RunContext"],
        "scaling": ["DynamicLossScaleManager", "FixedLossScaleManager", "LossScaleError", "LossScaleManager"],
        "sink": ["DataSink", "data_sink"],
        "summary.from_mindspore": ["convert_summary"],
        "summary.landscape": ["SummaryLandscape"],
        "summary.record": ["SummaryRecord"],
        "summary.summary_layers": ["HistogramSummary", "ImageSummary", "ScalarSummary", "TensorSummary"],
        "thor": ["Thor"],
        "trainer": ["Trainer"],
        "update": ["build_train_network"],
    },
)
