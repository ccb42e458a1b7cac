"""MindSpore's metric names, as torchmetrics objects. torchmetrics reduces them across ranks."""

from endospore.train.checks import needs

with needs("torchmetrics", "a metric"):
    from endospore.train.metrics.by_name import get_metric_fn, names
    from endospore.train.metrics.measures import auc

__all__ = ["auc", "get_metric_fn", "names"]
