"""Metrics made of true and false positives, counted as MindSpore counts them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch.nn import functional
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from endospore.errors import UsageError
from endospore.train.checks import require_choice, require_count
from endospore.train.metrics.input_formats import (
    IGNORED,
    NO_DATA,
    LazyMetric,
    as_float,
    classes_second,
    is_one_hot,
)

#: The names of each rate, and how it follows from the true and false positives and negatives.
_RATES: dict[str, Callable[..., torch.Tensor]] = {
    "sensitivity recall hit_rate true_positive_rate tpr": lambda tp, fp, tn, fn: tp / (tp + fn),
    "specificity selectivity true_negative_rate tnr": lambda tp, fp, tn, fn: tn / (tn + fp),
    "precision positive_predictive_value ppv": lambda tp, fp, tn, fn: tp / (tp + fp),
    "negative_predictive_value npv": lambda tp, fp, tn, fn: tn / (tn + fn),
    "miss_rate false_negative_rate fnr": lambda tp, fp, tn, fn: fn / (tp + fn),
    "fall_out false_positive_rate fpr": lambda tp, fp, tn, fn: fp / (tn + fp),
    "false_discovery_rate fdr": lambda tp, fp, tn, fn: fp / (tp + fp),
    "false_omission_rate for": lambda tp, fp, tn, fn: fn / (tn + fn),
    "prevalence_threshold pt": lambda tp, fp, tn, fn: 1 / (1 + (tp * (tn + fp) / (fp * (tp + fn))).sqrt()),
    "threat_score critical_success_index ts csi": lambda tp, fp, tn, fn: tp / (tp + fn + fp),
    "accuracy acc": lambda tp, fp, tn, fn: (tp + tn) / (tp + fp + tn + fn),
    "balanced_accuracy ba": lambda tp, fp, tn, fn: (tp / (tp + fn) + tn / (tn + fp)) / 2,
    "f1_score f1": lambda tp, fp, tn, fn: 2 * tp / (2 * tp + fp + fn),
    "matthews_correlation_coefficient mcc": lambda tp, fp, tn, fn: (
        (tp * tn - fp * fn) / ((tp + fp) * (tp + fn) * (tn + fp) * (tn + fn)).sqrt()
    ),
    "fowlkes_mallows_index fm": lambda tp, fp, tn, fn: tp / ((tp + fp) * (tp + fn)).sqrt(),
    "informedness bookmaker_informedness bm": lambda tp, fp, tn, fn: tp / (tp + fn) + tn / (tn + fp) - 1,
    "markedness deltap mk": lambda tp, fp, tn, fn: tp / (tp + fp) + tn / (tn + fn) - 1,
}
_BY_NAME = {name: rate for names, rate in _RATES.items() for name in names.split()}
_REDUCTIONS = ("none", "mean", "sum", "mean_batch", "sum_batch", "mean_channel", "sum_channel")


def _counts(chosen: torch.Tensor, target: torch.Tensor, dim: int) -> torch.Tensor:
    """Count tp, fp, tn and fn along `dim`, stacked in a new last dimension. Ignored targets are left out."""
    present, absent = target == 1, target == 0
    kinds = (chosen & present, chosen & absent, ~chosen & absent, ~chosen & present)
    return torch.stack([kind.sum(dim) for kind in kinds], -1)


def _chosen(scores: torch.Tensor) -> torch.Tensor:
    """Threshold scores to booleans: at 0.5 if all lie from 0 to 1, and otherwise, as logits, at 0."""
    return scores > (0.5 if bool(((scores >= 0) & (scores <= 1)).all()) else 0)


def _as_masks(prediction: Any, target: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Both as (samples, classes, places): the prediction as truth values, the target as 0, 1 or ignored."""
    prediction, target = torch.as_tensor(prediction), torch.as_tensor(target)
    decided = bool(((prediction == 0) | (prediction == 1)).all())
    if prediction.shape != target.shape or (not decided and is_one_hot(target)):
        prediction, target = classes_second(prediction, target)
    if prediction.ndim > target.ndim:
        classes, ignored = prediction.shape[1], (target == IGNORED).unsqueeze(1)
        prediction, target = (
            functional.one_hot(labels, classes).movedim(-1, 1)
            for labels in (prediction.argmax(1), target.masked_fill(ignored[:, 0], 0))
        )
        target = target.masked_fill(ignored, IGNORED)
    if not bool(((target == 0) | (target == 1) | (target == IGNORED)).all()):
        raise UsageError("a target of the prediction's own shape must hold only 0 and 1.")
    shape = len(target), target.shape[1] if target.ndim > 1 else 1, -1
    return _chosen(prediction).reshape(shape), target.reshape(shape)


class SampleRate(Metric):
    """The precision or the recall of each sample's several labels, or their mean. It is 0 where undefined."""

    full_state_update = False
    rates: list[torch.Tensor]

    def __init__(self, name: Literal["precision", "recall"], average: bool) -> None:
        super().__init__()
        self._name, self._average = name, average
        self.add_state("rates", [], "cat")

    def update(self, prediction: Any, target: Any) -> None:
        prediction, target = torch.as_tensor(prediction), torch.as_tensor(target)
        if prediction.shape != target.shape or target.ndim < 2:
            shapes = f"{tuple(prediction.shape)} and {tuple(target.shape)}"
            raise UsageError(f"with several labels, both inputs are (samples, labels), not {shapes}.")
        counts = _counts(_chosen(prediction), target, 1).reshape(-1, 4)
        self.rates.append(_BY_NAME[self._name](*counts[counts.any(1)].float().unbind(-1)).nan_to_num(0))

    def compute(self) -> torch.Tensor:
        if not len(self.rates):
            raise UsageError(NO_DATA)
        rates = dim_zero_cat(self.rates)
        return rates.mean() if self._average else rates


class _PooledRate(Metric):
    """A rate computed from the confusion counts of all samples, summed over the classes if `average`."""

    full_state_update = False
    counts: torch.Tensor

    def __init__(self, name: str, classes: int, average: bool) -> None:
        super().__init__()
        self._name, self._average = name, average
        self.add_state("counts", torch.zeros(classes, 4, dtype=torch.long), "sum")

    def update(self, chosen: torch.Tensor, target: torch.Tensor) -> None:
        self.counts = self.counts + _counts(chosen, target, 2).sum(0)

    def compute(self) -> torch.Tensor:
        counts = self.counts.sum(0) if self._average else self.counts
        return _BY_NAME[self._name](*counts.cpu().double().unbind(-1))


class _RateOfEachSample(Metric):
    """A rate for each sample and class, reduced within each batch over those for which it is defined."""

    full_state_update = False
    total: torch.Tensor
    weight: torch.Tensor

    def __init__(self, name: str, reduction: str) -> None:
        super().__init__()
        self._name, self._sums = name, reduction == "sum"
        self.add_state("total", torch.zeros(()), "sum")
        self.add_state("weight", torch.zeros((), dtype=torch.long), "sum")

    def update(self, chosen: torch.Tensor, target: torch.Tensor) -> None:
        rates = _BY_NAME[self._name](*_counts(chosen, target, 2).float().unbind(-1))
        rates = rates if self._sums else rates.nanmean(1)
        defined = (~rates.isnan()).sum()
        self.total = self.total + rates.nansum() * (defined if self._sums else 1)
        self.weight = self.weight + defined

    def compute(self) -> torch.Tensor:
        return self.total / self.weight


def confusion_rate(
    skip_channel: bool = True,
    metric_name: str = "sensitivity",
    calculation_method: bool = False,
    decrease: str = "mean",
    *,
    average: bool = True,
) -> Metric:
    """MindSpore's `ConfusionMatrixMetric`, in which `skip_channel=False` is what leaves out class 0."""
    require_choice("skip_channel", skip_channel, (True, False))
    require_choice("metric_name", name := str(metric_name).lower().replace(" ", "_"), _BY_NAME)
    require_choice("decrease", decrease, ("mean", "sum") if calculation_method else _REDUCTIONS)
    if calculation_method and not average:
        raise UsageError("calculation_method gives one number, so it does not go with average=False.")

    def prepare(prediction: Any, target: Any) -> tuple[torch.Tensor, ...]:
        masks = _as_masks(prediction, target)
        return tuple(mask if skip_channel or mask.shape[1] == 1 else mask[:, 1:] for mask in masks)

    if calculation_method:
        return LazyMetric(lambda *_: _RateOfEachSample(name, decrease), prepare)
    return LazyMetric(lambda chosen, _: _PooledRate(name, chosen.shape[1], average), prepare)


class ROC(Metric):
    """False and true positive rates, and thresholds in the scores' own units; or lists of them, by class."""

    full_state_update = False
    scores: list[torch.Tensor]
    labels: list[torch.Tensor]

    def __init__(self, class_num: int | None = None, pos_label: int | None = None) -> None:
        super().__init__()
        require_count("class_num", class_num, least=1)
        self._classes, self._positive = class_num, pos_label
        self.add_state("scores", [], "cat")
        self.add_state("labels", [], "cat")

    def update(self, prediction: Any, target: Any) -> None:
        scores, labels = as_float(prediction), torch.as_tensor(target)
        if scores.shape != labels.shape or (self._classes or 1) > 1:
            scores, labels = classes_second(scores, labels)
        classes = scores.shape[1] if scores.ndim > labels.ndim else 1
        if self._classes not in (None, classes):
            raise UsageError(f"class_num is {self._classes}, and each sample has {classes} scores.")
        if classes > 1 and self._positive is not None:
            raise UsageError("pos_label is for one score a sample. With several, each class gets a curve.")
        scores = (scores.movedim(1, -1) if classes > 1 else scores).reshape(-1, classes)
        kept = labels.flatten() != IGNORED
        self.scores.append(scores[kept])
        self.labels.append(labels.flatten()[kept].long())

    def compute(self) -> tuple[Any, ...]:
        if not len(self.scores):
            raise UsageError(NO_DATA)
        scores, labels = dim_zero_cat(self.scores), dim_zero_cat(self.labels)
        if scores.shape[1] == 1:
            return _curve(scores[:, 0], labels == (1 if self._positive is None else self._positive))
        curves = [_curve(column, labels == label) for label, column in enumerate(scores.T)]
        return tuple(map(list, zip(*curves, strict=True)))


def _curve(scores: torch.Tensor, positive: torch.Tensor) -> tuple[torch.Tensor, ...]:
    scores, order = scores.sort(descending=True)
    thresholds, ties = scores.unique_consecutive(return_counts=True)
    passed = ties.cumsum(0)
    true = positive[order].cumsum(0)[passed - 1]
    rates = (functional.pad(count, (1, 0)) / count[-1].clamp(min=1) for count in (passed - true, true))
    return *rates, torch.cat([thresholds[:1] + 1, thresholds])
