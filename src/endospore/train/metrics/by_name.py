"""The table from MindSpore's names to metrics."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch
import torchmetrics as tm

from endospore.errors import UsageError
from endospore.train.checks import require_choice, require_count, require_number
from endospore.train.metrics import input_formats, measures, rates
from endospore.train.metrics.input_formats import LazyMetric, classification


class UnknownMetricError(UsageError, KeyError):
    """No metric has this name."""

    __str__ = Exception.__str__  # A KeyError would quote its message.


def _accuracy(eval_type: Any = "classification") -> tm.Metric:
    """Accuracy. With several labels, a sample counts as right only if all of its labels are."""
    return classification(tm.ExactMatch if eval_type == "multilabel" else tm.Accuracy, eval_type)


def _top(k: int) -> tm.Metric:
    require_count("k", k, least=1)
    return classification(tm.Accuracy, top_k=k)


def _by_class(metric: Any, eval_type: Any = "classification", average: bool = False) -> tm.Metric:
    """A class that never occurs counts in the mean as 0, where torchmetrics would leave it out."""
    return classification(metric, eval_type, lambda each: each.mean() if average else each, average="none")


def _rate(
    name: Literal["precision", "recall"], eval_type: Any = "classification", average: bool = False
) -> tm.Metric:
    if eval_type == "multilabel":
        return rates.SampleRate(name, average)
    return _by_class(tm.Precision if name == "precision" else tm.Recall, eval_type, average)


def _fbeta(beta: float, eval_type: Any = "classification", average: bool = False) -> tm.Metric:
    require_number("beta", beta, above=0)
    return _by_class(partial(tm.FBetaScore, beta=float(beta)), eval_type, average)


def _confusion_matrix(
    num_classes: int | None = None, normalize: str = "no_norm", threshold: float = 0.5
) -> tm.Metric:
    ways = {"no_norm": "none", "target": "true", "prediction": "pred", "all": "all"}
    require_choice("normalize", normalize, ways)
    known: dict[str, Any] = {} if num_classes is None else {"num_classes": num_classes}

    def decided(prediction: Any, target: Any) -> tuple[torch.Tensor, torch.Tensor]:
        prediction, target = torch.as_tensor(prediction), torch.as_tensor(target)
        if prediction.shape != target.shape or input_formats.is_one_hot(target):
            prediction, target = input_formats.classes_second(prediction, target)
        if prediction.is_floating_point() and prediction.ndim == target.ndim:
            prediction = (prediction >= threshold).long()
        return prediction, target.long()

    return classification(tm.ConfusionMatrix, prepare=decided, normalize=ways[normalize], **known)


def _bleu(n_gram: int = 4, smooth: bool = False) -> tm.Metric:
    return LazyMetric(lambda *_: measures.Bleu(n_gram, smooth), input_formats.sentences)


def _hausdorff(
    distance_metric: str = "euclidean",
    percentile: float | None = None,
    directed: bool = False,
    crop: bool = True,
    *,
    label: int = 1,
) -> tm.Metric:
    if percentile is not None and not 0 <= percentile <= 100:
        raise UsageError(f"percentile must be from 0 to 100, not {percentile!r}.")
    share = (percentile or 100) / 100

    def farthest(there: torch.Tensor, back: torch.Tensor) -> torch.Tensor:
        return there.quantile(share) if directed else there.quantile(share).maximum(back.quantile(share))

    return measures.SurfaceDistance(farthest, distance_metric, label, crop=crop)


def _mean_distance(symmetric: bool = False, distance_metric: str = "euclidean", label: int = 1) -> tm.Metric:
    def mean(there: torch.Tensor, back: torch.Tensor) -> torch.Tensor:
        return (there.mean() + back.mean()) / 2 if symmetric else there.mean()

    return measures.SurfaceDistance(mean, distance_metric, label)


def _square_distance(
    symmetric: bool = False, distance_metric: str = "euclidean", label: int = 1, *, root: bool | None = None
) -> tm.Metric:
    """MindSpore takes the root only of the symmetric mean, and so does this unless `root` says."""

    def mean(there: torch.Tensor, back: torch.Tensor) -> torch.Tensor:
        square = (there.square().mean() + back.square().mean()) / 2 if symmetric else there.square().mean()
        return square.sqrt() if (symmetric if root is None else root) else square

    return measures.SurfaceDistance(mean, distance_metric, label)


_REGISTRY: dict[str, Callable[..., tm.Metric]] = {
    "accuracy": _accuracy,
    "acc": _accuracy,
    "topk": _top,
    "top_1_accuracy": partial(_top, 1),
    "top_5_accuracy": partial(_top, 5),
    "precision": partial(_rate, "precision"),
    "recall": partial(_rate, "recall"),
    "F1": partial(_by_class, tm.F1Score),
    "fbeta": _fbeta,
    "confusion_matrix": _confusion_matrix,
    "confusion_matrix_metric": rates.confusion_rate,
    "roc": rates.ROC,
    "auc": lambda: classification(tm.AUROC),
    "mae": partial(measures.SummedError, 1),
    "mse": partial(measures.SummedError, 2),
    "loss": lambda: tm.MeanMetric(nan_strategy=float("nan")),
    "perplexity": measures.Perplexity,
    "bleu_score": _bleu,
    "cosine_similarity": measures.CosineSimilarity,
    "dice": measures.Dice,
    "hausdorff_distance": _hausdorff,
    "mean_surface_distance": _mean_distance,
    "root_mean_square_distance": _square_distance,
    "occlusion_sensitivity": measures.OcclusionSensitivity,
}


def names() -> list[str]:
    return sorted(_REGISTRY)


def get_metric_fn(name: str, *args: Any, **options: Any) -> tm.Metric:
    """Make a metric by name, such as `get_metric_fn("recall", average=True)`. Case does not matter."""
    make = {known.lower(): make for known, make in _REGISTRY.items()}.get(str(name).lower())
    if make is None:
        raise UnknownMetricError(f"there is no metric {name!r}. The names are {', '.join(names())}.")
    try:
        inspect.signature(make).bind(*args, **options)
    except TypeError as error:
        raise UsageError(f"get_metric_fn({name!r}, ...): {error}.") from None
    return make(*args, **options)
