"""`MetricSet`: the metrics given to a `Trainer`, updated and computed together."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Set
from typing import Any

import torch
from torchmetrics import MeanMetric, Metric, MetricCollection

from endospore.errors import UsageError
from endospore.pytorch.data.batches import map_tensors
from endospore.train.metrics.by_name import get_metric_fn
from endospore.train.metrics.input_formats import LazyMetric
from endospore.train.objective import BatchResult


class MetricSet:
    """Named torchmetrics objects. A `MeanMetric` is updated with the loss, and others with the outputs."""

    def __init__(self, metrics: Any) -> None:
        if isinstance(metrics, str | Metric):
            metrics = [metrics]
        if not isinstance(metrics, Iterable):
            raise UsageError(
                f"metrics are names, torchmetrics objects or a dict of them, not {metrics!r:.80}."
            )
        if isinstance(metrics, Mapping | MetricCollection):
            pairs = list(metrics.items())
        else:
            pairs = [(item if isinstance(item, str) else type(item).__name__, item) for item in metrics]
        if isinstance(metrics, Set):  # Its order differs between ranks, whose collectives must not.
            pairs.sort(key=lambda pair: pair[0])
        self._metrics: dict[str, Metric] = {}
        for name, metric in pairs:
            metric = get_metric_fn(metric) if isinstance(metric, str) else metric
            if not isinstance(metric, Metric):
                raise UsageError(
                    f"the metric {name!r} must be a name or a torchmetrics object, not {metric!r:.80}."
                )
            if name in self._metrics or (
                name in ("loss", "eval_loss") and not isinstance(metric, MeanMetric)
            ):
                raise UsageError(f"the name {name!r} is taken. Pass a dict, with a name for each metric.")
            if name not in ("loss", "eval_loss"):  # The trainer measures that itself.
                self._metrics[name] = metric

    def begin(self, device: torch.device) -> None:
        for metric in self._metrics.values():
            metric.to(device).reset()

    def add(self, outcome: BatchResult, samples: int) -> None:
        """Update each metric with one batch. A padding batch has `samples=0`, and only builds metrics."""
        prediction = map_tensors(
            lambda t: t.float() if t.dtype.itemsize == 2 and t.is_floating_point() else t, outcome.prediction
        )
        for name, metric in self._metrics.items():
            if isinstance(metric, MeanMetric):
                metric.update(outcome.loss.float(), samples)
            elif prediction is None:
                raise UsageError(
                    f"{name!r} needs a prediction, and the model gave only its loss. Return "
                    "(loss, prediction), or a dict with 'loss' and 'logits'."
                )
            elif samples:
                metric.update(prediction, outcome.target)
            elif isinstance(metric, LazyMetric):
                metric.ready_for(prediction, outcome.target)

    def results(self) -> dict[str, Any]:
        """Each metric's value as numbers and lists, reduced across ranks. Every rank calls this."""
        found: dict[str, Any] = {}
        for name, metric in self._metrics.items():
            value = map_tensors(torch.Tensor.tolist, metric.compute())
            found.update(value if isinstance(value, Mapping) else {name: value})
        return found
