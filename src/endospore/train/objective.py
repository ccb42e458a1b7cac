"""Calling a model on a tuple or dict batch, and finding the loss, prediction and target in the result."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from endospore.errors import UsageError

_TARGET_KEYS = ("labels", "label", "targets", "target", "y")
_PREDICTION_KEYS = ("logits", "prediction", "predictions")
#: How many times nearer to the loss one cross entropy must be than the other, to be taken for it.
_CLEARLY = 100


class BatchResult(NamedTuple):
    """One batch's loss, prediction and target. The last two may be None if there is no `loss_fn`."""

    loss: torch.Tensor
    prediction: Any
    target: Any


@dataclass(frozen=True, kw_only=True)
class Objective:
    """With `loss_fn`, a batch's last item, or its `target` key, is the target, and the rest are the inputs.

    Without, the model takes the whole batch and returns its loss: alone, under "loss", or in a tuple whose
    loss, prediction and target are at `indexes`.
    """

    loss_fn: Callable[[Any, Any], torch.Tensor] | None = None
    target: str | None = None
    indexes: tuple[int, int, int] | None = None

    def __post_init__(self) -> None:
        if self.loss_fn is not None and (isinstance(self.loss_fn, type) or not callable(self.loss_fn)):
            raise UsageError(
                f"loss_fn must be a function or an instance of a loss, not {self.loss_fn!r:.80}."
            )
        if self.indexes is not None and (self.loss_fn or list(map(type, self.indexes)) != [int] * 3):
            raise UsageError(
                "eval_indexes are the three places of loss, prediction and target in the output of a model "
                "that has no loss_fn."
            )

    def __call__(self, model: Callable[..., Any], batch: Any) -> BatchResult:
        return self._run(model, batch)[0]

    def for_metrics(self, model: Callable[..., Any], batch: Any) -> BatchResult:
        """Like a call, but a causal language model's logits and labels are shifted so that they line up."""
        outcome, output = self._run(model, batch)
        if self.loss_fn is None and isinstance(batch, Mapping) and batch.get("shift_labels") is not None:
            return outcome._replace(target=batch["shift_labels"])
        if not _predicts_next(*outcome, presumed="CausalLM" in type(output).__name__):
            return outcome
        logits, labels = outcome.prediction[:, :-1].contiguous(), outcome.target[:, 1:].contiguous()
        if logits.shape[1] == logits.shape[2]:  # A metric could not tell which dimension has the classes.
            logits, labels = logits.reshape(-1, 1, logits.shape[2]), labels.reshape(-1, 1)
        return BatchResult(outcome.loss, logits, labels)

    def _run(self, model: Callable[..., Any], batch: Any) -> tuple[BatchResult, Any]:
        """Run one batch. Also returns the model's raw output if there is no `loss_fn`, and otherwise None."""
        (inputs, target), output = self._split(batch), None
        if self.loss_fn is None:
            outcome = self._read(output := _call(model, batch), target)
        elif target is None:
            raise UsageError(
                f"with a loss_fn, a batch is (inputs..., target) or a dict with one of {self._keys}, but "
                f"this is {_describe(batch)}. Name its key with `target=`, or let the model return its loss."
            )
        else:
            prediction = _call(model, inputs)
            prediction = prediction.logits if hasattr(prediction, "logits") else prediction
            outcome = BatchResult(self.loss_fn(prediction, target), prediction, target)
        if not isinstance(outcome.loss, torch.Tensor) or outcome.loss.numel() != 1:
            source = "loss_fn gave" if self.loss_fn else "there is no loss_fn, and the model gave"
            raise UsageError(f"the loss must be one number, but {source} {_describe(outcome.loss)}.")
        return outcome, output

    def predict(self, model: Callable[..., Any], batch: Any) -> Any:
        """The model's output for a batch, which may hold a target."""
        return _call(model, self._split(batch)[0] if self.loss_fn else batch)

    @property
    def _keys(self) -> tuple[str, ...]:
        return _TARGET_KEYS if self.target is None else (self.target,)

    def _split(self, batch: Any) -> tuple[Any, Any]:
        if isinstance(batch, tuple | list) and len(batch) > 1:
            return batch[:-1], batch[-1]
        if isinstance(batch, Mapping) and (key := next((k for k in self._keys if k in batch), None)):
            inputs = {name: value for name, value in batch.items() if name != key}
            return [*inputs.values()] if len(inputs) == 1 else inputs, batch[key]
        return batch, None

    def _read(self, output: Any, target: Any) -> BatchResult:
        if isinstance(output, tuple | list) and not hasattr(output, "loss") and output:
            if self.indexes is None:
                if len(output) > 2 and torch.is_tensor(target) and not torch.is_tensor(output[2]):
                    output = output[:2]  # The rest is a cache, or hidden states.
                return BatchResult(output[0], *output[1:3], *(None, target)[len(output) - 1 :])
            if not all(-len(output) <= index < len(output) for index in self.indexes):
                raise UsageError(f"eval_indexes are {self.indexes}, but the model gave {len(output)} values.")
            return BatchResult(*(output[index] for index in self.indexes))
        if isinstance(output, torch.Tensor):
            return BatchResult(output, None, target)
        predictions = (_field(output, key) for key in _PREDICTION_KEYS)
        loss = output if _field(output, "loss") is None else _field(output, "loss")
        return BatchResult(loss, next((found for found in predictions if found is not None), None), target)


def _predicts_next(loss: torch.Tensor, logits: Any, labels: Any, *, presumed: bool) -> bool:
    """Whether the model's loss compares each position's logits with the next position's label.

    Models shift their labels internally, so this computes the cross entropy both ways and sees which matches
    `loss`. If neither clearly does, as with an added penalty, the answer is `presumed`.
    """
    if not (isinstance(logits, torch.Tensor) and isinstance(labels, torch.Tensor)):
        return False
    if logits.ndim != 3 or logits.shape[:2] != labels.shape or labels.shape[1] < 2:
        return False
    if labels.is_floating_point() or not logits.is_floating_point() or labels.max() >= logits.shape[2]:
        return False
    totals = torch.stack([row.float().logsumexp(1) for row in logits])

    def miss(wanted: torch.Tensor) -> float:
        length, counted = wanted.shape[1], wanted >= 0
        scores = logits[:, :length].gather(2, wanted.long().clamp(min=0).unsqueeze(2)).squeeze(2)
        return abs(float((totals[:, :length] - scores)[counted].mean() - loss))

    same, shifted = miss(labels), miss(labels[:, 1:])
    return not same * _CLEARLY < shifted if presumed else shifted * _CLEARLY < same


def _field(output: Any, name: str) -> Any:
    return output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)


def _call(model: Callable[..., Any], inputs: Any) -> Any:
    if isinstance(inputs, Mapping):
        return model(**inputs)
    return model(*inputs) if isinstance(inputs, tuple | list) else model(inputs)


def _describe(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"a tensor of shape {tuple(value.shape)}"
    return f"a dict with {list(value)!r:.200}" if isinstance(value, Mapping) else f"a {type(value).__name__}"
