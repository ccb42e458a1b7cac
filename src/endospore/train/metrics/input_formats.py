"""Adapting torchmetrics' metrics to MindSpore's input formats, and inferring the number of classes."""

from __future__ import annotations

import urllib.parse
from collections.abc import Callable
from typing import Any, Literal

import torch
from torchmetrics import Metric
from torchmetrics.wrappers.abstract import WrapperMetric

from endospore.errors import UsageError
from endospore.train.checks import require_choice

IGNORED = -100  # The label that torch's losses pass over.
NO_DATA = "this metric has had no data. Call `update` first."


class LazyMetric(WrapperMetric):
    """A metric that is built at its first update, when the number of classes is known.

    `prepare` converts each update's inputs, `build` makes the metric from the first converted inputs, and
    `finish` converts its result.
    """

    def __init__(
        self,
        build: Callable[..., Metric],
        prepare: Callable[..., tuple[Any, ...]],
        finish: Callable[[Any], Any] = lambda value: value,
    ) -> None:
        super().__init__()
        self._build, self._prepare, self._finish = build, prepare, finish
        self.inner: Metric | None = None

    def ready_for(self, *inputs: Any) -> tuple[Metric, tuple[Any, ...]]:
        prepared = self._prepare(*inputs)
        if self.inner is None:
            self.inner = self._build(*prepared).to(getattr(prepared[0], "device", self.device))
        return self.inner, prepared

    def update(self, *inputs: Any) -> None:
        inner, prepared = self.ready_for(*inputs)
        inner.update(*prepared)

    def forward(self, *inputs: Any) -> Any:
        inner, prepared = self.ready_for(*inputs)
        return self._finish(inner(*prepared))

    def compute(self) -> Any:
        if self.inner is None:
            raise UsageError(NO_DATA)
        return self._finish(self.inner.compute())

    def reset(self) -> None:
        self.inner = None


def classification(
    metric: Callable[..., Metric],
    eval_type: Literal["classification", "multilabel"] = "classification",
    finish: Callable[[Any], Any] = lambda value: value,
    prepare: Callable[..., tuple[Any, ...]] | None = None,
    **options: Any,
) -> LazyMetric:
    """Wrap a torchmetrics class that takes `task=`, choosing the task and classes from the first batch."""
    require_choice("eval_type", eval_type, ("classification", "multilabel"))
    options = {"ignore_index": IGNORED, **options}

    def build(prediction: torch.Tensor, target: torch.Tensor) -> Metric:
        if eval_type == "multilabel":
            return metric(task="multilabel", **{"num_labels": prediction.shape[1], **options})
        if prediction.ndim > target.ndim:
            return metric(task="multiclass", **{"num_classes": prediction.shape[1], **options})
        return metric(task="multiclass" if options.get("num_classes", 2) > 2 else "binary", **options)

    return LazyMetric(
        build, prepare or (_multilabel if eval_type == "multilabel" else classes_second), finish
    )


def _multilabel(prediction: Any, target: Any) -> tuple[torch.Tensor, torch.Tensor]:
    return as_float(prediction), torch.as_tensor(target).long()


def classes_second(prediction: Any, target: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Convert to scores of shape (N, classes, ...) and integer labels. One score a sample means binary."""
    prediction, target = torch.as_tensor(prediction), torch.as_tensor(target)
    prediction = as_float(prediction) if prediction.is_floating_point() else prediction
    if prediction.ndim == 1 or prediction.shape[1:] == (1,):
        return prediction.flatten(), target.flatten().long()
    if target.shape == prediction.shape:
        one_hot = prediction.is_floating_point() and is_one_hot(target)
        if prediction.is_floating_point() and prediction.ndim == 2 and not one_hot:
            raise UsageError('a target of the scores\' shape must be one-hot, unless eval_type="multilabel".')
        return prediction, target.argmax(1) if one_hot else target.long()
    if target.ndim == prediction.ndim and target.shape[1] == 1:
        target = target.squeeze(1)
    if target.shape != (len(prediction), *prediction.shape[2:]) and target.shape == prediction.shape[:-1]:
        prediction = prediction.movedim(-1, 1)  # A sequence model has its classes last.
    return prediction, target.long()


def is_one_hot(target: torch.Tensor) -> bool:
    """Whether each sample's target sums to 1 over dimension 1, as one-hot, smoothed and mixed labels do."""
    if target.ndim < 2 or target.shape[1] < 2:
        return False
    return bool(((as_float(target).sum(1) - 1).abs() < 0.02).all())


def as_float(values: Any) -> torch.Tensor:
    tensor = torch.as_tensor(values)
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def alike(prediction: Any, target: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Give a regression's prediction and target one shape, as floats.

    They may differ by dimensions of length 1, or one may have each sample flattened. Any other difference
    raises.
    """
    prediction, target = as_float(prediction), as_float(target)
    flattened = prediction.shape[:1] == target.shape[:1] and min(prediction.ndim, target.ndim) == 2
    if prediction.squeeze().shape != target.squeeze().shape and not (
        flattened and prediction.numel() == target.numel()
    ):
        shapes = f"{tuple(prediction.shape)} and {tuple(target.shape)}"
        raise UsageError(f"the prediction and the target must have one shape, not {shapes}.")
    return prediction.contiguous(), target.reshape(prediction.shape).contiguous()


def sentences(candidates: Any, references: Any) -> tuple[list[str], list[list[str]]]:
    """A sentence is a string or a list of tokens. Each candidate has a list of references."""

    def text(sentence: Any) -> str:
        words = sentence.tolist() if isinstance(sentence, torch.Tensor) else sentence
        words = words.split() if isinstance(words, str) else words
        return " ".join(f"_{urllib.parse.quote(str(word))}" for word in words)  # A token may be a space.

    return [*map(text, candidates)], [[*map(text, several)] for several in references]
